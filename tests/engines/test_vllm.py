"""Real vLLM generates through Quire, and agrees with its own attention backend.

With QUIRE_RECORD_STEPS=1 this also rewrites the recordings that tests/python/engine_replay reads.
"""

import json
import os
from pathlib import Path

import agreement
import pytest
import tiny_models
from machine import DTYPE, GPUS

RECORDED = Path(__file__).parents[1] / "python/engine_replay/recorded"
MODELS = list(tiny_models.MODELS)
TOLERANCE = 0.3 if GPUS else 1e-4


@pytest.fixture(scope="module")
def models(saved_model):
    return {name: {"model": saved_model(name), "dtype": DTYPE} for name in MODELS}


@pytest.fixture(scope="module")
def stock(models, run_vllm):
    split = {"deepseek-split": models["deepseek"] | {"tensor_parallel_size": 2}}
    return run_vllm(models | ({} if GPUS else split), quire=False)


@pytest.fixture(scope="module")
def one_rank(models, run_vllm):
    variants = {"fp8": models["llama"] | {"kv_cache_dtype": "fp8"}}
    if not GPUS:
        variants["as-captured"] = models["deepseek"] | {"as_captured": True}
    runs = run_vllm(models | variants, quire=True)
    if os.environ.get("QUIRE_RECORD_STEPS") == "1":
        for name in MODELS:
            first_layer = runs(name)["workers"][0]["layers"][0]
            (RECORDED / f"{name}.json").write_text(json.dumps(first_layer) + "\n")
    return runs


@pytest.fixture(scope="module")
def two_ranks(models, run_vllm):
    if GPUS == 1:
        pytest.skip("needs two GPUs")
    return run_vllm(
        {name: x | {"tensor_parallel_size": 2} for name, x in models.items()}, quire=True
    )


def assert_agrees(ours, theirs, workers):
    difference = agreement.largest_difference(ours, theirs)
    calls = [worker["calls"] for worker in ours["workers"]]
    print(f"calls {calls}, log-probabilities within {difference:.1e}")
    assert [count > 0 for count in calls] == [True] * workers
    assert not any(worker["calls"] for worker in theirs["workers"])
    assert GPUS or agreement.tokens(ours) == agreement.tokens(theirs)
    assert difference < TOLERANCE


def query_lengths(run):
    """The queries and keys of each sequence in each step that the first layer attended to."""
    for step in run["workers"][0]["layers"][0]["steps"]:
        offsets = step.get("query_start_loc")
        yield [(offsets[i + 1] - offsets[i], n) for i, n in enumerate(step.get("seq_lens", ()))]


@pytest.mark.parametrize("model", MODELS)
def test_one_rank_matches_the_stock_backend(model, one_rank, stock):
    assert_agrees(one_rank(model), stock(model), workers=1)


@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_match_the_stock_backend(model, two_ranks, stock):
    # On a CPU, stock vLLM gives DeepSeek other results with two ranks than with one.
    expected = stock("deepseek-split" if model == "deepseek" and not GPUS else model)
    assert_agrees(two_ranks(model), expected, workers=2)


@pytest.fixture(params=["one_rank", "two_ranks"])
def runs(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("model", ["llama", "gemma-3", "gpt-oss"])
def test_the_runs_had_chunked_prefill_mixed_batches_and_prefix_hits(model, runs):
    steps = list(query_lengths(runs(model)))
    assert any(1 < queries < keys for step in steps for queries, keys in step)
    assert any(min(step)[0] == 1 < max(step)[0] for step in steps)
    assert agreement.cached_tokens(runs(model)) > 0


@pytest.mark.skipif(GPUS > 0, reason="on a GPU vLLM cuts these prompts into short chunks")
def test_a_long_mla_prompt_went_through_the_prefill_plugin(runs):
    for worker in runs("deepseek")["workers"]:
        absorbed = sum("seq_lens" in step for layer in worker["layers"] for step in layer["steps"])
        assert worker["calls"] > absorbed > 0


@pytest.mark.skipif(GPUS > 0, reason="test_vllm_families.py has real graphs")
def test_mla_absorbs_every_prompt_in_a_graph(one_rank, stock):
    run = one_rank("as-captured")
    assert (150, 150) in [sequence for step in query_lengths(run) for sequence in step]
    assert_agrees(run, stock("deepseek"), workers=1)


@pytest.mark.parametrize("model", MODELS)
def test_the_workspace_is_held_only_until_the_cache_is_sized(model, one_rank):
    now, after_loading = one_rank(model)["workers"][0]["held_bytes"]
    assert now == 0 < after_loading


def test_quire_mla_chooses_quires_prefill(one_rank):
    assert one_rank("deepseek")["workers"][0]["mla_prefill"].endswith("QUIRE")


def test_an_fp8_cache_costs_only_its_rounding(one_rank, stock):
    difference = agreement.largest_difference(one_rank("fp8"), stock("llama"))
    print(f"log-probabilities within {difference:.1e}")
    assert 1e-4 < difference < 1 + TOLERANCE
