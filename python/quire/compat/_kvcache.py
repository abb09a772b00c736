"""What flash_attn_with_kvcache does before it attends: rotary embedding and the append."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import quire
from quire._arrays import is_tracing
from quire.compat._attend import MAX_DIM, copy_back, padded, readable, token_places

# Stands for the length of a sequence that is found to be bad on a GPU, where nothing may wait. The
# attention then gives it rows of NaN, and reports it.
_REFUSED = -(2**30)


@dataclass
class Rotary:
    cos: Tensor  # [positions, rotary_dim / 2]
    sin: Tensor
    interleaved: bool
    # Without a causal or windowed mask, all of a sequence's queries take its first position.
    queries_advance: bool
    starts: Tensor | None = None  # Each sequence's first position, if not its cached length.

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        half = self.cos.shape[-1]
        if 2 * half > x.shape[-1] or self.sin.shape != self.cos.shape:
            raise ValueError(
                f"rotary_cos has shape {tuple(self.cos.shape)} and rotary_sin "
                f"{tuple(self.sin.shape)}, but both must be [positions, at most {x.shape[-1] // 2}]"
            )
        positions = positions.clamp(0, self.cos.shape[0] - 1)  # Those outside have been refused.
        cos, sin = (table[positions].unsqueeze(-2).float() for table in (self.cos, self.sin))
        pair_axis, pairs = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        a, b = x[..., : 2 * half].float().unflatten(-1, pairs).unbind(pair_axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis)
        return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def rotary(
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    queries_advance: bool,
    starts: Tensor | None = None,
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given; pass both")
    return Rotary(cos, sin, interleaved, queries_advance, starts)


def prepare(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    embedding: Rotary | None,
    layout: dict[str, Any],
    new_offsets: Tensor | None = None,
    fuse: bool = True,
) -> Tensor:
    """Returns the queries to attend with, and completes `layout`, the options of quire.attention.

    Its kv_lens arrives as cache_seqlens. The new keys and values are appended now, or left to the
    attention where there is one for each query and `fuse` allows.
    """
    k, v = new
    if (k is None) != (v is None):
        raise ValueError("only one of k and v is given; pass both")
    if k is None and embedding is not None:
        raise ValueError("rotary_cos is given without k; rotary applies only along with new keys")
    if layout["kv_lens"] is None and k is not None:
        raise ValueError("cache_seqlens is None, but k needs it to find the end of each sequence")
    if not isinstance(layout["kv_lens"], Tensor):
        layout["kv_lens"] = _equal_lengths(q, caches[0], layout)
    for name in "kv_lens", "page_table", "table_rows", "kv_starts":
        if layout[name] is not None:
            layout[name] = readable(layout[name])
    if k is None or v is None:
        return q

    q_offsets = layout.get("q_offsets")
    if embedding is not None:
        q, k = _rotated(embedding, q, k, new_offsets, layout)
    if fuse and q_offsets is None and new_offsets is None and k.shape[:2] == q.shape[:2]:
        layout.update(new_k=readable(k), new_v=readable(v), kv_len_offset=k.shape[1])
    else:
        _append(caches, k, v, new_offsets, layout)
    return q


def _require(layout: dict[str, Any], good: Tensor, fault: str) -> None:
    """Refuses each sequence that is not `good`."""
    if good.is_cuda or is_tracing():
        layout["kv_lens"] = torch.where(good, layout["kv_lens"], _REFUSED)
    elif not good.all():
        raise ValueError(f"for sequence {int(good.int().argmin())}, {fault}")


def _counts(x: Tensor, offsets: Tensor | None) -> Tensor | int:
    """The tokens of each sequence."""
    return x.shape[1] if offsets is None else offsets.diff()


def _rotated(
    embedding: Rotary, q: Tensor, k: Tensor, new_offsets: Tensor | None, layout: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    q_offsets = layout.get("q_offsets")
    starts = layout["kv_lens"] if embedding.starts is None else embedding.starts
    room = embedding.cos.shape[0] - starts
    good = (starts >= 0) & (room >= _counts(k, new_offsets))
    if embedding.queries_advance:
        good = good & (room >= _counts(q, q_offsets))
    _require(layout, good, "a new token's position has no row in rotary_cos; pass longer tables")
    return (
        embedding.apply(q, _positions(q, q_offsets, starts, embedding.queries_advance)),
        embedding.apply(k, _positions(k, new_offsets, starts, True)),
    )


def _append(
    caches: tuple[Tensor, Tensor],
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    layout: dict[str, Any],
) -> None:
    """Writes the new tokens of each sequence that has room for all of them, and counts them."""
    if offsets is not None:
        good = (offsets[:-1] >= 0) & (offsets.diff() >= 0) & (offsets[1:] <= k.shape[0])
        fault = "cu_seqlens_k_new is out of order or past the end of k; pass running totals"
        _require(layout, good.all().expand_as(good), fault)
    _require(layout, layout["kv_lens"] >= 0, "cache_seqlens is negative; count its cached tokens")
    lengths = layout["kv_lens"] + _counts(k, offsets)
    slots = _slots(k, offsets, caches[0], lengths, layout).flatten()
    keys, values = (padded(readable(x.reshape(slots.shape[0], *x.shape[-2:]))) for x in (k, v))
    k_cache, v_cache = padded(caches[0]), padded(caches[1])
    if v_cache.shape[-1] <= MAX_DIM:
        quire.write_kv(keys, values, k_cache, v_cache, slots)
    else:  # One write stores the values, as two halves, and another the keys.
        (low, high), (low_cache, high_cache) = values.chunk(2, -1), v_cache.chunk(2, -1)
        quire.write_kv(low, high, low_cache, high_cache, slots)
        quire.write_kv(keys, keys, k_cache, k_cache, slots)
    copy_back(k_cache, caches[0])
    copy_back(v_cache, caches[1])
    layout["kv_lens"] = lengths


def _equal_lengths(q: Tensor, k_cache: Tensor, layout: dict[str, Any]) -> Tensor:
    length, table, offsets = layout["kv_lens"], layout["page_table"], layout.get("q_offsets")
    if length is None:
        length = k_cache.shape[1] * (1 if table is None else table.shape[1])
    sequences = q.shape[0] if offsets is None else offsets.shape[0] - 1
    return torch.full((sequences,), length, dtype=torch.int32, device=q.device)


def _positions(x: Tensor, offsets: Tensor | None, starts: Tensor, advance: bool) -> Tensor:
    sequences, indices = token_places(x, offsets)
    return starts[sequences] + indices.clamp(min=0) if advance else starts[sequences]


def _slots(
    k: Tensor, offsets: Tensor | None, cache: Tensor, lengths: Tensor, layout: dict[str, Any]
) -> Tensor:
    """Negative for a token of no sequence, or of one whose row or length will be refused."""
    sequences, indices = token_places(k, offsets)
    positions = layout["kv_lens"][sequences] + indices
    table, rows, page_size = layout["page_table"], layout["table_rows"], cache.shape[1]
    num_rows, width = (cache.shape[0], 1) if table is None else table.shape
    rows = sequences if rows is None else rows[sequences]
    fits = (indices >= 0) & (positions >= 0) & (lengths[sequences] <= width * page_size)
    fits = fits & (rows >= 0) & (rows < num_rows)
    pages = rows.clamp(0, num_rows - 1)
    if table is not None:
        pages = table[pages, (positions // page_size).clamp(0, width - 1)]
    return torch.where(fits, pages.long() * page_size + positions % page_size, -1)
