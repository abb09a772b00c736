"""Quire as vLLM's attention backend: `--attention-backend QUIRE`, QUIRE_MLA or QUIRE_MLA_SPARSE.

vLLM finds this plugin by itself once the package is installed. Its CPU platform ignores the choice
of backend, so there set QUIRE_VLLM_CPU=1 instead. docs/engines.md has the details.
"""

import functools
import logging
import os
from collections.abc import Callable
from enum import Enum

__all__ = ["register"]

_GQA = "quire.vllm._gqa.QuireBackend"
_MLA = "quire.vllm._mla.QuireMlaBackend"
_MLA_SPARSE = "quire.vllm._sparse.QuireSparseBackend"
_MLA_PREFILL = "quire.vllm._mla_prefill.QuireMlaPrefillBackend"
_UNEQUAL_DIMS = "quire.vllm._unequal_dims.Backend"
_TESTED = "0.32", "0.33"


@functools.cache
def register() -> None:
    """Adds Quire's names to vLLM's registries. vLLM calls this in each of its processes.

    Call it yourself before LLM(attention_config=...), which reads the names before that.
    """
    import vllm

    is_tested = ".".join(vllm.__version__.split(".")[:2]) in _TESTED
    if not is_tested:
        logging.getLogger("vllm.quire").warning(
            "Quire's plugin is tested with vLLM %s, but this is %s, and attention backends change "
            "between releases. If QUIRE is unknown or fails, install a tested vLLM.",
            " and ".join(_TESTED),
            vllm.__version__,
        )
    try:
        _register()
    except (ImportError, AttributeError, ValueError):
        if is_tested:  # Otherwise vLLM must still start with its own backends.
            raise


def replaces_cpu_backends() -> bool:
    from vllm.platforms import current_platform

    return os.environ.get("QUIRE_VLLM_CPU") == "1" and bool(current_platform.is_cpu())


def _register() -> None:
    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.backends.mla.prefill import registry as prefill_registry

    backends, register_backend = registry.AttentionBackendEnum, registry.register_backend
    prefills = prefill_registry.MLAPrefillBackendEnum
    register_prefill = prefill_registry.register_mla_prefill_backend
    _add_member(backends, register_backend, "QUIRE", _GQA)
    _add_member(backends, register_backend, "QUIRE_MLA", _MLA)
    _add_member(backends, register_backend, "QUIRE_MLA_SPARSE", _MLA_SPARSE)
    _add_member(prefills, register_prefill, "QUIRE", _MLA_PREFILL)
    if not backends.FLASH_ATTN_DIFFKV.is_overridden():
        register_backend(backends.FLASH_ATTN_DIFFKV, _UNEQUAL_DIMS)

    if os.environ.get("QUIRE_VLLM_CPU") == "1":
        register_backend(backends.CPU_ATTN, _GQA)
        for member in backends.CPU_MLA, backends.AMX_MLA:
            register_backend(member, _MLA)
        for member in prefills.CPU, prefills.ZEN_CPU:
            register_prefill(member, _MLA_PREFILL)


def _add_member(enum: type[Enum], add: Callable[[str, str], object], name: str, path: str) -> None:
    if name in enum.__members__:
        return
    add(name, path)
    # A spawned process unpickles vLLM's config, and this member in it, before it loads plugins.
    vars(enum[name])["__reduce_ex__"] = lambda protocol: (_find_member, (enum, name))


def _find_member(enum: type[Enum], name: str) -> Enum:
    register()
    return enum[name]
