"""The command line of `python -m quire.report`."""

import argparse
import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence

from . import bench, compare, engine, load, regressions, roofline
from .document import Block, to_html
from .results import ReportError, Run, read_run

_SECTIONS = {
    "bench": bench.blocks,
    "roofline": roofline.blocks,
    "compare": compare.blocks,
    "engine": engine.blocks,
}


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) < float("inf"):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m quire.report",
        description="Draws bench, roofline, compare and load results on one self-contained page.",
        epilog="Two bench runs are also compared, the first being the baseline. The exit status is"
        " 1 if a case regressed, and 2 if a file cannot be used.",
    )
    parser.add_argument("files", nargs="+", type=pathlib.Path, metavar="FILE.json")
    parser.add_argument("--out", type=pathlib.Path, metavar="PAGE.html", help="the page to write")
    parser.add_argument(
        "--tolerance",
        type=_percent,
        default=10.0,
        metavar="PERCENT",
        help="how much slower a case may get (default: %(default)g)",
    )
    return parser


@contextlib.contextmanager
def _blaming(run: Run) -> Iterator[None]:
    """Whatever a section cannot find or compute in a file of a known schema is the file's fault."""
    try:
        yield
    except KeyError as error:
        raise ReportError(f"{run.name} lacks the key {error}; run the study again") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ReportError(f"{run.name} holds a value that no study writes ({error})") from None


def _sections(runs: Sequence[Run]) -> list[Block]:
    blocks: list[Block] = []
    for run in runs:
        with _blaming(run):
            own = list(load.blocks([run]) if run.kind == "load" else _SECTIONS[run.kind](run))
            to_html("", own)  # Finds values of the wrong type while it is known whose they are.
        if run.kind != "load":
            blocks += own
    if loads := [run for run in runs if run.kind == "load"]:
        blocks += load.blocks(loads)
    return blocks


def _write(path: pathlib.Path, page: str) -> None:
    """A failure leaves an earlier page as it was."""
    content = page.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ReportError(f"cannot write {path}: {error.strerror}") from None


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _report(arguments: argparse.Namespace) -> int:
    out = arguments.out
    if out and out.suffix.lower() == ".json":
        raise ReportError(f"--out {out} could overwrite a result; name an .html file")
    runs = [read_run(path) for path in arguments.files]
    blocks = _sections(runs)
    benches = [run for run in runs if run.kind == "bench"]
    comparison = None
    if len(benches) == 2:
        with _blaming(benches[0]):
            comparison = regressions.compare(benches[0], benches[1], arguments.tolerance)
    if comparison:
        blocks[:0] = comparison.blocks()
        lines = [f"{name}: {a} us, then {b}: {what}" for name, a, b, what in comparison.regressions]
        print("\n".join(map(_printable, [*lines, *comparison.notes])))
    elif not out:
        raise ReportError("give --out PAGE.html, or two bench runs that have a case in common")
    if out:
        _write(out, to_html("Quire report", blocks))
        print(f"wrote {out}", file=sys.stderr)
    return 1 if comparison and comparison.regressions else 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _report(_parser().parse_args(argv))
    except ReportError as error:
        print(f"quire.report: {_printable(str(error))}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
