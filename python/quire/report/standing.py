"""Wins, ties and losses against the best rival."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence

from . import charts
from .document import Chart, Table, ratio
from .results import OUTCOMES, outcome

_COLOURS = {"win": charts.BLUE, "tie": charts.GREY, "loss": charts.ORANGE}


@dataclasses.dataclass(frozen=True)
class Score:
    """How Quire did on a case that a rival has a time for."""

    case: str
    suite: str
    rival: str
    speed: float | None  # The rival's time over Quire's, unless Quire has none.
    fault: str = ""  # Why it has none.


def by_suite(scores: Iterable[Score]) -> dict[str, list[Score]]:
    grouped: dict[str, list[Score]] = {}
    for score in scores:
        grouped.setdefault(score.suite, []).append(score)
    return grouped


def speeds(scores: Iterable[Score]) -> list[float]:
    return [score.speed for score in scores if score.speed]


def counts(scores: Iterable[Score]) -> list[int]:
    """The wins, ties and losses among the cases that have a speed."""
    found = collections.Counter(map(outcome, speeds(scores)))
    return [found[name] for name in OUTCOMES]


def speed_bar(label: str, value: float, note: str) -> charts.Bar:
    return charts.Bar(label, value, f"{ratio(value)} {note}", _COLOURS[outcome(value)])


def mean_speed_bar(label: str, values: Sequence[float], cases: int) -> charts.Bar:
    """The geometric mean of those of a group's `cases` that have a speed."""
    unknown = f"; {cases - len(values)} not compared" if len(values) < cases else ""
    note = f"({min(values):.2f} to {max(values):.2f}, n = {len(values)}{unknown})"
    return speed_bar(label, statistics.geometric_mean(values), note)


def chart(title: str, groups: Mapping[str, Sequence[Score]]) -> Chart:
    """REQUIRES: some case has a speed."""
    bars = [
        mean_speed_bar(label, values, len(scores))
        for label, scores in groups.items()
        if (values := speeds(scores))
    ]
    return charts.bar_chart(f"{title} (geometric mean)", bars, reference=1)


def table(heading: str, groups: Mapping[str, Sequence[Score]]) -> Table:
    rows = []
    for label, scores in groups.items():
        if values := speeds(scores):
            ratios = map(ratio, (statistics.geometric_mean(values), min(values), max(values)))
            rows.append([label, f"{len(values)}/{len(scores)}", *map(str, counts(scores)), *ratios])
    columns = ["Measured", "Wins", "Ties", "Losses", "Geometric mean", "Slowest", "Fastest"]
    return Table([heading, *columns], rows)
