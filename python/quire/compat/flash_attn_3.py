"""The forward functions of FlashAttention-3's `flash_attn_interface` module.

An LSE is float32 with heads before tokens. It is minus infinity for a row that sees no key, or plus
infinity if k is empty. FP8 inputs give a bfloat16 output, and are multiplied in bfloat16. As in the
original, a descale applies only to an FP8 tensor.
pack_gqa, sm_margin, scheduler_metadata and num_splits tune the original's kernels, and
`deterministic` its backward pass; Quire schedules by itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from quire._arrays import is_tracing
from quire.compat import _chunks, _kvcache
from quire.compat._attend import (
    KVCACHE_NAMES,
    MAX_DIM,
    attend,
    bound,
    readable,
    scoring,
    token_places,
    varlen_layout,
    widened,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_Descales = tuple[Tensor | None, Tensor | None, Tensor | None]
_LATENT_DIM, _ROPE_DIM = 512, 64  # The two parts of a latent cache on a GPU.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, tokens, heads, dim] tensors. With qv, a score is q.k + qv.v."""
    options = scoring(q, _scale(q, qv, softmax_scale), causal, window_size, softcap)
    descales = _descales((q, k, v), (q_descale, k_descale, v_descale))
    result = _forward(q, qv, k, readable(v), descales, attention_chunk, options, return_attn_probs)
    return result if return_attn_probs else result[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on [batch, tokens, 3, heads, dim].

    With num_heads_q, qkv may be [batch, tokens, heads of q then of k then of v, dim].
    """
    if qkv.ndim == 5:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; pass [batch, "
            "tokens, 3, heads, dim], or [batch, tokens, num_heads_q + 2 * kv_heads, dim]"
        )
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over packed [tokens, heads, dim] tensors."""
    options = scoring(q, _scale(q, qv, softmax_scale), causal, window_size, softcap)
    options.update(varlen_layout(cu_seqlens_q, max_seqlen_q, max_seqlen_k))
    options.update(kv_offsets=cu_seqlens_k, q_lens=seqused_q, kv_lens=seqused_k)
    descales = _descales((q, k, v), (q_descale, k_descale, v_descale))
    names = {"kv_lens": "seqused_k"}
    result = _forward(
        q, qv, k, readable(v), descales, attention_chunk, options, return_attn_probs, names
    )
    return result if return_attn_probs else result[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v in place at cache_seqlens, which it leaves unchanged, and attends.

    num_splits=1 makes a sequence's result independent of its batch. With qv, keep each token's
    value directly before its key in one tensor, as MLA caches do; other caches are copied at every
    call. With return_softmax_lse the original's two split buffers follow the LSE, and are empty.
    """
    options = scoring(q, _scale(q, qv, softmax_scale), causal, window_size, softcap)
    options.update(
        kv_lens=cache_seqlens,
        page_table=page_table,
        table_rows=cache_batch_idx,
        kv_starts=cache_leftpad,
        q_offsets=cu_seqlens_q,
        max_query_len=bound(max_seqlen_q),
        batch_invariant=num_splits == 1,
    )
    masked = options["window"] != (-1, -1) or attention_chunk > 0
    descales = _descales((q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    q = _kvcache.prepare(
        _at_least_16_bits(q),
        (k_cache, v_cache),
        (
            _as_stored(k, cu_seqlens_k_new, "k_descale", descales[1]),
            _as_stored(v, cu_seqlens_k_new, "v_descale", descales[2]),
        ),
        _kvcache.rotary(rotary_cos, rotary_sin, rotary_interleaved, masked, rotary_seqlens),
        options,
        cu_seqlens_k_new,
        fuse=attention_chunk <= 0 and not _is_latent(qv, v_cache),
    )
    out, lse = _forward(
        q,
        qv,
        k_cache,
        v_cache,
        descales,
        attention_chunk,
        options,
        return_softmax_lse,
        KVCACHE_NAMES,
    )
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An empty stand-in to pass as scheduler_metadata."""
    return cache_seqlens.new_empty(0)


def _scale(q: Tensor, qv: Tensor | None, given: float | None) -> float:
    dim = q.shape[-1] + (0 if qv is None else qv.shape[-1])
    return dim**-0.5 if given is None else given


def _at_least_16_bits(x: Tensor) -> Tensor:
    return x.bfloat16() if x.dtype == torch.float8_e4m3fn else x


def _descales(tensors: tuple[Tensor, Tensor, Tensor], given: _Descales) -> _Descales:
    q, k, v = (
        descale if x.element_size() == 1 else None
        for x, descale in zip(tensors, given, strict=True)
    )
    return q, k, v


def _as_stored(
    new: Tensor | None, offsets: Tensor | None, name: str, descale: Tensor | None
) -> Tensor | None:
    """New keys or values in 16 bits, and in the units of a cache that has this descale."""
    if new is None:
        return None
    if descale is None or new.element_size() == 1:
        return _at_least_16_bits(new)
    return _descaled(new, offsets, new.shape[-2], **{name: descale.reciprocal()})


def _is_latent(qv: Tensor | None, v: Tensor) -> bool:
    return qv is not None or v.shape[-1] > MAX_DIM


def _forward(
    q: Tensor,
    qv: Tensor | None,
    k: Tensor,
    v: Tensor,
    descales: _Descales,
    chunk: int,
    options: dict[str, Any],
    return_lse: bool,
    names: dict[str, str] | None = None,
) -> tuple[Tensor, Any]:
    # Descales differ by sequence, which a cache's scales cannot, so they go on q and the output.
    q_descale, k_descale, v_descale = descales
    q_offsets, kv_heads, value_dim = options.get("q_offsets"), k.shape[-2], v.shape[-1]
    q = _at_least_16_bits(q)
    q = _descaled(q, q_offsets, kv_heads, q_descale=q_descale, k_descale=k_descale)
    if qv is not None:
        own = q_descale if qv.element_size() == 1 else None
        qv = _descaled(
            _at_least_16_bits(qv), q_offsets, kv_heads, q_descale=own, v_descale=v_descale
        )
    options["empty_lse"] = math.inf if k.numel() == 0 else -math.inf
    batch_axes = q.shape[:-2]
    if chunk > 0:
        _chunks.split_sequences(q, k, chunk, options)
        q, qv = q.flatten(0, -3), None if qv is None else qv.flatten(0, -3)

    if _is_latent(qv, v):
        latent = q.new_zeros((*q.shape[:-1], value_dim)) if qv is None else qv
        cache, latent_dim = _joined(v, k)
        options["q_rope"] = widened(q, cache.shape[-1] - latent_dim)
        out, lse = attend(
            widened(latent, latent_dim), cache, None, names or {}, return_lse, **options
        )
        out = out[..., :value_dim]
    else:
        keys = k if "new_k" in options else readable(k)
        out, lse = attend(q, keys, v, names or {}, return_lse, **options)

    if chunk > 0 and len(batch_axes) == 2:
        out = out.unflatten(0, batch_axes)
        lse = lse.unflatten(1, batch_axes).transpose(0, 1).contiguous() if return_lse else None
    return _descaled(out, q_offsets, kv_heads, v_descale=v_descale), lse


def _descaled(x: Tensor, offsets: Tensor | None, kv_heads: int, **scales: Tensor | None) -> Tensor:
    """`x`, which has a row for each query, times each of the [batch, kv_heads] `scales`."""
    given = {name: scale for name, scale in scales.items() if scale is not None}
    if not given:
        return x
    expected = (x.shape[0] if offsets is None else offsets.shape[0] - 1, kv_heads)
    sequences = token_places(x, offsets)[0]
    product = x.float().unflatten(-2, (kv_heads, -1))
    for name, scale in given.items():
        if scale.shape != expected:
            raise ValueError(f"{name} has shape {tuple(scale.shape)}, but must be {expected}")
        product = product * scale[sequences][..., None, None]
    return product.flatten(-3, -2).to(x.dtype)


def _joined(v: Tensor, k: Tensor) -> tuple[Tensor, int]:
    """A latent cache, whose tokens are a value and then a key, and the width of that value."""
    dims = v.shape[-1], k.shape[-1]
    if (
        dims == (_LATENT_DIM, _ROPE_DIM)
        and not is_tracing()
        and k.stride() == v.stride()
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + _LATENT_DIM
    ):
        return v.as_strided((*v.shape[:-1], sum(dims)), v.stride()), _LATENT_DIM
    v, k = widened(_at_least_16_bits(v), _LATENT_DIM), widened(_at_least_16_bits(k), _ROPE_DIM)
    return torch.cat([v, k], -1), v.shape[-1]
