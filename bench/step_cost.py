"""Measures what a decode step pays around its attention, and prints a table for bench/results/."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

import quire
from quire.compare.machine import Machine, open_machine
from quire.compare.measure import Method, Round, graph_round, matrix_product, median_times

LAYERS = 32
HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
METHOD = Method(rounds=31, rotate=True, graph=True, weight_bytes=128 << 20)


@dataclass(frozen=True)
class Case:
    sequences: int
    keys: int
    planned_sequences: int


CASES = (
    Case(1, 4096, 1),
    Case(8, 2048, 8),
    Case(32, 512, 32),
    Case(32, 512, 64),
    Case(256, 256, 256),
)


class Model:
    """Layers that attend as an engine's do: after a product, and a kernel that stands for RoPE."""

    def __init__(self, case: Case, machine: Machine) -> None:
        batch, pages, device = case.sequences, case.keys // PAGE, machine.device
        self._product = matrix_product(machine, METHOD.weight_bytes)
        self._projected, self._rotated, self._caches = (
            torch.randn(shape, dtype=torch.bfloat16, device=device)
            for shape in (
                *[(batch, HEADS + 2 * KV_HEADS, DIM)] * 2,
                (LAYERS, batch * pages, PAGE, KV_HEADS, 2 * DIM),
            )
        )
        self._out = torch.empty_like(self._rotated[:, :HEADS])
        self._table = torch.randperm(batch * pages, dtype=torch.int32, device=device).view(
            batch, -1
        )
        self._lens = torch.full((batch,), case.keys, dtype=torch.int32, device=device)
        self._slots = (self._table[:, -1].long() + 1) * PAGE - 1
        config = quire.Config(
            query_heads=HEADS, kv_heads=KV_HEADS, key_dim=DIM, dtype="bfloat16", causal=True
        )
        most = case.planned_sequences
        limits = quire.Limits(
            max_sequences=most, max_tokens=most, max_query_len=1, max_kv_len=case.keys
        )
        self.plan = quire.Plan(config, limits, device)
        self.step(attends=True, writes=True, schedules=True)

    def step(self, attends: bool = False, writes: bool = False, schedules: bool = False) -> None:
        q, new_k, new_v = self._rotated.split([HEADS, KV_HEADS, KV_HEADS], 1)
        for layer, cache in enumerate(self._caches):
            k, v = cache.chunk(2, -1)
            self._product()
            torch.neg(self._projected, out=self._rotated)
            if writes:
                quire.write_kv(new_k, new_v, k, v, self._slots)
            if schedules and layer == 0:
                self.plan.schedule(page_table=self._table, kv_lens=self._lens)
            if attends:
                self.plan.attend(q, k, v, out=self._out)


def _timed(step: Callable[..., None], **parts: bool) -> Round:
    return graph_round(lambda: step(**parts), 1)


def row_of(case: Case, machine: Machine) -> list[object]:
    model = Model(case, machine)
    rounds = {
        "rest": _timed(model.step),
        "attend": _timed(model.step, attends=True),
        "write": _timed(model.step, attends=True, writes=True),
        "all": _timed(model.step, attends=True, writes=True, schedules=True),
    }
    us = median_times(rounds, machine, METHOD)
    return [
        f"{case.sequences} x {case.keys:,}",
        case.planned_sequences,
        model.plan.describe(),
        round((us["attend"] - us["rest"]) / LAYERS, 2),
        round((us["write"] - us["attend"]) / LAYERS, 2),
        round((us["all"] - us["write"]) / LAYERS, 2),
    ]


def main() -> None:
    machine = open_machine("cuda", None)
    table = {
        "schema": "quire.table/1",
        "title": "What a decode step pays around its attention",
        "device": machine.name,
        "command": "PYTHONPATH=build/python python bench/step_cost.py",
        "method": f"A CUDA graph has {LAYERS} layers with Llama-3-8B's heads, each after a matrix "
        f"product over {METHOD.weight_bytes >> 20} MiB. A column is what its call adds to the "
        f"graph's median time of {METHOD.rounds} alternating rounds, in us a layer. No prefix is "
        "shared, so a prefill kernel is idle.",
        "columns": ["Batch", "Planned for", "Kernels", "attend", "write_kv", "schedule"],
        "rows": [row_of(case, machine) for case in CASES],
    }
    print(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
