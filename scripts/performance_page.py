#!/usr/bin/env python3
"""Writes docs/performance.md, docs/results.md and the README's headline from bench/results/."""

import argparse
import itertools
import json
import pathlib
import re
import shlex
import statistics
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

ROOT = pathlib.Path(__file__).resolve().parent.parent

if TYPE_CHECKING:
    from quire.report import bench, compare, engine, load, results, roofline, standing
    from quire.report.document import Block, Chart, Heading, Paragraph, Table, figure, ratio
else:
    # Importing `quire` itself would load the extension.
    sys.path.append(str(ROOT / "python/quire"))
    from report import bench, compare, engine, load, results, roofline, standing
    from report.document import Block, Chart, Heading, Paragraph, Table, figure, ratio

Run = results.Run
# A string is Markdown. A run stands before its charts, which are named after it.
Piece = Block | Run | str

README_MARKER = "<!-- scripts/performance_page.py -->\n"

HEADLINE_MODEL = "bench/models/llama-3-8b.json"

WRITTEN_BY = "<!-- Written by scripts/performance_page.py from bench/results/. Change those. -->"

SUMMARY_PREFACE = """\
**Speed** is the best rival's time over Quire's, so above 1 Quire is faster. A difference of under
5% is a tie. [results.md](results.md) has every case with its command and machine, and also the
roofline, request traces, the cache, the service and the bindings.
"""

RESULTS_PREFACE = """\
Every figure here comes from a file in [bench/results/](../bench/results), and every case in those
files is shown. **Speed** is the best peer's time over Quire's, so above 1 Quire is faster.
[performance.md](performance.md) has the summary, the method and the peers.
"""

RIVALS = {
    "vllm-flash-attn-3": "vLLM's FlashAttention-3",
    "vllm-flash-mla": "FlashMLA",
    "cudnn": "cuDNN",
}

COLUMNS = """\
`us` is one layer's call, and `Schedule us` what a step pays once for all its layers. In the `steps`
suites `us` includes a thirty-second of that. `Kernel` names every kernel that the plan launches,
including any that finds no work in the batch.
[cli.md](cli.md#quire-bench) describes the suites.
"""

METHOD = """\
## Method

Inputs are standard normal and pages are shuffled. Calls are captured in one CUDA graph, and take
turns on copies of the cache, 256 MiB in all, so that L2 cannot serve them. A round replays the
graph once untimed and once between events, and a figure is the median round's time for one call,
merging of splits included. `quire bench --check` compares 64 rows with float64 before the timing
and after; its error is the worst row's largest difference over its largest value.

- **Back to back**, a call may overlap the one before it. Scheduling happens once a step rather than
  once a layer, so it is timed apart, as the peers' was. There are at most 512 copies, and the graph
  passes over them up to 16 times, to last about 4 ms. There are 7 rounds, 20 ms apart.
- **As a model's steps**, each call follows a pass over 128 MiB of weights, which empties L2, and
  the time of those passes alone is subtracted. A thirty-second of the step's scheduling is added,
  except in `one-call`, where every call schedules. There are at most 32 copies, and 9 rounds.

Two H200s differ by 0.6% on the median case and by 5% at the 90th percentile, most of all in
prefill, which runs at the power limit.

[`python -m quire.compare`](compare.md) times Quire and its rivals in the same run. The peers' times
in [bench/peers/](../bench/peers) were **recorded** earlier, on an H200 and an H100 80GB HBM3:

| Peer | What it is | Caveat |
|---|---|---|
| `fa3` | FlashAttention-3 at 0251105a | Ran fp16 cases in bf16, and FP8 cases with FP8 queries |
| `flashmla` | FlashMLA's dense decode at 9241ae3 | |
| `flashinfer_fa2`, `flashinfer_fa3`, `xqa` | FlashInfer 0.6.18 | |
| `flashinfer_cascade` | FlashInfer 0.6.18 | Was told where the shared prefix ends |
| `two_calls` | FlashInfer for a step's decodes, then FlashAttention-3 for its prompts | |
| `cudnn` | cuDNN 9.19 | Read contiguous K and V, not pages; ran only equal lengths |
| `torch_flash`, `torch_varlen` | PyTorch 2.11 | Read contiguous K and V, not pages |
| `recorded-h100` | DeepGEMM's index scores, then FlashInfer's top-k | Recorded on the H100 only |

On the FP8 cases, `fa3` and `xqa` reach 3.7% of relative error, where 16-bit queries give 0.3%.
FlashAttention-4 and hpc-ops have not been measured.
"""


