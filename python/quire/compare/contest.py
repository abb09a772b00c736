"""Runs one case: checks each implementation, and times those that pass."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from quire.compare import measure
from quire.compare.case import ELEMENT_BYTES, Case
from quire.compare.entry import Contender, Entry, Skip
from quire.compare.machine import Machine
from quire.compare.problem import Problem
from quire.compare.reference import Reference

Json = dict[str, Any]

_PEAKED = 8
_MAX_CPU_FLOPS = 2.5e11


@dataclass(frozen=True)
class Rules:
    method: measure.Method
    max_error: float = math.inf  # Beyond the accuracy rule, on flat scores.
    whole_output_within: float | None = None  # atol and rtol, for one causal sequence.
    check_peaked: bool = False
    measure_memory: bool = False


class AnyCase(Protocol):
    """What the cases of every study have."""

    @property
    def name(self) -> str: ...
    @property
    def labels(self) -> Mapping[str, Any]: ...
    def flops(self) -> int: ...
    def cache_bytes_read(self) -> int: ...


class WrongResult(Exception):
    pass


def run_case(
    case: Case, contenders: Mapping[str, Contender], machine: Machine, rules: Rules
) -> Json:
    if reason := why_too_large(_bytes_of(case) * (len(contenders) + 1), case.flops(), machine):
        return skip_case(case, contenders, reason)
    rows: dict[str, Json] = {name: {"name": name} for name in contenders}
    machine.reclaim_memory()
    with torch.no_grad():
        _fill_rows(rows, case, contenders, machine, rules)
    return result(case, rows.values())


def skip_case(case: AnyCase, contenders: Iterable[str], reason: str) -> Json:
    return result(case, ({"name": name, "skipped": reason} for name in contenders))


def result(case: AnyCase, rows: Iterable[Json]) -> Json:
    return {"name": case.name, **case.labels, "rows": list(rows)}


def _bytes_of(case: Case) -> int:
    queries = sum(case.q_lens) * case.heads_q * (case.dim_qk + case.dim_v)
    tokens = sum(run.end - run.start for run in case.distinct_runs())
    return tokens * case.token_bytes + queries * ELEMENT_BYTES[case.dtype]


def why_too_large(size: int, flops: int, machine: Machine) -> str | None:
    if size > machine.free_bytes():
        return f"the case needs {size / 1e9:.1f} GB of memory; try --quick"
    if not machine.is_gpu and flops > _MAX_CPU_FLOPS:
        return f"the case has {flops / 1e12:.2f} TFLOP, too slow on a CPU; try --quick"
    return None


def _fill_rows(
    rows: dict[str, Json],
    case: Case,
    contenders: Mapping[str, Contender],
    machine: Machine,
    rules: Rules,
) -> None:
    flat = Problem(case, machine)
    reference = Reference(flat)
    if rules.check_peaked:
        peaked = Problem(case, machine, sharpness=_PEAKED)
        peaked_reference = Reference(peaked)
    rounds = {}
    for name, contender in contenders.items():
        with recording_failure(rows[name]):
            entry = contender(flat)
            figures: Json = {"error": _check(entry, reference, "flat", rules.max_error), "ok": True}
            if rules.whole_output_within is not None:
                _check_whole(entry, reference, rules.whole_output_within)
            if rules.check_peaked:
                _check(contender(peaked), peaked_reference, "peaked", math.inf)
            if rules.measure_memory:
                figures["peak_bytes"] = measure.peak_bytes(entry, machine)
            if entry.workspace_bytes is not None:
                figures["workspace_bytes"] = entry.workspace_bytes
            rounds[name] = measure.prepare_round(entry, machine, rules.method)
            rows[name] |= figures

    for name, us in measure.median_times(rounds, machine, rules.method).items():
        rows[name] |= rates(case, us)


def rates(case: AnyCase, us: float) -> Json:
    return {
        "us": figure(us),
        "gb_per_s": figure(case.cache_bytes_read() / us / 1e3),
        "tflop_per_s": figure(case.flops() / us / 1e6),
    }


def _check(entry: Entry, reference: Reference, scores: str, max_error: float) -> float:
    error, ok = reference.judge(entry.unpack(entry.run()), entry.relative_error)
    if not ok or error >= max_error:
        limit = f"the limit of {max_error}" if ok else "the accuracy rule"
        raise WrongResult(f"on {scores} scores it errs by {error:.3g}, beyond {limit}")
    return figure(error)


def _check_whole(entry: Entry, reference: Reference, tolerance: float) -> None:
    output = entry.unpack(entry.run()).double()
    if not torch.allclose(output, reference.whole_prefill, atol=tolerance, rtol=tolerance):
        raise WrongResult(f"its output is not within atol and rtol {tolerance} of float64")


def figure(value: float) -> float:
    return float(f"{value:.5g}")


@contextlib.contextmanager
def recording_failure(row: Json) -> Iterator[None]:
    """Whatever one implementation raises, the others still run."""
    try:
        yield
    except ModuleNotFoundError as error:
        row["skipped"] = f"{error.name} is not installed"
    except (Skip, NotImplementedError, MemoryError, torch.OutOfMemoryError) as error:
        row["skipped"] = _first_line(error)
    except Exception as error:
        row["failed"] = _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
