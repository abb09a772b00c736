"""The report of a `python -m quire.compare` study."""

from collections.abc import Iterator, Sequence

from . import bench, charts
from .document import Block, Heading, Paragraph, Table, figure, ratio
from .results import Json, Run, fault


def _is_ours(row: Json) -> bool:
    return row["name"].startswith("quire")


def _best_rival(case: Json) -> tuple[str, float] | None:
    """The fastest other row, and its time over that of Quire's first."""
    rows = [row for row in case["rows"] if not fault(row)]
    ours = [row for row in rows if _is_ours(row)]
    rivals = [row for row in rows if not _is_ours(row)]
    if not ours or not rivals:
        return None
    best = min(rivals, key=lambda row: row["us"])
    return best["name"], best["us"] / ours[0]["us"]


def _megabytes(count: int | None) -> str:
    return figure(None if count is None else count / 1e6)


def _one_case(case: Json) -> Iterator[Block]:
    rows = sorted((row for row in case["rows"] if not fault(row)), key=lambda row: row["us"])
    if not rows:
        return
    bars = [
        charts.Bar(r["name"], r["us"], figure(r["us"]), charts.BLUE if _is_ours(r) else charts.GREY)
        for r in rows
    ]
    yield charts.bar_chart(f"{case['name']}: microseconds (shorter is better)", bars)
    yield Table(
        ["Implementation", "us", "TFLOP/s", "Peak MB", "Workspace MB"],
        [
            [
                row["name"],
                *(figure(row.get(key)) for key in ("us", "tflop_per_s")),
                *(_megabytes(row.get(key)) for key in ("peak_bytes", "workspace_bytes")),
            ]
            for row in rows
        ],
    )


def _many_cases(study: str, cases: Sequence[Json]) -> Iterator[Block]:
    names = list(dict.fromkeys(r["name"] for c in cases for r in c["rows"] if not fault(r)))
    bars, rows = [], []
    for case in cases:
        times = {row["name"]: row["us"] for row in case["rows"] if not fault(row)}
        best = _best_rival(case)
        if best:
            bars.append(bench.speed_bar(case["name"], best[1], best[0]))
        speed = ratio(best[1] if best else None)
        rows.append([case["name"], speed, *(figure(times.get(name)) for name in names)])
    if bars:
        title = f"{study}: best rival's time over Quire's (longer is better)"
        yield charts.bar_chart(title, bars, reference=1)
    yield Table(["Case", "Speed", *(f"{name} us" for name in names)], rows)


def body(run: Run) -> Iterator[Block]:
    cases = run.data["results"]
    yield Paragraph(run.describe())
    yield Paragraph(f"Every row was timed in the same run. {run.data.get('method', '')}")
    yield from _one_case(cases[0]) if len(cases) == 1 else _many_cases(run.data["study"], cases)
    missing: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        for row in case["rows"]:
            if fault(row):
                missing.setdefault((row["name"], fault(row)), []).append(case["name"])
    if missing:
        yield Table(
            ["Implementation", "Cases", "Why it has no time"],
            [
                [name, where[0] if len(where) == 1 else f"{len(where)} cases", reason]
                for (name, reason), where in missing.items()
            ],
        )


def blocks(run: Run) -> Iterator[Block]:
    yield Heading(f"Comparison: {run.data['study']}")
    yield from body(run)
