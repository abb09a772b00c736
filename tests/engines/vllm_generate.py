"""Runs vLLM on saved models: vllm_generate.py RESULT.json '{"NAME": {"model": ..., ...}, ...}'."""

import json
import sys
from pathlib import Path

import tiny_models

NEW_TOKENS = 6


def generate(settings):
    from vllm import LLM, SamplingParams

    as_captured = settings.pop("as_captured", False)
    llm = LLM(
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        max_logprobs=-1,
        kv_cache_memory_bytes=32 << 20,
        worker_extension_cls="vllm_probe.Probe",
        **{"block_size": 32} | settings,
    )
    llm.collective_rpc("quire_start_recording", args=(as_captured,))
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1, detokenize=False
    )
    requests = []
    for prompts in tiny_models.prompt_rounds():
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        for request in llm.generate(inputs, sampling, use_tqdm=False):
            output = request.outputs[0]
            logprobs = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
            cached = request.num_cached_tokens
            requests.append({"tokens": output.token_ids, "logprobs": logprobs, "cached": cached})
    workers = llm.collective_rpc("quire_report")
    llm.llm_engine.engine_core.shutdown()
    return {"requests": requests, "workers": workers}


if __name__ == "__main__":
    # One process serves all models, since importing vLLM takes longer than running them.
    results = {name: generate(settings) for name, settings in json.loads(sys.argv[2]).items()}
    Path(sys.argv[1]).write_text(json.dumps(results))
