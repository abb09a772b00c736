"""Runs one case of the study: checks Quire and its rival, and times those that pass."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from quire.compare import contest, measure
from quire.compare.contest import Json, Rules
from quire.compare.entry import Entry, Skip
from quire.compare.machine import Machine
from quire.compare.sparse import contenders
from quire.compare.sparse.cases import SparseCase, recorded_times
from quire.compare.sparse.problem import Indexed, Selected

RECORDED = "recorded-h100"  # The indexer's rival, which is not run.
_FLASH_MLA = "vllm-flash-mla"
_MEMORY_MARGIN = 3  # The caches of both rows, and what making them takes.


def _ours(problem: Selected | Indexed) -> Entry:
    if isinstance(problem, Indexed):
        return contenders.top_keys(problem)
    return contenders.attend(problem)


def _recorded(problem: Indexed) -> float:
    if not problem.machine.is_gpu or problem.case.name not in recorded_times():
        raise Skip("it stands only beside a GPU's time for the case at full size")
    return recorded_times()[problem.case.name]["logits_then_topk"]


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "quire": _ours,
    _FLASH_MLA: contenders.flash_mla,
    RECORDED: _recorded,
}


def run_case(
    case: SparseCase, chosen: Mapping[str, Callable[[Any], Any]], machine: Machine, rules: Rules
) -> Json:
    unfit = _FLASH_MLA if case.kind == "indexer" else RECORDED
    rows: dict[str, Json] = {name: {"name": name} for name in chosen if name != unfit}
    fault: Json = {}
    with contest.recording_failure(fault), torch.no_grad():
        _fill_rows(rows, case, chosen, machine, rules.method)
    for name, row in rows.items():
        if not row.keys() & {"us", "skipped", "failed"}:
            rows[name] = {"name": name, **fault}
    return contest.result(case, rows.values())


def _fill_rows(
    rows: dict[str, Json],
    case: SparseCase,
    chosen: Mapping[str, Callable[[Any], Any]],
    machine: Machine,
    method: measure.Method,
) -> None:
    # A prefill's queries alone empty the hardware's caches.
    read = max(case.cache_bytes_read(), case.tokens * case.heads * case.dim)
    copies = measure.count_copies(read) if method.rotate else 1
    machine.reclaim_memory()
    size = _MEMORY_MARGIN * copies * case.batch * case.keys * case.token_bytes
    if reason := contest.why_too_large(size, case.flops(), machine):
        raise Skip(reason)
    torch.manual_seed(0)
    problem = Indexed(case, machine) if case.kind == "indexer" else Selected(case, machine)
    rounds = {}
    for name, row in rows.items():
        with contest.recording_failure(row):
            entry = chosen[name](problem)
            if name == RECORDED:
                row |= contest.rates(case, entry) | {"recorded": True}
                continue
            error, ok = problem.judge(entry.unpack(entry.run()))
            if not ok:
                raise contest.WrongResult(f"it errs by {error:.3g}, beyond the accuracy rule")
            entry.bytes_read = read
            rounds[name] = measure.prepare_round(entry, machine, method)
            row |= {"error": contest.figure(error), "ok": True}
            if entry.workspace_bytes is not None:
                row["workspace_bytes"] = entry.workspace_bytes
    for name, us in measure.median_times(rounds, machine, method).items():
        rows[name] |= contest.rates(case, us)
