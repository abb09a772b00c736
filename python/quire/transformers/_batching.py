"""The attention functions of continuous batching, where the batch's one row packs all requests."""

from typing import Any

import torch
from torch import Tensor

import quire
from quire.transformers._forward import padded_forward
from quire.transformers._keywords import scoring


def paged_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Continuous batching in Transformers 5.17."""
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
    return _attend_packed(query, k, v, _window_of(module, kwargs), layout, kwargs)[None], None


def _window_of(module: torch.nn.Module, kwargs: dict[str, Any]) -> int | None:
    """Many models state a window only in the masks that they make, so the config decides."""
    config = getattr(module, "config", None)
    if config is None:
        return kwargs.get("sliding_window")
    types = getattr(config, "layer_types", None)
    slides = types is None or types[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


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
        **scoring(kwargs),
    )


def _tokens_first(packed: Tensor) -> Tensor:
    return packed[0].transpose(0, 1)
