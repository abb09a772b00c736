"""Real SGLang generates through Quire on the CPU, and agrees with Transformers' eager attention."""

import agreement
import pytest
import tiny_models
import torch
import transformers


def eager_logprobs(folder, run):
    """What Transformers gives in float32 for the tokens that `run` generated."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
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
