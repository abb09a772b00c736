"""Lets vLLM build a sparse model where parts of it that have no bearing on Quire are missing."""

import importlib.util
import sys
from types import SimpleNamespace

from tiny_models import scaled_to_e4m3
from vllm.platforms import current_platform


def install():
    (_for_a_cpu if current_platform.is_cpu() else _for_a_gpu)()


def _for_a_gpu():
    from vllm.model_executor.layers import sparse_attn_indexer

    # The indexer's constructor asks for DeepGEMM, which Quire then replaces.
    sparse_attn_indexer.has_deep_gemm = lambda: True
    if importlib.util.find_spec("cutlass") is None:  # vLLM then takes its Triton kernel.
        sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = SimpleNamespace(
            fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *args, **kwargs: False
        )


def _for_a_cpu():
    """This platform refuses every sparse backend, and rounds the indexer's queries in Triton."""
    from vllm.model_executor.models import deepseek_v2

    stock = current_platform.get_attn_backend_cls

    def choose(backend, attn_selector_config, **options):
        if attn_selector_config.use_sparse:
            return backend.get_path()
        return stock(backend, attn_selector_config, **options)

    current_platform.get_attn_backend_cls = choose
    deepseek_v2.per_token_group_quant_fp8 = lambda x, *args, **kwargs: scaled_to_e4m3(x)
