"""A bad length or page id loses no token and gives no plausible row.

The CPU raises at once. A GPU fills the sequence's rows with NaN, and its next call raises.
"""

import pytest
import torch
from plain_attention import assert_close, attend_each, integers, normal, offsets, paged_batch

import quire
from quire.compat import flash_attn, flash_attn_3

both = pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["fa2", "fa3"])


def harmless_call(device):
    """Through a Plan, which must share its backend with the other ways in."""
    config = quire.Config(query_heads=1, kv_heads=1, key_dim=64, dtype="bfloat16", causal=True)
    limits = quire.Limits(max_sequences=1, max_tokens=1, max_query_len=1, max_kv_len=1)
    plan, pool = quire.Plan(config, limits, device), normal(1, 16, 1, 64, device=device)
    plan.schedule(page_table=integers([[0]], device), kv_lens=integers([1], device))
    plan.attend(pool[0, :1], pool, pool)


def assert_refused(device, call, bad_rows):
    """Returns the output, if the device gives one."""
    if device == "cpu":
        with pytest.raises(ValueError):
            call()
        return None
    out = call()
    torch.cuda.synchronize()
    with pytest.raises(ValueError):
        harmless_call(device)
    harmless_call(device)
    assert out[bad_rows].isnan().all()
    return out


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("kv_lens", 1, 999), ("kv_lens", 1, -1), ("page_table", (1, 0), 999)],
)
def test_a_bad_sequence_appends_nothing_and_spoils_no_other(device, name, index, value):
    batch = paged_batch(device=device)
    layout, before = batch.layout(), batch.k_cache.clone()
    layout[name][index] = value
    # The good sequences append what they hold already.
    k, v = (
        torch.cat([x[len(x) - count :] for x, count in zip(part, batch.q_lens, strict=True)])
        for part in (batch.keys, batch.values)
    )
    k[1:6] = 7
    out = assert_refused(
        device, lambda: quire.attention(*batch.tensors, **layout, new_k=k, new_v=v), slice(1, 6)
    )
    torch.testing.assert_close(batch.k_cache, before, atol=0, rtol=0, equal_nan=True)
    if out is not None:
        good = [0, *range(6, 46)]
        assert_close(out[good], batch.expected()[0][good])


def test_descending_offsets_spoil_the_whole_batch(device):
    batch = paged_batch(device=device)
    layout = batch.layout() | {"q_offsets": integers([0, 1, 6, 6, 0], device)}
    assert_refused(device, lambda: quire.attention(*batch.tensors, **layout), slice(None))


@both
@pytest.mark.parametrize("queries", [2, 1], ids=["fused", "separate"])
@pytest.mark.parametrize(("length", "row"), [(16, 0), (15, 0), (-9, 0), (3, -1), (3, 2)])
def test_a_drop_in_append_without_room_changes_nothing(device, module, queries, length, row):
    q, (k, v) = normal(1, queries, 2, 64, device=device), normal(2, 1, 2, 2, 64, device=device)
    caches = normal(2, 2, 16, 2, 64, device=device)
    before = caches.clone()
    where = {
        "cache_seqlens": integers([length], device),
        "cache_batch_idx": integers([row], device),
    }
    assert_refused(device, lambda: module.flash_attn_with_kvcache(q, *caches, k, v, **where), 0)
    assert torch.equal(caches, before)


@both
def test_a_position_beyond_the_rotary_tables_is_refused(device, module):
    q, k, v = normal(3, 1, 1, 2, 64, device=device)
    caches, (cos, sin) = normal(2, 1, 16, 2, 64, device=device), normal(2, 8, 32, device=device)
    before = caches.clone()
    options = {"rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": 8}
    assert_refused(device, lambda: module.flash_attn_with_kvcache(q, *caches, k, v, **options), 0)
    assert torch.equal(caches, before)


@pytest.mark.parametrize("chunk", [0, 4])
def test_a_low_max_seqlen_q_is_refused(device, chunk):
    tensors, bounds = normal(3, 40, 2, 64, device=device), offsets([40], device)

    def call():
        return flash_attn_3.flash_attn_varlen_func(
            *tensors, bounds, bounds, 8, 40, causal=True, attention_chunk=chunk
        )

    assert_refused(device, call, slice(None))


@both
def test_a_low_max_seqlen_k_loses_no_key(device, module):
    q, (k, v) = normal(4, 2, 64, device=device), normal(2, 3000, 2, 64, device=device)
    out = module.flash_attn_varlen_func(
        q, k, v, offsets([4], device), offsets([3000], device), 4, 9
    )
    assert_close(out, attend_each([q], [k], [v])[0])


def test_a_plan_appends_and_attends_beyond_max_kv_len(device):
    batch = paged_batch([1], [100], device=device)
    config = quire.Config(query_heads=8, kv_heads=2, key_dim=64, dtype="bfloat16", causal=True)
    limits = quire.Limits(max_sequences=1, max_tokens=1, max_query_len=1, max_kv_len=64)
    plan = quire.Plan(config, limits, device)
    plan.schedule(**batch.layout(), num_tokens=1)
    batch.k_cache[batch.table[0, 6], 3] = torch.nan
    out = plan.attend(*batch.tensors, new_k=batch.keys[0][-1:], new_v=batch.values[0][-1:])
    assert_close(out, batch.expected()[0])


def test_a_sequence_reads_what_another_appends(device):
    q, (k, v) = normal(8, 8, 128, device=device), normal(2, 8, 2, 128, device=device)
    caches = normal(2, 1, 16, 2, 128, device=device)
    layout = {"page_table": integers([[0]] * 8, device), "kv_lens": integers(range(9, 17), device)}
    out = quire.attention(q, *caches, **layout, new_k=k, new_v=v)
    assert torch.equal(caches[:, 0, 8:], torch.stack([k, v]))
    keys, values = ([part[0, :length] for length in range(9, 17)] for part in caches)
    assert_close(out, attend_each(q.split(1), keys, values)[0])
