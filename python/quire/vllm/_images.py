"""Images whose tokens see each other, as key ranges. Like _layers.py, it needs torch alone."""

import torch
from torch import Tensor

from quire.vllm._layers import Step

# For each sequence that has images, the first and the last position of each.
ImageSpans = dict[int, list[tuple[int, int]]]


def keys_ahead(spans: ImageSpans, q_offsets: list[int], seq_lens: list[int]) -> Tensor | None:
    """How many keys past its own each query token sees, or None if no token sees any.

    A token that is not part of a prompt lies after every image, so its sequence's length may be an
    upper bound.
    """
    ahead = None
    for sequence, images in spans.items():
        row, end_row, length = q_offsets[sequence], q_offsets[sequence + 1], seq_lens[sequence]
        cached = length - (end_row - row)
        for first, last in images:
            start, end = max(first, cached) - cached, min(last + 1, length) - cached
            if end - start > 1:
                if ahead is None:
                    ahead = torch.zeros(q_offsets[-1], dtype=torch.int32, device="cpu")
                ahead[row + start : row + end] = torch.arange(end - start - 1, -1, -1, device="cpu")
    return ahead


class ImageSteps:
    """A step in which some tokens see ahead. An image does not widen a window's reach back."""

    def __init__(self, step: Step, ahead: Tensor) -> None:
        offsets, lens = step.batch["q_offsets"], step.batch["kv_lens"]
        rows = torch.arange(step.batch["num_tokens"], dtype=offsets.dtype, device=offsets.device)
        # Padding counts as more of the last sequence.
        sequences = torch.searchsorted(offsets[1:], rows, right=True).clamp(max=len(lens) - 1)
        self._positions = rows + (lens - offsets[1:])[sequences]
        self._last = self._positions.clone()
        self._last[: len(ahead)] += ahead.to(offsets.device, non_blocking=True)
        self._plain = step
        self._steps: dict[int | None, Step] = {}

    def within(self, window: int | None) -> Step:
        """The step of layers whose sliding window has so many keys."""
        if window not in self._steps:
            positions = self._positions
            first = positions * 0 if window is None else (positions - (window - 1)).clamp(min=0)
            self._steps[window] = self._plain.amended(key_ranges=(first, self._last))
        return self._steps[window]
