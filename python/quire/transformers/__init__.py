"""Importing this module registers Quire with Hugging Face Transformers.

Load a model with attn_implementation="quire". It serves generate, plain forward passes and
continuous batching.
"""

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from quire.transformers import _forward, _mask

AttentionInterface.register("quire", _forward.padded_forward)
AttentionMaskInterface.register("quire", _mask.key_ranges)

_HAS_PAGED_NAMES = "paged|sdpa" in AttentionInterface()
if _HAS_PAGED_NAMES:
    AttentionInterface.register("paged|quire", _forward.paged_forward)

_stock_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn


def _keep_quire(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Continuous batching replaces or refuses an attention that is not its own, and has no hook."""
    if model.config._attn_implementation != "quire":
        _stock_switch(manager, model, *args, **kwargs)
    elif _HAS_PAGED_NAMES:
        model.set_attn_implementation("paged|quire")
        manager._original_attn_impl = "quire"  # The manager restores it when it stops.


ContinuousBatchingManager.switch_to_cb_friendly_attn = _keep_quire
