"""The forward functions of FlashAttention-2's `flash_attn` package.

An LSE is float32 with heads before tokens, and is plus infinity for a row that sees no key.
`deterministic` concerns only the backward pass. With return_attn_probs the third result is empty,
as it is in the original without dropout.
"""

import math
from typing import Any

from torch import Tensor

from quire.compat import _kvcache
from quire.compat._attend import KVCACHE_NAMES, attend, readable, scoring, varlen_layout

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_TABLE_NAME = {"page_table": "block_table"}
_KVCACHE_NAMES = KVCACHE_NAMES | _TABLE_NAME


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, tokens, heads, dim] tensors. v may have another dim than q and k."""
    options = scoring(q, softmax_scale, causal, window_size, softcap)
    return _forward(q, k, v, dropout_p, return_attn_probs, alibi_slopes=alibi_slopes, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed [tokens, heads, dim] tensors. With block_table, k and v are pages."""
    options = scoring(q, softmax_scale, causal, window_size, softcap)
    options.update(varlen_layout(cu_seqlens_q, max_seqlen_q, max_seqlen_k))
    if block_table is None:
        options["kv_offsets"] = cu_seqlens_k
    else:
        options.update(page_table=block_table, kv_lens=cu_seqlens_k.diff())
    return _forward(q, k, v, dropout_p, return_attn_probs, alibi_slopes=alibi_slopes, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v in place at cache_seqlens, which it leaves unchanged, and attends.

    The caches are [batch, tokens, heads, dim], or pages of any size with block_table. num_splits=1
    makes a sequence's result independent of its batch; otherwise Quire chooses the splits. As in
    the original, a head dim that is no multiple of 8 costs a copy of the caches.
    """
    options = scoring(q, softmax_scale, causal, window_size, softcap)
    options.update(
        kv_lens=cache_seqlens,
        page_table=block_table,
        table_rows=cache_batch_idx,
        kv_starts=cache_leftpad,
        alibi_slopes=alibi_slopes,
        batch_invariant=num_splits == 1,
        empty_lse=math.inf,
    )
    masked = options["window"] != (-1, -1)
    rotary = _kvcache.rotary(rotary_cos, rotary_sin, rotary_interleaved, masked)
    q = _kvcache.prepare(q, (k_cache, v_cache), (k, v), rotary, options)
    out, lse = attend(q, k_cache, v_cache, _KVCACHE_NAMES, return_softmax_lse, **options)
    return (out, lse) if return_softmax_lse else out


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """flash_attn_func on [batch, tokens, 3, heads, dim]."""
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """flash_attn_func with k and v as [batch, tokens, 2, heads, dim]."""
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """flash_attn_varlen_func on [tokens, 3, heads, dim]."""
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """flash_attn_varlen_func with k and v as [tokens, 2, heads, dim]."""
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *args, **kwargs)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, return_lse: bool, **options: Any
) -> Any:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but Quire has no dropout; pass 0")
    k, v = readable(k), readable(v)
    out, lse = attend(q, k, v, _TABLE_NAME, return_lse, empty_lse=math.inf, **options)
    return (out, lse, q.new_empty(0)) if return_lse else out
