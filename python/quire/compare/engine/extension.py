"""What the comparison adds to each of vLLM's workers, which import this module by name."""

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import quire

SEEDED = "quire_seeded"


@register_model_loader(SEEDED)
class SeededLoader(DummyModelLoader):
    """vLLM's dummy weights are all but zero, which flattens every softmax and spares power."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        for name, parameter in model.named_parameters():
            weights = parameter.data
            if not weights.is_floating_point() or weights.itemsize < 2 or weights.ndim == 0:
                continue
            random = torch.Generator(weights.device).manual_seed(zlib.crc32(name.encode()))
            if weights.ndim > 1:  # Keeps the size of activations, so that attention matters.
                weights.normal_(0, weights.shape[-1] ** -0.5, generator=random)
            elif "norm" in name and name.endswith("weight"):
                weights.fill_(1)


class Extension:
    model_runner: Any

    def quire_describe(self) -> dict[str, Any]:
        groups = (group for alike in self.model_runner.attn_groups for group in alike)
        return {
            "backends": sorted({group.backend.get_name() for group in groups}),
            "calls": quire.call_count(),
        }
