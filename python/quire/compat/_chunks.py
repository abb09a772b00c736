"""FlashAttention-3's attention_chunk, restated as a batch with more and shorter sequences.

A query sees only keys in its own chunk of positions. The queries of one chunk end where that
chunk's keys end, so they form an ordinary sequence, to which the other masks apply unchanged.
"""

from typing import Any

import torch
from torch import Tensor


def split_sequences(q: Tensor, k: Tensor, chunk: int, options: dict[str, Any]) -> None:
    """Rewrites `options`, those of quire.attention, for q flattened to [tokens, heads, dim]."""
    q_offsets, kv_offsets = options.get("q_offsets"), options.get("kv_offsets")
    if q_offsets is None:
        q_offsets = torch.arange(q.shape[0] + 1, device=q.device) * q.shape[1]
    q_lens = _first_given(options.get("q_lens"), q_offsets.diff())
    whole = torch.full_like(q_lens, k.shape[1]) if kv_offsets is None else kv_offsets.diff()
    padding = _first_given(options.get("kv_starts"), torch.zeros_like(q_lens))[:, None]
    kv_lens = _first_given(options.get("kv_lens"), whole)[:, None]
    lengths = kv_lens - padding
    longest = q.shape[1] if q.ndim == 4 else _first_given(options["max_query_len"], q.shape[0])

    # Every sequence gets as many pieces as the longest could touch; the spare ones are empty.
    pieces = (longest + chunk - 2) // chunk + 1
    first_query = lengths - q_lens[:, None]
    edges = (first_query // chunk + torch.arange(pieces + 1, device=q.device)) * chunk
    # A sequence with more queries than that stays whole, so that the attention refuses it.
    whole_edges = torch.cat([first_query, lengths.expand(-1, pieces)], 1)
    edges = torch.where(q_lens[:, None] > longest, whole_edges, edges)
    query_edges = edges.clamp(first_query, lengths) - first_query
    key_edges = edges.minimum(lengths).clamp(min=0)
    refused = kv_lens.clamp(max=0)  # Likewise, a negative length stays negative.

    options["q_offsets"] = _offsets(q_offsets, query_edges)
    options["q_lens"] = query_edges.diff().flatten()
    options["max_query_len"] = min(longest, chunk)
    if kv_offsets is not None:
        options["kv_offsets"] = _offsets(kv_offsets, key_edges)
        options["kv_lens"] = (key_edges.diff() + refused).flatten()
        return
    rows = _first_given(options.get("table_rows"), torch.arange(q_lens.shape[0], device=q.device))
    options["table_rows"] = rows.repeat_interleave(pieces)
    options["kv_starts"] = (padding + key_edges[:, :-1]).flatten()
    options["kv_lens"] = torch.where(refused < 0, refused, padding + key_edges[:, 1:]).flatten()


def _first_given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _offsets(starts: Tensor, edges: Tensor) -> Tensor:
    return torch.cat([(starts[:-1, None] + edges[:, :-1]).flatten(), starts[-1:]])
