"""Stands where vLLM keeps its backend for keys and values of unequal size.

MiMo takes that backend by name, whichever one the user asked for. So the name leads here, to Quire
if that is what was asked for and otherwise to vLLM's own class.
"""

from vllm.config import get_current_vllm_config_or_none
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from quire.vllm import replaces_cpu_backends


def __getattr__(name: str) -> type:
    if name != "Backend":
        raise AttributeError(name)
    config = get_current_vllm_config_or_none()
    ours, theirs = AttentionBackendEnum["QUIRE"], AttentionBackendEnum.FLASH_ATTN_DIFFKV
    asked = config is not None and config.attention_config.backend is ours
    return resolve_obj_by_qualname((ours if asked or replaces_cpu_backends() else theirs).value)
