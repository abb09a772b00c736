"""What FlashAttention-3's functions have beyond FlashAttention-2's."""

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

from quire.compat.flash_attn_3 import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)


def attend_in_chunks(queries, keys, values, chunk, causal):
    """Each query alone, over the keys of its chunk."""
    rows = []
    for q, k, v in zip(queries, keys, values, strict=True):
        for index, position in enumerate(range(len(k) - len(q), len(k))):
            start = position // chunk * chunk
            seen = slice(max(start, 0), max(position + 1 if causal else start + chunk, 0))
            rows.append(attend(q[index : index + 1], k[seen], v[seen]))
    return [torch.cat(parts) for parts in zip(*rows, strict=True)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [11, 45])
def test_attention_chunk_on_dense_batches(device, causal, keys):
    q, (k, v) = normal(2, 18, 4, 64, device=device), normal(2, 2, keys, 2, 64, device=device)
    out, lse = flash_attn_func(q, k, v, causal=causal, attention_chunk=8, return_attn_probs=True)
    expected = attend_in_chunks(q, k, v, 8, causal)
    assert_close(out.flatten(0, 1), expected[0])
    assert_close(lse.transpose(1, 2).flatten(0, 1), expected[1])


def test_attention_chunk_on_pages_with_left_padding(device):
    batch, padding = paged_batch(device=device), [3, 0, 1, 9]
    layout = batch.layout()
    out = flash_attn_with_kvcache(
        *batch.tensors,
        cache_seqlens=layout["kv_lens"],
        cache_leftpad=integers(padding, device),
        page_table=batch.table,
        cu_seqlens_q=layout["q_offsets"],
        max_seqlen_q=40,
        causal=True,
        attention_chunk=12,
        scheduler_metadata=get_scheduler_metadata(4, 40, 70, 8, 2, 64, layout["kv_lens"]),
    )
    keys, values = ([x[i][padding[i] :] for i in range(4)] for x in (batch.keys, batch.values))
    assert_close(out, attend_in_chunks(batch.q.split(batch.q_lens), keys, values, 12, True)[0])


@pytest.mark.parametrize("chunk", [0, 4])
def test_seqused(device, chunk):
    q, k, v = normal(3, 24, 2, 64, device=device)
    bounds, used_q, used_k = offsets([10, 14], device), [4, 14], [7, 12]
    used = integers(used_q, device), integers(used_k, device)
    out = flash_attn_varlen_func(
        q, k, v, bounds, bounds, 14, 14, *used, causal=True, attention_chunk=chunk
    )
    parts = [q[:4], q[10:]], [k[:7], k[10:22]], [v[:7], v[10:22]]
    assert_close(torch.cat([out[:4], out[10:]]), attend_in_chunks(*parts, chunk or 99, True)[0])


def test_fp8_inputs_with_descales_for_each_sequence_and_head(device):
    q, k, v = (normal(2, 20, heads, 64, device=device) for heads in (4, 2, 2))
    q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
    descales = torch.rand(3, 2, 2, device=device) + 0.5
    real = [
        x.float() * scale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, scale in zip((q, k, v), descales, strict=True)
    ]
    bounds = offsets([20, 20], device)
    flat = (x.flatten(0, 1) for x in (q, k, v))
    for out in (
        flash_attn_func(q, k, v, None, False, None, *descales).flatten(0, 1),
        flash_attn_varlen_func(
            *flat, bounds, bounds, 20, 20, None, None, None, False, None, *descales
        ),
    ):
        assert out.dtype == torch.bfloat16
        assert_close(out, attend_each(*real)[0])
    with pytest.raises(ValueError, match="k_descale has shape"):
        flash_attn_func(q, k, v, k_descale=descales)


@pytest.mark.parametrize(("value_dim", "one_tensor"), [(512, True), (512, False), (256, False)])
def test_qv(device, value_dim, one_tensor):
    cache = normal(2, 64, 1, value_dim + 64, device=device)
    query, new = (normal(2, 2, heads, value_dim + 64, device=device) for heads in (16, 1))
    (qv, q), (v, k), caches = (x.split([value_dim, 64], -1) for x in (query, new, cache))
    v_cache, k_cache = caches if one_tensor else (x.contiguous() for x in caches)
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, cache_seqlens=30, causal=True)
    keys = torch.cat([v_cache, k_cache], -1)[:, :32]
    assert torch.equal(keys[:, 30:], new)
    assert_close(out.flatten(0, 1), attend_each(query, keys, v_cache[:, :32], causal=True)[0])


def test_a_ragged_append_skips_padding_and_rotates_from_rotary_seqlens(device):
    q, (k, v) = normal(3, 2, 64, device=device), normal(2, 6, 2, 64, device=device)
    caches = normal(2, 2, 16, 2, 64, device=device)
    expected = caches.clone()
    # Half a turn from position 10 on, which only the second sequence reaches.
    cos = torch.where(torch.arange(20) < 10, 1.0, -1.0)[:, None].expand(20, 32).to(device)
    expected[:, 0, 12:13] = torch.stack([k[:1], v[:1]])
    expected[:, 1, 3:7] = torch.stack([-k[1:5], v[1:5]])
    out, lse, *_ = flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        rotary_cos=cos,
        rotary_sin=torch.zeros_like(cos),
        rotary_seqlens=integers([0, 10], device),
        cache_seqlens=integers([12, 3], device),
        cu_seqlens_q=offsets([1, 2], device),
        cu_seqlens_k_new=offsets([1, 4], device),
        max_seqlen_q=2,
        return_softmax_lse=True,
    )
    assert torch.equal(caches, expected) and lse.shape == (2, 3)
    keys, values = ([part[0, :13], part[1, :7]] for part in expected)
    assert_close(out, attend_each([q[:1], -q[1:]], keys, values)[0])


def test_descales_leave_16_bit_tensors_alone(device):
    q, k, v = normal(3, 1, 9, 2, 64, device=device)
    descales = dict.fromkeys(
        ["q_descale", "k_descale", "v_descale"], torch.full((1, 2), 0.5).to(device)
    )
    for function in flash_attn_func, flash_attn_with_kvcache:
        assert_close(function(q, k, v, **descales)[0], attend_each(q, k, v)[0])


def test_16_bit_tokens_enter_an_fp8_cache_in_its_units(device):
    q, k, v = normal(3, 1, 9, 2, 64, device=device).to(torch.float8_e4m3fn).bfloat16()
    caches = torch.zeros(2, 1, 16, 2, 64, device=device).to(torch.float8_e4m3fn)
    descales = dict.fromkeys(
        ["q_descale", "k_descale", "v_descale"], torch.full((1, 2), 0.5).to(device)
    )
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **descales)
    assert torch.equal(caches[0, :, :9].bfloat16(), 2 * k)
    assert_close(out[0], attend_each(q, k, v)[0])
