"""The report of one or more `quire load` runs."""

import dataclasses
from collections.abc import Iterator, Sequence

from . import charts, sizing
from .document import Block, Chart, Heading, Paragraph, Table, figure, whole
from .results import Json, Run, list_facts

_PERCENTILES = ("p50", "p90", "p99")
_LATENCIES = {"ttft_ms": "Time to first token", "tpot_ms": "Time per output token"}
# Runs that differ only in these settings are points on one curve of latency against load.
_PACE = ("speed", "rate", "concurrency")


def _ms(figures: Json, key: str, percentile: str) -> float | None:
    return (figures.get(key) or {}).get(percentile)


def _settings(runs: Sequence[Run]) -> Iterator[Block]:
    """What all the runs have in common, once, and then what sets each apart."""
    if len(runs) == 1:
        yield Paragraph(runs[0].describe())
        return
    facts = [run.facts() for run in runs]
    shared = {key: text for key, text in facts[0].items() if all(f.get(key) == text for f in facts)}
    if shared:
        yield Paragraph(f"Every run: {list_facts(shared)}.")
    if keys := list(dict.fromkeys(key for own in facts for key in own if key not in shared)):
        rows = zip(runs, facts, strict=True)
        yield Table(["Run", *keys], [[r.name, *(own.get(k, "-") for k in keys)] for r, own in rows])


def _outcomes(runs: Sequence[Run]) -> Table:
    requests = ("total", "failed", "skipped")
    counts = ["input_tokens", "cached_tokens", "output_tokens", "preemptions", "peak_pages"]
    counts += ["checked_rows", "wrong_rows"]
    return Table(
        ["Run", "Requests", *(k.replace("_", " ").capitalize() for k in (*requests[1:], *counts))],
        [
            [
                run.name,
                *(whole(run.data["requests"][key]) for key in requests),
                *(whole(run.data.get(key)) for key in counts),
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
                *(figure(_ms(run.data, *cell)) for cell in cells),
            ]
            for run in runs
        ],
    )


def _series(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        fixed = {k: v for k, v in run.data.get("settings", {}).items() if k not in _PACE}
        setup = run.data.get("device"), run.data.get("host_cache_bytes", 0), fixed
        groups.setdefault(repr(setup), []).append(run)
    return list(groups.values())


def _curves(name: str, unit: str, points: Sequence[tuple[float, Json]]) -> Iterator[Chart]:
    """Each latency against load. A point is a load and the figures measured at it."""
    for key, title in _LATENCIES.items():
        lines = [
            charts.Line(percentile, measured)
            for percentile in _PERCENTILES
            if (measured := sorted((x, ms) for x, at in points if (ms := _ms(at, key, percentile))))
        ]
        if lines:
            yield charts.line_chart(f"{title}: {name}", f"load, {unit}", "ms", lines)


def _bars(run: Run) -> Iterator[Chart]:
    for key, title in _LATENCIES.items():
        values = {percentile: _ms(run.data, key, percentile) for percentile in _PERCENTILES}
        if bars := [charts.Bar(name, ms, f"{figure(ms)} ms") for name, ms in values.items() if ms]:
            yield charts.bar_chart(f"{title}: {run.name}", bars)


def _answer(run: Run) -> Iterator[str]:
    """What the run was made to find out, in sentences."""
    data = run.data
    if sweep := data.get("sweep"):
        best = f"{figure(sweep['best_rate'])} requests/s" if sweep["best_rate"] else "none"
        yield (
            f"The highest rate that kept p99 within {sweep['max_ttft_ms']:g} ms to the first token"
            f" and {sweep['max_tpot_ms']:g} ms per output token was {best}."
        )
    elif data.get("ttft_ms") and "sizes" not in data:
        yield (
            f"{figure(data['tokens_per_s'])} tokens/s, with the first token after"
            f" {figure(data['ttft_ms']['p50'])} ms at p50 and {figure(data['ttft_ms']['p99'])} ms"
            " at p99."
        )
    yield from sizing.answer(run)
    for key in ("failed", "skipped"):
        if count := sum(at["requests"][key] for at in sizing.sizes(run)):
            yield f"Requests {key}, which the figures leave out: {count:,}."
    if wrong := sum(at.get("wrong_rows", 0) for at in sizing.sizes(run)):
        yield f"Wrong rows: {wrong:,}."


def _what_is_timed(runs: Sequence[Run]) -> Paragraph:
    overheads = sorted({run.data.get("settings", {}).get("step_overhead", 0) for run in runs})
    if overheads == [0]:
        return Paragraph("These times are for attention only: no other part of a model runs.")
    added = " or ".join(f"{ms:g}" for ms in overheads)
    return Paragraph(
        f"These times are attention's, plus {added} ms a step for the rest of a model."
    )


def _with_ranges_spelled(run: Run) -> Run:
    """A flag's "64,256" is a range, but would be read as one number."""
    settings = dict(run.data.get("settings", {}))
    for key in settings.keys() & {"input_tokens", "output_tokens"}:
        settings[key] = str(settings[key]).replace(",", " to ")
    return dataclasses.replace(run, data=run.data | {"settings": settings})


def body(runs: Sequence[Run], chart_lone_runs: bool = True) -> Iterator[Block]:
    yield from _settings([_with_ranges_spelled(run) for run in runs])
    yield _outcomes(runs)
    timed = [run for run in runs if run.data.get("tokens_per_s") and run.data.get("ttft_ms")]
    if not timed:
        return
    yield _what_is_timed(timed)
    yield _speeds(timed)
    for run in timed:
        if "sweep" in run.data:
            trials = run.data["sweep"]["trials"]
            yield from _curves(
                run.name, "requests/s", [(t["rate"], t) for t in trials if t["rate"]]
            )
    for first, *others in _series([run for run in timed if "sweep" not in run.data]):
        if others:
            points = [(run.data["tokens_per_s"], run.data) for run in (first, *others)]
            yield from _curves(f"{first.name} and {len(others)} more", "tokens/s", points)
        elif chart_lone_runs and "sizes" not in first.data:
            yield from _bars(first)


def blocks(runs: Sequence[Run]) -> Iterator[Block]:
    yield Heading("Load")
    for run in runs:
        yield Paragraph(" ".join([f"{run.name}:", *_answer(run)]))
    yield from sizing.blocks(runs)
    yield Heading("Details", 3)
    if any("sizes" in run.data for run in runs):
        yield Paragraph("Where a file has several sizes, these are of its last.")
    yield from body(runs)
