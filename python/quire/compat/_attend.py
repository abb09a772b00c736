"""quire.attention in the conventions that FlashAttention and FlashMLA share."""

import re
from typing import Any

import torch
from torch import Tensor

import quire
from quire._arrays import is_tracing

MAX_DIM = 256  # Of a head on a GPU, except in a latent cache.

# Quire's arguments as the drop-in functions call them, for error messages.
_NAMES = {
    "q_offsets": "cu_seqlens_q",
    "kv_offsets": "cu_seqlens_k",
    "q_lens": "seqused_q",
    "kv_starts": "cache_leftpad",
    "table_rows": "cache_batch_idx",
    "max_query_len": "max_seqlen_q",
    "max_kv_len": "max_seqlen_k",
    "scale": "softmax_scale",
    "soft_cap": "softcap",
}
KVCACHE_NAMES = {
    "k": "k_cache",
    "v": "v_cache",
    "new_k": "k",
    "new_v": "v",
    "kv_lens": "cache_seqlens",
}


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    names: dict[str, str],
    return_lse: bool,
    **options: Any,
) -> tuple[Tensor, Any]:
    """The output and the LSE, which has heads before tokens and is None if not wanted."""
    lse = None
    if return_lse:
        lse = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
        options["lse"] = lse.transpose(-1, -2)
    try:
        if v is None or (k.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0):
            out = quire.attention(readable(q), k, v, **options)
        else:
            out = _attend_padded(q, k, v, options)
    except (ValueError, TypeError, NotImplementedError) as error:
        rename_arguments(error, names)
        raise
    return out, lse


def rename_arguments(error: Exception, names: dict[str, str]) -> None:
    """Puts a drop-in function's names into the message, in place of Quire's."""
    renamed = _NAMES | names
    argument = r"(?:selection\.|extra\.)?\w+"
    error.args = (re.sub(argument, lambda word: renamed.get(word[0], word[0]), str(error)),)


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """Pads copies of everything to the kernels' head dims, as the originals do."""
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has shape {tuple(q.shape)}, but k has shape {tuple(k.shape)}")
    appends = "new_k" in options
    if appends:
        options.update(new_k=padded(options["new_k"]), new_v=padded(options["new_v"]))
    keys, values = padded(k), padded(v)
    out: Tensor = quire.attention(padded(q), keys, values, **options)
    if appends:
        copy_back(keys, k)
        copy_back(values, v)
    return out[..., : v.shape[-1]]


def padded(tensor: Tensor) -> Tensor:
    """With a last axis that is a multiple of 8."""
    return widened(tensor, (tensor.shape[-1] + 7) // 8 * 8) if tensor.shape[-1] % 8 else tensor


def copy_back(written: Tensor, cache: Tensor) -> None:
    """Updates `cache` after a write to padded(cache)."""
    if written is not cache:
        cache.copy_(written[..., : cache.shape[-1]])


def readable(tensor: Tensor) -> Tensor:
    """The originals copy a tensor whose last axis is not contiguous."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def scoring(
    q: Tensor, softmax_scale: float | None, causal: bool, window: tuple[int, int], softcap: float
) -> dict[str, Any]:
    return {
        "scale": q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        "causal": causal,
        "window": (max(window[0], -1), 0 if causal else max(window[1], -1)),
        "soft_cap": softcap,
    }


def varlen_layout(cu_seqlens_q: Tensor, max_seqlen_q: Any, max_seqlen_k: Any) -> dict[str, Any]:
    return {
        "q_offsets": cu_seqlens_q,
        "max_query_len": bound(max_seqlen_q),
        "max_kv_len": bound(max_seqlen_k),
    }


def bound(length: Any) -> Any:
    """A max_seqlen, which callers often leave in a tensor. A graph does without such a one."""
    if length is None or isinstance(length, torch.SymInt):
        return length
    return None if isinstance(length, Tensor) and is_tracing() else int(length)


def widened(tensor: Tensor, dim: int) -> Tensor:
    """With zeros added to make the last axis `dim` long."""
    missing = dim - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing > 0 else readable(tensor)


def token_places(tokens: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its index there, which is -1 for a token of no sequence.

    `tokens` is [sequences, tokens, ...], or [tokens, ...] with `offsets`. Both results broadcast
    to those leading axes.
    """
    rows = torch.arange(tokens.shape[0], device=tokens.device)
    if offsets is None:
        return rows[:, None], torch.arange(tokens.shape[1], device=tokens.device)[None]
    sequences = torch.searchsorted(offsets[1:-1].long(), rows, right=True)
    return sequences, torch.where(rows < offsets[-1], rows - offsets[sequences], -1)
