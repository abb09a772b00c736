"""Transformers' masks as ranges of keys, worked out once a forward pass for all layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function


class KeyRanges(NamedTuple):
    """What Transformers hands to each layer in place of a mask."""

    causal: bool
    window: tuple[int, int]
    rows: Tensor  # 0, 1, 2, ...
    lengths: Tensor | None = None  # A static cache has room beyond them.
    starts: Tensor | None = None
    # Where padding is not all on the left: [batch, tokens] orders that move it there.
    key_order: Tensor | None = None
    query_order: Tensor | None = None

    @property
    def ndim(self) -> int:
        """Transformers takes a mask of four axes for one that is ready."""
        return 4

    def contiguous(self) -> "KeyRanges":
        """Some releases call this on a mask that they prepare for a static cache."""
        return self


def key_ranges(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | KeyRanges | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> KeyRanges:
    """The function that AttentionMaskInterface calls."""
    if isinstance(attention_mask, KeyRanges):
        return attention_mask
    causal = "allow_is_bidirectional_skip" not in kwargs
    window = (-1, -1)
    if local_size is not None:
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    ranges = KeyRanges(causal, window, torch.arange(batch_size, dtype=torch.int32, device=device))
    queries = q_offset + torch.arange(q_length, device=device)
    if mask_function is not (causal_mask_function if causal else bidirectional_mask_function):
        _require_band(mask_function, ranges, queries, kv_offset, kv_offset + kv_length - 1)

    length = q_offset + q_length - kv_offset if causal else kv_length
    if attention_mask is None:
        return ranges._replace(lengths=torch.zeros_like(ranges.rows) + length if causal else None)
    real = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    real = torch.nn.functional.pad(real, (0, kv_length - real.shape[1]))
    return _with_padding(ranges, real, length, queries - kv_offset)


def _with_padding(
    ranges: KeyRanges, real: Tensor, length: int | Tensor, queries: Tensor
) -> KeyRanges:
    """`real` is [batch, keys], and false for padding. `queries` are positions among those keys."""
    exists = torch.arange(real.shape[1], device=real.device) < length
    real = real & exists
    counts = real.sum(1)
    run_ends = real[:, :-1] & ~real[:, 1:] & exists[1:]
    if not torch.compiler.is_compiling() and not run_ends.any():
        return ranges._replace(lengths=torch.zeros_like(counts) + length, starts=length - counts)

    if ranges.window != (-1, -1):
        # Closing a gap would bring keys into a window that Transformers leaves out of it.
        runs = real[:, 0] + (~real[:, :-1] & real[:, 1:]).sum(1)
        _require(
            (runs <= 1).all() | (length <= ranges.window[0] + 1),
            "attention_mask has padding between tokens, which Quire cannot combine with a sliding "
            "window; pad on the left (padding_side='left')",
        )
    positional = ranges.causal or ranges.window != (-1, -1)
    return ranges._replace(
        starts=real.shape[1] - counts,
        key_order=real.byte().argsort(dim=1, stable=True),
        query_order=real[:, queries].byte().argsort(dim=1, stable=True) if positional else None,
    )


def _require_band(
    mask_function: Callable[..., Tensor], ranges: KeyRanges, queries: Tensor, first: int, last: int
) -> None:
    """Checks that every query's keys begin and end where the causal mask and window say."""
    left, right = ranges.window[0], 0 if ranges.causal else ranges.window[1]
    lowest = (queries - left).clamp(min=first) if left >= 0 else torch.full_like(queries, first)
    highest = (queries + right).clamp(max=last) if right >= 0 else torch.full_like(queries, last)
    keys = torch.stack([lowest - 1, lowest, highest, highest + 1], -1).clamp(first, last)
    head = queries.new_zeros(())
    seen = mask_function(ranges.rows.long()[:, None, None], head, queries[:, None], keys)
    _require(
        (seen == ((keys >= lowest[:, None]) & (keys <= highest[:, None]))).all(),
        "this attention mask is not causal, full or a sliding window (it may be chunked, or join "
        "packed sequences or image tokens), so Quire cannot compute it; use "
        "attn_implementation='sdpa'",
    )


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise NotImplementedError(message)
