"""The report of a `python -m quire.compare` study."""

from collections.abc import Iterator, Sequence

from . import charts, standing
from .document import Block, Chart, Heading, Paragraph, Table, figure, ratio
from .results import Json, Run, fault

_MOST_BARS = 16  # More cases are drawn by suite or shape, if they have one.


def _is_ours(name: str) -> bool:
    return name.startswith("quire")


def _times(case: Json) -> dict[str, float]:
    return {row["name"]: row["us"] for row in case["rows"] if not fault(row)}


def _best_rival(case: Json) -> str | None:
    rivals = {name: us for name, us in _times(case).items() if not _is_ours(name)}
    return min(rivals, key=rivals.__getitem__, default=None)


def _speed(case: Json, name: str) -> float | None:
    """The fastest rival's time over that of the row `name`."""
    times, rival = _times(case), _best_rival(case)
    return times[rival] / times[name] if rival and name in times else None


def timed_rows(run: Run, *, ours: bool) -> list[str]:
    """The names of Quire's rows, or of its rivals', that have a time in some case."""
    names = dict.fromkeys(name for case in run.data["results"] for name in _times(case))
    return [name for name in names if _is_ours(name) == ours]


def scores(run: Run, name: str) -> list[standing.Score]:
    """Those of the row `name`."""
    return [
        standing.Score(case["name"], case.get("suite", ""), rival, _speed(case, name), fault(row))
        for case in run.data["results"]
        for row in case["rows"]
        if row["name"] == name and (rival := _best_rival(case))
    ]


def _megabytes(count: int | None) -> str:
    return figure(None if count is None else count / 1e6)


def _one_case(case: Json) -> Iterator[Block]:
    rows = sorted((row for row in case["rows"] if not fault(row)), key=lambda row: row["us"])
    if not rows:
        return
    bars = [
        charts.Bar(name, us, figure(us), charts.BLUE if _is_ours(name) else charts.GREY)
        for name, us in ((row["name"], row["us"]) for row in rows)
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


def _speed_chart(study: str, cases: Sequence[Json], name: str) -> Chart | None:
    groups: dict[str, list[Json]] = {}
    for case in cases:
        group = case.get("suite") or case.get("shape") if len(cases) > _MOST_BARS else None
        groups.setdefault(group or case["name"], []).append(case)
    bars = []
    for label, members in groups.items():
        speeds = [speed for case in members if (speed := _speed(case, name))]
        if speeds and len(members) == 1:
            bars.append(standing.speed_bar(label, speeds[0], str(_best_rival(members[0]))))
        elif speeds:
            bars.append(standing.mean_speed_bar(label, speeds, len(members)))
    measure = "geometric mean" if len(groups) < len(cases) else "longer is better"
    title = f"{study}: best rival's time over that of {name} ({measure})"
    return charts.bar_chart(title, bars, reference=1) if bars else None


def _many_cases(study: str, cases: Sequence[Json]) -> Iterator[Block]:
    names = list(dict.fromkeys(name for case in cases for name in _times(case)))
    ours = [name for name in names if _is_ours(name)]
    yield from filter(None, (_speed_chart(study, cases, name) for name in ours))
    yield Table(
        ["Case", *(f"{name} speed" for name in ours), *(f"{name} us" for name in names)],
        [
            [
                case["name"],
                *(ratio(_speed(case, name)) for name in ours),
                *(figure(_times(case).get(name)) for name in names),
            ]
            for case in cases
        ],
    )


def body(run: Run) -> Iterator[Block]:
    cases = run.data["results"]
    recorded = any(row.get("recorded") for case in cases for row in case["rows"])
    which = "Every row that is not a recorded one" if recorded else "Every row"
    yield Paragraph(f"{which} was timed in the same run. {run.data.get('method', '')}")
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
    yield Paragraph(run.describe())
    yield from body(run)
