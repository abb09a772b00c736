"""Runs vLLM's class LLM on each job that engines.py gives it."""

import itertools
import json
import os
import sys
from pathlib import Path

import prompts
import tiny_models

_DEFAULTS = {
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "max_logprobs": tiny_models.VOCABULARY,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.01,  # So much must be free, with other engines running.
    "worker_extension_cls": "vllm_probe.Probe",
}


def engine_arguments(job):
    """Those of vLLM itself. The rest of a job is for these scripts."""
    own = "as_captured", "draft", "prompts", "record", "stock"
    arguments = _DEFAULTS | {"skip_tokenizer_init": job.get("prompts") != "images"}
    if not arguments["skip_tokenizer_init"]:
        arguments["limit_mm_per_prompt"] = {"image": 2, "video": 0}
    if not job.get("stock"):
        config = json.loads(Path(job["model"], "config.json").read_text())
        kind = "_MLA_SPARSE" if "index_topk" in config else "_MLA" * ("kv_lora_rank" in config)
        arguments["attention_backend"] = f"QUIRE{kind}"
    arguments |= {key: value for key, value in job.items() if key not in own}
    if "speculative_config" in job:
        arguments["disable_log_stats"] = False
    if "draft" in job:
        arguments["speculative_config"] = job["speculative_config"] | {"model": job["draft"]}
    return arguments


def _sampling(kind, index):
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0,
        max_tokens=prompts.new_tokens(kind, index),
        ignore_eos=True,
        logprobs=tiny_models.VOCABULARY if kind != "crowd" or index % 100 == 1 else None,
        detokenize=False,
        # A placeholder that was generated would stand for no image.
        logit_bias=dict.fromkeys(range(9), -100.0) if kind == "images" else None,
    )


def _input(prompt, seeds):
    images = {"multi_modal_data": {"image": list(map(tiny_models.image, seeds))}} if seeds else {}
    return {"prompt_token_ids": prompt, **images}


def _requests(llm, kind):
    unused = itertools.count()
    for batch in prompts.rounds(kind):
        if batch is None:
            assert llm.reset_prefix_cache()
            continue
        seeds = [[next(unused) for x in prompt if x == tiny_models.IMAGE] for prompt in batch]
        sampling = [_sampling(kind, index) for index in range(len(batch))]
        results = llm.generate(list(map(_input, batch, seeds)), sampling, use_tqdm=False)
        for result, images in zip(results, seeds, strict=True):
            output = result.outputs[0]
            yield {
                "prompt": result.prompt_token_ids,
                "images": images,
                "tokens": output.token_ids,
                "logprobs": [[x[t].logprob for t in sorted(x)] for x in output.logprobs or ()],
                "cached": result.num_cached_tokens,
            }


def generate(job):
    from vllm import LLM

    import quire.vllm

    quire.vllm.register()
    llm = LLM(**engine_arguments(job))
    llm.collective_rpc("quire_start_recording", args=(job.get("as_captured"), job.get("record")))
    run = {"requests": list(_requests(llm, job.get("prompts", "short")))}
    if "speculative_config" in job:
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        for name in "draft", "accepted":
            run[f"{name}_tokens"] = metrics[f"vllm:spec_decode_num_{name}_tokens"].value
    return llm, run | {"workers": llm.collective_rpc("quire_report")}


if __name__ == "__main__":
    for name, job in json.loads(sys.argv[2]).items():
        llm, run = generate(job)
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(run))
        llm.llm_engine.engine_core.shutdown()
    os._exit(0)  # Tearing down CUDA graphs and process groups only takes time.
