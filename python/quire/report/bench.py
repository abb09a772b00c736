"""The report of a `quire bench` run."""

from collections.abc import Iterator, Sequence

from . import charts, standing
from .document import Block, Chart, Heading, Paragraph, Table, figure, ratio
from .results import Json, Run, fault
from .standing import Score, speed_bar

_SPEED_TITLE = "Best peer's recorded time over Quire's (longer is better)"


def suites(run: Run) -> dict[str, list[Json]]:
    grouped: dict[str, list[Json]] = {}
    for case in run.data["results"]:
        grouped.setdefault(case["suite"], []).append(case)
    return grouped


def times(run: Run) -> dict[str, float]:
    """The microseconds of each case that has a time worth showing."""
    return {case["name"]: case["us"] for case in run.data["results"] if not fault(case)}


def speed(case: Json) -> float | None:
    if fault(case) or "recorded_peer_us" not in case:
        return None
    return case["recorded_peer_us"] / case["us"]


def scores(run: Run) -> list[Score]:
    return [
        Score(case["name"], case["suite"], case["recorded_peer"], speed(case), fault(case))
        for case in run.data["results"]
        if "recorded_peer" in case
    ]


def summary(run: Run) -> tuple[Chart, Table] | None:
    """Each suite's speed against the recorded peers, if the run has them."""
    if not standing.speeds(scores(run)):
        return None
    groups = standing.by_suite(scores(run))
    title = f"{run.data['device']}: speed against the best recorded peer"
    return standing.chart(title, groups), standing.table("Suite", groups)


def case_table(cases: Sequence[Json], all_times: dict[str, float]) -> Table:
    """Every case, with the columns that any of them can fill."""
    rows = []
    for case in cases:
        row = {"Case": case["name"], "Kernel": fault(case) or case["kernel"]}
        if not fault(case):
            row["us"] = figure(case["us"])
            row["Schedule us"] = figure(case["schedule_us"])
            row["GB/s"] = figure(case["gb_per_s"])
            row["TFLOP/s"] = figure(case["tflop_per_s"])
            if case.get("error") is not None:
                row["Error"] = f"{case['error']:.1e}"
            if case.get("baseline") in all_times:
                row["Baseline"] = case["baseline"]
                row["Time over baseline"] = ratio(case["us"] / all_times[case["baseline"]])
        if "recorded_peer" in case:
            row["Best peer"] = case["recorded_peer"]
            row["Peer us (recorded)"] = figure(case["recorded_peer_us"])
            row["Speed"] = ratio(speed(case))
        rows.append(row)
    order = ["Case", "us", "Speed", "Best peer", "Peer us (recorded)", "Time over baseline"]
    order += ["Baseline", "GB/s", "TFLOP/s", "Schedule us", "Error", "Kernel"]
    columns = [column for column in order if any(column in row for row in rows)]
    return Table(columns, [[row.get(column, "-") for column in columns] for row in rows])


def _suite_chart(cases: Sequence[Json]) -> Chart | None:
    bars = [speed_bar(c["name"], s, c["recorded_peer"]) for c in cases if (s := speed(c))]
    if bars:
        return charts.bar_chart(_SPEED_TITLE, bars, reference=1)
    bars = [charts.Bar(c["name"], c["us"], figure(c["us"])) for c in cases if not fault(c)]
    return charts.bar_chart("Microseconds a call (shorter is better)", bars) if bars else None


def blocks(run: Run) -> Iterator[Block]:
    yield Heading("Benchmark")
    yield Paragraph(run.describe())
    if overview := summary(run):
        yield Paragraph("The peers' times were recorded on this kind of card, and not in this run.")
        yield from overview
    for suite, cases in suites(run).items():
        yield Heading(suite, 3)
        if chart := _suite_chart(cases):
            yield chart
        yield case_table(cases, times(run))
