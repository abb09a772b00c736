"""SGLang's forward batch as Quire's, for each of the ways in which a layer finds its keys."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quire._config import Config, Limits
from quire._engine_step import EngineStep, KeptPlans
from quire._operations import merge


class Drafts(NamedTuple):
    """What a speculative batch leaves unsaid. Its seq_lens count no draft."""

    slots: Tensor
    queries: int  # Of each request.
    uncounted: int = 0  # Drafts that follow a request's tokens in req_to_token.
    tree_mask: Tensor | None = None
    branches: Tensor | None = None  # [queries, depth]: the slots of drafts that only one sees.


class Batch:
    """Reads lengths and tables on the device only, so that a CUDA graph can contain all of it.

    Args:
        forward_batch: A decode or extend batch.
        req_to_token: [requests, context]: the cache slot of each token.
        page_size: A page's tokens have consecutive slots.
        to_window_pool: Translates slots for layers whose window has a pool of its own.
        kept: The plans of earlier batches.
        drafts: For a batch that makes drafts or verifies them.
    """

    def __init__(
        self,
        forward_batch: Any,
        req_to_token: Tensor,
        page_size: int,
        to_window_pool: Callable[[Tensor], Tensor],
        kept: KeptPlans | None = None,
        drafts: Drafts | None = None,
    ) -> None:
        self._kept = kept
        self._drafts = drafts or Drafts(forward_batch.out_cache_loc, queries=1)
        self.slots = self._drafts.slots
        self._rows: Tensor = forward_batch.req_pool_indices
        self._kv_lens: Tensor = forward_batch.seq_lens
        self._req_to_token = req_to_token
        self._page_size = page_size
        self._to_window_pool = to_window_pool
        self._windowed: dict[int, EngineStep] = {}
        self._q_lens: Tensor | int = self._drafts.queries
        self._q_offsets: Tensor | None = None
        self._max_query_len = self._drafts.queries
        self._num_tokens = len(self._kv_lens) * self._drafts.queries
        if drafts is None and not forward_batch.forward_mode.is_decode():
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
            kv_len_offset=self._drafts.uncounted,
        )

    @cached_property
    def branches(self) -> EngineStep | None:
        """Over each query's own branch of a tree that is being drafted, in pages of 1."""
        table = self._drafts.branches
        if table is None:
            return None
        count, depth = table.shape
        limits = Limits(max_sequences=count, max_tokens=count, max_query_len=1, max_kv_len=depth)
        kv_lens = table.new_full((count,), depth)
        return EngineStep(limits, self._kept, page_table=table, kv_lens=kv_lens)

    def attend_in_branches(
        self, layer: object, config: Config, q: Tensor, *cache: Tensor | None, **options: Any
    ) -> Tensor:
        """A request's branches read its tokens together, and then each reads its own drafts."""
        assert self.branches is not None
        if config.window != (-1, -1):
            raise NotImplementedError(
                f"the draft model has a window of {config.window}, but Quire's plugin drafts "
                "trees only without one; set --speculative-eagle-topk 1"
            )
        shared = self.cached.plan_for(layer, replace(config, causal=False), q.device)
        out, lse = shared.attend(q, *cache, return_lse=True, **options)
        own = self.branches.plan_for(layer, config, q.device)
        options.pop("sinks", None)  # They count once.
        rest = own.attend(q, *cache, return_lse=True, **options)
        merge(out, lse, *rest, out=out, lse=lse)
        return out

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
            kv_lens = self._kv_lens + self._drafts.uncounted
            dropped = (kv_lens - self._q_lens - reach).clamp_(min=0) // size * size
            columns = dropped[:, None] + torch.arange(0, width * size, size, device=dropped.device)
            columns.clamp_(max=self._req_to_token.shape[1] - 1)
            slots = self._req_to_token[self._rows[:, None], columns]
            self._windowed[reach] = self._step(
                width * size,
                page_table=self._to_window_pool(slots) // size,
                kv_lens=kv_lens - dropped,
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
            limits,
            self._kept,
            q_offsets=self._q_offsets,
            num_tokens=self._num_tokens,
            tree_mask=self._drafts.tree_mask,
            **keys,
        )
