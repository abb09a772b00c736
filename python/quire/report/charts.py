"""Bar and line charts as SVG that needs no style sheet."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence
from xml.etree import ElementTree

from .document import Chart, size

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8c959f"
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", GREY)
_INK, _GRID = "#1f2328", "#e6eaef"
_CHARACTER_WIDTH = 6.8


@dataclasses.dataclass(frozen=True)
class Bar:
    label: str
    value: float
    note: str
    colour: str = BLUE


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float]]
    mark: float | None = None  # An x at which to draw a ring on the line.
    bound: Sequence[tuple[float, float]] = ()  # A dashed line of the same colour.


class _Canvas:
    def __init__(self, title: str, width: float, height: float) -> None:
        width = max(width, 24 + 1.25 * _CHARACTER_WIDTH * len(title))
        self._title = title
        self._root = ElementTree.Element(
            "svg",
            {"font-family": "system-ui, sans-serif", "font-size": "12"},
            xmlns="http://www.w3.org/2000/svg",
            role="img",
            width=f"{width:.0f}",
            height=f"{height:.0f}",
            viewBox=f"0 0 {width:.0f} {height:.0f}",
        )
        self.add("title").text = title
        self.add("rect", width=width, height=height, fill="#fff")
        self.text(12, 22, title, font_size=14, font_weight=600)

    def add(self, tag: str, **attributes: float | str) -> ElementTree.Element:
        written = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._root, tag, written)

    def text(self, x: float, y: float, text: str, **attributes: float | str) -> None:
        self.add("text", x=x, y=y, fill=_INK, **attributes).text = text

    def finish(self) -> Chart:
        return Chart(self._title, ElementTree.tostring(self._root, encoding="unicode"))


def bar_chart(title: str, bars: Sequence[Bar], reference: float | None = None) -> Chart:
    """Horizontal bars from zero, with a dashed line at `reference`."""
    left = 24 + _CHARACTER_WIDTH * max(len(bar.label) for bar in bars)
    notes = 18 + _CHARACTER_WIDTH * max(len(bar.note) for bar in bars)
    span, top, pitch = 380, 38, 20
    bottom = top + pitch * len(bars)
    canvas = _Canvas(title, left + span + notes, bottom + (26 if reference else 10))
    scale = span / max(reference or 0, *(bar.value for bar in bars), 1e-9)
    for index, bar in enumerate(bars):
        y = top + pitch * index
        canvas.text(left - 8, y + 12, bar.label, text_anchor="end")
        canvas.add("rect", x=left, y=y, width=bar.value * scale, height=15, fill=bar.colour)
        canvas.text(left + max(bar.value, reference or 0) * scale + 6, y + 12, bar.note)
    if reference:
        x = left + reference * scale
        canvas.add("line", x1=x, x2=x, y1=top - 4, y2=bottom, stroke=_INK, stroke_dasharray="3 3")
        canvas.text(x, bottom + 14, f"{reference:g}x", text_anchor="middle")
    return canvas.finish()


class _Axis(abc.ABC):
    """Maps values to pixels between `start` and `end`."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._most = max(values)
        self._low, self._high = min(values) / 1.3, max(values) * 1.3
        self._start, self._end = start, end

    @abc.abstractmethod
    def __call__(self, value: float) -> float: ...

    @abc.abstractmethod
    def ticks(self) -> list[float]: ...

    def label(self, tick: float) -> str:
        return f"{tick:,.10g}"


class _LogAxis(_Axis):
    def __call__(self, value: float) -> float:
        share = math.log(value / self._low) / math.log(self._high / self._low)
        return self._start + share * (self._end - self._start)

    def ticks(self) -> list[float]:
        """The finest round values of which eight or fewer fit."""
        decades = range(math.floor(math.log10(self._low)), math.ceil(math.log10(self._high)))
        for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            ticks = [digit * 10.0**decade for decade in decades for digit in digits]
            ticks = [tick for tick in ticks if self._low <= tick <= self._high]
            if len(ticks) <= 8:
                break
        return ticks


