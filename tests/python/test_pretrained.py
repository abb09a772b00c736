"""A real model generates the same greedy tokens through Quire as through sdpa, in float32."""

import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import quire
import quire.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "Write a Python function that reverses a string, and explain briefly how it works.\n",
    "One, two,",
]
NEW_TOKENS = 16


@pytest.fixture(scope="module")
def loaded():
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = hf.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation="quire"
        )
    except OSError as error:
        pytest.skip(f"{MODEL} does not download: {error}")
    return tokenizer, model


def generate(tokenizer, model, implementation):
    model.set_attn_implementation(implementation)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    tokens = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
    return tokens[:, -NEW_TOKENS:].tolist()


@pytest.fixture(scope="module")
def expected(loaded):
    return generate(*loaded, "sdpa")


def test_a_left_padded_batch(loaded, expected):
    calls = quire.call_count()
    assert generate(*loaded, "quire") == expected
    assert quire.call_count() - calls == NEW_TOKENS * loaded[1].config.num_hidden_layers
    assert "Paris" in loaded[0].decode(expected[0])


def test_continuous_batching_with_chunked_prefill(loaded, expected):
    tokenizer, model = loaded
    model.set_attn_implementation("quire")
    prompts, calls = tokenizer(PROMPTS).input_ids, quire.call_count()
    results = model.generate_batch(
        prompts,
        hf.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        continuous_batching_config=hf.ContinuousBatchingConfig(
            block_size=16, num_blocks=16, max_batch_tokens=12
        ),
        progress_bar=False,
    )
    generated = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    assert [generated[tuple(prompt)] for prompt in prompts] == expected
    assert quire.call_count() > calls


def test_the_examples_of_the_manual(loaded, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "One, two, three, four" in capsys.readouterr().out
