"""Runs vLLM on saved models: vllm_generate.py RESULT.json '{"NAME": {"model": ..., ...}, ...}'."""

import itertools
import json
import os
import sys
from pathlib import Path

import tiny_models

NEW_TOKENS = 6


def generate(settings):
    from vllm import LLM, SamplingParams

    import quire.vllm

    quire.vllm.register()
    own = {"as_captured": False, "record": True, "images": False}
    as_captured, record, has_images = (settings.pop(*item) for item in own.items())
    defaults = {
        "skip_tokenizer_init": not has_images,
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "max_logprobs": tiny_models.VOCABULARY,
        "block_size": 32,
        "kv_cache_memory_bytes": 32 << 20,
        "gpu_memory_utilization": 0.01,  # So much must be free, with other engines running.
        "worker_extension_cls": "vllm_probe.Probe",
    }
    if has_images:
        defaults["limit_mm_per_prompt"] = {"image": 2, "video": 0}
    llm = LLM(**defaults | settings)
    llm.collective_rpc("quire_start_recording", args=(as_captured, record))
    sampling = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        logprobs=tiny_models.VOCABULARY,
        detokenize=False,
        # A placeholder that was generated would stand for no image.
        logit_bias=dict.fromkeys(range(9), -100.0) if has_images else None,
    )
    requests, unused = [], itertools.count()
    for prompts in tiny_models.prompt_rounds(has_images):
        seeds = [[next(unused) for x in prompt if x == tiny_models.IMAGE] for prompt in prompts]
        results = llm.generate(list(map(_input, prompts, seeds)), sampling, use_tqdm=False)
        for result, images in zip(results, seeds, strict=True):
            output = result.outputs[0]
            logprobs = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
            request = {"prompt": result.prompt_token_ids, "images": images}
            request |= {"tokens": output.token_ids, "logprobs": logprobs}
            requests.append(request | {"cached": result.num_cached_tokens})
    workers = llm.collective_rpc("quire_report")
    return llm, {"requests": requests, "workers": workers}


def _input(prompt, seeds):
    images = {"multi_modal_data": {"image": list(map(tiny_models.image, seeds))}} if seeds else {}
    return {"prompt_token_ids": prompt, **images}


if __name__ == "__main__":
    results, jobs = {}, json.loads(sys.argv[2])
    for name, settings in jobs.items():
        llm, results[name] = generate(settings)
        if len(results) == len(jobs):
            Path(sys.argv[1]).write_text(json.dumps(results))
        llm.llm_engine.engine_core.shutdown()
    os._exit(0)  # Tearing down CUDA graphs and process groups only takes time.
