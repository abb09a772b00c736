"""Restates a mask that shows each query one span of keys as the arguments of quire.attention."""

from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1, -1


class Spans(NamedTuple):
    """[batch, queries] each: a query sees keys `start` to `end` - 1. Both are 0 if it sees none."""

    start: Tensor
    end: Tensor


class Layout(NamedTuple):
    """With table_rows each query is a sequence of its own, and otherwise each row is one."""

    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    key_ranges: tuple[Tensor, Tensor] | None = None
    table_rows: Tensor | None = None
    causal: bool = False
    window: tuple[int, int] = UNBOUNDED

    def to(self, device: torch.device) -> "Layout":
        lens, starts, rows = (
            None if x is None else x.to(device)
            for x in (self.kv_lens, self.kv_starts, self.table_rows)
        )
        ranges = self.key_ranges
        if ranges is not None:
            ranges = ranges[0].to(device), ranges[1].to(device)
        return Layout(lens, starts, ranges, rows, self.causal, self.window)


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


def banded(spans: Spans, causal: bool, window: tuple[int, int]) -> Layout:
    """For spans that follow from `causal` and `window` alone."""
    return Layout(kv_lens=spans.end[:, -1].contiguous(), causal=causal, window=window)


def ranged(spans: Spans) -> Layout:
    """For any spans. A query that sees no key may get the keys of the one before it."""
    batch, queries = spans.end.shape
    if queries > 1:
        start, end = spans.start.cummax(1).values, spans.end.cummax(1).values
        ascends = (((start == spans.start) & (end == spans.end)) | (spans.end == 0)).all()
        if not can_read(ascends):
            require(ascends, "Quire computes a mask whose spans move back only outside a graph")
        if not can_read(ascends) or ascends:
            return Layout(key_ranges=(start.flatten().int(), (end - 1).flatten().int()))
    return Layout(
        kv_lens=spans.end.flatten().contiguous(),
        kv_starts=spans.start.flatten().contiguous(),
        table_rows=torch.arange(batch * queries, device=spans.end.device) // queries,
    )
