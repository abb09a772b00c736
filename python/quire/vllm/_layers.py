"""Attention on tensors in vLLM's layouts. It needs torch alone, so it also runs without vLLM."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quire._config import Config, Limits, Shard
from quire._engine_step import EngineStep, KeptPlans, holds_fp8
from quire._operations import write_kv
from quire._sparse import KvFormat, Selection

# An FP8 cache's key and value scales. vLLM has them for every cache, and others ignore them.
Scales = tuple[Tensor, Tensor]


class Step(EngineStep):
    """The tensors of vLLM's CommonAttentionMetadata, which it keeps in place between replays.

    Under context parallelism `seq_lens` counts the keys of all ranks, and `local_seq_lens` those
    of `shard`.
    """

    def __init__(
        self,
        *,
        query_start_loc: Tensor,
        seq_lens: Tensor,
        block_table: Tensor,
        block_size: int,
        num_tokens: int,
        max_query_len: int,
        causal: bool = True,
        shard: Shard | None = None,
        local_seq_lens: Tensor | None = None,
        kept: KeptPlans | None = None,
    ) -> None:
        super().__init__(
            Limits(
                max_sequences=len(seq_lens),
                max_tokens=num_tokens,
                max_query_len=max_query_len,
                max_kv_len=block_table.shape[1] * block_size,
            ),
            kept,
            page_table=block_table,
            q_offsets=query_start_loc,
            num_tokens=num_tokens,
            kv_lens=seq_lens if shard is None else local_seq_lens,
            total_lens=None if shard is None else seq_lens,
            shard=shard,
        )
        self.block_size = block_size
        self.causal = causal


@dataclass
class Ranks:
    """The ranks of decode context parallelism, each of which holds some of every sequence's keys.

    Attributes:
        gather: Concatenates the ranks' tensors along an axis.
        combine: Merges the ranks' (output, LSE) of all heads, and returns this rank's heads.
    """

    rank: int
    gather: Callable[[Tensor, int], Tensor]
    combine: Callable[[Tensor, Tensor], Tensor]


@dataclass(kw_only=True, eq=False)
class GqaLayer:
    """A layer whose cache is [blocks, kv_heads, block_size, key then value], in any strides."""

    scale: float
    sliding_window: int | None = None  # Counts the query's own token.
    soft_cap: float | None = None
    batch_invariant: bool = False
    ranks: Ranks | None = None
    # Of this rank's heads. They are read in every call, since weights may be reloaded in place.
    sinks: Tensor | None = None
    slopes: Tensor | None = None
    _configs: dict[tuple[int, bool], Config] = field(default_factory=dict, init=False)

    def write(
        self, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor, scales: Scales
    ) -> None:
        k_scale, v_scale = scales if holds_fp8(cache) else (None, None)
        keys, values = _split_cache(cache, key.shape[-1])
        write_kv(key, value, keys, values, slots, k_scale=k_scale, v_scale=v_scale)

    def attend(
        self,
        step: Step,
        query: Tensor,
        cache: Tensor,
        output: Tensor,
        scales: Scales,
        output_scale: Tensor | None = None,
    ) -> None:
        sinks = None if self.sinks is None else self.sinks.detach().float()
        slopes, ranks = self.slopes, self.ranks
        if ranks is None:
            self._attend(
                step,
                query,
                cache,
                scales,
                sinks=sinks,
                alibi_slopes=slopes,
                out=output,
                out_scale=output_scale,
            )
            return
        if output_scale is not None:
            raise NotImplementedError(
                "output_scale is given under decode context parallelism; turn off fuse_attn_quant"
            )
        sinks, slopes = (x if x is None else ranks.gather(x, 0) for x in (sinks, slopes))
        partial, lse = self._attend(
            step,
            ranks.gather(query.contiguous(), 1),
            cache,
            scales,
            sinks=sinks if ranks.rank == 0 else None,  # One counts once, among all the ranks.
            alibi_slopes=slopes,
            return_lse=True,
        )
        output.copy_(ranks.combine(partial, lse))

    def _attend(
        self, step: Step, query: Tensor, cache: Tensor, scales: Scales, **options: Any
    ) -> Any:
        keys, values = _split_cache(cache, query.shape[-1])
        kind = step.block_size, step.causal
        if kind not in self._configs:
            self._configs[kind] = self._configure(step, query, values)
        k_scale, v_scale = scales if holds_fp8(cache) else (None, None)
        return step.plan_for(self, self._configs[kind], query.device).attend(
            query,
            keys,
            values,
            scale=self.scale,
            soft_cap=self.soft_cap,
            k_scale=k_scale,
            v_scale=v_scale,
            **options,
        )

    def _configure(self, step: Step, query: Tensor, values: Tensor) -> Config:
        reach = -1 if self.sliding_window is None else self.sliding_window - 1
        return Config(
            query_heads=query.shape[1],
            kv_heads=values.shape[2],
            key_dim=query.shape[2],
            value_dim=values.shape[3],
            dtype=query.dtype,
            kv_dtype=torch.float8_e4m3fn if holds_fp8(values) else values.dtype,
            page_size=step.block_size,
            causal=step.causal,
            window=(reach, -1 if step.causal else reach),
            batch_invariant=self.batch_invariant,
        )


@dataclass(kw_only=True, eq=False)
class LatentLayer:
    """An absorbed MLA layer, whose cache is [blocks, block_size, latent then rotary]."""

    scale: float
    latent_dim: int
    batch_invariant: bool = False
    returns_lse: bool = False
    kv_format: KvFormat | None = None
    sinks: Tensor | None = None
    _configs: dict[int, Config] = field(default_factory=dict, init=False)

    def write(
        self, latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, k_scale: Tensor
    ) -> None:
        """`latent` is [tokens, latent_dim], and `rotary` has an axis for its one head."""
        write_kv(
            latent.unsqueeze(1),
            None,
            cache,
            None,
            slots,
            k_rope=rotary,
            k_scale=self._scale_of(cache, k_scale),
            kv_format=self.kv_format,
        )

    def attend(
        self,
        step: Step,
        query: Tensor | tuple[Tensor, Tensor],
        cache: Tensor,
        k_scale: Tensor,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and any LSE. `query` may come as its latent and rotary parts.

        In a sparse layer, `positions` lists each token's keys.
        """
        first, rotary = query if isinstance(query, tuple) else (query, None)
        if step.block_size not in self._configs:
            self._configs[step.block_size] = Config(
                query_heads=first.shape[1],
                kv_heads=1,
                key_dim=first.shape[2] + (0 if rotary is None else rotary.shape[2]),
                value_dim=self.latent_dim,
                latent=True,
                dtype=first.dtype,
                kv_dtype=torch.float8_e4m3fn if holds_fp8(cache) else cache.dtype,
                kv_format=self.kv_format,
                max_entries=0 if positions is None else positions.shape[1],
                page_size=step.block_size,
                causal=True,
                batch_invariant=self.batch_invariant,
            )
        result = step.plan_for(self, self._configs[step.block_size], first.device).attend(
            first,
            cache,
            q_rope=rotary,
            scale=self.scale,
            k_scale=self._scale_of(cache, k_scale),
            sinks=None if self.sinks is None else self.sinks.detach().float(),
            selection=None if positions is None else Selection(positions),
            return_lse=self.returns_lse,
        )
        return result if self.returns_lse else (result, None)

    def _scale_of(self, cache: Tensor, k_scale: Tensor) -> Tensor | None:
        return k_scale if holds_fp8(cache) and self.kv_format is None else None


