"""What a report consists of, and its HTML form. Every string here is plain text."""

import dataclasses
import html
import math
from collections.abc import Iterable, Sequence


@dataclasses.dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclasses.dataclass(frozen=True)
class Paragraph:
    text: str


@dataclasses.dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def numeric(self) -> list[bool]:
        """For each column, whether all of its entries are figures."""
        return [
            all(row[i][:1] in "0123456789+-" and " " not in row[i] for row in self.rows)
            for i in range(len(self.columns))
        ]


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    svg: str  # The one exception: markup, from charts.py.


Block = Heading | Paragraph | Table | Chart

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h2 { border-bottom: 1px solid #d1d9e0; margin-top: 2.5rem; }
div { overflow-x: auto; }
table { border-collapse: collapse; margin: 1rem 0; font-size: 13px; }
th, td { padding: 2px 10px; text-align: left; border-bottom: 1px solid #e6eaef; }
.figure { text-align: right; font-variant-numeric: tabular-nums; }
svg { max-width: 100%; height: auto; }
"""


def figure(value: float | None) -> str:
    """Three significant digits, or all of a larger number's whole digits."""
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    exponent = int(f"{value:.2e}".partition("e")[2])  # After rounding: 9.996 has that of 10.0.
    return f"{value:,.{max(0, 2 - exponent)}f}"


def size(count: float) -> str:
    """Bytes to three digits, as in "60 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} PiB"


def whole(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _table_html(table: Table) -> str:
    classes = [' class="figure"' if numeric else "" for numeric in table.numeric()]

    def row_html(tag: str, row: Sequence[str]) -> str:
        cells = zip(classes, row, strict=True)
        return "<tr>" + "".join(f"<{tag}{c}>{html.escape(t)}</{tag}>" for c, t in cells) + "</tr>"

    rows = [row_html("th", table.columns), *(row_html("td", row) for row in table.rows)]
    return "<div><table>\n" + "\n".join(rows) + "\n</table></div>"


def _block_html(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"<h{level}>{html.escape(text)}</h{level}>"
        case Paragraph(text):
            return f"<p>{html.escape(text)}</p>"
        case Table():
            return _table_html(block)
        case Chart():
            return block.svg


def to_html(title: str, blocks: Iterable[Block]) -> str:
    """A page that loads nothing and runs nothing."""
    body = "\n".join(_block_html(block) for block in [Heading(title, 1), *blocks])
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>\n{body}\n</html>\n"
    )
