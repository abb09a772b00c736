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
RANKS = [1] if GPUS == 1 else [1, 2]
TWO_RANKS = {"tensor_parallel_size": 2}

JOBS = {f"{model}-stock": {"model": model, "stock": True} for model in MODELS}
JOBS |= {f"{model}-1": {"model": model} for model in MODELS}
JOBS["fp8"] = {"model": "llama", "kv_cache_dtype": "fp8"}
if 2 in RANKS:
    JOBS |= {f"{model}-2": {"model": model} | TWO_RANKS for model in MODELS}
if not GPUS:
    JOBS["as-captured"] = {"model": "deepseek", "as_captured": True}
    # On a CPU, stock vLLM gives DeepSeek other results with two ranks than with one.
    JOBS["deepseek-stock-2"] = JOBS["deepseek-stock"] | TWO_RANKS
JOBS = {name: job | {"dtype": DTYPE, "record": True} for name, job in JOBS.items()}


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


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("model", MODELS)
def test_quire_matches_the_stock_backend(model, ranks, runs):
    run, stock = runs(f"{model}-{ranks}"), f"{model}-stock"
    assert_agrees(run, runs(f"{stock}-{ranks}" if f"{stock}-{ranks}" in JOBS else stock), ranks)
    if ranks == 1 and os.environ.get("QUIRE_RECORD_STEPS") == "1":
        (RECORDED / f"{model}.json").write_text(json.dumps(run["workers"][0]["layers"][0]) + "\n")


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("model", ["llama", "gemma-3", "gpt-oss"])
def test_the_runs_had_chunked_prefill_mixed_batches_and_prefix_hits(model, ranks, runs):
    steps = list(query_lengths(runs(f"{model}-{ranks}")))
    assert any(1 < queries < keys for step in steps for queries, keys in step)
    assert any(min(step)[0] == 1 < max(step)[0] for step in steps)
    assert agreement.cached_tokens(runs(f"{model}-{ranks}")) > 0


@pytest.mark.skipif(GPUS > 0, reason="on a GPU vLLM cuts these prompts into short chunks")
@pytest.mark.parametrize("ranks", RANKS)
def test_a_long_mla_prompt_went_through_the_prefill_plugin(ranks, runs):
    for worker in runs(f"deepseek-{ranks}")["workers"]:
        absorbed = sum("seq_lens" in step for layer in worker["layers"] for step in layer["steps"])
        assert worker["calls"] > absorbed > 0


@pytest.mark.skipif(GPUS > 0, reason="test_vllm_modes.py has real graphs")
def test_mla_absorbs_every_prompt_in_a_graph(runs):
    run = runs("as-captured")
    assert (150, 150) in [sequence for step in query_lengths(run) for sequence in step]
    assert_agrees(run, runs("deepseek-stock"), workers=1)


@pytest.mark.parametrize("model", MODELS)
def test_the_workspace_is_held_only_until_the_cache_is_sized(model, runs):
    now, after_loading = runs(f"{model}-1")["workers"][0]["held_bytes"]
    assert now == 0 < after_loading


def test_quire_mla_chooses_quires_prefill(runs):
    assert runs("deepseek-1")["workers"][0]["mla_prefill"].endswith("QUIRE")


def test_an_fp8_cache_costs_only_its_rounding(runs):
    difference = agreement.largest_difference(runs("fp8"), runs("llama-stock"))
    print(f"log-probabilities within {difference:.1e}")
    assert 1e-4 < difference < 1 + TOLERANCE
