"""Real SGLang generates through Quire on the CPU, and agrees with Transformers' eager attention."""

import json

import agreement
import pytest
import tiny_models
import torch
import transformers


def scale_by_position(projection, inputs, queries):
    beta, period = tiny_models.LLAMA_4_SCALING.values()
    return queries * (1 + beta * torch.log1p(torch.arange(queries.shape[1]) // period))[:, None]


def eager_logprobs(folder, run, scaled=False):
    """What Transformers gives in float32 for the tokens that `run` generated."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    for layer in model.model.layers if scaled else ():
        layer.self_attn.q_b_proj.register_forward_hook(scale_by_position)
    prompts = [prompt for prompts in tiny_models.prompt_rounds() for prompt in prompts]
    requests = []
    for prompt, tokens in zip(prompts, agreement.tokens(run), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        requests.append({"tokens": tokens, "logprobs": logits.log_softmax(-1).tolist()})
    return {"requests": requests}


@pytest.mark.parametrize(
    ("model", "settings", "tolerance"),
    [
        ("llama", {"dtype": "float32"}, 1e-3),
        ("llama", {"page_size": 16, "enable_mixed_chunk": True}, 0.3),
        ("gemma-3", {"dtype": "float32"}, 1e-3),
        ("deepseek", {"dtype": "float32"}, 1e-3),
    ],
    ids=["llama", "llama-bf16-paged", "gemma-3", "deepseek"],
)
def test_generation_matches_eager_attention(model, settings, tolerance, saved_model, run_engine):
    run = run_engine("sglang_generate.py", {"model_path": saved_model(model)} | settings)
    difference = agreement.largest_difference(run, eager_logprobs(saved_model(model), run))
    print(f"{model}: {run['calls']} calls, log-probabilities within {difference:.1e}")
    assert run["calls"] > 0
    assert agreement.cached_tokens(run) > 0
    assert difference < tolerance


def test_mla_applies_llama_4_scaling(saved_model, run_engine):
    folder = saved_model("deepseek")
    scaling = json.dumps({"llama_4_scaling": tiny_models.LLAMA_4_SCALING})
    settings = {"model_path": folder, "dtype": "float32", "json_model_override_args": scaling}
    run = run_engine("sglang_generate.py", settings)
    assert agreement.largest_difference(run, eager_logprobs(folder, run, scaled=True)) < 1e-3
    assert agreement.largest_difference(run, eager_logprobs(folder, run)) > 0.1
