"""Puts quire.top_keys in the place of vLLM's indexer, for the layers that Quire's backend serves.

An indexer is no part of an attention backend, but vLLM hands it to the backend's layer. Only that
instance is changed, so a model with another backend keeps vLLM's own.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op

from quire.vllm._layers import IndexLayer

_FUSED_MODEL = "vllm.models.deepseek_v32.attention"
_PORTABLE_MODEL = "vllm.model_executor.models.deepseek_v2"


def take_over(indexer: Any, backend: type) -> IndexLayer | None:
    """Returns None, and changes nothing, unless `indexer` scores single tokens as in V3.2."""
    op: Any = getattr(indexer, "indexer_op", None)
    if type(op) is not SparseAttnIndexer or type(op.k_cache) is not DeepseekV32IndexerCache:
        return None
    if op.head_dim != 128 or op.use_fp4_cache or op.compress_ratio != 1 or op.candidate_block_size:
        return None
    vllm_config, cache = get_current_vllm_config(), op.k_cache
    if current_platform.is_cuda() and not current_platform.has_device_capability(89):
        _avoid_tritons_fp8(indexer)
    layer = IndexLayer(heads=indexer.n_head, k=op.topk_tokens, dtype=vllm_config.model_config.dtype)
    cache.quire_layer = layer
    cache.get_attn_backend = lambda: backend

    def forward(hidden_states: Tensor, q: Tensor, k: Tensor | None, weights: Tensor) -> Tensor:
        buffer = indexer.topk_indices_buffer  # A draft model is later given its target's.
        new_keys = None if op.skip_k_cache_insert else k
        torch.ops.vllm.quire_top_keys(q, new_keys, weights, buffer, cache.prefix)
        return buffer

    op._forward_method = forward
    # Piecewise graphs are captured without a batch, so they must leave the indexer out.
    splits = vllm_config.compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in splits and "vllm::quire_top_keys" not in splits:
        splits.append("vllm::quire_top_keys")
    if type(indexer).__module__ == _FUSED_MODEL:
        _redirect_fused_model()
    return layer


def _avoid_tritons_fp8(indexer: Any) -> None:
    """Before sm_89, Triton cannot store the e4m3 that vLLM's fused kernels produce."""
    if type(indexer).__module__ == _FUSED_MODEL:
        raise NotImplementedError(
            "vLLM's fused code for this model needs compute capability 8.9; pass "
            f"""--model-class-overrides '{{"DeepseekV32ForCausalLM": "{_PORTABLE_MODEL}:"""
            f"""DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM": "{_PORTABLE_MODEL}:"""
            """GlmMoeDsaForCausalLM"}' and set VLLM_USE_BREAKABLE_CUDAGRAPH=1"""
        )
    indexer.use_fused_indexer_q = False


@functools.cache
def _redirect_fused_model() -> None:
    """This model calls vLLM's function by name, having stored the new keys itself."""
    module: Any = sys.modules[_FUSED_MODEL]
    stock = module.sparse_attn_indexer

    def sparse_attn_indexer(*args: Any, **kwargs: Any) -> None:
        _, name, _, q, _, new_keys, weights, *_, buffer = args[:14]
        if hasattr(get_forward_context().no_compile_layers[name], "quire_layer"):
            _top_keys(q, None if kwargs["skip_k_cache_insert"] else new_keys, weights, buffer, name)
        else:
            stock(*args, **kwargs)

    module.sparse_attn_indexer = sparse_attn_indexer


@eager_break_during_capture
def _top_keys(q: Tensor, new_keys: Tensor | None, weights: Tensor, out: Tensor, name: str) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:  # vLLM is measuring its memory.
        return
    metadata, cache = context.attn_metadata[name], context.no_compile_layers[name]
    if new_keys is not None:
        cache.quire_layer.write(new_keys, cache.kv_cache, metadata.slot_mapping)
    cache.quire_layer.choose(metadata.step, q, weights, cache.kv_cache, out)


direct_register_custom_op(
    "quire_top_keys", _top_keys, mutates_args=["out"], fake_impl=lambda *args, **kwargs: None
)
