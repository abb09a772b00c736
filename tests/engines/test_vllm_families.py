"""Real vLLM generates with each family through Quire, and agrees with Transformers.

On a GPU the engines start side by side, in the ways that vLLM has of running a model.
"""

import pytest
import reference
from machine import DTYPE, GPUS

GRAPHS = {"enforce_eager": False, "max_cudagraph_capture_size": 64}
FULL = GRAPHS | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
DECODE = GRAPHS | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
V1 = {"environment": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}
# vLLM sets this itself, but only after a class override has imported the code that reads it.
BROKEN_UP = {"environment": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}
UNBROKEN = {"environment": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}}
# vLLM cuts an image if a chunk starts with it and has too little room. At this size none does.
IMAGES = {"images": True, "max_num_batched_tokens": 256, "disable_chunked_mm_input": True}
PACKED = {"kv_cache_dtype": "fp8_ds_mla", "dtype": "bfloat16"}
PORTABLE = {
    "model_class_overrides": {
        "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM"
    }
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}

# A model of tiny_models.py, and vLLM's settings.
JOBS = {
    "gemma-4": ("gemma-4", IMAGES),
    "v3.2": ("deepseek-v3.2", {}),
    "v3.2-packed": ("deepseek-v3.2", PACKED),
    "glm-5": ("glm-5", {}),
    "mistral-small-4": ("mistral-small-4", {}),
    "mimo": ("mimo", {}),
}
if GPUS:
    JOBS |= {
        "gemma-4-graphs": ("gemma-4", IMAGES | DECODE),
        "gemma-4-v1": ("gemma-4", IMAGES | DECODE | V1),
        "gemma-4-compiled": ("gemma-4", IMAGES | GRAPHS),
        "v3.2-graphs": ("deepseek-v3.2", GRAPHS),
        "v3.2-packed-graphs": ("deepseek-v3.2", PACKED | GRAPHS),
        "v3.2-portable": ("deepseek-v3.2", PORTABLE | GRAPHS | BROKEN_UP),
        "v3.2-portable-compiled": ("deepseek-v3.2", PORTABLE | GRAPHS | UNBROKEN),
        "llama-compiled": ("llama", GRAPHS),
        "llama-full": ("llama", FULL),
        "llama-v1": ("llama", FULL | V1),
        "llama-ngram": ("llama", FULL | {"speculative_config": NGRAM | {"prompt_lookup_max": 3}}),
        "deepseek-compiled": ("deepseek", GRAPHS),
        "deepseek-full": ("deepseek", FULL),
    }


@pytest.fixture(scope="module")
def runs(request, saved_model, run_vllm):
    """Of the jobs whose tests were selected."""
    ours = (item for item in request.session.items if item.module is request.module)
    jobs = {}
    for name in {item.callspec.params["name"]: None for item in ours}:
        model, settings = JOBS[name]
        jobs[name] = {"model": saved_model(model), "dtype": DTYPE, "record": False} | settings
    return run_vllm(jobs, quire=True)


@pytest.mark.parametrize("name", JOBS)
def test_log_probabilities_match_transformers(name, runs, saved_model):
    (model, settings), run = JOBS[name], runs(name)
    errors, [worker] = reference.errors(saved_model(model), run), run["workers"]
    print(f"{worker['backends']}: mean error {errors.mean():.1e}, largest {errors.max():.1e}")
    assert worker["backends"] and all(x.startswith("QUIRE") for x in worker["backends"])
    is_sparse, is_exact = (
        "QUIRE_INDEXER" in worker["backends"],
        settings.get("dtype", DTYPE) == "float32",
    )
    assert is_sparse == (model in ("deepseek-v3.2", "glm-5"))
    if is_sparse or "images" in settings:
        mistaken = reference.errors(saved_model(model), run, mistaken=True)
        print(f"against a mistaken model {mistaken.mean():.1e}")
        assert errors.mean() < mistaken.mean() / 2
    # A rounding error can change which key an indexer takes last.
    assert errors.mean() < (2e-4 if is_exact else 0.25 if is_sparse else 0.05)
