import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain_attention import (
    assert_close,
    attend,
    attend_each,
    integers,
    normal,
    offsets,
    paged_batch,
)

import quire


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window": (7, 0), "scale": 0.2},
        {"window": (3, 2)},
        {"causal": True, "soft_cap": 2.0},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_a_mixed_batch(device, dtype, options):
    batch = paged_batch(device=device, dtype=dtype)
    calls = quire.call_count()
    out, lse = quire.attention(*batch.tensors, **batch.layout(), **options, return_lse=True)
    expected_out, expected_lse = batch.expected(**options)
    assert (out.dtype, lse.dtype, quire.call_count()) == (dtype, torch.float32, calls + 1)
    assert_close(out, expected_out)
    assert_close(lse, expected_lse)


def test_sinks_and_slopes(device):
    batch = paged_batch(device=device)
    sinks, slopes = torch.linspace(0, 6, 8, device=device), torch.rand(8, device=device)
    out = quire.attention(*batch.tensors, **batch.layout(), sinks=sinks, alibi_slopes=slopes)
    assert_close(out, batch.expected(sinks=sinks, slopes=slopes)[0])


def as_csr(batch, layout):
    used = batch.table < 2**30
    layout["kv_offsets"] = offsets(used.sum(1).tolist(), batch.q.device)
    layout["page_table"] = batch.table[used]


def as_int64(batch, layout):
    layout.update({name: array.long() for name, array in layout.items()})


def as_rows_of_slots(batch, layout):
    slots = batch.table.long()[..., None] * 16 + torch.arange(16, device=batch.q.device)
    layout["page_table"] = slots.flatten(1).flip(0)
    layout.update(table_rows=integers([3, 2, 1, 0], batch.q.device), table_holds_slots=True)


def as_lengths_before_the_step(batch, layout):
    layout.update(kv_lens=layout["kv_lens"] - 2, kv_len_offset=2)


@pytest.mark.parametrize(
    "restate", [as_csr, as_int64, as_rows_of_slots, as_lengths_before_the_step]
)
def test_other_ways_to_state_the_pages(device, restate):
    batch = paged_batch(device=device)
    layout = batch.layout()
    restate(batch, layout)
    out = quire.attention(*batch.tensors, **layout, causal=True, validate=True)
    assert_close(out, batch.expected(causal=True)[0])


def test_ragged_keys(device):
    batch = paged_batch(device=device)
    out = quire.attention(
        batch.q,
        torch.cat(batch.keys),
        torch.cat(batch.values),
        q_offsets=offsets(batch.q_lens, device),
        kv_offsets=offsets(map(len, batch.keys), device),
    )
    assert_close(out, batch.expected()[0])


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("queries", [1, 19])
def test_dense_batches(device, heads_first, queries):
    q, k, v = normal(3, queries, 4, 64, device=device), *normal(2, 3, 37, 2, 64, device=device)
    if heads_first:
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    out = quire.attention(q, k, v, causal=True)
    assert_close(out.flatten(0, 1), attend_each(q, k, v, causal=True)[0])

    starts, lengths = [0, 5, 2], [37, 30, 22]
    out = quire.attention(
        q, k, v, kv_starts=integers(starts, device), kv_lens=integers(lengths, device)
    )
    keys, values = ([x[i, starts[i] : lengths[i]] for i in range(3)] for x in (k, v))
    assert_close(out.flatten(0, 1), attend_each(q, keys, values)[0])


def test_slices_in_and_out(device):
    fused = normal(5, 12, 64, device=device)
    q, k, v = fused.split([8, 2, 2], dim=1)
    wide = torch.full((5, 8, 128), 7.0, dtype=q.dtype, device=device)
    lse = torch.empty(8, 5, device=device).T
    bounds = integers([0, 5], device)
    out = quire.attention(q, k, v, q_offsets=bounds, kv_offsets=bounds, out=wide[..., :64], lse=lse)
    assert out.data_ptr() == wide.data_ptr()
    assert (wide[..., 64:] == 7).all()
    for actual, expected in zip((out, lse), attend(q, k, v), strict=True):
        assert_close(actual, expected)


