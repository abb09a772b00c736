"""SGLang's forward batch as Quire's, for each of the ways in which a layer finds its keys."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quire._config import Limits
from quire._engine_step import EngineStep, KeptPlans


class Batch:
    """Reads lengths and tables on the device only, so that a CUDA graph can contain all of it.

    Args:
        forward_batch: A decode or extend batch.
        req_to_token: [requests, context]: the cache slot of each token.
        page_size: A page's tokens have consecutive slots.
        to_window_pool: Translates slots for layers whose window has a pool of its own.
        kept: The plans of earlier batches.
    """

    def __init__(
        self,
        forward_batch: Any,
        req_to_token: Tensor,
        page_size: int,
        to_window_pool: Callable[[Tensor], Tensor],
        kept: KeptPlans | None = None,
    ) -> None:
        self._kept = kept
        self.slots: Tensor = forward_batch.out_cache_loc
        self._rows: Tensor = forward_batch.req_pool_indices
        self._kv_lens: Tensor = forward_batch.seq_lens
        self._req_to_token = req_to_token
        self._page_size = page_size
        self._to_window_pool = to_window_pool
        self._windowed: dict[int, EngineStep] = {}
        self._q_lens: Tensor | int = 1
        self._q_offsets: Tensor | None = None
        self._num_tokens, self._max_query_len = len(self._kv_lens), 1
        if not forward_batch.forward_mode.is_decode():
            self._q_lens = forward_batch.extend_seq_lens
            self._q_offsets = torch.nn.functional.pad(self._q_lens.cumsum(0), (1, 0))
            self._num_tokens = int(sum(forward_batch.extend_seq_lens_cpu))
            self._max_query_len = int(max(forward_batch.extend_seq_lens_cpu))

    @cached_property
    def cached(self) -> EngineStep:
        """Over the main pool, through SGLang's own table."""
        return self._step(
            self._req_to_token.shape[1],
            page_table=self._req_to_token,
            table_rows=self._rows,
            table_holds_slots=True,
            kv_lens=self._kv_lens,
        )

    @cached_property
    def uncached(self) -> EngineStep:
        """Over this step's keys alone, packed like its queries."""
        return self._step(self._max_query_len, kv_offsets=self._q_offsets)

    @cached_property
    def window_slots(self) -> Tensor:
        return self._to_window_pool(self.slots)

    def windowed(self, reach: int) -> EngineStep:
        """Over the window pool. Only the pages that a query can reach are translated."""
        if reach not in self._windowed:
            size = self._page_size
            width = (reach + self._max_query_len) // size + 2
            dropped = (self._kv_lens - self._q_lens - reach).clamp_(min=0) // size * size
            columns = dropped[:, None] + torch.arange(0, width * size, size, device=dropped.device)
            columns.clamp_(max=self._req_to_token.shape[1] - 1)
            slots = self._req_to_token[self._rows[:, None], columns]
            self._windowed[reach] = self._step(
                width * size,
                page_table=self._to_window_pool(slots) // size,
                kv_lens=self._kv_lens - dropped,
            )
        return self._windowed[reach]

    def _step(self, max_kv_len: int, **keys: Any) -> EngineStep:
        limits = Limits(
            max_sequences=len(self._kv_lens),
            max_tokens=self._num_tokens,
            max_query_len=self._max_query_len,
            max_kv_len=max_kv_len,
        )
        return EngineStep(
            limits, self._kept, q_offsets=self._q_offsets, num_tokens=self._num_tokens, **keys
        )
