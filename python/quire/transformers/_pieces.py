"""Restates any mask that shows each query one span of keys as a batch that Quire computes.

A piece is a run of a row's queries that becomes one sequence of that batch. A prompt is one piece,
and so is a packed document or a chunk. At worst a query is a piece of its own, like a decode.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

UNBOUNDED = -1, -1


class Spans(NamedTuple):
    """[batch, queries] each: a query sees keys `start` to `end` - 1. Both are 0 if it sees none."""

    start: Tensor
    end: Tensor


class Pieces(NamedTuple):
    """The arguments of quire.attention, for queries whose rows are laid end to end."""

    table_rows: Tensor
    kv_lens: Tensor
    kv_starts: Tensor | None
    q_offsets: Tensor | None
    causal: bool
    window: tuple[int, int]


def can_read(tensor: Tensor) -> bool:
    """Whether the host may branch on its values, which a compiled or captured graph cannot."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def require(condition: Tensor, message: str) -> None:
    if not can_read(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise NotImplementedError(message)


def whole_rows(spans: Spans, causal: bool, window: tuple[int, int]) -> Pieces:
    """For spans that follow from `causal` and `window` alone."""
    rows = torch.arange(len(spans.end), device=spans.end.device)
    return Pieces(rows, spans.end[:, -1].contiguous(), None, None, causal, window)


def growing(spans: Spans, reach: int) -> Pieces:
    """Joins each query that sees one key more than the last, and at most `reach` keys back."""
    start, end = spans
    if reach >= 0:
        within_reach = (end - start <= reach + 1).all()
        if can_read(end) and not within_reach:
            reach = -1  # Tokens of an image see ahead, as well as a whole window back.
        else:
            require(within_reach, "Quire computes image tokens in a window only outside a graph")
    slid = start[:, :-1] if reach < 0 else start[:, :-1].maximum(end[:, 1:] - 1 - reach)
    joined = (end[:, 1:] == end[:, :-1] + 1) & (start[:, 1:] == slid)
    return _cut(spans, joined, True, (reach, -1))


def level(spans: Spans) -> Pieces:
    """Joins queries that see the same keys."""
    start, end = spans
    joined = (start[:, 1:] == start[:, :-1]) & (end[:, 1:] == end[:, :-1])
    return _cut(spans, joined, False, UNBOUNDED)


def banded(spans: Spans, real: Tensor, window: tuple[int, int]) -> Pieces:
    """Joins the `real` tokens of self-attention in a two-sided window. They have no gaps."""
    return _cut(spans, real[:, 1:] & real[:, :-1], False, window)


def _cut(spans: Spans, joined: Tensor, causal: bool, window: tuple[int, int]) -> Pieces:
    """`joined` says of each query but a row's first whether it continues the piece before it."""
    queries, total = spans.end.shape[1], spans.end.numel()
    both_blind = (spans.end[:, 1:] == 0) & (spans.end[:, :-1] == 0)
    joined = pad(joined | both_blind, (1, 0)).flatten()
    firsts = torch.arange(total, device=joined.device)
    if queries > 1 and can_read(joined):
        firsts = firsts[~joined]
    elif queries > 1:  # A graph's shapes are fixed, so its spare pieces are left empty.
        firsts = firsts.masked_fill(joined, total).sort().values
    offsets, firsts = pad(firsts, (0, 1), value=total), firsts.clamp(max=total - 1)
    lengths, starts = spans.end.flatten()[offsets[1:] - 1], spans.start.flatten()[firsts]
    return Pieces(firsts // queries, lengths, starts, offsets, causal, window)
