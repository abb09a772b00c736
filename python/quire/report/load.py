"""The report of one or more `quire load` runs."""

from collections.abc import Iterator, Sequence

from . import charts
from .document import Block, Chart, Heading, Paragraph, Table, figure
from .results import Run

_PERCENTILES = ("p50", "p90", "p99")
_LATENCIES = {"ttft_ms": "Time to first token", "tpot_ms": "Time per output token"}
# Runs that differ only in these settings are points on one curve of latency against load.
_PACE = ("speed", "rate", "concurrency")


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _latency(run: Run, key: str, percentile: str) -> float | None:
    return (run.data.get(key) or {}).get(percentile)


def _outcomes(runs: Sequence[Run]) -> Table:
    requests = ("total", "failed", "skipped")
    counts = ["input_tokens", "cached_tokens", "output_tokens", "preemptions", "peak_pages"]
    counts += ["checked_rows", "wrong_rows"]
    return Table(
        ["Run", "Requests", *(k.replace("_", " ").capitalize() for k in (*requests[1:], *counts))],
        [
            [
                run.name,
                *(_count(run.data["requests"][key]) for key in requests),
                *(_count(run.data.get(key)) for key in counts),
            ]
            for run in runs
        ],
    )


def _speeds(runs: Sequence[Run]) -> Table:
    cells = [(key, percentile) for key in _LATENCIES for percentile in _PERCENTILES]
    return Table(
        ["Run", "Tokens/s", *(f"{key[:4].upper()} {percentile} ms" for key, percentile in cells)],
        [
            [
                run.name,
                figure(run.data["tokens_per_s"]),
                *(figure(_latency(run, *cell)) for cell in cells),
            ]
            for run in runs
        ],
    )


def _sweeps(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        fixed = {k: v for k, v in run.data.get("settings", {}).items() if k not in _PACE}
        groups.setdefault(repr((run.data.get("device"), fixed)), []).append(run)
    return list(groups.values())


def _chart(sweep: Sequence[Run], key: str) -> Chart | None:
    title = f"{_LATENCIES[key]}: {sweep[0].name}"
    if len(sweep) == 1:
        values = {percentile: _latency(sweep[0], key, percentile) for percentile in _PERCENTILES}
        bars = [charts.Bar(name, ms, f"{figure(ms)} ms") for name, ms in values.items() if ms]
        return charts.bar_chart(title, bars) if bars else None
    lines = []
    for percentile in _PERCENTILES:
        points = [(run.data["tokens_per_s"], _latency(run, key, percentile)) for run in sweep]
        if measured := sorted((rate, ms) for rate, ms in points if ms):
            lines.append(charts.Line(percentile, measured))
    title += f" and {len(sweep) - 1} more"
    return charts.line_chart(title, "load, tokens/s", "ms", lines) if lines else None


def body(runs: Sequence[Run], chart_lone_runs: bool = True) -> Iterator[Block]:
    yield from (Paragraph(run.describe()) for run in runs)
    yield _outcomes(runs)
    if timed := [run for run in runs if run.data.get("tokens_per_s")]:
        yield Paragraph("These times are for attention only: no other part of a model runs.")
        yield _speeds(timed)
        for sweep in _sweeps(timed):
            if chart_lone_runs or len(sweep) > 1:
                yield from filter(None, (_chart(sweep, key) for key in _LATENCIES))


def blocks(runs: Sequence[Run]) -> Iterator[Block]:
    yield Heading("Load")
    yield from body(runs)