def test_absorbed_mla_with_a_split_query_and_an_append(device):
    cache = normal(3, 64, 576, device=device)
    q, new = normal(2, 16, 576, device=device), normal(2, 1, 576, device=device)
    out = quire.attention(
        q[..., :512],
        cache,
        q_rope=q[..., 512:],
        new_k=new[..., :512],
        new_k_rope=new[..., 512:],
        page_table=integers([[2, 0]], device),
        kv_lens=integers([70], device),
        causal=True,
        scale=0.1,
    )
    assert torch.equal(cache[0, 4:6], new[:, 0])
    keys = torch.cat([cache[2], cache[0, :6]])[:, None]
    assert_close(out, attend(q, keys, keys[..., :512], causal=True, scale=0.1)[0])


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.uint8], ids=str)
def test_writes_an_fp8_cache_and_reads_it(device, storage):
    q, (k, v) = normal(1, 2, 64, device=device), normal(2, 4, 2, 64, device=device)
    v[0, 0, 0] = 1000
    pools = torch.zeros(2, 2, 16, 2, 64, dtype=torch.uint8, device=device).view(storage)
    scales = {
        "k_scale": torch.tensor(0.25, device=device),
        "v_scale": torch.tensor([0.5, 2.0], device=device),
    }
    quire.write_kv(k, v, *pools, integers([16, -1, 17, 18], device), **scales)
    stored = pools.view(torch.float8_e4m3fn).float()
    assert stored[1, 1, 0, 0, 0] == 448
    assert not stored[:, 0].any() and not stored[:, 1, 3:].any()
    assert torch.equal(stored[0, 1, :3], (k[[0, 2, 3]] * 4).to(torch.float8_e4m3fn).float())

    layout = {"page_table": integers([[1]], device), "kv_lens": integers([3], device)}
    out = quire.attention(q, *pools, **layout, **scales)
    expected = attend(q, stored[0, 1, :3] * 0.25, stored[1, 1, :3] * scales["v_scale"][:, None])
    assert_close(out, expected[0])


@pytest.mark.parametrize("dim", [576, 512, 320])
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_writes_and_copies_whole_latent_rows(device, storage, dim):
    k = normal(16, 1, dim, device=device)
    cache = torch.zeros(3, 16, dim, device=device).to(storage)
    quire.write_kv(k, None, cache, None, torch.arange(32, 48, device=device))
    quire.copy_pages(cache, None, integers([2], device), integers([0], device))
    page = k[:, 0].to(storage).float()
    assert torch.equal(cache.float(), torch.stack([page, torch.zeros_like(page), page]))


def test_a_tree_mask_hides_a_sibling(device):
    q, (k, v) = normal(1, 3, 2, 64, device=device), normal(2, 1, 9, 2, 64, device=device)
    mask = torch.tensor([0b001, 0b011, 0b101], device=device)
    out = quire.attention(q, k, v, causal=True, tree_mask=mask)
    seen = [0, 1, 2, 3, 4, 5, 6, 8]
    assert_close(out[0, 2:], attend(q[0, 2:], k[0, seen], v[0, seen])[0])


def test_shards_merge_into_the_whole(device):
    q, (k, v) = normal(3, 4, 64, device=device), normal(2, 21, 2, 64, device=device)
    parts = []
    for rank in range(2):
        parts += quire.attention(
            q,
            k[rank::2],
            v[rank::2],
            kv_offsets=integers([0, 11 - rank], device),
            causal=True,
            shard=quire.Shard(rank, 2),
            total_lens=integers([21], device),
            return_lse=True,
        )
    for actual, expected in zip(quire.merge(*parts), attend(q, k, v, causal=True), strict=True):
        assert_close(actual, expected)


def test_rows_and_batches_with_nothing_in_them(device):
    q, none = normal(2, 3, 2, 64, device=device), normal(2, 0, 2, 64, device=device)
    out, lse = quire.attention(q, none, none, return_lse=True, empty_lse=math.inf)
    assert not out.any() and (lse == math.inf).all()
    assert quire.attention(none, q, q).shape == (2, 0, 2, 64)
    assert quire.attention(q[:0], q[:0], q[:0]).shape == (0, 3, 2, 64)


@pytest.mark.parametrize("backend", [quire.Backend("reference"), quire.Backend("cpu", 1, 3)])
def test_a_chosen_backend_in_float32(backend):
    batch = paged_batch(dtype=torch.float32)
    assert_close(
        quire.attention(*batch.tensors, **batch.layout(), backend=backend), batch.expected()[0]
    )


def test_threads_with_equal_shapes_do_not_share_a_plan():
    batches = [paged_batch() for _ in range(4)]

    def repeat(batch):
        return [quire.attention(*batch.tensors, **batch.layout()) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for batch, outputs in zip(batches, pool.map(repeat, batches), strict=True):
            assert_close(outputs[0], batch.expected()[0])
            assert all(torch.equal(out, outputs[0]) for out in outputs)