def escape(text: str) -> str:
    """Markdown that shows `text` as it is. An underscore inside a word means nothing there."""
    return re.sub(r"[\\`*<>\[\]|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def table_markdown(table: Table) -> str:
    rule = "".join("|--:" if numeric else "|---" for numeric in table.numeric()) + "|"
    lines = ["| " + " | ".join(map(escape, row)) + " |" for row in (table.columns, *table.rows)]
    return "\n".join([lines[0], rule, *lines[1:]])


def contents(pieces: Sequence[Piece]) -> str:
    titles = [piece.text for piece in pieces if isinstance(piece, Heading) and piece.level == 2]
    anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return "\n".join(f"- [{escape(t)}](#{a})" for t, a in zip(titles, anchors, strict=True))


def render(page: str, pieces: Iterable[Piece]) -> dict[str, str]:
    """The page and its charts, by their paths within docs/."""
    files: dict[str, str] = {}
    parts = []
    paths: Iterator[str] = iter(())
    for piece in pieces:
        match piece:
            case Run():
                paths = chart_paths(piece)
            case Heading(text, level):
                parts.append(f"{'#' * level} {escape(text)}")
            case Paragraph(text):
                parts.append(escape(text))
            case Table():
                parts.append(table_markdown(piece))
            case Chart(title, svg):
                files[path := next(paths)] = svg + "\n"
                parts.append(f"![{escape(title)}]({path})")
            case _:
                parts.append(piece.strip())
    return files | {page: "\n\n".join(parts) + "\n"}


def chart_paths(run: Run) -> Iterator[str]:
    stem = f"charts/{pathlib.Path(run.name).stem}"
    yield f"{stem}.svg"
    yield from (f"{stem}-{number}.svg" for number in itertools.count(2))


def flags(run: Run) -> list[str]:
    """The run's settings, as the flags that give them."""
    words = []
    for key, value in run.data.get("settings", {}).items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, list) and key != "suite":
            value = ",".join(map(str, value))
        elif isinstance(value, dict) and value:
            value = json.dumps(value)
        for item in filter(None, value if isinstance(value, list) else [value]):
            words.append(flag if item is True else f"{flag} {shlex.quote(str(item))}")
    return words


def command(*words: str) -> str:
    return f"```sh\n{' '.join(words)}\n```"


def source(run: Run, *program: str) -> Iterator[Piece]:
    """The command that repeats a run, and the file and machine that its figures come from."""
    yield run
    yield command(*program, *flags(run))
    yield Paragraph(run.describe(settings=False))


def full_run(run: Run) -> Iterator[Piece]:
    yield Heading(f"Kernels on {run.data['device']}")
    yield from source(run, "quire bench --check")
    if summary := bench.summary(run):
        yield summary[0]
    yield COLUMNS
    for suite, cases in bench.suites(run).items():
        yield Heading(suite, 3)
        yield bench.case_table(cases, bench.times(run))


def times_to_compare(plain: Run, variant: Run) -> dict[str, float]:
    """None of another commit, since the setting would then not be the only difference."""
    return bench.times(plain) if plain.data.get("commit") == variant.data.get("commit") else {}


def variant_run(run: Run, plain: Run) -> Iterator[Piece]:
    """A run with special settings, beside the plain run on the same device."""
    yield Heading(f"{label(run)}: with {' '.join(flags(run))}", 3)
    yield from source(run, "quire bench --check")
    plain_times = times_to_compare(plain, run)
    rows = []
    for case in run.data["results"]:
        us = None if results.fault(case) else case["us"]
        plain_us = plain_times.get(case["name"])
        figures = [figure(us), figure(plain_us), ratio(us / plain_us if us and plain_us else None)]
        kernel = results.fault(case) or case["kernel"]
        rows.append([case["name"], *figures, ratio(bench.speed(case)), kernel])
    yield Table(["Case", "us", "Plain us", "Time over plain", "Speed", "Kernel"], rows)


