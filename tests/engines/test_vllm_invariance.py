"""Under VLLM_BATCH_INVARIANT, nothing around a request changes a bit of its log-probabilities."""

import prompts
import pytest
import reference
from machine import GPUS
from vllm_settings import FULL, LONG

pytestmark = pytest.mark.skipif(not GPUS, reason="vLLM's invariant operations need a GPU")

MODELS = "llama", "deepseek"
CHUNKS = {"eager": {"max_num_batched_tokens": 512}, "graphs": FULL | {"max_num_batched_tokens": 48}}
INVARIANT = LONG | {"prompts": "repeated", "dtype": "bfloat16", "VLLM_BATCH_INVARIANT": "1"}
JOBS = {
    f"{model}-{name}": INVARIANT | {"model": model} | chunks
    for model in (MODELS if GPUS else ())
    for name, chunks in CHUNKS.items()
}


@pytest.mark.parametrize("model", MODELS)
def test_the_bits_are_the_same_alone_in_a_crowd_in_other_chunks_and_after_a_hit(
    model, runs, saved_model
):
    both = [runs(f"{model}-{name}") for name in CHUNKS]
    for run in both:
        assert run["workers"][0]["backends"] in (["QUIRE"], ["QUIRE_MLA"])
    assert reference.errors(saved_model(model), both[0]).mean() < 0.05
    for [prompt] in prompts.rounds("repeated")[:2]:
        answers = [x for run in both for x in run["requests"] if x["prompt"] == prompt]
        # In each engine: alone, after the hit, and in the crowd.
        assert [x["cached"] > 0 for x in answers] == [False, True, False] * 2
        assert [x["logprobs"] == answers[0]["logprobs"] for x in answers] == [True] * 6
