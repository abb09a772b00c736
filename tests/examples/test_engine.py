"""The example engine's greedy tokens are those of Transformers, wherever its cache is."""

import pytest
import torch
import transformers as hf
from drafts import draft
from generate import (
    PROMPTS,
    chat_tokens,
    generate,
    generate_apart,
    local_cache,
    main,
    remote_cache,
)
from llama import Llama
from serving import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 14


@pytest.fixture(scope="module")
def model():
    try:
        return Llama(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} does not download: {error}")


@pytest.fixture(scope="module")
def prompts(model):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    return [chat_tokens(tokenizer, text) for text in PROMPTS]


@pytest.fixture(scope="module")
def expected(model, prompts):
    def reply(prompt):
        tokens = model.module.generate(
            torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        return tokens[0, len(prompt) :].tolist()

    return [reply(prompt) for prompt in prompts]


def server(page_size):
    config = hf.utils.cached_file(MODEL, "config.json")
    return serve(f"--model={config}", "--dtype=fp32", f"--page-size={page_size}")


def test_drafts_branch_and_the_path_follows_the_model():
    tree = draft([1, 2, 3, 1, 4, 5, 1], max_nodes=8, max_depth=2)
    assert (tree.tokens, tree.depths) == ([1, 4, 5, 2, 3], [0, 1, 2, 1, 2])
    assert tree.masks == [0b1, 0b11, 0b111, 0b1001, 0b11001]
    assert tree.accepted_path([2, 5, 0, 3, 9]) == [0, 3, 4]


def test_in_process_with_chunks_shared_prefixes_and_drafts(model, prompts, expected):
    cache = local_cache(model, pages=32)
    answers, counts = generate(model, cache, prompts, NEW_TOKENS, chunk=24)
    assert answers == expected
    assert counts["reused tokens"] >= 32 and counts["accepted drafts"] > 0
    assert cache.stats().pages_in_use == 0


def test_requests_take_turns_in_a_small_cache(model, prompts, expected):
    answers, counts = generate(model, local_cache(model, pages=6), prompts, NEW_TOKENS)
    assert answers == expected
    assert counts["preemptions"] > 0


def test_through_a_server(model, prompts, expected):
    with server(16) as running, remote_cache(running.target) as session:
        answers, counts = generate(model, session, prompts, NEW_TOKENS)
    assert answers == expected
    assert counts["reused tokens"] >= 32 and counts["accepted drafts"] > 0


def test_prefill_on_one_server_and_decode_on_another(model, prompts, expected):
    with (
        server(16) as first,
        server(5) as second,
        remote_cache(first.target) as prefill,
        remote_cache(second.target) as decode,
    ):
        answers, counts = generate_apart(model, prefill, decode, prompts, NEW_TOKENS)
    assert answers == expected
    assert counts["imported tokens"] == sum(map(len, prompts))


def test_the_program_prints_text(model, capsys):
    with server(16) as running:
        main([PROMPTS[0], "--new-tokens=8", f"--prefill-server={running.target}"])
    assert "Paris" in capsys.readouterr().out
