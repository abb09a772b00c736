"""FlashMLA's dense decode, and its sparse decode and prefill.

Quire schedules inside each call, so the scheduler's metadata is a stand-in that never goes stale.
Pages may have any size, and there may be any number of heads and of indices. An LSE is a natural
logarithm that leaves out the sink, and is plus infinity where no key is seen.
"""

import math
from typing import Any

import torch
from torch import Tensor

import quire
from quire.compat._attend import attend, rename_arguments

__all__ = [
    "FlashMLASchedMeta",
    "dense_decode_fwd",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_FORMATS = {656: "latent656", 584: "latent584"}  # By a token's bytes.
_SPARSE_NAMES = {
    "sinks": "attn_sink",
    "selection.entries": "indices",
    "selection.counts": "topk_length",
    "extra.k": "extra_k_cache",
    "extra.entries": "extra_indices_in_kvcache",
    "extra.counts": "extra_topk_length",
}


class FlashMLASchedMeta:
    """Stands in for the original's schedule, whose two tensors dense_decode_fwd takes."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    **sizes: Any,
) -> tuple[Any, Any]:
    """(FlashMLASchedMeta(), None), or two tensors as in the earlier form that takes lengths.

    Like the original it takes any keyword, since its releases have named the sizes differently.
    """
    return (FlashMLASchedMeta(), None) if cache_seqlens is None else _stand_ins(cache_seqlens)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the LSE as [batch, heads, tokens], of q [batch, tokens, heads, dim].

    Without indices, k_cache is [pages, page_size, 1, 576] and cache_seqlens counts every key.
    With them, each token attends to the slots in its row of indices [batch, tokens, k], and
    block_table and cache_seqlens are not read. With is_fp8_kvcache, a token is 656 or 584 bytes.
    """
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    names = {"k": "k_cache", "kv_lens": "cache_seqlens", "value_dim": "head_dim_v"}
    if extra_k_cache is None:
        _refuse_without(
            "extra_k_cache",
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
        )
    if indices is None:
        _refuse_without(
            "indices",
            is_fp8_kvcache=is_fp8_kvcache or None,
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            topk_length=topk_length,
        )
        if block_table is None or cache_seqlens is None:
            raise ValueError("indices is None, so both block_table and cache_seqlens are needed")
        return _decode(
            q, k_cache, head_dim_v, cache_seqlens, block_table, scale, causal, names, out
        )

    if causal:
        raise ValueError("causal is True, but no mask applies to indices; pass False")
    if q.ndim != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}, but must be [batch, tokens, heads, dim]")
    extra = None
    if extra_k_cache is not None:
        if extra_indices_in_kvcache is None:
            raise ValueError("extra_k_cache is given, but needs extra_indices_in_kvcache")
        counts = _for_each_token("extra_topk_length", extra_topk_length, q)
        extra = quire.ExtraKeys(_unsigned(extra_k_cache), extra_indices_in_kvcache, counts)
    out, lse = _attend_to_slots(
        q,
        _unsigned(k_cache),
        quire.Selection(indices, _for_each_token("topk_length", topk_length, q), slots=True),
        names,
        kv_format=_format_of(k_cache, is_fp8_kvcache),
        value_dim=head_dim_v,
        scale=scale,
        sinks=attn_sink,
        extra=extra,
        out=out,
    )
    return out, lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(out, max_logits, lse) of q [tokens, heads, dim] over the rows of kv [keys, 1, dim].

    indices is [tokens, 1, k], and one that is not a row of kv is skipped. The last two results are
    [tokens, heads], and max_logits is minus infinity where no key is seen.
    """
    if kv.ndim != 3 or kv.shape[1] != 1:
        raise ValueError(f"kv has shape {tuple(kv.shape)}, but must be [keys, 1, dim]")
    max_logits = q.new_empty(q.shape[:-1], dtype=torch.float32)
    out, lse = _attend_to_slots(
        q,
        kv,
        quire.Selection(indices, topk_length, slots=True),
        {"k": "kv", "value_dim": "d_v", "scale": "sm_scale"},
        value_dim=d_v,
        scale=sm_scale,
        sinks=attn_sink,
        max_scores=max_logits,
        out=out,
    )
    return out, max_logits, lse


def dense_decode_fwd(
    q: Tensor,
    kcache: Tensor,
    head_size_v: int,
    seqlens_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Tensor | None,
    num_splits: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The extension's own entry: (out, lse, tile_scheduler_metadata, num_splits)."""
    names = {"k": "kcache", "kv_lens": "seqlens_k", "value_dim": "head_size_v"}
    result = _decode(
        q, kcache, head_size_v, seqlens_k, block_table, softmax_scale, is_causal, names
    )
    if tile_scheduler_metadata is None or num_splits is None:
        tile_scheduler_metadata, num_splits = _stand_ins(seqlens_k)
    return *result, tile_scheduler_metadata, num_splits


def _decode(
    q: Tensor,
    cache: Tensor,
    value_dim: int,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    causal: bool,
    names: dict[str, str],
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    names["page_table"] = "block_table"
    layout = {"page_table": table, "kv_lens": lengths, "value_dim": value_dim, "out": out}
    return attend(
        q, cache, None, names, True, scale=scale, causal=causal, empty_lse=math.inf, **layout
    )


def _stand_ins(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A schedule with no rows, and num_splits. Nothing reads that, so no kernel fills it."""
    splits = lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32)
    return splits.new_empty((0, 8)), splits


def _attend_to_slots(
    q: Tensor, cache: Tensor, selection: quire.Selection, names: dict[str, str], **options: Any
) -> tuple[Tensor, Tensor]:
    try:
        out, lse = quire.attention(
            q,
            cache,
            selection=selection,
            return_lse=True,
            lse_omits_sinks=True,
            empty_lse=math.inf,
            **options,
        )
    except (ValueError, TypeError, NotImplementedError) as error:
        rename_arguments(error, _SPARSE_NAMES | names)
        raise
    return out, lse


def _format_of(cache: Tensor, is_fp8: bool) -> str | None:
    if not is_fp8:
        if cache.element_size() == 1:
            raise ValueError(f"k_cache's dtype is {cache.dtype}; pass is_fp8_kvcache=True")
        return None
    if cache.shape[-1] not in _FORMATS:
        raise NotImplementedError(
            f"k_cache has {cache.shape[-1]} bytes a token; Quire reads the formats of 656 and 584"
        )
    return _FORMATS[cache.shape[-1]]


def _unsigned(cache: Tensor) -> Tensor:
    """The original also takes its bytes as int8."""
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache


def _for_each_token(name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    """A view in which a sequence's tokens share its length, so that no kernel has to copy it."""
    if lengths is None:
        return None
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{name} has shape {tuple(lengths.shape)}, but must be ({q.shape[0]},)")
    return lengths[:, None].expand(q.shape[:2])


def _refuse_without(needed: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given, but needs {needed}")
