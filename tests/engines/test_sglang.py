"""Real SGLang generates through Quire, and agrees with Transformers' eager attention."""

import json

import agreement
import pytest
import reference
import tiny_models
import torch
from machine import DTYPE, GPUS


def drafting(algorithm, branches, drafts):
    return {
        "speculative_algorithm": algorithm,
        "speculative_num_steps": 3,
        "speculative_eagle_topk": branches,
        "speculative_num_draft_tokens": drafts,
    }


CHAIN, TREE = drafting("STANDALONE", 1, 4), drafting("STANDALONE", 3, 16)
# On a CPU, SGLang would allocate pages for drafts with Triton.
EAGLE = drafting("EAGLE", 1, 4) | {"page_size": 16 if GPUS else 1}
# Of a draft called V3, SGLang would run only the MTP layer, which has experts.
AS_V2 = {"json_model_override_args": json.dumps({"architectures": ["DeepseekV2ForCausalLM"]})}
SCALING = json.dumps({"llama_4_scaling": tiny_models.LLAMA_4_SCALING})
JOBS = {
    "llama": {"model": "llama"},
    "llama-paged": {
        "model": "llama",
        "dtype": "bfloat16",
        "page_size": 16,
        "enable_mixed_chunk": True,
    },
    "gemma-3": {"model": "gemma-3"},
    # In a prefill graph, MLA is always absorbed.
    "deepseek": {"model": "deepseek", "cuda_graph_backend_prefill": "disabled"},
    "deepseek-scaled": {"model": "deepseek", "json_model_override_args": SCALING},
    "llama-eagle": {"model": "llama-1", "draft": "llama-1+sglang-eagle"} | EAGLE,
    "llama-tree": {"model": "llama", "draft": "llama"} | TREE,
    "gemma-3-chain": {"model": "gemma-3", "draft": "gemma-3"} | CHAIN,
    "deepseek-tree": {"model": "deepseek", "draft": "deepseek"} | TREE | AS_V2,
    "gemma-3-ngram": {"model": "gemma-3"}
    | {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 8},
}
_COMMON = {"script": "sglang_generate.py", "dtype": DTYPE, "TORCH_COMPILE_DISABLE": "1"}
JOBS = {name: _COMMON | job for name, job in JOBS.items()}


def scale_queries_by_position(model):
    beta, period = tiny_models.LLAMA_4_SCALING.values()

    def scale(projection, inputs, q):
        return q * (1 + beta * torch.log1p(torch.arange(q.shape[1]) // period))[:, None]

    for layer in model.model.layers:
        layer.self_attn.q_b_proj.register_forward_hook(scale)


@pytest.mark.parametrize("job", JOBS)
def test_log_probabilities_match_transformers(job, runs, saved_model):
    run, settings = runs(job), JOBS[job]
    change = scale_queries_by_position if job.endswith("scaled") else None
    errors = reference.errors(saved_model(settings["model"]), run, change=change)
    print(f"{run['replays']} replays, mean error {errors.mean():.1e}, largest {errors.max():.1e}")
    assert run["calls"] > 0
    assert (run["replays"] > 0) == (GPUS > 0)
    assert agreement.cached_tokens(run) > 0
    assert errors.max() < 1e-3 if settings["dtype"] == "float32" else errors.mean() < 0.05


@pytest.mark.parametrize("job", ["deepseek-scaled"])
def test_llama_4_scaling_matters(job, runs, saved_model):
    assert reference.errors(saved_model("deepseek"), runs(job)).mean() > 0.1


@pytest.mark.parametrize("job", [name for name in JOBS if "speculative_algorithm" in JOBS[name]])
def test_drafts_that_repeat_the_model_are_accepted(job, runs):
    """Not all are: SGLang shows no draft model the first token, and n-grams only guess."""
    requests = runs(job)["requests"]
    tokens = sum(len(request["tokens"]) - 1 for request in requests)
    steps = sum(request["verify_steps"] for request in requests)
    print(f"{tokens} tokens from {steps} verifications")
    assert tokens > (1.5 if "draft" in JOBS[job] else 1) * steps > 0
