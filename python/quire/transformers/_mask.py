"""Transformers' masks as spans of keys, worked out once a forward pass for all layers."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from quire.transformers import _spans
from quire.transformers._spans import UNBOUNDED, Layout, Spans, can_read, require

_SCANNED_AT_ONCE = 1 << 26  # Pairs of query and key.


class _NotATensor(NotImplementedError, AttributeError):
    """Also an AttributeError, so that hasattr still answers."""


def _refuse_as_tensor(*arguments: Any, **keywords: Any) -> NoReturn:
    raise _NotATensor(
        "this model reads or changes its attention mask itself, so Quire cannot compute its "
        "attention; use attn_implementation='sdpa' or 'eager'"
    )


class Mask:
    """What Transformers hands to each layer in place of a [batch, 1, queries, keys] tensor.

    Attributes:
        positions: [queries]: the index of each query's own key.
        causal: Whether spans grow from query to query, apart from exceptions such as images.
        local_size: The size of a window or, if `chunked`, of a chunk.
        has_padding_mask: The caller gave an attention_mask, even one of ones.
        key_order: [batch, keys]: closes the gaps that padding leaves between keys. Spans count in
            this order.
        blind: [batch, queries]: the queries that see no key, if there may be any.
        part_of: The mask of which this one has some queries, and which those are.
    """

    ndim = 4  # Transformers takes such a mask for one that is ready.

    def __init__(
        self, positions: Tensor, keys: int, causal: bool, local_size: int | None, chunked: bool
    ) -> None:
        self.positions = positions
        self.keys = keys
        self.causal = causal
        self.local_size = local_size
        self.chunked = chunked
        self.has_padding_mask = False
        self.is_padded = False
        self.hides_nothing = False
        self.key_order: Tensor | None = None
        self.blind: Tensor | None = None
        self.part_of: tuple[Mask, slice] | None = None
        self.spans: Spans
        self.layout: Layout
        self._divided: tuple[Tensor, Mask | None] | None = None

    @property
    def window(self) -> tuple[int, int]:
        if not self.local_size or self.chunked:
            return UNBOUNDED
        return (self.local_size - 1, -1) if self.causal else (self.local_size, self.local_size)

    def set_spans(self, spans: Spans) -> None:
        self.spans, self.layout = spans, _spans.ranged(spans)

    def divided(self, source: Tensor, find_firsts: Callable[[], Tensor]) -> "Mask":
        """This mask with no attention between packed documents, kept for the next layer.

        `find_firsts` marks, from `source`, the [batch, queries] tokens that start a document.
        """
        if not can_read(source):
            return self._divide(find_firsts())
        if self._divided is None or self._divided[0] is not source:
            firsts = find_firsts()
            self._divided = source, self._divide(firsts) if firsts[:, 1:].any() else None
        return self._divided[1] or self

    def _divide(self, firsts: Tensor) -> "Mask":
        if self.is_padded:
            raise NotImplementedError(
                "attention_mask has padding and a row packs documents; give Quire only one"
            )
        firsts, positions = firsts[:, 1:].to(self.positions.device), self.positions[1:]
        lowest = pad(positions * firsts, (1, 0)).cummax(1).values
        ends = pad(torch.where(firsts, positions, self.keys), (0, 1), value=self.keys)
        start = self.spans.start.maximum(lowest)
        if self.chunked and self.local_size:
            require(
                ((start - lowest) % self.local_size == 0).all(),
                "Quire would not start a chunk with each packed document; pass use_cache=False",
            )
        divided = Mask(self.positions, self.keys, self.causal, self.local_size, self.chunked)
        divided.set_spans(Spans(start, self.spans.end.minimum(ends.flip(1).cummin(1)[0].flip(1))))
        return divided

    def __getitem__(self, index: Any) -> "Mask":
        """Gemma 3n and 4 keep only their last queries in the layers that borrow keys."""
        is_slices = isinstance(index, tuple) and all(isinstance(x, slice) for x in index)
        if not is_slices or len(index) != 4 or any(index[i] != slice(None) for i in (0, 1, 3)):
            _refuse_as_tensor()
        rows = index[2]
        if rows.step is not None or self.part_of is not None:
            _refuse_as_tensor()
        if len(self.positions[rows]) == len(self.positions):
            return self
        part = Mask(self.positions[rows], self.keys, self.causal, self.local_size, self.chunked)
        part.part_of, part.key_order = (self, rows), self.key_order
        part.blind = None if self.blind is None else self.blind[:, rows]
        part.set_spans(Spans(self.spans.start[:, rows], self.spans.end[:, rows]))
        return part

    def contiguous(self) -> "Mask":
        """Some releases call this on a mask that they prepare for a static cache."""
        return self

    def to(self, *arguments: Any, **keywords: Any) -> "Mask":
        """Each layer moves what it needs to its own device."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse_as_tensor()

    __torch_function__ = classmethod(_refuse_as_tensor)
    __setitem__ = __invert__ = __neg__ = _refuse_as_tensor
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_as_tensor
    __and__ = __or__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_as_tensor


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Mask:
    """The function that AttentionMaskInterface calls."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    causal = "allow_is_bidirectional_skip" not in kwargs
    causal = causal and mask_function is not bidirectional_mask_function
    chunk = getattr(kwargs.get("config"), "attention_chunk_size", None)
    positions = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    mask = Mask(positions, kv_length, causal, local_size, chunk is not None and chunk == local_size)
    real = _real_keys(attention_mask, kv_offset, kv_length)
    mask.has_padding_mask, mask.is_padded = attention_mask is not None, real is not None

    # Transformers allows a mask to be skipped only if nothing was laid over its band.
    is_band = mask_function in (causal_mask_function, bidirectional_mask_function) or (
        kwargs.get(f"allow_is_{'causal' if causal else 'bidirectional'}_skip") and not mask.chunked
    )
    counts = None
    if is_band:
        spans = _band(mask, batch_size)
    else:
        sizes = {"batch_size": batch_size, "kv_length": kv_length, "kv_offset": kv_offset}
        pattern = {"mask_function": mask_function, "use_vmap": kwargs.get("use_vmap", False)}
        spans, counts = _scan(positions, q_offset, real, sizes | pattern)

    two_sided = not causal and mask.window != UNBOUNDED
    if is_band and real is None and (not two_sided or q_length == kv_length):
        mask.spans, mask.layout = spans, _spans.banded(spans, causal, mask.window)
        mask.hides_nothing = not causal and not two_sided
        return mask
    if real is not None:
        spans, mask.key_order = _without_padding(spans, real)
    if counts is not None:
        require(
            (counts == spans.end - spans.start).all(),
            "this attention mask hides keys between those that a query sees, so Quire cannot "
            "compute it; use attn_implementation='sdpa'",
        )
    blind = spans.end <= spans.start
    spans = Spans(spans.start.masked_fill(blind, 0), spans.end.masked_fill(blind, 0))
    mask.blind = blind if not can_read(blind) or blind.any() else None
    mask.set_spans(spans)
    return mask


def _is_gapless(real: Tensor) -> Tensor:
    runs = (real & ~pad(real, (1, 0))[:, :-1]).sum(1)
    return (runs <= 1).all()


def _real_keys(attention_mask: Tensor | None, kv_offset: int, kv_length: int) -> Tensor | None:
    """[batch, keys], false for padding and for the room in a static cache. None if all are real."""
    if attention_mask is None:
        return None
    real = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    real = pad(real, (0, kv_length - real.shape[1]))
    return None if can_read(real) and real.all() else real


def _band(mask: Mask, batch_size: int) -> Spans:
    positions, size = mask.positions, mask.local_size
    start, end = torch.zeros_like(positions), torch.full_like(positions, mask.keys)
    if mask.causal:
        end = positions + 1
    if size is not None:
        start = end - size if mask.causal else positions - size
        end = end if mask.causal else positions + size + 1
    return Spans(*(x.clamp(0, mask.keys).expand(batch_size, -1) for x in (start, end)))


def _scan(
    queries: Tensor, q_offset: int | Tensor, real: Tensor | None, arguments: dict[str, Any]
) -> tuple[Spans, Tensor]:
    """The first and last key that each query sees in Transformers' own mask, and how many."""
    total, keys = len(queries), arguments["kv_length"]

    def scan(first: int, count: int) -> Tensor:
        seen = sdpa_mask(
            q_length=count,
            q_offset=q_offset + first,
            allow_is_causal_skip=False,
            device=queries.device,
            **arguments,
        )[:, 0]
        seen = (seen if real is None else seen & real[:, None]).byte()
        counts = seen.sum(2)
        return torch.stack([seen.argmax(2), (keys - seen.flip(2).argmax(2)) * (counts > 0), counts])

    if torch.compiler.is_compiling():
        found = scan(0, total)
    else:
        block = max(_SCANNED_AT_ONCE // (arguments["batch_size"] * keys), 1)
        found = torch.cat([scan(i, min(block, total - i)) for i in range(0, total, block)], 2)
    return Spans(found[0], found[1]), found[2]


def _without_padding(spans: Spans, real: Tensor) -> tuple[Spans, Tensor | None]:
    """Spans of real keys alone. If padding lies between keys, also the order that closes it."""
    ranks = pad(real.cumsum(1), (1, 0))
    order = None
    if can_read(real) and _is_gapless(real):
        ranks = ranks + real.byte().argmax(1, keepdim=True)
    else:
        order = (~real).byte().argsort(dim=1, stable=True)
    ranks = ranks.expand(len(spans.end), -1)
    return Spans(ranks.gather(1, spans.start), ranks.gather(1, spans.end)), order
