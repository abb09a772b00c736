"""Importing this module registers Quire with Hugging Face Transformers.

Load a model with attn_implementation="quire". It serves generate, plain forward passes and
continuous batching.
"""

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from quire.transformers import _batching, _forward, _keywords, _mask, _models, _sparse

__all__: list[str] = []

AttentionInterface.register("quire", _forward.padded_forward)
AttentionMaskInterface.register("quire", _mask.make_mask)

# Continuous batching runs under a second name, for which Transformers makes no mask.
if "paged|sdpa" in AttentionInterface():
    _BATCHING = "paged|quire"
    AttentionInterface.register(_BATCHING, _batching.paged_forward)
else:
    _BATCHING = "quire_batching"  # These releases strip the prefix "paged|".
    AttentionInterface.register(_BATCHING, _batching.gathered_forward)

_stock_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn


def _keep_quire(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Continuous batching replaces or refuses an attention that is not its own, and has no hook."""
    if model.config._attn_implementation == "quire":
        model.set_attn_implementation(_BATCHING)
        manager._original_attn_impl = "quire"  # The manager restores it when it stops.
    elif model.config._attn_implementation != _BATCHING:
        _stock_switch(manager, model, *args, **kwargs)


ContinuousBatchingManager.switch_to_cb_friendly_attn = _keep_quire

_stock_choice = PreTrainedModel.get_correct_attn_implementation


def _check_model(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
    """Transformers accepts a registered name even for a model that will never call it."""
    if requested_attention in ("quire", _BATCHING):
        _models.refuse_attention_of_its_own(model)
        _keywords.note_inputs_of(model)
        _sparse.reveal_padding(model)
    return _stock_choice(model, requested_attention, *args, **kwargs)


PreTrainedModel.get_correct_attn_implementation = _check_model
