"""What load runs say about the size of a cache: its hit rate, against its bytes."""

from collections.abc import Iterator, Sequence

from . import charts
from .document import Block, Chart, Table, figure, size, whole
from .results import Json, Run


def sizes(run: Run) -> list[Json]:
    """The run's figures at each size of cache."""
    return list(run.data.get("sizes", [run.data]))


def _device_bytes(at: Json) -> int:
    """0 if the file does not say."""
    return at.get("cache_bytes") or at.get("held_bytes") or 0


def _total_bytes(at: Json) -> int:
    return _device_bytes(at) + int(at.get("host_cache_bytes", 0))


def _with_cache(at: Json) -> str:
    if "cache_bytes" not in at:
        return ""
    if at["cache_bytes"] is None:
        needed = f", which takes {size(at['held_bytes'])}" if at["held_bytes"] else ""
        return f" with room for everything{needed}"
    tier = f" and a host tier of {size(at['host_cache_bytes'])}" if at["host_cache_bytes"] else ""
    return f" with a cache of {size(at['cache_bytes'])}{tier}"


def answer(run: Run) -> Iterator[str]:
    if "hit_rate" not in run.data:
        return
    smallest, *larger = sorted(sizes(run), key=_total_bytes)
    text = f"{smallest['hit_rate']:.1%} of prompt tokens were cached{_with_cache(smallest)}"
    if larger:
        text += f", and {larger[-1]['hit_rate']:.1%}{_with_cache(larger[-1])}"
    yield f"{text}."
    if run.data.get("prefix_data") is False and "trace" in run.data["settings"]:
        yield "The trace has no prefix data, so no request can find another's pages."


def _table(runs: Sequence[Run]) -> Table:
    timed = any(run.data.get("ttft_ms") for run in runs)
    percentiles = ("p50", "p99") if timed else ()
    columns = ["Run", "Cache", "Host tier", "Hit rate", "Cached tokens", "Thanks to the tier"]
    return Table(
        [*columns, "Not served", *(f"TTFT {percentile} ms" for percentile in percentiles)],
        [
            [
                run.name,
                size(at["cache_bytes"]) if at["cache_bytes"] else "unlimited",
                size(at["host_cache_bytes"]) if at["host_cache_bytes"] else "none",
                f"{at['hit_rate']:.1%}",
                whole(at["cached_tokens"]),
                whole(at["host_cached_tokens"]),
                whole(at["requests"]["total"] - at["requests"]["succeeded"]),
                *(figure((at["ttft_ms"] or {}).get(percentile)) for percentile in percentiles),
            ]
            for run in runs
            for at in sizes(run)
        ],
    )


def _chart(runs: Sequence[Run]) -> Iterator[Chart]:
    """A line for caches without a tier, and one for each device size that has a tier behind it."""
    measured = [at for run in runs for at in sizes(run) if _device_bytes(at)]
    if len({_total_bytes(at) for at in measured}) < 2:
        return

    def line(label: str, chosen: list[Json]) -> charts.Line:
        return charts.Line(label, sorted((_total_bytes(at), 100 * at["hit_rate"]) for at in chosen))

    lines = [
        line(f"{size(device)} + host tier", [at for at in measured if _device_bytes(at) == device])
        for device in sorted({_device_bytes(at) for at in measured if at["host_cache_bytes"]})
    ]
    if alone := [at for at in measured if not at["host_cache_bytes"]]:
        lines.append(line("no host tier", alone))
    settings = runs[0].data["settings"]
    title = f"Hit rate: {settings['model']} on {settings.get('trace', 'synthetic requests')}"
    yield charts.percent_by_size(title, "cache and host tier together", "prompt tokens", lines)


def blocks(runs: Sequence[Run]) -> Iterator[Block]:
    sized = [run for run in runs if "cache_bytes" in run.data]
    workloads: dict[str, list[Run]] = {}
    for run in sized:
        fixed = {key: value for key, value in run.data["settings"].items() if key != "pages"}
        workloads.setdefault(repr(fixed), []).append(run)
    for alike in workloads.values():
        yield from _chart(alike)
    if sized:
        yield _table(sized)
