"""Results as text for a terminal."""

import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from quire.report import engine
from quire.report.results import outcome

Json = dict[str, Any]

_HEADINGS = ("case", "implementation", "ms", "KV GB/s", "TFLOP/s", "peak MB", "error", "speed-up")
_NAMES_SHOWN = 3


def _cells(case: Json, row: Json) -> list[str]:
    ours = case["rows"][0].get("us")
    return [
        case["name"],
        row["name"],
        f"{row['us'] / 1e3:.4f}",
        f"{row['gb_per_s']:.1f}",
        f"{row['tflop_per_s']:.3f}",
        f"{row['peak_bytes'] / 1e6:.1f}" if "peak_bytes" in row else "",
        f"{row['error']:.1e}" if "error" in row else "",
        f"{row['us'] / ours:.2f}x" if ours and not row["name"].startswith("quire") else "",
    ]


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Two columns of names and then figures. A column with no cell is left out."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for line in zip(*columns, strict=True):
        cells = (
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def _omissions(results: Sequence[Json]) -> Iterator[str]:
    cases: dict[tuple[str, str, str], list[str]] = {}
    for case in results:
        for row in case["rows"]:
            for fault in row.keys() & {"skipped", "failed"}:
                cases.setdefault((row["name"], fault, row[fault]), []).append(case["name"])
    for (name, fault, reason), names in cases.items():
        where = ", ".join(names[:_NAMES_SHOWN])
        if len(names) == len(results):
            where = "every case"
        elif len(names) > _NAMES_SHOWN:
            where += f" and {len(names) - _NAMES_SHOWN} more"
        yield f"{name} {fault} on {where}: {reason}"


def _scores(results: Sequence[Json]) -> Iterator[str]:
    """For each suite, how Quire's first row fared against the best rival of each case."""
    suites: dict[str, list[float]] = {}
    for case in results:
        ours, *others = case["rows"]
        rivals = [
            row["us"] for row in others if "us" in row and not row["name"].startswith("quire")
        ]
        if rivals and "us" in ours:
            suites.setdefault(case.get("suite", "all"), []).append(min(rivals) / ours["us"])
    for name, speeds in suites.items():
        counts = Counter(map(outcome, speeds))
        yield (
            f"{name}: {statistics.geometric_mean(speeds):.2f}x the best rival, {min(speeds):.2f}x "
            f"at worst; won {counts['win']}, tied {counts['tie']} (within 5%), "
            f"lost {counts['loss']}"
        )


def format_run(run: Json) -> str:
    rows = [_cells(case, row) for case in run["results"] for row in case["rows"] if "us" in row]
    threads = f", {run['settings']['threads']} threads" if run["backend"] == "cpu" else ""
    lines = [
        f"{run['study']} on {run['device']}{threads}",
        *_table(_HEADINGS, rows),
        *_scores(run["results"]),
        *_omissions(run["results"]),
        f"Speed-up is that row's time over that of Quire's first. {run['method']}",
    ]
    return "\n".join(lines)


def format_engine_run(run: Json) -> str:
    rows, notes = [], []
    for load in run["results"]:
        speed = engine.speed(load)
        for row in load["rows"]:
            if "tokens_per_s" in row:
                figures = [f"{row[key]:.2f}" if key in row else "" for key in engine.FIGURES]
                is_ours = row is load["rows"][0]
                verdict = f"{speed[0]:.2f}x {outcome(speed[0]):4}" if speed and is_ours else ""
                rows.append([load["name"], "+".join(row["backends"]), *figures, verdict])
            if "agrees" in row:
                notes.append(
                    f"{load['setup']}: Quire {'agrees' if row['agrees'] else 'DISAGREES'} with "
                    f"{row['name']}: log-probabilities differ by {row['logprob_difference']:.2g}, "
                    f"and by {row['logprob_misreading']:.2g} if half of a prompt is changed"
                )
    lines = [
        f"vLLM {run['versions']['vllm']} on {run['device']}",
        *_table(["load", "backend", *engine.FIGURES.values(), "speed"], rows),
        *dict.fromkeys(notes),
        *_omissions(run["results"]),
        f"Speed is Quire's tokens/s over the best rival's. {run['method']}",
    ]
    return "\n".join(lines)


def show_progress(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
    elif line:
        print(line, file=sys.stderr, flush=True)
