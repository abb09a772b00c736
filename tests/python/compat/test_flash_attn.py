"""FlashAttention-2's functions, and the part of FlashAttention-3's kvcache call that they share."""

import inspect
import math

import pytest
import torch
from plain_attention import assert_close, attend_each, integers, normal, offsets, paged_batch

from quire.compat import flash_attn, flash_attn_3

both = pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["fa2", "fa3"])
# Every other optional argument defaults to None.
DEFAULTS = {
    **dict.fromkeys(["causal", "deterministic", "return_attn_probs", "return_softmax_lse"], False),
    **dict.fromkeys(["dropout_p", "softcap", "attention_chunk", "sm_margin"], 0),
    "window_size": (-1, -1),
    "rotary_interleaved": True,
}


def test_the_originals_argument_order_and_defaults():
    options = (
        "softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    )
    varlen = "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    options_3 = (
        "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
        "num_splits pack_gqa deterministic sm_margin return_attn_probs"
    )
    lengths = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
    for function, names in {
        flash_attn.flash_attn_func: f"q k v dropout_p {options}",
        flash_attn.flash_attn_varlen_func: f"{varlen} dropout_p {options} block_table",
        flash_attn.flash_attn_with_kvcache: f"q k_cache v_cache k v {lengths} block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse",
        flash_attn_3.flash_attn_func: f"q k v {options_3}",
        flash_attn_3.flash_attn_qkvpacked_func: "qkv softmax_scale causal q_descale k_descale "
        "v_descale window_size attention_chunk softcap deterministic num_heads_q sm_margin "
        "return_attn_probs",
        flash_attn_3.flash_attn_varlen_func: f"{varlen} seqused_q seqused_k {options_3}",
        flash_attn_3.flash_attn_with_kvcache: f"q k_cache v_cache k v qv {lengths} page_table "
        "cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale "
        "softmax_scale causal window_size attention_chunk softcap rotary_interleaved "
        "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    }.items():
        parameters = inspect.signature(function).parameters
        assert list(parameters) == names.split()
        defaults = DEFAULTS | {"num_splits": 0 if "k_cache" in parameters else 1}
        for name, parameter in parameters.items():
            assert parameter.default in (parameter.empty, defaults.get(name)), name


@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (192, 128), (59, 59)])
def test_func(device, key_dim, value_dim):
    q, k = normal(2, 33, 4, key_dim, device=device), normal(2, 50, 2, key_dim, device=device)
    v, slopes = normal(2, 50, 2, value_dim, device=device), torch.rand(4, device=device)
    out, lse, probabilities = flash_attn.flash_attn_func(
        q, k, v, 0.0, None, True, (20, -1), 5.0, slopes, False, True
    )
    expected = attend_each(q, k, v, causal=True, window=(20, 0), soft_cap=5.0, slopes=slopes)
    assert lse.is_contiguous() and probabilities.numel() == 0
    assert_close(out.flatten(0, 1), expected[0])
    assert_close(lse.transpose(1, 2).flatten(0, 1), expected[1])


@pytest.mark.parametrize(("module", "empty"), [(flash_attn, math.inf), (flash_attn_3, -math.inf)])
def test_the_lse_of_a_row_that_sees_nothing(device, module, empty):
    q, k = normal(1, 5, 1, 64, device=device), normal(1, 2, 1, 64, device=device)
    out, lse = module.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)[:2]
    assert not out[0, :3].any() and lse[0, 0, :3].tolist() == [empty] * 3
    assert lse[0, 0, 3:].isfinite().all()
    lse = module.flash_attn_func(q, k[:, :0], k[:, :0], return_attn_probs=True)[1]
    assert (lse == math.inf).all()


@pytest.mark.parametrize("paged", [False, True])
def test_varlen(device, paged):
    batch = paged_batch(device=device)
    k, v = batch.tensors[1:] if paged else (torch.cat(batch.keys), torch.cat(batch.values))
    bounds = offsets(batch.q_lens, device), offsets(map(len, batch.keys), device)
    table = batch.table if paged else None
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        batch.q, k, v, *bounds, 40, torch.tensor(70), return_attn_probs=True, block_table=table
    )
    assert_close(out, batch.expected()[0])
    assert_close(lse.T, batch.expected()[1])


def test_packed_forms():
    qkv = normal(2, 9, 3, 2, 64)
    flat, bounds = qkv.flatten(0, 1), offsets([9, 9])
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, causal=True),
        flash_attn_3.flash_attn_qkvpacked_func(qkv, causal=True),
        flash_attn_3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=2),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], 0.0, None, True),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, bounds, 9, causal=True),
        flash_attn.flash_attn_varlen_kvpacked_func(
            flat[:, 0], flat[:, 1:], bounds, bounds, 9, 9, causal=True
        ),
    ):
        assert_close(out.view(18, 2, 64), attend_each(*qkv.unbind(2), causal=True)[0])