def by_device(runs: Sequence[Run]) -> list[list[Run]]:
    """A device that has peers comes first, and each device's plain run before its others."""
    devices: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda r: (len(flags(r)), -len(bench.times(r)))):
        devices.setdefault(run.data["device"], []).append(run)
    return sorted(devices.values(), key=lambda runs: not bench.summary(runs[0]))


def kernels(runs: Sequence[Run]) -> Iterator[Piece]:
    for plain, *variants in by_device(runs):
        yield from full_run(plain)
        for run in variants:
            yield from variant_run(run, plain) if flags(run) else full_run(run)


def measurement(run: Run) -> Iterator[Piece]:
    """A quire.table/1 file: a title, device, command, method (in Markdown), columns and rows."""
    data = run.data
    yield Heading(data["title"], 3)
    yield command(data["command"])
    yield f"{data['method']} {escape(run.describe())}"

    def cell(value: str | float | None) -> str:
        if isinstance(value, str):
            return value
        return f"{value:,}" if isinstance(value, int) else figure(value)

    yield Table(data["columns"], [[cell(value) for value in row] for row in data["rows"]])


def sections(runs: Sequence[Run]) -> Iterator[Piece]:
    def of(kind: str) -> list[Run]:
        return [run for run in runs if run.kind == kind]

    yield from kernels(of("bench"))
    for run in of("roofline"):
        yield Heading(f"Roofline of {run.data['device']}")
        yield from source(run, "quire roofline")
        yield from roofline.body(run)
    for run in sparse_runs(runs):
        yield Heading(f"Sparse attention on {run.data['device']}")
        yield from source(run, "python -m quire.compare sparse")
        yield from compare.body(run)
    frameworks = [run for run in of("compare") if run not in sparse_runs(runs)]
    if frameworks:
        yield Heading("Against frameworks, in the same run")
        yield "[compare.md](compare.md) says what each row is, and how it is checked and timed."
    titles = set()
    for run in frameworks:
        threads = run.data.get("settings", {}).get("threads")
        title = f"{run.data['study']} on {run.data['device']}"
        title += f" with --threads {threads}" if threads else ""
        if title not in titles:
            titles.add(title)
            yield Heading(title, 3)
        yield from source(run, "python -m quire.compare", run.data["study"])
        yield from compare.body(run)
    for run in of("engine"):
        yield Heading(f"Inside vLLM: {label(run)}")
        yield from source(run, "python -m quire.compare vllm")
        yield from engine.body(run)
    if of("load"):
        yield Heading("Request traces")
        yield "Each run is [`quire load`](load.md) with these settings."
        yield of("load")[0]
        yield from load.body(of("load"), chart_lone_runs=False)
    if of("table"):
        yield Heading("Cache, service and bindings")
    for run in of("table"):
        yield from measurement(run)


def steps_runs(runs: Sequence[Run]) -> list[Run]:
    """The comparisons of steps that have a result, the largest first."""
    found = [
        run
        for run in runs
        if run.data.get("study") == "steps" and standing.speeds(compare.scores(run, "quire"))
    ]
    return sorted(found, key=lambda run: -len(run.data["results"]))


def sparse_runs(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.data.get("study") == "sparse"]


def bench_runs(runs: Sequence[Run]) -> list[list[Run]]:
    return by_device([run for run in runs if run.kind == "bench"])


def rivals_of(run: Run) -> str:
    *others, last = (RIVALS.get(name, name) for name in compare.timed_rows(run, ours=False))
    return f"{', '.join(others)} and {last}" if others else last


def label(run: Run) -> str:
    return pathlib.Path(run.name).stem.removeprefix("compare-")


