"""vLLM sizes its cache to fill the GPU, and still leaves room for Quire's workspaces."""

import prompts
import pytest
import reference
from machine import GPUS
from vllm_settings import DECODE

TOKENS = 16384
JOB = DECODE | {
    "model": "gemma-3-wide",
    "dtype": "bfloat16",
    "prompts": "crowd",
    "gpu_memory_utilization": 0.95,
    "kv_cache_memory_bytes": None,
    "max_cudagraph_capture_size": 256,
    "max_model_len": 2048,
    "max_num_batched_tokens": TOKENS,
    "max_num_seqs": prompts.CROWD,
}


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_a_full_batch_runs_at_95_percent_of_the_memory(run_alone, saved_model):
    run = run_alone(JOB)
    [worker] = run["workers"]
    print(
        f"{worker['memory_in_use']:.1%} of the GPU in use, {worker['held_bytes'][1]:,} bytes held"
    )
    assert worker["memory_in_use"] > 0.9
    assert worker["largest_step"] == [prompts.CROWD, TOKENS]
    assert all(len(x["tokens"]) == prompts.new_tokens("crowd", 0) for x in run["requests"])
    sample = {"requests": [x for x in run["requests"] if x["logprobs"]]}
    assert reference.errors(saved_model(JOB["model"]), sample).mean() < 0.1
