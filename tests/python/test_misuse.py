"""Uses that could only give wrong rows raise, and their harmless neighbours do not."""

import dataclasses
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quire
from quire import _native

CONFIG = quire.Config(query_heads=2, kv_heads=2, key_dim=8, dtype="float32", causal=True)
LIMITS = quire.Limits(max_sequences=1, max_tokens=1, max_query_len=1, max_kv_len=64)
ONE_PAGE = {"page_table": np.array([[0]]), "kv_lens": np.array([4])}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_output_over_an_input_is_refused(name):
    arrays = dict(zip("qkv", normal(3, 1, 20, 2, 8), strict=True))
    before = arrays[name].copy()
    with pytest.raises(ValueError, match=f"out shares memory with {name}"):
        quire.attention(**arrays, out=arrays[name])
    assert np.array_equal(arrays[name], before)


def test_overlap_is_judged_by_the_element():
    rng, memory, k = np.random.default_rng(0), normal(12, 6, 24), normal(1, 5, 2, 8)

    def view():
        (token, head), first = rng.integers(1, 4, 2), rng.integers(0, [3, 3, 17])
        return memory[first[0] :: token, first[1] :: head, first[2] :][:4, :2, :8]

    verdicts = set()
    for _ in range(300):
        q, out = view(), view()
        verdicts.add(shared := np.shares_memory(q, out))
        if shared:
            with pytest.raises(ValueError, match="out shares memory with q"):
                quire.attention(q, k, k, out=out)
        else:
            assert np.array_equal(quire.attention(q, k, k, out=out), quire.attention(q, k, k))
    assert verdicts == {False, True}


def test_an_output_that_overlaps_itself_is_refused():
    q = normal(2, 3, 2, 8)
    out = np.lib.stride_tricks.as_strided(q.copy(), q.shape, (q.strides[1], *q.strides[1:]))
    with pytest.raises(ValueError, match="out has stride 16"):
        quire.attention(q, q, q, out=out)


def test_one_pool_is_both_caches_only_for_the_same_new_tokens():
    pool, (q, k, v) = np.zeros((1, 16, 2, 8), np.float32), normal(3, 4, 2, 8)
    with pytest.raises(ValueError, match="k shares memory with v"):
        quire.attention(q, pool, pool, **ONE_PAGE, new_k=k, new_v=v)
    with pytest.raises(ValueError, match="k_cache shares memory with v_cache"):
        quire.write_kv(k, v, pool, pool, np.arange(4))
    with pytest.raises(ValueError, match="k_cache shares memory with k"):
        quire.write_kv(pool[0, :4], v, pool, pool.copy(), np.arange(1, 5))
    assert not pool.any()
    out = quire.attention(q, pool, pool, **ONE_PAGE, new_k=k, new_v=k)
    np.testing.assert_allclose(out, quire.attention(q, k[None], k[None]), atol=1e-6)


def test_a_merge_may_overwrite_a_part_but_not_a_shifted_one():
    (a, b), (lse_a, lse_b) = normal(2, 5, 2, 8), np.zeros((2, 4, 2), np.float32)
    with pytest.raises(ValueError, match="out shares memory with out_a"):
        quire.merge(a[:4], lse_a, b[:4], lse_b, out=a[1:])
    expected = (a + b)[:4] / 2
    quire.merge(a[:4], lse_a, b[:4], lse_b, out=a[:4], lse=lse_b)
    np.testing.assert_allclose(a[:4], expected, atol=1e-6)


def scheduled_plan(**batch):
    plan = quire.Plan(CONFIG, LIMITS)
    plan.schedule(**batch)
    return plan


def test_a_plan_can_be_handed_to_another_thread_but_not_taken_from_one():
    plan, q, k = scheduled_plan(**ONE_PAGE), normal(1, 2, 8), normal(1, 16, 2, 8)
    expected = plan.attend(q, k, k)
    with ThreadPoolExecutor(1) as other:
        assert np.array_equal(other.submit(plan.attend, q, k, k).result(), expected)
        other.submit(plan.schedule, **ONE_PAGE | {"kv_lens": np.array([9])}).result()
        with pytest.raises(RuntimeError, match="another thread has scheduled"):
            plan.attend(q, k, k)
    plan.schedule(**ONE_PAGE)
    assert np.array_equal(plan.attend(q, k, k), expected)


def endless_call():
    """A plan, and the arguments of an attend that would take it hours."""
    tokens, keys = 2**16, 2**26
    limits = quire.Limits(max_sequences=1, max_tokens=tokens, max_query_len=tokens, max_kv_len=1)
    plan = quire.Plan(dataclasses.replace(CONFIG, page_size=1024), limits)
    table = np.zeros((1, keys // 1024), np.int32)
    plan.schedule(page_table=table, kv_lens=np.array([keys]), num_tokens=tokens)
    return plan, (normal(tokens, 2, 8), *normal(2, 1, 1024, 2, 8))


def test_a_busy_plan_refuses_a_second_thread_and_ctrl_c_frees_it():
    plan, arrays = endless_call()
    refusals = []

    def intrude():
        while not refusals:
            time.sleep(0.01)
            try:
                plan.validate(1)
            except RuntimeError as error:
                refusals.append(str(error))
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=intrude, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        plan.attend(*arrays)
    assert "in use by another thread" in refusals[0]
    plan.schedule(page_table=np.array([[0]]), kv_lens=np.array([1]))
    np.testing.assert_allclose(plan.attend(arrays[0][:1], *arrays[1:]), arrays[2][0, :1], atol=1e-6)


def test_the_host_checks_a_batch_that_was_edited_after_scheduling():
    table, q, k = np.array([[0]]), normal(1, 2, 8), normal(1, 16, 2, 8)
    plan = scheduled_plan(page_table=table, kv_lens=np.array([4]))
    plan.attend(q, k, k)
    table[0, 0] = 10**8
    with pytest.raises(ValueError, match="page_table holds 100000000"):
        plan.attend(q, k, k)


@pytest.mark.parametrize("kind", ["array", "number"])
def test_a_name_that_the_extension_never_reads_is_an_error(kind):
    q, k = normal(1, 2, 8), normal(1, 16, 2, 8)
    arrays = {"q": q, "k": k, "v": k, "out": q.copy(), **ONE_PAGE}
    extra = ({"novelty": normal(2)}, {}) if kind == "array" else ({}, {"novelty": 1.0})
    with pytest.raises(ValueError, match="novelty is given"):
        _native.Attention(quire.Backend(), arrays | extra[0], extra[1])


def test_a_field_that_the_extension_never_reads_is_an_error():
    later = dataclasses.make_dataclass(
        "Later", [("novelty", int)], bases=(quire.Limits,), frozen=True
    )
    with pytest.raises(ValueError, match="novelty is given"):
        quire.Plan(CONFIG, later(novelty=1, **vars(LIMITS)))
