"""vLLM's classes for sparse MLA, in which every query attends to the keys that an indexer chose."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import (
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
    MultipleOf,
)

from quire._config import Config
from quire.vllm import _indexer
from quire.vllm._common import (
    KV_CACHE_DTYPES,
    Building,
    Capabilities,
    OverLatentCache,
    check_latent_layer,
)
from quire.vllm._layers import LatentLayer, Step

_PACKED = "fp8_ds_mla"


class _Pages(Capabilities):
    """What attention and its indexer share: vLLM gives both caches the same blocks."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = [*KV_CACHE_DTYPES, _PACKED]

    @staticmethod
    def get_builder_cls() -> type["QuireSparseBuilder"]:
        return QuireSparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64  # That of vLLM's own indexer.


class QuireSparseBackend(_Pages):
    @staticmethod
    def get_name() -> str:
        return "QUIRE_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type["QuireSparseImpl"]:
        return QuireSparseImpl

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class QuireIndexerBackend(_Pages):
    """That of an indexer's cache, which has metadata but no layer."""

    @staticmethod
    def get_name() -> str:
        return "QUIRE_INDEXER"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("an indexer's cache has no attention of its own")


@dataclass(kw_only=True)
class QuireSparseMetadata(MLACommonMetadata[Any]):
    step: Step


class QuireSparseBuilder(Building, AttentionMetadataBuilder[QuireSparseMetadata]):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._start(vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> QuireSparseMetadata:
        common = common_attn_metadata
        if common.causal is not True:
            raise NotImplementedError("causal is not True, but Quire's sparse MLA is always causal")
        return QuireSparseMetadata(
            num_reqs=common.num_reqs,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            num_actual_tokens=common.num_actual_tokens,
            query_start_loc=common.query_start_loc,
            slot_mapping=common.slot_mapping,
            # To vLLM, a decode is whatever attends in the absorbed form.
            num_decodes=common.num_reqs,
            num_decode_tokens=common.num_actual_tokens,
            num_prefills=0,
            step=self._step(common),
        )


class QuireSparseImpl(
    OverLatentCache, SharedTopkIndicesBuffer, MLAAttentionImpl[QuireSparseMetadata]
):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(self, sinks: Tensor | None = None, **settings: Any) -> None:
        check_latent_layer(settings, _Pages.supported_kv_cache_dtypes)
        self._vllm_config = get_current_vllm_config()
        if self._vllm_config.attention_config.hisparse_config is not None:
            raise NotImplementedError(
                "hisparse_config is set, but Quire reads keys on the GPU only"
            )
        self.num_heads = settings["num_heads"]
        self.num_kv_heads = settings["num_kv_heads"]
        self.head_size = settings["head_size"]
        self.scale = float(settings["scale"])
        self.kv_cache_dtype = settings["kv_cache_dtype"]
        self.kv_lora_rank = settings["kv_lora_rank"]
        self.init_topk_indices_buffer(settings["indexer"], settings["topk_indices_buffer"])
        if index_layer := _indexer.take_over(settings["indexer"], QuireIndexerBackend):
            self.second_config = index_layer.config(self._vllm_config.cache_config.block_size)
        self._layer = LatentLayer(
            scale=self.scale,
            latent_dim=self.kv_lora_rank,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            kv_format="latent656" if self.kv_cache_dtype == _PACKED else None,
            sinks=sinks,
        )

    def largest_config(self, layer: Any) -> Config:
        return self._config(self.num_heads, self.topk_indices_buffer.shape[1])

    def record_logical_topk_ready(self) -> None:
        """vLLM's own backends now turn positions into slots. Quire reads the positions."""

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: QuireSparseMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        positions = self.topk_indices_buffer[: attn_metadata.num_actual_tokens]
        step, cache = attn_metadata.step, kv_c_and_k_pe_cache
        return self._layer.attend(step, q, cache, layer._k_scale, positions)