def comparisons(runs: Sequence[Run]) -> dict[str, list[standing.Score]]:
    """The scores of each of Quire's rows in each comparison."""
    return {
        label(run) if name == "quire" else f"{label(run)}, {name}": compare.scores(run, name)
        for run in runs
        if run.kind == "compare"
        for name in compare.timed_rows(run, ours=True)
    }


def engine_scores(run: Run) -> Iterator[standing.Score]:
    for case in run.data["results"]:
        ours, *rivals = case["rows"]
        if not all(map(results.fault, rivals)):
            speed, rival = engine.speed(case) or (None, "vLLM")
            yield standing.Score(case["name"], "", rival, speed, results.fault(ours))


def cost_table(plain: Run, variants: Sequence[Run]) -> Table:
    """What each suite without peers, and each setting, takes over the plain cases."""
    times = bench.times(plain)
    groups = {
        suite: [(case, times.get(case.get("baseline", ""))) for case in cases]
        for suite, cases in bench.suites(plain).items()
        if not any("recorded_peer" in case or case.get("as_step") for case in cases)
    }
    for run in filter(flags, variants):
        times = times_to_compare(plain, run)
        name = f"{' '.join(flags(run))} ({label(run)})"
        groups[name] = [(c, times.get(c["name"])) for c in run.data["results"]]
    rows = []
    for name, pairs in groups.items():
        timed = [(case, us) for case, us in pairs if not results.fault(case)]
        costs = [case["us"] / us for case, us in timed if us]
        spread = (statistics.geometric_mean(costs), max(costs)) if costs else (None, None)
        peaks = (
            max((c[key] for c, _ in timed), default=None) for key in ("gb_per_s", "tflop_per_s")
        )
        rows.append([name, f"{len(timed)}/{len(pairs)}", *map(ratio, spread), *map(figure, peaks)])
    columns = ["Measured", "Mean time over plain", "Most", "Most GB/s", "Most TFLOP/s"]
    return Table(["Suite or setting", *columns], rows)


def loss_table(groups: dict[str, list[standing.Score]]) -> Table:
    rows = []
    for name, scores in groups.items():
        lost = [s for s in scores if not s.speed or results.outcome(s.speed) == "loss"]
        lost.sort(key=lambda score: score.speed or 0)
        words = (f"{s.case} {ratio(s.speed) if s.speed else s.fault} ({s.rival})" for s in lost)
        if lost:
            rows.append([name, ", ".join(words)])
    return Table(["Run", "Cases, slowest first, and who is faster"], rows)


def summary(runs: Sequence[Run]) -> Iterator[Piece]:
    for run in steps_runs(runs):
        yield Heading(f"A model's steps on {run.data['device']}")
        yield Paragraph(f"Timed in one run with {rivals_of(run)}, between matrix products.")
        yield standing.table("Suite", standing.by_suite(compare.scores(run, "quire")))
    for run in sparse_runs(runs):
        yield Heading(f"Sparse attention on {run.data['device']}")
        yield (
            "Attention is timed in one run with FlashMLA. The indexer stands against times that"
            " were recorded on an H100, whatever the card."
        )
        yield standing.table("Suite", standing.by_suite(compare.scores(run, "quire")))
    for plain, *variants in bench_runs(runs):
        yield Heading(f"Kernels back to back on {plain.data['device']}")
        if overview := bench.summary(plain):
            yield "Against the peers' recorded times. [cli.md](cli.md#quire-bench) has the suites."
            yield overview[1]
        if (costs := cost_table(plain, variants)).rows:
            yield costs
    by_suite = steps_runs(runs) + sparse_runs(runs)
    if others := comparisons([run for run in runs if run not in by_suite]):
        yield Heading("Against frameworks, in the same run")
        yield standing.table("Study and machine", others)
    if engines := {label(run): list(engine_scores(run)) for run in runs if run.kind == "engine"}:
        yield Heading("Inside vLLM")
        yield "Speed here is tokens a second with Quire over those with vLLM's best own backend."
        yield standing.table("Model and machine", engines)
    recorded = {label(run): bench.scores(run) for device in bench_runs(runs) for run in device}
    losses = loss_table(comparisons(by_suite) | recorded | others | engines)
    yield Heading("Every loss")
    yield losses if losses.rows else "No case is lost."
    yield METHOD


