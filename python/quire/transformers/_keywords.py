"""The keywords that reach an attention function: each is computed, known to be idle, or refused.

A model passes on whatever it was called with, so most of them have nothing to do with attention.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

_COMPUTED = {
    *("scaling", "softcap", "s_aux", "is_causal", "sliding_window", "position_ids", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("max_seqlen_q", "max_seqlen_k", "cache", "read_index", "write_index"),
}
_EAGER = "use attn_implementation='eager'"
_SPARSE = "only a layer's own indexer may choose its keys, and not in continuous batching"
_LACKING = {
    "dropout": "call model.eval()",
    **dict.fromkeys(("position_bias", "head_mask", "output_attentions", "sinks"), _EAGER),
    **dict.fromkeys(("indices", "block_indices"), _SPARSE),
}
_idle = {
    # From tokenizers, processors and trainers.
    *("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
    *("labels", "shift_labels", "num_items_in_batch", "image_sizes"),
    # From generation.
    *("use_cache", "past_key_values", "cache_position", "logits_to_keep", "return_dict"),
    *("output_hidden_states", "output_router_logits", "logits_indices", "logits_processor_args"),
    # From the layers around attention.
    *("position_embeddings", "encoder_hidden_states", "encoder_attention_mask", "deterministic"),
}


def note_inputs_of(model: torch.nn.Module) -> None:
    """What a whole model takes by name, such as pixel_values, is not an option of attention."""
    _idle.update(inspect.signature(model.forward).parameters)


def scoring(keywords: dict[str, Any], taken: tuple[str, ...] = ()) -> dict[str, Any]:
    """The options of quire.attention that shape a score. The caller computes those in `taken`."""
    for name, value in keywords.items():
        is_off = value is None or (not isinstance(value, Tensor) and not value)
        if name in _COMPUTED or name in taken or is_off:
            continue
        if name in _LACKING:
            raise NotImplementedError(f"the model uses {name}, which Quire lacks; {_LACKING[name]}")
        if name not in _idle:
            raise NotImplementedError(
                f"attention is passed {name}, which Quire does not know and will not ignore; "
                f"leave it out, or {_EAGER}"
            )
    sinks = keywords.get("s_aux")
    return {
        "scale": keywords.get("scaling"),
        "soft_cap": keywords.get("softcap") or 0.0,
        "sinks": None if sinks is None else sinks.detach().float(),
    }
