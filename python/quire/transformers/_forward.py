"""The function that a model's attention layers call, on [batch, heads, tokens, dim] tensors."""

from typing import Any

import torch
from torch import Tensor

import quire
from quire.transformers import _sparse
from quire.transformers._keywords import scoring
from quire.transformers._mask import Mask
from quire.transformers._spans import UNBOUNDED, require


def padded_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """attn_implementation="quire"."""
    with torch.no_grad():
        is_sparse = _sparse.is_sparse(module, kwargs)
        options = scoring(kwargs, _sparse.KEYWORDS if is_sparse else ())
        # Under autocast, rotary embedding leaves queries and keys in float32.
        q, k, v = (_tokens_first(x.to(value.dtype)) for x in (query, key, value))
        if len(q) == 1:  # Learned queries serve a whole batch.
            q = q.expand(len(k), -1, -1, -1)
        if is_sparse:  # Its attention_mask only restates the indexer's choice.
            out, blind = _sparse.attend(module, q, k, v, kwargs, options)
            out = _as_eager_where_blind(out, blind, v, options)
        elif attention_mask is None:
            out = _attend_unmasked(module, q, k, v, kwargs, options)
        elif isinstance(attention_mask, Mask):
            out = _attend_masked(q, k, v, _between_documents(attention_mask, kwargs), options)
        else:
            raise NotImplementedError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but Quire takes no "
                "ready-made mask; pass a [batch, tokens] one, or use attn_implementation='sdpa'"
            )
    return _without_backward(out, query, key, value), None


def _tokens_first(heads_first: Tensor) -> Tensor:
    rows = heads_first.transpose(1, 2)
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _attend_unmasked(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kwargs: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """For a layer whose model makes no mask, such as a vision encoder's."""
    causal, size = kwargs.get("is_causal"), kwargs.get("sliding_window")
    options["causal"] = getattr(module, "is_causal", True) if causal is None else causal
    options["window"] = (size - 1, size - 1) if size else UNBOUNDED
    offsets = kwargs.get("cu_seq_lens_q")
    if offsets is None:
        return quire.attention(q, k, v, **options)
    require(
        offsets[-1] == q.shape[0] * q.shape[1],
        "cu_seq_lens_q must cover all tokens of the layer for Quire to part packed documents",
    )
    kv_offsets = kwargs.get("cu_seq_lens_k")
    out = quire.attention(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        q_offsets=offsets,
        kv_offsets=offsets if kv_offsets is None else kv_offsets,
        **options,
    )
    return out.unflatten(0, q.shape[:2])


def _between_documents(mask: Mask, kwargs: dict[str, Any]) -> Mask:
    """Transformers' masks part packed documents only if there is no cache. Keywords always do."""
    if mask.part_of is not None:  # The keywords still speak of all its queries.
        whole, rows = mask.part_of
        divided = _between_documents(whole, kwargs)
        return mask if divided is whole else divided[:, :, rows, :]
    shape = mask.spans.end.shape
    if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
        return mask.divided(offsets, lambda: _marked(mask, offsets, kwargs.get("cu_seq_lens_k")))
    if shape[1] == 1:
        return mask
    if (ids := kwargs.get("seq_idx")) is not None:
        return mask.divided(ids, lambda: ids != ids.roll(1, 1))
    positions = kwargs.get("position_ids")
    if positions is None or positions.shape[1:] != shape[1:]:
        return mask
    if mask.has_padding_mask or not mask.causal:
        return mask
    return mask.divided(positions, lambda: positions == 0)


def _marked(mask: Mask, q_offsets: Tensor, kv_offsets: Tensor | None) -> Tensor:
    """Marks the queries at these offsets."""
    total = mask.spans.end.numel()
    q_offsets = q_offsets.to(mask.positions.device, torch.int64)
    whole = (mask.positions[0] == 0) & (q_offsets[-1] == total)
    if kv_offsets is not None:
        whole &= (
            kv_offsets.shape == q_offsets.shape and (kv_offsets.to(q_offsets) == q_offsets).all()
        )
    require(
        whole,
        "cu_seq_lens_q must cover all tokens and equal cu_seq_lens_k, with nothing cached, for "
        "Quire to part packed documents",
    )
    marks = q_offsets.new_zeros(total + 1, dtype=torch.bool).index_fill(0, q_offsets, True)
    return marks[:-1].view(mask.spans.end.shape)


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
    made, needed = (*mask.spans.end.shape, mask.keys), (*q.shape[:2], k.shape[1])
    if made != needed:
        if mask.hides_nothing:
            return quire.attention(q, k, v, **options)
        raise NotImplementedError(
            f"the model made a mask for (batch, queries, keys) = {made} and applies it to "
            f"{needed}, which Quire cannot do; use attn_implementation='sdpa'"
        )
    keys, values = k, v
    if mask.key_order is not None:
        order = torch.arange(len(k), device=k.device)[:, None], mask.key_order.to(k.device)
        keys, values = k[order], v[order]
    layout = mask.layout.to(q.device)
    rows = q if layout.table_rows is None else q.flatten(0, 1)[:, None]
    out = quire.attention(rows, keys, values, **layout._asdict(), **options)
    out = out.view(*q.shape[:-1], v.shape[-1])
    return out if mask.blind is None else _as_eager_where_blind(out, mask.blind, v, options)


def _as_eager_where_blind(out: Tensor, blind: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """Eager attention hides a key with a finite number, so where it hides all it weighs them alike.

    A sink then takes all the weight.
    """
    blind = blind.to(out.device)[:, :, None, None]
    if options["sinks"] is not None:
        return out.masked_fill(blind, 0)
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], 2)
    return torch.where(blind, mean, out)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(
            "Quire has no backward pass; train with another attn_implementation"
        )


def _without_backward(out: Tensor, *inputs: Tensor) -> Tensor:
    """Lets model(...) run outside no_grad, yet keeps training from silently skipping attention."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _NoBackward.apply(out, *inputs)
    return out
