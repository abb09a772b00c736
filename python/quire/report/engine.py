"""The report of `python -m quire.compare vllm`."""

from collections.abc import Iterator

from . import bench, charts
from .document import Block, Heading, Paragraph, Table, figure, ratio
from .results import Json, Run, fault

FIGURES = {
    "tokens_per_s": "tokens/s",
    "spread_percent": "spread %",
    "first_token_ms": "first token ms",
    "token_ms": "ms a token",
}


def speed(load: Json) -> tuple[float, str] | None:
    """Quire's tokens a second over those of the best rival, and that rival's backends."""
    ours, *others = load["rows"]
    rivals = [row for row in others if not fault(row)]
    if fault(ours) or not rivals:
        return None
    best = max(rivals, key=lambda row: row["tokens_per_s"])
    return ours["tokens_per_s"] / best["tokens_per_s"], "+".join(best["backends"])


def body(run: Run) -> Iterator[Block]:
    loads = run.data["results"]
    yield Paragraph(run.data["method"])
    speeds = {load["name"]: found for load in loads if (found := speed(load))}
    if speeds:
        bars = [bench.speed_bar(name, *found) for name, found in speeds.items()]
        title = "vLLM: tokens a second with Quire, over those with the best of its own backends"
        yield charts.bar_chart(title, bars, reference=1)
    yield Table(
        ["Load", "Backend", *FIGURES.values(), "Speed", "Note"],
        [
            [
                load["name"],
                "+".join(row.get("backends", [row["name"]])),
                *(figure(row.get(key)) for key in FIGURES),
                ratio(speeds[load["name"]][0]) if load["name"] in speeds and index == 0 else "",
                fault(row),
            ]
            for load in loads
            for index, row in enumerate(load["rows"])
        ],
    )


def blocks(run: Run) -> Iterator[Block]:
    yield Heading("Inside vLLM")
    yield Paragraph(run.describe())
    yield from body(run)
