"""vLLM's backend for an MLA prefill on expanded heads."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from quire._attention import attention
from quire._config import Config, Limits
from quire._engine_step import KeptPlans
from quire._plan import Plan
from quire.vllm._common import DTYPES, Capabilities, is_static_fp8


def expanded_config(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> Config:
    """Of a prompt's new tokens, attending to each other."""
    return Config(
        query_heads=heads,
        kv_heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        dtype=dtype,
        table_form="ragged",
        causal=True,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )


class QuireMlaPrefillBackend(MLAPrefillBackend):
    """One serves all the layers of a group, and its first call in a step schedules for them."""

    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._plans = KeptPlans()
        self._scheduled: Plan | None = None
        # Where vLLM will copy the next result for new tokens, if that needs no merge.
        self.destination: Tensor | None = None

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

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._scheduled = None

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        destination, self.destination = self.destination, None
        if out is None and destination is not None and not return_softmax_lse:
            out = destination.view(v.shape)  # torch skips the copy of a tensor onto itself.
        if self._scheduled is None:
            self._scheduled = self._schedule(q, v)
        lse = _empty_lse(q) if return_softmax_lse else None
        out = self._scheduled.attend(
            q, k, v, scale=self.scale, out=out, out_scale=output_scale, lse=lse
        )
        return out if lse is None else (out, lse.T)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        lse = _empty_lse(q)
        out = attention(
            q,
            k,
            v,
            q_offsets=chunk.query_start_loc,
            max_query_len=chunk.max_query_len,
            kv_offsets=chunk.cu_seq_lens,
            max_kv_len=chunk.max_seq_len,
            scale=self.scale,
            out=out,
            lse=lse,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        return out, lse.T

    def _schedule(self, q: Tensor, v: Tensor) -> Plan:
        tokens, heads, key_dim = q.shape
        prefill = self._prefill_metadata
        offsets, longest = prefill.query_start_loc, prefill.max_query_len
        limits = Limits(
            max_sequences=len(offsets) - 1,
            max_tokens=tokens,
            max_query_len=longest,
            max_kv_len=longest,
        )
        config = expanded_config(heads, key_dim, v.shape[-1], q.dtype)
        plan = self._plans.get(config, limits, q.device)
        plan.schedule(q_offsets=offsets, kv_offsets=offsets, num_tokens=tokens)
        return plan


def _empty_lse(q: Tensor) -> Tensor:
    """[tokens, heads], of memory that is [heads, tokens] as vLLM's merge wants it."""
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32).T