class _ByteAxis(_LogAxis):
    def label(self, tick: float) -> str:
        return size(tick)

    def ticks(self) -> list[float]:
        """Seven or fewer powers of two, or the axis's middle if it spans none."""
        powers = range(math.ceil(math.log2(self._low)), math.floor(math.log2(self._high)) + 1)
        ticks = [2.0**power for power in powers[:: -(1 + len(powers) // 8)]]
        return ticks or [math.sqrt(self._low * self._high)]


class _PercentAxis(_Axis):
    """Linear, from zero."""

    def __call__(self, value: float) -> float:
        return self._start + value / self.ticks()[-1] * (self._end - self._start)

    def label(self, tick: float) -> str:
        return f"{tick:g}%"

    def ticks(self) -> list[float]:
        step = next((step for step in (1, 2, 5, 10) if self._most <= 6 * step), 20)
        return [step * index for index in range(max(math.ceil(self._most / step), 1) + 1)]


def _height_at(points: Sequence[tuple[float, float]], x: float) -> float:
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        if x0 <= x <= x1 and x0 < x1:
            return y0 * (y1 / y0) ** (math.log(x / x0) / math.log(x1 / x0))
    return points[0][1] if x < points[0][0] else points[-1][1]


def line_chart(title: str, x_label: str, y_label: str, lines: Sequence[Line]) -> Chart:
    """Both axes are logarithmic. REQUIRES: each line has points, all positive, in order of x."""
    return _plot(title, lines, (x_label, _LogAxis), (y_label, _LogAxis))


def percent_by_size(title: str, x_label: str, y_label: str, lines: Sequence[Line]) -> Chart:
    """Like line_chart, for points of bytes and a percentage, which may be zero."""
    return _plot(title, lines, (x_label, _ByteAxis), (y_label, _PercentAxis))


def _plot(
    title: str, lines: Sequence[Line], across: tuple[str, type[_Axis]], up: tuple[str, type[_Axis]]
) -> Chart:
    (x_label, x_axis), (y_label, y_axis) = across, up
    left, right, top, bottom = 76, 516, 38, 288
    legend = 44 + _CHARACTER_WIDTH * max(len(line.label) for line in lines)
    canvas = _Canvas(title, right + legend, max(bottom + 46, top + 18 * len(lines)))
    everything = [point for line in lines for point in (*line.points, *line.bound)]
    to_x = x_axis([x for x, _ in everything], left, right)
    to_y = y_axis([y for _, y in everything], bottom, top)
    for tick in to_x.ticks():
        canvas.add("line", x1=to_x(tick), x2=to_x(tick), y1=top, y2=bottom, stroke=_GRID)
        canvas.text(to_x(tick), bottom + 16, to_x.label(tick), text_anchor="middle")
    for tick in to_y.ticks():
        canvas.add("line", x1=left, x2=right, y1=to_y(tick), y2=to_y(tick), stroke=_GRID)
        canvas.text(left - 6, to_y(tick) + 4, to_y.label(tick), text_anchor="end")
    canvas.text((left + right) / 2, bottom + 36, x_label, text_anchor="middle")
    canvas.text(-(top + bottom) / 2, 18, y_label, text_anchor="middle", transform="rotate(-90)")

    def draw(points: Sequence[tuple[float, float]], **style: float | str) -> None:
        path = " ".join(f"{to_x(x):.1f},{to_y(y):.1f}" for x, y in points)
        canvas.add("polyline", points=path, fill="none", **style)

    for index, line in enumerate(lines):
        colour = _PALETTE[index % len(_PALETTE)]
        draw(line.points, stroke=colour, stroke_width=2)
        draw(line.bound, stroke=colour, stroke_dasharray="4 3")
        for x, y in line.points:
            canvas.add("circle", cx=to_x(x), cy=to_y(y), r=2.5, fill=colour)
        if line.mark:
            centre = {"cx": to_x(line.mark), "cy": to_y(_height_at(line.points, line.mark))}
            canvas.add("circle", r=7, fill="none", stroke=colour, stroke_width=2, **centre)
        canvas.add("rect", x=right + 14, y=top + 18 * index + 4, width=14, height=4, fill=colour)
        canvas.text(right + 34, top + 18 * index + 10, line.label)
    return canvas.finish()
