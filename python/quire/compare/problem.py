"""A case's random inputs, in the layouts that implementations take."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from quire.compare.case import Case
from quire.compare.machine import Machine

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp8_e4m3": torch.float8_e4m3fn,
}
_TABLE_ALIGNMENT = 8  # Entries in a row, as engines round them.


class Pages(NamedTuple):
    cache: tuple[Tensor, ...]  # K, and V unless latent: [pages, page_size, kv_heads, dim].
    table: Tensor


class Problem:
    """Standard normal q, k and v, each [tokens, heads, dim] with its sequences end to end.

    `sharpness` multiplies the queries: by 8, a few keys take most of a row's weight.
    """

    def __init__(self, case: Case, machine: Machine, sharpness: float = 1) -> None:
        self.case = case
        self.machine = machine
        self.q_starts = [0, *itertools.accumulate(case.q_lens)]
        self.kv_starts = [0, *itertools.accumulate(case.kv_lens)]
        self._random = torch.Generator(machine.device).manual_seed(0)
        self.q = self._normal(case.dtype, self.q_starts[-1], case.heads_q, case.dim_qk) * sharpness
        # A shared prefix is stored once, since its copies could fill the device.
        self._runs = case.distinct_runs()
        ends = list(itertools.accumulate(run.end - run.start for run in self._runs))
        self._first_rows = dict(zip(self._runs, [0, *ends], strict=False))
        self.kv_dtype = DTYPES[case.kv_dtype or case.dtype]
        self._stored = tuple(
            self._normal(case.dtype, ends[-1], case.heads_kv, dim).to(self.kv_dtype)
            for dim in ((case.dim_qk,) if case.latent else (case.dim_qk, case.dim_v))
        )
        # Some rivals take sinks only in the queries' type.
        self.sinks = self._normal(case.dtype, case.heads_q).float() if case.sinks else None
        self.projection = None
        if case.projected_dim:
            weights = self._normal(case.dtype, case.heads_q, case.dim_v, case.projected_dim)
            self.projection = weights * case.dim_v**-0.5

    def _normal(self, dtype: str, *shape: int) -> Tensor:
        return torch.randn(
            shape, dtype=DTYPES[dtype], device=self.machine.device, generator=self._random
        )

    def _rows_of(self, rows: Tensor, sequence: int) -> list[Tensor]:
        runs = self.case.runs(sequence)
        return [rows[self._first_rows[run] :][: run.end - run.start] for run in runs]

    def head(self, sequence: int, kv_head: int) -> tuple[Tensor, Tensor]:
        """The keys and the values of one sequence's head, in float64."""
        parts = [
            torch.cat([run.double() for run in self._rows_of(rows[:, kv_head], sequence)])
            for rows in self._stored
        ]
        return parts[0], parts[-1][:, : self.case.dim_v]

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.machine.device)

    @cached_property
    def cache(self) -> tuple[Tensor, ...]:
        """K, and V unless it is a part of K."""
        if not self.case.prefix_levels:
            return self._stored
        sequences = range(len(self.case.kv_lens))
        return tuple(
            torch.cat([run for s in sequences for run in self._rows_of(rows, s)])
            for rows in self._stored
        )

    @property
    def k(self) -> Tensor:
        return self.cache[0]

    @property
    def v(self) -> Tensor:
        return self.cache[-1][..., : self.case.dim_v]

    def batched(self, rows: Tensor) -> Tensor:
        """[sequences, tokens, heads, dim], where all sequences have one length."""
        return rows.unflatten(0, (len(self.case.q_lens), -1))

    def padded(self, rows: Tensor) -> Tensor:
        """The same for self-attention over any lengths. Matrix kernels like a multiple of 8."""
        length = -(-max(self.case.q_lens) // 8) * 8
        padded = rows.new_zeros(len(self.case.q_lens), length, *rows.shape[1:])
        for sequence, part in zip(padded, rows.split(list(self.case.q_lens)), strict=True):
            sequence[: len(part)] = part
        return padded

    def unpadded(self, padded: Tensor) -> Tensor:
        return torch.cat([rows[:n] for rows, n in zip(padded, self.case.q_lens, strict=True)])

    def newest(self, rows: Tensor) -> Tensor:
        """Those rows of k or v that belong to the queries' own tokens."""
        ends = zip(self.kv_starts[1:], self.case.q_lens, strict=True)
        return torch.cat([rows[end - count : end] for end, count in ends]).to(self.q.dtype)

    def project(self, output: Tensor) -> Tensor:
        """Applies the case's projection, if it has one, to [tokens, heads, dim]."""
        if self.projection is None:
            return output
        return torch.bmm(output.transpose(0, 1), self.projection).transpose(0, 1)

    def shuffled_table(self, size: int) -> tuple[Tensor, Tensor, int]:
        """A table of such pages, each stored key's slot, and the pages in all."""
        counts = [-((run.start - run.end) // size) for run in self._runs]
        free = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        pages = dict(zip(self._runs, free.split(counts), strict=True))
        rows = [
            torch.cat([pages[run] for run in self.case.runs(sequence)])
            for sequence in range(len(self.case.kv_lens))
        ]
        table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        table = torch.nn.functional.pad(table, (0, -table.shape[1] % _TABLE_ALIGNMENT))
        slots = [
            (ids[:, None] * size + torch.arange(size)).flatten()[: run.end - run.start]
            for run, ids in pages.items()
        ]
        device = self.machine.device
        return table.to(device, torch.int32), torch.cat(slots).to(device), len(free)

    @cached_property
    def pages(self) -> Pages:
        size = self.case.page
        table, slots, count = self.shuffled_table(size)

        def scatter(rows: Tensor) -> Tensor:
            raw = rows.view(torch.uint8)  # Not every device can index FP8.
            pool = raw.new_zeros(count * size, *raw.shape[1:])
            pool[slots] = raw
            return pool.view(rows.dtype).unflatten(0, (-1, size))

        return Pages(tuple(map(scatter, self._stored)), table)
