"""What the GQA and MLA plugins have in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionType,
    CommonAttentionMetadata,
)

from quire._config import Config, Shard
from quire._engine_step import KeptPlans
from quire.vllm._layers import LatentLayer, Step
from quire.vllm._memory import HoldsWorkspace, release_workspaces

DTYPES = [torch.float16, torch.bfloat16] + ([torch.float32] if current_platform.is_cpu() else [])
KV_CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


class Capabilities(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    supported_kv_cache_dtypes: ClassVar[list[str]] = KV_CACHE_DTYPES

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        if (use_mla, use_sparse) == (cls.is_mla(), cls.is_sparse()):
            return None
        name = "QUIRE_MLA_SPARSE" if use_sparse else "QUIRE_MLA" if use_mla else "QUIRE"
        return f"use --attention-backend {name} for this model"


def check_layer(attn_type: str, kv_cache_dtype: str, known: list[str] = KV_CACHE_DTYPES) -> None:
    """vLLM's CPU platform builds layers without asking what the backend supports."""
    if attn_type != AttentionType.DECODER:
        raise NotImplementedError(f"attn_type is {attn_type}, but Quire's plugin serves decoders")
    if kv_cache_dtype not in known:
        raise NotImplementedError(
            f"kv_cache_dtype is {kv_cache_dtype}; with Quire use {', '.join(known)}"
        )


def check_latent_layer(settings: dict[str, Any], known: list[str] = KV_CACHE_DTYPES) -> None:
    check_layer(settings["attn_type"], settings["kv_cache_dtype"], known)
    for name in "alibi_slopes", "sliding_window", "logits_soft_cap":
        if settings[name]:
            raise NotImplementedError(f"{name} is set, but Quire's MLA backends have none")


def cache_dtype(kv_cache_dtype: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if kv_cache_dtype.startswith("fp8") else dtype


def is_static_fp8(quant_key: Any) -> bool:
    """Whether a layer's input is quantized as `out_scale` does it."""
    return bool(quant_key == kFp8StaticTensorSym)


class OverLatentCache(HoldsWorkspace):
    """Comes before vLLM's class among the bases of a dense or a sparse MLA layer."""

    _layer: LatentLayer
    head_size: int
    kv_cache_dtype: str

    def _config(self, query_heads: int, max_entries: int = 0) -> Config:
        dtype = self._vllm_config.model_config.dtype
        return Config(
            query_heads=query_heads,
            kv_heads=1,
            key_dim=self.head_size,
            value_dim=self._layer.latent_dim,
            latent=True,
            dtype=dtype,
            kv_dtype=cache_dtype(self.kv_cache_dtype, dtype),
            kv_format=self._layer.kv_format,
            max_entries=max_entries,
            causal=True,
            batch_invariant=self._layer.batch_invariant,
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # From 0.33 on: the scale is 1, so applying it changes nothing.
    ) -> None:
        if kv_cache.numel() > 0:
            self._layer.write(kv_c_normed, k_pe, kv_cache, slot_mapping.flatten(), k_scale)


class Building:
    """Comes before vLLM's class among a metadata builder's bases."""

    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS
    kv_cache_spec: Any

    def _start(self, vllm_config: Any) -> None:
        release_workspaces(vllm_config)
        self._plans = KeptPlans()
        self._shard = _shard_of_this_rank(vllm_config)
        # vLLM does not advance a rank's own lengths between all drafts.
        self.supports_draft_decode_metadata_update = self._shard is None

    def _step(self, common: CommonAttentionMetadata) -> Step:
        return Step(
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            block_size=self.kv_cache_spec.block_size,
            num_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            causal=common.causal,
            shard=self._shard,
            local_seq_lens=common.dcp_local_seq_lens,
            kept=self._plans,
        )

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Every forward pass schedules itself anew, from the lengths that vLLM has advanced."""


def _shard_of_this_rank(vllm_config: Any) -> Shard | None:
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size == 1:
        return None
    group = get_dcp_group()
    return Shard(group.rank_in_group, group.world_size, parallel.cp_kv_cache_interleave_size)
