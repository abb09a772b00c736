"""Tells SGLang's MLA layers in which form to hand over their queries."""

from typing import Any

from sglang.srt.models.deepseek_common import attention_backend_handler as policies
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS


def choose_forms(backend: str, model_config: Any) -> None:
    # Backends on this list get the latent and rotary parts apart, which spares two copies.
    takes_parts = FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
    takes_parts[:] = [name for name in takes_parts if name != backend]
    if getattr(model_config, "llama_4_scaling", None) is None:
        takes_parts.append(backend)
        policy = policies.handle_attention_triton
    else:  # SGLang scales queries by their position only where they are absorbed and whole.
        policy = _always_absorbed
    policies.AttentionBackendRegistry.register(backend, policy)


def _always_absorbed(layer: Any, forward_batch: Any) -> Any:
    return policies.AttnForwardMethod.MLA
