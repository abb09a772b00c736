"""vLLM's backend, metadata builder and layer for multi-head and grouped-query attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from quire._config import Config, why_unsupported
from quire.vllm._common import Building, Capabilities, cache_dtype, check_layer, is_static_fp8
from quire.vllm._images import ImageSteps, keys_ahead
from quire.vllm._layers import GqaLayer, Ranks, Step
from quire.vllm._memory import HoldsWorkspace


class QuireBackend(Capabilities):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "QUIRE"

    @staticmethod
    def get_impl_cls() -> type["QuireImpl"]:
        return QuireImpl

    @staticmethod
    def get_builder_cls() -> type["QuireBuilder"]:
        return QuireBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        config = Config(query_heads=1, kv_heads=1, key_dim=head_size, dtype="float16", causal=True)
        return why_unsupported(config, "cuda") is None

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    # MiMo asks these two of the backend for its values, which are narrower than its keys.

    @classmethod
    def is_supported_on_current_device(cls, **shape: Any) -> bool:
        return True  # A shape that Quire lacks is then refused, and not passed to another backend.

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """Each layer reads the size from its own cache."""


@dataclass
class QuireMetadata(AttentionMetadata):
    step: Step
    num_actual_tokens: int
    slot_mapping: Tensor
    # Gemma 4 clears this, by name, for the layers in which its images are causal.
    mm_prefix_range: ImageSteps | None = None


class QuireBuilder(Building, AttentionMetadataBuilder[QuireMetadata]):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._start(vllm_config)
        if self._shard is not None and vllm_config.model_config.is_mm_prefix_lm:
            raise NotImplementedError(
                "Quire has no mask for bidirectional images under decode context parallelism; "
                "leave that out, or pass --language-model-only"
            )

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        if vllm_config.model_config.is_mm_prefix_lm:  # Only a step with images has key ranges.
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return cls._cudagraph_support

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> QuireMetadata:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise NotImplementedError("causal is a tensor, but Quire masks a whole batch alike")
        if common.rswa_prefix_lens is not None:
            raise NotImplementedError("Quire has no mask for R-SWA; use another backend")
        metadata = QuireMetadata(self._step(common), common.num_actual_tokens, common.slot_mapping)
        spans = common.mm_req_doc_ranges or {}
        if common.causal and common.max_query_len > 1 and any(spans.values()):
            lens = common.seq_lens_cpu_upper_bound.tolist()
            if (ahead := keys_ahead(spans, common.query_start_loc_cpu.tolist(), lens)) is not None:
                metadata.mm_prefix_range = ImageSteps(metadata.step, ahead)
        return metadata


class QuireImpl(HoldsWorkspace, AttentionImpl[QuireMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        check_layer(attn_type, kv_cache_dtype)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self._layer = GqaLayer(
            scale=self.scale,
            sliding_window=sliding_window,
            soft_cap=logits_soft_cap,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            ranks=_context_parallel_ranks() if self.dcp_world_size > 1 else None,
            sinks=sinks,
            slopes=self.alibi_slopes,
        )
        self._vllm_config = get_current_vllm_config()

    def largest_config(self, layer: Any) -> Config:
        return Config(
            query_heads=self.num_heads * self.dcp_world_size,
            kv_heads=self.num_kv_heads,
            key_dim=self.head_size,
            value_dim=layer.head_size_v,
            dtype=layer.dtype,
            kv_dtype=cache_dtype(self.kv_cache_dtype, layer.dtype),
            causal=True,
            window=((layer.sliding_window or 0) - 1, -1),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        # The ranks' partial results must be merged before they are rounded.
        return is_static_fp8(quant_key) and self.dcp_world_size == 1

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel() > 0:
            self._layer.write(key, value, kv_cache, slot_mapping, (layer._k_scale, layer._v_scale))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: QuireMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_block_scale is not None:
            raise NotImplementedError(
                "output_block_scale is given, but Quire's FP8 output has one scale; turn off "
                "fuse_attn_quant"
            )
        if attn_metadata is None:  # vLLM is measuring its memory.
            return output.zero_()
        scales = layer._k_scale, layer._v_scale
        images = attn_metadata.mm_prefix_range
        step = attn_metadata.step if images is None else images.within(self._layer.sliding_window)
        self._layer.attend(step, query, kv_cache, output, scales, output_scale)
        return output


def _context_parallel_ranks() -> Ranks:
    from vllm.v1.attention.ops import dcp

    group = get_dcp_group()
    all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
    combine = dcp.dcp_a2a_lse_reduce if all_to_all else dcp.cp_lse_ag_out_rs
    return Ranks(group.rank_in_group, group.all_gather, lambda out, lse: combine(out, lse, group))
