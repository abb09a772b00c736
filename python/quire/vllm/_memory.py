"""Shows Quire's workspaces to vLLM's memory profile, which runs the model without attention."""

from collections import Counter
from typing import Any

import torch

from quire._config import Config, Limits
from quire._engine_step import rounded_up
from quire._plan import Plan


class HoldsWorkspace:
    """A layer that holds its share of a workspace from loading until the cache has been sized."""

    _vllm_config: Any
    held: torch.Tensor | None = None
    is_profiled = False
    # Of an indexer or an expanded prefill. The layers that have one share a plan for it.
    second_config: Config | None = None

    def largest_config(self, layer: Any) -> Config:
        raise NotImplementedError

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        # Under sleep mode this would come from the weights' pool, which nothing else can reuse.
        if self.is_profiled or self._vllm_config.model_config.enable_sleep_mode:
            return
        context = self._vllm_config.compilation_config.static_forward_context
        layers = {holder: x for x in context.values() if (holder := _holder(x))}
        kinds = Counter(holder.largest_config(x) for holder, x in layers.items())
        config, device = self.largest_config(layers[self]), layers[self]._k_scale.device
        # vLLM cuts each kind of layer into groups the size of the rarest, and each has a plan.
        groups = -(-kinds[config] // min(kinds.values()))
        size = groups * Plan.workspace_bytes(config, self._largest_batch(), device)
        share = -(-size // kinds[config])
        if self.second_config is not None:
            size = Plan.workspace_bytes(self.second_config, self._largest_batch(), device)
            share += -(-size // sum(holder.second_config is not None for holder in layers))
        self.held = torch.empty(share, dtype=torch.uint8, device=device)

    def _largest_batch(self) -> Limits:
        scheduler = self._vllm_config.scheduler_config
        limits = Limits(
            max_sequences=scheduler.max_num_seqs,
            max_tokens=scheduler.max_num_batched_tokens,
            max_query_len=scheduler.max_num_batched_tokens,
            max_kv_len=self._vllm_config.model_config.max_model_len,
        )
        return rounded_up(limits)


def release_workspaces(vllm_config: Any) -> None:
    """For a builder to call: vLLM makes the first when its profile is over."""
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if holder := _holder(layer):
            holder.held, holder.is_profiled = None, True


def _holder(layer: Any) -> HoldsWorkspace | None:
    impl = getattr(layer, "impl", None)
    return impl if isinstance(impl, HoldsWorkspace) else None
