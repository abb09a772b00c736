"""The functions that a model's attention layers call, on [batch, heads, tokens, dim] tensors."""

from typing import Any

import torch
from torch import Tensor

import quire
from quire.transformers._mask import KeyRanges


def padded_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeyRanges | Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """attn_implementation="quire"."""
    with torch.no_grad():
        # Under autocast, rotary embedding leaves queries and keys in float32.
        q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
        options = _scoring(kwargs)
        if attention_mask is None:
            out = quire.attention(q, k, v, **options, **_own_mask(module, kwargs))
        elif isinstance(attention_mask, KeyRanges):
            out = _attend_to_ranges(q, k, v, attention_mask, options)
        else:
            raise NotImplementedError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but Quire takes no "
                "ready-made mask; pass a [batch, tokens] one, or use attn_implementation='sdpa'"
            )
    return _without_backward(out, query, key, value), None


def paged_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Continuous batching in Transformers 5.17. The one row of the batch packs all requests."""
    cache = kwargs.get("cache")
    if cache is None:
        raise ValueError(
            "attn_implementation='paged|quire' is only for continuous batching; use 'quire' for "
            "generate and for plain forward passes"
        )
    group, index = cache.layer_index_to_group_indices[module.layer_idx]
    reads, writes = kwargs["read_index"], kwargs["write_index"]
    window = cache.sliding_windows[module.layer_idx]
    slides = window != 1  # The cache's mark for a layer without a window.
    kv_offsets = kwargs["cu_seq_lens_k"]
    if isinstance(kv_offsets, dict):
        kv_offsets = kv_offsets["sliding_attention" if slides else "full_attention"]

    layout = {"kv_offsets": kv_offsets, "max_query_len": kwargs["max_seqlen_q"]}
    if slides or reads[group].numel() == 0:
        # A window's new tokens overwrite slots that are still needed, so its keys are gathered.
        k, v = cache.update(key, value, module.layer_idx, reads, writes)
    else:
        # The slots to read are a CSR table of one-token pages, so nothing is gathered.
        k, v = cache.key_cache[index][:, None], cache.value_cache[index][:, None]
        quire.write_kv(_tokens_first(key), _tokens_first(value), k, v, writes[group])
        layout["page_table"] = reads[group]
    return _attend_packed(query, k, v, window if slides else None, layout, kwargs), None


def gathered_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Continuous batching in later releases, whose cache gathers keys and narrows `kwargs`."""
    if "cu_seq_lens_k" not in kwargs:
        if len(query) > 1:  # Its padding would go unseen, since this name has no mask.
            raise ValueError("the model is batching continuously; stop its manager to call it")
        # The manager learns the cache's shapes from a plain pass over one sequence.
        return padded_forward(module, query, key, value, None, **kwargs)
    if kwargs.get("cache") is not None:  # Else the layer has asked it already.
        key, value = kwargs["cache"].update(key, value, module.layer_idx, kwargs)
    layout = {"kv_offsets": kwargs["cu_seq_lens_k"], "max_query_len": kwargs["max_length_q"]}
    k, v = _tokens_first(key), _tokens_first(value)
    return _attend_packed(query, k, v, kwargs.get("sliding_window"), layout, kwargs)[None], None


def _attend_packed(
    query: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    layout: dict[str, Any],
    kwargs: dict[str, Any],
) -> Tensor:
    q = _tokens_first(query)
    return quire.attention(
        q,
        k,
        v,
        q_offsets=kwargs["cu_seq_lens_q"],
        causal=True,
        window=(window - 1, 0) if window else (-1, -1),
        out=q.new_zeros((*q.shape[:-1], v.shape[-1])),  # A graph's padding rows are not written.
        **layout,
        **_scoring(kwargs),
    )


def _tokens_first(packed: Tensor) -> Tensor:
    return packed[0].transpose(0, 1)


def _scoring(kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in ("dropout", "position_bias", "head_mask", "output_attentions"):
        value = kwargs.get(name)
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(
                f"the model uses {name}, which Quire lacks; "
                + ("call model.eval()" if name == "dropout" else "use attn_implementation='eager'")
            )
    sinks = kwargs.get("s_aux")
    return {
        "scale": kwargs.get("scaling"),
        "soft_cap": kwargs.get("softcap") or 0.0,
        "sinks": None if sinks is None else sinks.detach().float(),
    }


def _own_mask(module: torch.nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """For a layer whose model makes no mask, such as a vision encoder's."""
    causal = kwargs.get("is_causal")
    size = kwargs.get("sliding_window")
    return {
        "causal": getattr(module, "is_causal", True) if causal is None else causal,
        "window": (size - 1, size - 1) if size else (-1, -1),
    }


def _attend_to_ranges(
    q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, options: dict[str, Any]
) -> Tensor:
    rows = ranges.rows[:, None]
    if ranges.key_order is not None:
        k, v = k[rows, ranges.key_order], v[rows, ranges.key_order]
    if ranges.query_order is not None:
        q = q[rows, ranges.query_order]
    out = quire.attention(
        q,
        k,
        v,
        table_rows=ranges.rows,
        kv_lens=ranges.lengths,
        kv_starts=ranges.starts,
        causal=ranges.causal,
        window=ranges.window,
        **options,
    )
    return out if ranges.query_order is None else out[rows, ranges.query_order.argsort(dim=1)]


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
