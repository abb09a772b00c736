"""Real vLLM generates with each family through Quire, and agrees with Transformers."""

import pytest
import reference
from machine import DTYPE, GPUS
from vllm_settings import COMPILED, DECODE, V1

# vLLM sets this itself, but only after a class override has imported the code that reads it.
BROKEN_UP = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
UNBROKEN = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}
# vLLM cuts an image if a chunk starts with it and has too little room. At this size none does.
IMAGES = {"prompts": "images", "max_num_batched_tokens": 256, "disable_chunked_mm_input": True}
PACKED = {"kv_cache_dtype": "fp8_ds_mla", "dtype": "bfloat16"}
PORTABLE = {
    "model_class_overrides": {
        "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM"
    }
}

JOBS = {
    "gemma-4": {"model": "gemma-4"} | IMAGES,
    "v3.2": {"model": "deepseek-v3.2"},
    "v3.2-packed": {"model": "deepseek-v3.2"} | PACKED,
    "glm-5": {"model": "glm-5"},
    "mistral-small-4": {"model": "mistral-small-4"},
    "mimo": {"model": "mimo"},
}
if GPUS:
    JOBS |= {
        "gemma-4-graphs": {"model": "gemma-4"} | IMAGES | DECODE,
        "gemma-4-v1": {"model": "gemma-4"} | IMAGES | DECODE | V1,
        "gemma-4-compiled": {"model": "gemma-4"} | IMAGES | COMPILED,
        "v3.2-graphs": {"model": "deepseek-v3.2"} | COMPILED,
        "v3.2-packed-graphs": {"model": "deepseek-v3.2"} | PACKED | COMPILED,
        "v3.2-portable": {"model": "deepseek-v3.2"} | PORTABLE | COMPILED | BROKEN_UP,
        "v3.2-portable-compiled": {"model": "deepseek-v3.2"} | PORTABLE | COMPILED | UNBROKEN,
    }
JOBS = {name: {"dtype": DTYPE} | job for name, job in JOBS.items()}


@pytest.mark.parametrize("job", JOBS)
def test_log_probabilities_match_transformers(job, runs, saved_model):
    model, settings, run = JOBS[job]["model"], JOBS[job], runs(job)
    errors, [worker] = reference.errors(saved_model(model), run), run["workers"]
    print(f"{worker['backends']}: mean error {errors.mean():.1e}, largest {errors.max():.1e}")
    assert worker["backends"] and all(x.startswith("QUIRE") for x in worker["backends"])
    is_sparse, is_exact = (
        "QUIRE_INDEXER" in worker["backends"],
        settings["dtype"] == "float32",
    )
    assert is_sparse == (model in ("deepseek-v3.2", "glm-5"))
    if is_sparse or model == "gemma-4":
        mistaken = reference.errors(saved_model(model), run, mistaken=True)
        print(f"against a mistaken model {mistaken.mean():.1e}")
        assert errors.mean() < mistaken.mean() / 2
    # A rounding error can change which key an indexer takes last.
    assert errors.mean() < (2e-4 if is_exact else 0.25 if is_sparse else 0.05)