def rotate(x, angles, interleaved):
    """[tokens, heads, dim], turned as complex numbers by `angles` [tokens, pairs]."""
    pairs = angles.shape[1]
    real = torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    y = x.cpu().float()
    turned = torch.complex(y[..., real], y[..., imaginary]) * torch.exp(1j * angles[:, None])
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y.to(x)


@both
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
@pytest.mark.parametrize(
    ("new", "causal", "interleaved"), [(3, True, True), (3, False, False), (5, True, False)]
)
def test_kvcache_rotates_and_appends_in_place(device, module, paged, new, causal, interleaved):
    lengths, rows, starts = [14, 27], [2, 0], [0, 4]
    q, (k, v) = normal(2, 3, 4, 64, device=device), normal(2, 2, new, 2, 64, device=device)
    caches = normal(2, 3, 32, 2, 64, device=device)
    angles = torch.rand(32, 16) * 6
    expected, queries = caches.clone(), []
    for i, (length, row) in enumerate(zip(lengths, rows, strict=True)):
        positions = slice(length, length + new)
        expected[0, row, positions] = rotate(k[i], angles[positions], interleaved)
        expected[1, row, positions] = v[i]
        queries.append(rotate(q[i], angles[length : length + (3 if causal else 1)], interleaved))

    cache_seqlens = integers(lengths, device)
    where = {"cache_batch_idx": integers(rows, device)}
    if paged:
        name = "block_table" if module is flash_attn else "page_table"
        where = {name: integers([[4, 5], [0, 1]], device)}
    out, lse = module.flash_attn_with_kvcache(
        q,
        *(caches.view(2, 6, 16, 2, 64) if paged else caches),
        k,
        v,
        rotary_cos=angles.cos().to(device),
        rotary_sin=angles.sin().to(device),
        cache_seqlens=cache_seqlens,
        cache_leftpad=integers(starts, device),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **where,
    )[:2]
    assert cache_seqlens.tolist() == lengths and lse.shape == (2, 4, 3)
    assert_close(caches, expected)
    keys, values = (
        [part[rows[i], starts[i] : lengths[i] + new] for i in range(2)] for part in expected
    )
    assert_close(out.flatten(0, 1), attend_each(queries, keys, values, causal=causal)[0])


@both
@pytest.mark.parametrize("length", [None, 7])
def test_kvcache_with_one_length_for_all(device, module, length):
    q, (k, v) = normal(2, 1, 4, 64, device=device), normal(2, 2, 20, 2, 64, device=device)
    out = module.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=1)
    assert_close(out[:, 0], attend_each(q, k[:, :length], v[:, :length])[0])


@both
def test_kvcache_takes_strided_index_tensors(device, module):
    q, (k, v) = normal(2, 1, 4, 64, device=device), normal(2, 2, 20, 2, 64, device=device)
    lengths, rows = integers([[7, 1], [7, 0]], device).T
    out = module.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, cache_batch_idx=rows)
    assert_close(out[:, 0], attend_each(q, k.flip(0)[:, :7], v.flip(0)[:, :7])[0])


def test_refusals_use_the_originals_names():
    q = normal(1, 1, 2, 64)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_func(q, q, q, 0.1)
    with pytest.raises(NotImplementedError, match="v requires a gradient"):
        flash_attn.flash_attn_func(q, q, q.clone().requires_grad_())
    with pytest.raises(ValueError, match="cache_seqlens's dtype is float32"):
        flash_attn.flash_attn_with_kvcache(q, q, q, cache_seqlens=torch.ones(1))
    with pytest.raises(ValueError, match="v_cache's dtype is float16"):
        flash_attn.flash_attn_with_kvcache(q, q, q.half())
    with pytest.raises(ValueError, match="num_heads_q is None"):
        flash_attn_3.flash_attn_qkvpacked_func(q)
    with pytest.raises(ValueError, match="cache_seqlens is None"):
        flash_attn.flash_attn_with_kvcache(q, q, q, q, q)


@both
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_expanded_tensors(device, module, axis):
    q, k, v = (
        x.narrow(axis, 0, 1).expand(3, 9, 2, 64) for x in normal(3, 3, 9, 2, 64, device=device)
    )
    expected = attend_each(q, k, v, causal=True)[0]
    assert_close(module.flash_attn_func(q, k, v, causal=True).flatten(0, 1), expected)
    caches = normal(2, 3, 16, 2, 64, device=device)
    out = module.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, causal=True)
    assert_close(out.flatten(0, 1), expected)


@both
@pytest.mark.parametrize("new", [0, 2, 3], ids=["none", "fused", "separate"])
def test_kvcache_with_a_head_dim_that_is_no_multiple_of_8(device, module, new):
    q, caches = normal(2, 2, 4, 59, device=device), normal(2, 2, 16, 2, 59, device=device)
    added, expected = normal(2, 2, new, 2, 59, device=device), caches.clone()
    expected[:, :, 9 : 9 + new] = added
    out = module.flash_attn_with_kvcache(q, *caches, *(added if new else ()), cache_seqlens=9)
    assert torch.equal(caches, expected)
    assert_close(out.flatten(0, 1), attend_each(q, *expected[:, :, : 9 + new])[0])
