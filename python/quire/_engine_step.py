"""One forward pass of an engine, which plans itself when its first layer asks."""

import copy
from typing import Any, TypeVar

import torch

from quire._config import Config, Limits
from quire._plan import Plan

AnyStep = TypeVar("AnyStep", bound="EngineStep")

_EXACT_QUERY_LENS = 64  # Up to here the count of queries chooses among kernels.


def rounded_up(limits: Limits) -> Limits:
    """Limits that many steps in a row have in common."""

    def power_of_two(count: int) -> int:
        return 1 << (count - 1).bit_length()

    longest = limits.max_query_len
    return Limits(
        max_sequences=power_of_two(limits.max_sequences),
        max_tokens=power_of_two(limits.max_tokens),
        max_query_len=longest if longest <= _EXACT_QUERY_LENS else power_of_two(longest),
        max_kv_len=power_of_two(limits.max_kv_len),
    )


class KeptPlans:
    """The last plan for each kind of layer, which serves the next step if that is of like size."""

    def __init__(self) -> None:
        self._plans: dict[Config, tuple[object, Plan]] = {}
        self.users: dict[Config, object] = {}  # Stands for the step that each has scheduled.

    def get(self, config: Config, limits: Limits, device: torch.device) -> Plan:
        limits = rounded_up(limits)
        purpose = limits, torch.cuda.current_stream(device) if device.type == "cuda" else None
        if config not in self._plans or self._plans[config][0] != purpose:
            self._plans.pop(config, None)  # Its workspace can serve the new one.
            self._plans[config] = purpose, Plan(config, limits, device)
        return self._plans[config][1]


class EngineStep:
    """A batch, and a plan for each kind of layer that attends to it.

    Plans are scheduled inside the forward pass, and a CUDA graph of it gets plans of its own. It
    thus contains their set-up, their workspace and the scheduling kernel, is right for whatever the
    batch's tensors hold when it is replayed, and needs nothing prepared before a replay.

    Args:
        limits: The largest batch that the tensors may come to describe.
        kept: Where passes outside a graph find their plans. By default the step has its own.
        batch: The arguments of Plan.schedule.
    """

    def __init__(self, limits: Limits, kept: KeptPlans | None = None, **batch: Any) -> None:
        self.limits = limits
        self.batch = batch
        self._kept = kept or KeptPlans()
        self._plans: dict[Config, tuple[object, Plan]] = {}
        self._name = object()

    def amended(self: AnyStep, **batch: Any) -> AnyStep:
        """Another step, which has these arguments of Plan.schedule too."""
        step = copy.copy(self)
        step.batch, step._plans, step._name = self.batch | batch, {}, object()
        return step

    def plan_for(self, layer: object, config: Config, device: torch.device) -> Plan:
        first_layer, plan = self._plans.get(config, (layer, None))
        # Meeting the first layer again means another pass: a capture after its warm-up, or a draft
        # model whose lengths were advanced in place.
        if plan is None or layer is first_layer or self._kept.users[config] is not self._name:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                plan = Plan(config, self.limits, device)
            else:
                plan = self._kept.get(config, self.limits, device)
            plan.schedule(**self.batch)
            self._plans[config] = first_layer, plan
            self._kept.users[config] = self._name
        return plan


def holds_fp8(cache: torch.Tensor) -> bool:
    return cache.element_size() == 1