def engine_headline(runs: Sequence[Run]) -> tuple[str, str] | None:
    """A chart and its sentence, from the fullest run of HEADLINE_MODEL inside vLLM."""
    of_model = [run for run in runs if run.data.get("settings", {}).get("model") == HEADLINE_MODEL]
    run = max(of_model, key=lambda run: len(standing.speeds(engine_scores(run))), default=None)
    if run is None or not (speeds := standing.speeds(engine_scores(run))):
        return None
    sentence = (
        f"Inside vLLM on an {escape(run.data['device'])}, with Llama-3-8B's shape and seeded"
        f" weights, Quire serves {min(speeds):.2f} to {max(speeds):.2f} times the tokens a second"
        f" of vLLM's own backend on these {len(speeds)} loads."
    )
    title = "Tokens a second in vLLM, against its own backend"
    return f"![{title}](docs/{next(chart_paths(run))})", sentence


def kernel_headline(runs: Sequence[Run]) -> tuple[str, str] | None:
    """A chart and its sentence: from the same run as the rivals' times, if there is such a run."""
    if steps := steps_runs(runs):
        run, scores = steps[0], compare.scores(steps[0], "quire")
        against = f"timed between a model's matrix products in one run with {rivals_of(run)}"
    elif (devices := bench_runs(runs)) and bench.summary(run := devices[0][0]):
        scores = bench.scores(run)
        against = (
            "against recorded times of cuDNN, FlashAttention-3, FlashInfer, FlashMLA and PyTorch"
        )
    else:
        return None
    wins, ties, _ = standing.counts(scores)
    sentence = (
        f"On an {escape(run.data['device'])}, {against}, Quire beats the best of them on {wins} of"
        f" {len(scores)} cases, is within 5% on {ties} and loses {len(scores) - wins - ties}."
    )
    return f"![Speed against the best rival, by suite](docs/{next(chart_paths(run))})", sentence


def headline(runs: Sequence[Run]) -> str:
    """The engine's chart comes before the kernels', and only one is shown."""
    found = list(filter(None, (engine_headline(runs), kernel_headline(runs))))
    if not found:
        return ""
    text = " ".join(sentence for _, sentence in found) + (
        " [Performance](docs/performance.md) has the method and every loss, and"
        " [Results](docs/results.md) every case."
    )
    return f"{found[0][0]}\n\n{textwrap.fill(text, 100, break_on_hyphens=False)}\n"


def update_readme(path: pathlib.Path, text: str) -> None:
    before, _, after = path.read_text(encoding="utf-8").split(README_MARKER)
    path.write_text(README_MARKER.join([before, text, after]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=ROOT / "bench/results")
    parser.add_argument("--root", type=pathlib.Path, default=ROOT, help="holds README.md and docs/")
    arguments = parser.parse_args()
    kinds = (*results.KINDS, "table")
    try:
        runs = [results.read_run(path, kinds) for path in sorted(arguments.results.glob("*.json"))]
    except results.ReportError as error:
        sys.exit(str(error))
    pieces = list(sections(runs))
    files = render(
        "results.md", ["# Results", WRITTEN_BY, RESULTS_PREFACE, contents(pieces), *pieces]
    )
    files |= render(
        "performance.md", ["# Performance", WRITTEN_BY, SUMMARY_PREFACE, *summary(runs)]
    )
    charts = arguments.root / "docs/charts"
    charts.mkdir(parents=True, exist_ok=True)
    for stale in charts.glob("*.svg"):
        stale.unlink()
    for path, text in files.items():
        (arguments.root / "docs" / path).write_text(text, encoding="utf-8")
    update_readme(arguments.root / "README.md", headline(runs))
    print(f"wrote 2 pages and {len(files) - 2} charts from {len(runs)} results")


if __name__ == "__main__":
    main()
