"""vLLM's classes for MLA: absorbed attention over the cache, and prefill on expanded heads."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from quire._attention import attention
from quire._config import Config
from quire.vllm._common import (
    DTYPES,
    Building,
    Capabilities,
    OverLatentCache,
    check_latent_layer,
    is_static_fp8,
)
from quire.vllm._layers import LatentLayer, Step

# An absorbed query takes 3.4 times the arithmetic of an expanded one, but spares expanding the
# cache. At DeepSeek's sizes the two cost the same at about 170 queries.
_MOST_ABSORBED_QUERIES = 128


class QuireMlaBackend(Capabilities, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "QUIRE_MLA"

    @staticmethod
    def get_impl_cls() -> type["QuireMlaImpl"]:
        return QuireMlaImpl

    @staticmethod
    def get_builder_cls() -> type["QuireMlaBuilder"]:
        return QuireMlaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [320, 576]


@dataclass
class QuireDecodeMetadata(MLACommonDecodeMetadata):
    step: Step


class QuireMlaBuilder(Building, MLACommonMetadataBuilder[MLACommonMetadata]):
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.VARLEN
    reorder_batch_threshold: int = _MOST_ABSORBED_QUERIES

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        self._start(vllm_config)
        if envs.VLLM_BATCH_INVARIANT:  # The two forms round differently, so only one may be used.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> MLACommonMetadata:
        # A graph cannot move the line between decodes and prefills, so it absorbs every query.
        threshold = self.reorder_batch_threshold
        self.reorder_batch_threshold = max(threshold, common_attn_metadata.max_query_len)
        try:
            return self.build(0, common_attn_metadata)
        finally:
            self.reorder_batch_threshold = threshold

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> QuireDecodeMetadata:
        totals = dcp_tot_seq_lens_device
        step = Step(
            query_start_loc=query_start_loc_device,
            seq_lens=seq_lens_device if totals is None else totals,
            block_table=block_table_tensor,
            block_size=self.page_size,
            num_tokens=num_decode_tokens,
            max_query_len=max_query_len,
            shard=self._shard,
            local_seq_lens=seq_lens_device,
            kept=self._plans,
        )
        return QuireDecodeMetadata(block_table_tensor, seq_lens_device, totals, step)


class QuireMlaImpl(OverLatentCache, MLACommonImpl[MLACommonMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False

    def __init__(self, **settings: Any) -> None:
        check_latent_layer(settings)
        super().__init__(**settings)
        self.supports_quant_query_input = False
        self._layer = LatentLayer(
            scale=self.scale,
            latent_dim=self.kv_lora_rank,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        self._vllm_config = get_current_vllm_config()
        choices = self._vllm_config.attention_config
        if choices.mla_prefill_backend is None:  # The layer reads this next.
            choices.mla_prefill_backend = MLAPrefillBackendEnum["QUIRE"]

    def largest_config(self, layer: Any) -> Config:
        return self._config(self.num_heads * self.dcp_world_size)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        step = attn_metadata.decode.step
        return self._layer.attend(step, q, kv_c_and_k_pe_cache, layer._k_scale)


class QuireMlaPrefillBackend(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @staticmethod
    def get_name() -> str:
        return "QUIRE"

    @classmethod
    def supports_compute_capability(cls, device_capability: Any) -> bool:
        return device_capability is None or Capabilities.supports_compute_capability(
            device_capability
        )

    def supports_out(self) -> bool:
        return True

    def supports_quant_output(self, quant_key: Any) -> bool:
        return is_static_fp8(quant_key)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        prefill = self._prefill_metadata
        result = self._attend(
            q,
            k,
            v,
            prefill,
            prefill.query_start_loc,
            prefill.max_query_len,
            True,
            out,
            output_scale,
        )
        return result if return_softmax_lse else result[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(q, k, v, chunk, chunk.cu_seq_lens, chunk.max_seq_len, False, out)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: Any,
        kv_offsets: Tensor,
        max_kv_len: int,
        causal: bool,
        out: Tensor | None,
        out_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`queries` has their offsets and longest length. The LSE is [heads, tokens]."""
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
        out = attention(
            q,
            k,
            v,
            q_offsets=queries.query_start_loc,
            max_query_len=queries.max_query_len,
            kv_offsets=kv_offsets,
            max_kv_len=max_kv_len,
            causal=causal,
            scale=self.scale,
            out=out,
            out_scale=out_scale,
            lse=lse.T,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        return out, lse
