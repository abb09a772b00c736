"""Measures the time and the memory of entries."""

import functools
import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quire.compare.entry import Entry
from quire.compare.machine import Machine

_ROTATED_BYTES = 256 << 20
_MAX_COPIES = 512
_ROTATE_BELOW_US = 200_000  # A slower call is not waiting for memory.
_MAX_REPEATS = 32
_GRAPH_ROUND_US = 4000
_EAGER_ROUND_US = 20_000  # Long enough to hide JAX's 400 us to start and end a round.
_WARM_UP_BELOW_US = 25_000  # A longer round does not notice its start.
# Lets a GPU cool, and the threads of one CPU library stop spinning before another's start.
_GPU_REST_S = 0.02
_CPU_REST_S = 0.04
_LAYERS = 32  # That share a step's scheduling.
_MAX_COPIES_IN_A_MODEL = 32

Round = Callable[[], float]  # Returns microseconds per call.


@dataclass(frozen=True)
class Method:
    rounds: int
    rotate: bool  # Through copies of the cache, so that no hardware cache holds it.
    graph: bool  # Replay a CUDA graph, which leaves out the host's time.
    weight_bytes: int = 0  # If not 0, each call follows a matrix product over so many.

    def describe(self) -> str:
        if self.weight_bytes:
            return (
                f"The median of {self.rounds} alternating rounds{' of a CUDA graph' * self.graph}. "
                f"Each call follows a matrix product over {self.weight_bytes >> 20} MiB of "
                f"weights, whose time is left out, and bears 1/{_LAYERS} of its step's scheduling."
            )
        calls = "replayed in a CUDA graph" if self.graph else "made back to back from Python"
        copies = f", rotating through {_ROTATED_BYTES >> 20} MiB of caches" if self.rotate else ""
        return f"The median of {self.rounds} alternating rounds of calls {calls}{copies}."


def prepare_round(entry: Entry, machine: Machine, method: Method) -> Round:
    if method.weight_bytes:
        return _round_in_a_model(entry, machine, method)
    caches = [entry.cache]

    def repeat(times: int) -> Round:
        def calls() -> None:
            for cache in caches * times:
                output = None  # Its memory can serve the next call.
                output = entry.call(entry.query, *cache)
            entry.wait(output)

        count = len(caches) * times
        return graph_round(calls, count) if method.graph else _eager_round(calls, count, machine)

    if method.rotate and (method.graph or repeat(1)() < _ROTATE_BELOW_US):
        caches = _copies(entry, _MAX_COPIES)
    once = repeat(1)
    round_us = _GRAPH_ROUND_US if method.graph else _EAGER_ROUND_US
    repeats = min(int(round_us / (once() * len(caches))), _MAX_REPEATS)
    return repeat(repeats) if repeats > 1 else once


def count_copies(bytes_read: int, most: int = _MAX_COPIES) -> int:
    return min(-(-_ROTATED_BYTES // bytes_read), most)


def _copies(entry: Entry, most: int) -> list[tuple[Any, ...]]:
    count = count_copies(entry.bytes_read or sum(part.nbytes for part in entry.cache), most)
    return [entry.cache, *(tuple(part.clone() for part in entry.cache) for _ in range(count - 1))]


def _round_in_a_model(entry: Entry, machine: Machine, method: Method) -> Round:
    """The product empties the hardware's caches, and keeps one call from overlapping the next."""
    product = matrix_product(machine, method.weight_bytes)
    caches = _copies(entry, _MAX_COPIES_IN_A_MODEL if method.rotate else 1)
    layer = (_graphed_layer if method.graph else _eager_layer)(entry, caches, product)
    if (schedule := entry.schedule) is None:
        return layer

    def schedules() -> None:
        for _ in range(4):
            schedule()

    step = graph_round(schedules, 4) if method.graph else _eager_round(schedules, 4, machine)
    return lambda: layer() + step() / _LAYERS


def _graphed_layer(
    entry: Entry, caches: list[tuple[Any, ...]], product: Callable[[], object]
) -> Round:
    def graph(times: int, attends: bool) -> Round:
        def calls() -> None:
            for cache in caches * times:
                product()
                if attends:
                    entry.call(entry.query, *cache)

        return graph_round(calls, len(caches) * times)

    us = graph(1, True)() * len(caches)
    times = max(min(int(_GRAPH_ROUND_US / us), -(-_LAYERS // len(caches))), 1)
    both, alone = graph(times, True), graph(times, False)
    return lambda: both() - alone()


def _eager_layer(
    entry: Entry, caches: list[tuple[Any, ...]], product: Callable[[], object]
) -> Round:
    """On a CPU each call can be timed by itself."""
    turns = itertools.cycle(caches)

    def run() -> float:
        product()
        start = time.perf_counter()
        entry.call(entry.query, *next(turns))
        return (time.perf_counter() - start) * 1e6

    return run


@functools.cache
def matrix_product(machine: Machine, weight_bytes: int) -> Callable[[], object]:
    """Sixteen tokens through a layer 4,096 wide. Two sets of weights take turns."""
    width, outputs = 4096, weight_bytes // 2 // 4096
    weights, x, y = (
        torch.randn(shape, dtype=torch.bfloat16, device=machine.device)
        for shape in ((2, outputs, width), (16, width), (16, outputs))
    )
    turns = itertools.cycle(weights.mT)

    def product() -> object:
        return torch.mm(x, next(turns), out=y)

    if machine.is_gpu:  # cuBLAS cannot set itself up within a capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            product()
    return product


def _eager_round(calls: Callable[[], None], count: int, machine: Machine) -> Round:
    def timed() -> float:
        machine.synchronize()
        start = time.perf_counter()
        calls()
        machine.synchronize()
        return (time.perf_counter() - start) * 1e6

    def run() -> float:
        us = timed()  # Wakes the threads or the GPU that the rest put to sleep.
        return (timed() if us < _WARM_UP_BELOW_US else us) / count

    return run


def graph_round(calls: Callable[[], None], count: int) -> Round:
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would empty the allocator's cache, which takes longer than a whole case.
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        gc.disable()  # Collecting an earlier case's graph now would ruin the capture.
        graph.capture_begin()
        try:
            calls()
        finally:
            gc.enable()
            graph.capture_end()

    def run(_inputs: object = calls) -> float:  # A graph does not keep its inputs alive.
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Warms up, and hides the cost of launching the second.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3 / count

    return run


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream()


def median_times(rounds: Mapping[str, Round], machine: Machine, method: Method) -> dict[str, float]:
    """Implementations take turns, so that a change in the machine's speed reaches them all."""
    times: dict[str, list[float]] = {name: [] for name in rounds}
    for _ in range(method.rounds):
        for turn, (name, run) in enumerate(rounds.items()):
            if not machine.is_gpu:
                time.sleep(_CPU_REST_S)
            elif turn == 0:
                time.sleep(_GPU_REST_S)
            times[name].append(run())
    return {name: statistics.median(values) for name, values in times.items()}


def peak_bytes(entry: Entry, machine: Machine) -> int:
    """The inputs in the entry's layout, its workspace, and the most that a call allocates."""
    held = sum(array.nbytes for array in (entry.query, *entry.cache)) + (entry.workspace_bytes or 0)
    if entry.allocated_bytes is not None:
        return held + entry.allocated_bytes
    if machine.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        entry.run()
        return held + torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would report that there is no GPU.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        entry.run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return held + max(itertools.accumulate(changes, initial=0))
