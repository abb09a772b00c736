import math

import pytest
import torch
from plain_attention import assert_close, attend_each, integers, normal

from quire.compat.flash_mla import (
    FlashMLASchedMeta,
    dense_decode_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)


def problem(device, queries):
    q, cache = normal(3, queries, 16, 576, device=device), normal(4, 64, 1, 576, device=device)
    cache[1, 6:] = math.nan
    table, lengths = integers([[3, 1], [-1, -1], [0, -1]], device), integers([70, 0, 64], device)
    return q, cache, table, lengths, [torch.cat([cache[3], cache[1, :6]]), cache[0, :0], cache[0]]


def check(out, lse, q, keys, **options):
    expected = attend_each(q, keys, [x[..., :512] for x in keys], **options)
    assert_close(out.flatten(0, 1), expected[0])
    assert_close(lse.transpose(1, 2).flatten(0, 1), expected[1].nan_to_num(neginf=math.inf))


@pytest.mark.parametrize("queries", [1, 2])
def test_dense_decode_fwd_returns_its_four_values(device, queries):
    q, cache, table, lengths, keys = problem(device, queries)
    arguments = q, cache, 512, lengths, table, 0.07, True
    out, lse, schedule, splits = dense_decode_fwd(*arguments, None, None)
    check(out, lse, q, keys, scale=0.07, causal=True)
    assert (schedule.dtype, splits.dtype, splits.shape) == (torch.int32, torch.int32, (4,))
    assert torch.equal(dense_decode_fwd(*arguments, schedule, splits)[0], out)


def test_both_forms_of_the_metadata(device):
    q, cache, table, lengths, keys = problem(device, 2)
    new = get_mla_metadata()
    old = get_mla_metadata(lengths, num_heads_per_head_k=32, num_heads_k=1)
    assert isinstance(new[0], FlashMLASchedMeta) and new[1] is None
    assert new[0].tile_scheduler_metadata is None and new[0].num_splits is None
    assert all(isinstance(part, torch.Tensor) for part in old)
    for metadata in (new, old):
        check(*flash_mla_with_kvcache(q, cache, table, lengths, 512, *metadata), q, keys)


def test_dense_decode_writes_into_out(device):
    q, cache, table, lengths, keys = problem(device, 2)
    out = torch.empty_like(q[..., :512])
    result = flash_mla_with_kvcache(q, cache, table, lengths, 512, *get_mla_metadata(), out=out)
    assert result[0] is out
    check(*result, q, keys)


@pytest.mark.parametrize("name", ["attn_sink", "is_fp8_kvcache", "extra_topk_length"])
def test_sparse_arguments_need_indices(name):
    with pytest.raises(ValueError, match=f"{name} is given, but needs"):
        flash_mla_with_kvcache(*problem("cpu", 1)[:4], 512, *get_mla_metadata(), **{name: True})