@dataclass(kw_only=True, eq=False)
class IndexLayer:
    """An indexer, whose cache is [blocks, block_size, 132] bytes. Tensors may have spare rows."""

    heads: int
    k: int
    dtype: torch.dtype  # Of new keys.
    _configs: dict[int, Config] = field(default_factory=dict, init=False)

    def config(self, block_size: int) -> Config:
        if block_size not in self._configs:
            self._configs[block_size] = Config(
                query_heads=self.heads,
                kv_heads=1,
                key_dim=128,
                dtype=self.dtype,
                kv_format="index132",
                max_entries=self.k,
                page_size=block_size,
                causal=True,
            )
        return self._configs[block_size]

    def write(self, keys: Tensor, cache: Tensor, slots: Tensor) -> None:
        write_kv(keys[: len(slots), None], None, cache, None, slots, kv_format="index132")

    def choose(self, step: Step, q: Tensor, weights: Tensor, cache: Tensor, out: Tensor) -> None:
        """Writes the positions of each token's k best keys."""
        rows = step.batch["num_tokens"]
        plan = step.plan_for(self, self.config(step.block_size), q.device)
        plan.top_keys(q[:rows], weights[:rows].float(), cache, out=out[:rows, : self.k])


def _split_cache(cache: Tensor, key_dim: int) -> tuple[Tensor, ...]:
    return cache.transpose(1, 2).tensor_split((key_dim,), -1)
