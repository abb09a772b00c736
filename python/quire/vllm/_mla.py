"""vLLM's backend, metadata builder and layer for MLA."""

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
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from quire._config import Config
from quire.vllm._common import Building, Capabilities, OverLatentCache, check_latent_layer
from quire.vllm._layers import LatentLayer, Step
from quire.vllm._mla_prefill import QuireMlaPrefillBackend, expanded_config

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
            returns_lse=self.need_to_return_lse_for_decode,
        )
        self._vllm_config = get_current_vllm_config()
        choices = self._vllm_config.attention_config
        if choices.mla_prefill_backend is None:  # The layer reads this next.
            choices.mla_prefill_backend = MLAPrefillBackendEnum["QUIRE"]
        if choices.mla_prefill_backend.name == "QUIRE":
            self.second_config = expanded_config(
                self.num_heads,
                self.qk_head_dim,
                self.v_head_dim,
                self._vllm_config.model_config.dtype,
            )

    def largest_config(self, layer: Any) -> Config:
        return self._config(self.num_heads * self.dcp_world_size)

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        if isinstance(prefill := attn_metadata.prefill.prefill_backend, QuireMlaPrefillBackend):
            prefill.destination = output
        super().forward_mha(
            q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output, output_scale
        )

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        step = attn_metadata.decode.step
        return self._layer.attend(step, q, kv_c_and_k_pe_cache, layer._k_scale)
