"""The layers of sparse models, whose indexer has chosen the keys of each query."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

import quire
from quire.transformers._spans import can_read, require

KEYWORDS = "indices", "block_indices", "real_key_counts"


def is_sparse(module: torch.nn.Module, kwargs: dict[str, Any]) -> bool:
    has_blocks = kwargs.get("block_indices") is not None and "real_key_counts" in kwargs
    chosen = has_blocks or kwargs.get("indices") is not None
    return chosen and hasattr(module, "indexer")


def reveal_padding(model: torch.nn.Module) -> None:
    """MiniMax M3 hands attention whole blocks of keys, but not which of those keys are padding."""
    layer_class = getattr(inspect.getmodule(type(model)), "MiniMaxM3VLAttention", None)
    if layer_class is None or hasattr(layer_class.forward, "reveals_padding"):
        return
    stock = layer_class.forward

    @functools.wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.indexer is not None and layer.config._attn_implementation == "quire":
            kwargs["real_key_counts"] = kwargs["attention_mask"]
        return stock(layer, *args, **kwargs)

    vars(forward)["reveals_padding"] = True
    layer_class.forward = forward


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Returns the output, and which of the [batch, queries] see no key."""
    if kwargs.get("indices") is None:
        return _attend_blocks(module.indexer.block_size, q, k, v, kwargs, options)
    entries = kwargs["indices"].int()
    counts = ((entries >= 0) & (entries < k.shape[1])).sum(2)
    if kwargs.get("cu_seq_lens_q") is None and (firsts := _document_starts(q, kwargs)) is not None:
        require(
            ~(firsts & (counts > 1)).any(),
            "this model's indexer chose keys across packed documents; pass cu_seq_lens_q for Quire "
            "to keep them apart",
        )
    return quire.attention(q, k, v, selection=quire.Selection(entries), **options), counts == 0


def _attend_blocks(
    size: int, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    blocks, own_keys = kwargs["block_indices"].transpose(1, 2).int(), kwargs["cache_position"]
    # The counts are running totals, after a negative entry for each unused slot of a static cache.
    counts, keys = kwargs["real_key_counts"], torch.arange(k.shape[1], device=k.device)
    real = counts.diff().gather(1, (keys - counts[:, :1]).clamp(max=counts.shape[1] - 2)) > 0
    real &= keys <= own_keys[-1]
    if (firsts := _document_starts(q, kwargs)) is not None:
        follows_a_key = real.cumsum(1)[:, own_keys] > 1
        require(
            ~(firsts & real[:, own_keys] & follows_a_key).any(),
            "this model's indexer chooses keys across packed documents, so Quire cannot keep them "
            "apart; give each a row of its own",
        )
    lens = (own_keys[-1] + 1).repeat(len(k))
    starts = lens - real.sum(1)
    layout = {"kv_lens": lens, "causal": True}
    if can_read(real) and not (real & (keys < starts[:, None])).any():  # Padding is on the left.
        selection, layout["kv_starts"] = quire.Selection(blocks.contiguous(), span=size), starts
    else:
        entries = (blocks[..., None] * size + torch.arange(size).to(blocks)).flatten(3)
        is_real = real.gather(1, entries.flatten(1).clamp(0, len(keys) - 1).long())
        selection = quire.Selection(entries.masked_fill(~is_real.view(entries.shape), -1))
    out = quire.attention(q, k, v, selection=selection, **layout, **options)
    return out, (blocks[:, :, 0] < 0).all(2)


def _document_starts(q: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """Marks the [batch, queries] that start a document, if the keywords may pack several."""
    if q.shape[1] == 1:
        return None
    if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
        tokens = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(q.shape[:2])
        return torch.isin(tokens, offsets[1:].to(tokens))
    if (ids := kwargs.get("seq_idx")) is not None:
        return ids.diff(prepend=ids[:, :1]) != 0
    positions = kwargs.get("position_ids")
    return None if positions is None or positions.shape[1:] != q.shape[1:2] else positions == 0
