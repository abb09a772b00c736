"""In each way that vLLM has of running a model, long prompts agree with Transformers."""

import agreement
import pytest
import reference
from machine import DTYPE, GPUS, cost_of_starting
from vllm_settings import COMPILED, DECODE, FULL, LONG, V1

WHOLE_PROMPTS = {} if GPUS else {"max_num_batched_tokens": 2048}  # On a CPU, MLA takes no chunks.
LLAMA, DEEPSEEK = {"model": "llama"}, {"model": "deepseek"} | WHOLE_PROMPTS
FP8_CACHE = {"kv_cache_dtype": "fp8"}
# FlashInfer would compile its kernels. On a CPU, vLLM's own need bfloat16.
HYBRID = {
    "model": "qwen3.5",
    "dtype": "bfloat16",
    "additional_config": {"gdn_prefill_backend": "triton"},
}
FUSED = COMPILED | {
    "compilation_config": {
        "custom_ops": ["+quant_fp8"],
        "pass_config": {"fuse_attn_quant": True, "fuse_norm_quant": False, "fuse_act_quant": False},
    }
}


def speculating(method, **settings):
    return {"speculative_config": {"method": method, "num_speculative_tokens": 3, **settings}}


NGRAM = speculating("ngram", prompt_lookup_min=1, prompt_lookup_max=3)
# The V1 model runner does not pass the model's backend on to its draft.
DRAFT = LLAMA | {"draft": "llama"} | speculating("draft_model", attention_backend="QUIRE")
EAGLE = {"model": "llama-1", "draft": "llama-1+eagle"} | speculating("eagle")
MTP = {"model": "deepseek-1+mtp"} | WHOLE_PROMPTS | speculating("mtp")

JOBS = {
    "llama-served": LLAMA | {"script": "vllm_serve.py"},
    "llama-ngram": LLAMA | NGRAM,
    "llama-draft": DRAFT,
    "llama-eagle": EAGLE,
    "deepseek": DEEPSEEK,
    "deepseek-ngram": DEEPSEEK | NGRAM,
    "deepseek-mtp": MTP,
    "gpt-oss": {"model": "gpt-oss"},
    "qwen3.5": HYBRID,
}
if GPUS:
    _GRAPHS = {"llama-served": COMPILED, "deepseek": COMPILED, "llama-ngram": FULL, "gpt-oss": FULL}
    JOBS = {name: job | _GRAPHS.get(name, DECODE) for name, job in JOBS.items()} | {
        "llama-full": LLAMA | FULL,
        "llama-v1": LLAMA | V1,
        "llama-v1-full": LLAMA | V1 | FULL,
        "llama-fp8-cache": LLAMA | FP8_CACHE | FULL,
        "llama-fp8-output": {"model": "llama+fp8"} | FUSED,
        "deepseek-full": DEEPSEEK | FULL,
        "deepseek-v1": DEEPSEEK | V1,
        "deepseek-v1-full": DEEPSEEK | V1 | FULL,
        "deepseek-fp8-cache": DEEPSEEK | FP8_CACHE | DECODE,
        "deepseek-fp8-output": {"model": "deepseek+fp8"} | FUSED,
        "deepseek-stock-prefill": DEEPSEEK
        | DECODE
        | {"attention_config": {"mla_prefill_backend": "FLASH_ATTN"}},
        "gemma-3-full": {"model": "gemma-3"} | FULL,
    }
JOBS = {name: LONG | {"dtype": DTYPE} | job for name, job in JOBS.items()}


# Jobs that only capture graphs end first, and are checked while the others still run.
@pytest.mark.parametrize("job", sorted(JOBS, key=lambda job: cost_of_starting(JOBS[job]) != 1))
def test_log_probabilities_match_transformers(job, runs, saved_model):
    run, settings = runs(job), JOBS[job]
    errors = reference.errors(saved_model(settings["model"].partition("+")[0]), run)
    [worker] = run["workers"]
    print(f"{worker['mode']}: mean error {errors.mean():.1e}, largest {errors.max():.1e}")
    assert worker["calls"] > 0
    assert [x for x in worker["backends"] if x != "GDN_ATTN"] in (["QUIRE"], ["QUIRE_MLA"])
    assert (worker["graphs"] > 0) == (settings.get("enforce_eager") is False)
    # On a CPU vLLM caches no prefix of an MLA model.
    assert agreement.cached_tokens(run) > 0 or (not GPUS and job.startswith("deepseek"))
    assert errors.mean() < (
        0.2 if "fp8" in job else 2e-4 if settings["dtype"] == "float32" else 0.05
    )


@pytest.mark.parametrize("job", [name for name in JOBS if "speculative_config" in JOBS[name]])
def test_drafts_that_repeat_the_model_are_accepted(job, runs):
    """A draft's attention shows in nothing else. With stale lengths, EAGLE's share is 0.56."""
    run, least = (
        runs(job),
        {"llama-draft": 0.8, "llama-eagle": 0.7, "deepseek-mtp": 0.5}.get(job, 0),
    )
    print(f"{run['accepted_tokens']} of {run['draft_tokens']} drafts accepted")
    assert run["accepted_tokens"] > least * run["draft_tokens"]


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("job", ["llama-eagle", "deepseek-mtp"])
def test_one_graph_holds_all_draft_steps(job, runs):
    assert runs(job)["workers"][0]["fused_draft_graphs"] > 0


@pytest.mark.parametrize("job", [name for name in JOBS if name.endswith("fp8-output")])
def test_the_fusion_pass_has_quire_quantize_the_output(job, runs):
    assert runs(job)["workers"][0]["fp8_outputs"] > 0


@pytest.mark.parametrize("job", ["qwen3.5"])
def test_a_hybrid_model_keeps_its_linear_attention(job, runs):
    assert runs(job)["workers"][0]["backends"] == ["GDN_ATTN", "QUIRE"]
