"""Runs the loads through each engine, and gathers the document that --json writes."""

import contextlib
import json
import re
import shutil
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import quire
from quire.compare.engine.loads import Load, built_in_loads, read_trace
from quire.compare.engine.messages import EngineError, Settings, Unavailable
from quire.compare.engine.process import Engine
from quire.compare.text import show_progress

Json = dict[str, Any]

_WEIGHTS = "*.safetensors", "*.bin", "*.pt", "*.gguf"
_SETTINGS = "model", "rivals", "filter", "quick", "rounds", "together", "engine_args"
_QUICK_CACHE_BYTES = 64 << 20
_QUICK_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Rounding differs by model, so it is judged beside what another first half of the prompt does.
_MOST_OF_A_MISREADING = 1 / 3


class EngineStudy:
    def __init__(self, flags: Namespace) -> None:
        """Raises ValueError if the flags ask for something that does not exist."""
        if flags.model is None and not flags.quick:
            raise ValueError("--model is missing; give a name, a folder or a config.json")
        if flags.model and flags.model.endswith(".json") and not Path(flags.model).is_file():
            raise ValueError(f"--model is {flags.model!r}, but there is no such file")
        self._flags = flags
        self._loads = _choose_loads(flags)
        self._backends = {"quire": "QUIRE"}
        for name in filter(None, map(str.strip, flags.rivals.split(","))):
            self._backends[f"vllm-{name.lower()}"] = name
        self._rows: dict[str, dict[str, Json]] = {
            load.name: {name: {"name": name} for name in self._backends} for load in self._loads
        }
        self._facts: Json = {}
        self._rounds_done = 0
        self.interrupted = False

    def run(self) -> Json:
        with tempfile.TemporaryDirectory(prefix="quire-compare-") as scratch:
            try:
                for setup in dict.fromkeys(load.setup for load in self._loads):
                    self._run_setup(setup, Path(scratch))
            except KeyboardInterrupt:
                if not self._rounds_done:
                    raise
                self.interrupted = True
        show_progress("")
        return self._document()

    def _run_setup(self, setup: str, scratch: Path) -> None:
        loads = [load for load in self._loads if load.setup == setup]
        names = list(self._backends)
        together = self._flags.together or self._flags.quick
        checks: dict[str, tuple[list[float], list[float]]] = {}
        for wave in [names] if together else [[name] for name in names]:
            with contextlib.ExitStack() as stack:
                self._show(f"starting {', '.join(wave)} ({setup})")
                engines = {}
                for name in wave:
                    engines[name] = self._start(name, loads, scratch)
                    stack.callback(engines[name].close)
                for name, engine in engines.items():
                    with self._recording_failure(name, loads):
                        checks[name] = self._examine(name, engine, loads)
                self._compare(checks, loads)
                for load in loads:
                    self._time(load, engines)

    def _start(self, name: str, loads: Sequence[Load], scratch: Path) -> Engine:
        flags, setup = self._flags, loads[0].setup
        model, seeded = _locate_model(flags.model, scratch)
        cache_bytes = _QUICK_CACHE_BYTES if flags.quick and flags.model is None else None
        if flags.together or (flags.quick and flags.model):
            cache_bytes = (flags.together or 1) << 30
        settings = Settings(
            model=model,
            seeded=seeded,
            backend=self._backends[name],
            setup=setup,
            longest=max(load.longest for load in loads),
            quick=flags.quick,
            cache_bytes=cache_bytes,
            overrides=flags.engine_args,
        )
        return Engine(settings, Path(flags.logs or scratch) / f"{name}-{setup}.log")

    def _examine(
        self, name: str, engine: Engine, loads: Sequence[Load]
    ) -> tuple[list[float], list[float]]:
        """Log-probabilities on the checked prompts, and on altered ones."""
        right, altered = (engine.call("log_probabilities", alter) for alter in (False, True))
        self._facts = engine.call("describe")
        if (self._facts["calls"] > 0) != (name == "quire"):
            raise EngineError(f"vLLM chose {', '.join(self._facts['backends'])} for this model")
        for load in loads:
            row = self._rows[load.name][name]
            row["backends"] = self._facts["backends"]
            if reason := engine.call("why_unfit", load):
                row["skipped"] = reason
        return right, altered

    def _compare(
        self, checks: dict[str, tuple[list[float], list[float]]], loads: Sequence[Load]
    ) -> None:
        """Quire is right if it agrees with a rival, since a rival may be the one that errs."""
        if "quire" not in checks:
            return
        for name in checks.keys() - {"quire"}:
            right, altered = checks[name]
            difference, misreading = _distance(right, checks["quire"][0]), _distance(right, altered)
            agrees = difference < _MOST_OF_A_MISREADING * misreading
            for load in loads:
                rows = self._rows[load.name]
                rows[name] |= {"logprob_difference": difference, "logprob_misreading": misreading}
                rows[name]["agrees"] = agrees
                rows["quire"]["ok"] = rows["quire"].get("ok", False) or agrees

    def _time(self, load: Load, engines: dict[str, Engine]) -> None:
        rounds: dict[str, list[Json]] = {name: [] for name in engines}
        for _ in range(self._flags.rounds):
            for name, engine in engines.items():
                self._show(f"{load.name} on {name}")
                if not self._rows[load.name][name].keys() & {"skipped", "failed"}:
                    with self._recording_failure(name, [load]):
                        rounds[name].append(engine.call("measure", load))
                self._rounds_done += 1
        for name, figures in rounds.items():
            if len(figures) == self._flags.rounds:
                self._rows[load.name][name] |= _summary(figures)

    @contextlib.contextmanager
    def _recording_failure(self, name: str, loads: Sequence[Load]) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            fault = "skipped" if isinstance(error, Unavailable) else "failed"
            for load in loads:
                self._rows[load.name][name][fault] = str(error)

    def _show(self, what: str) -> None:
        total = len(self._loads) * len(self._backends) * self._flags.rounds
        filled = 20 * self._rounds_done // total
        show_progress(f"[{'#' * filled:.<20}] {what}")

    def _document(self) -> Json:
        flags = self._flags
        turns = "alternating rounds" if flags.together or flags.quick else "rounds"
        return {
            "schema": "quire.engine/1",
            "study": "vllm",
            "device": self._facts.get("device") or "CPU",
            "versions": {"quire": quire.__version__, "vllm": self._facts.get("vllm")},
            "settings": {
                key: getattr(flags, key)
                for key in (*_SETTINGS, *(() if flags.trace is None else ("trace", "limit")))
            },
            "method": f"The median of {flags.rounds} {turns}. A primed load has its prompts cached "
            "first, and counts only new tokens. Any other starts from an empty prefix cache.",
            "results": [
                {
                    "name": load.name,
                    "setup": load.setup,
                    "primed": load.primed,
                    "rows": [_finished(row) for row in self._rows[load.name].values()],
                }
                for load in self._loads
            ],
        }


def _summary(rounds: Sequence[Json]) -> Json:
    """A load that waits for the host varies from round to round by more than backends differ."""
    medians = {key: statistics.median(x[key] for x in rounds) for key in rounds[0]}
    rates = [x["tokens_per_s"] for x in rounds]
    spread = 100 * (max(rates) - min(rates)) / medians["tokens_per_s"]
    return medians | ({"spread_percent": spread} if len(rounds) > 1 else {})


def _finished(row: Json) -> Json:
    if not row.keys() & {"tokens_per_s", "skipped", "failed"}:
        row = row | {"skipped": "the run was interrupted"}
    return {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in row.items()}


def _distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """JSON has no NaN, so a number that is not finite is just far away."""
    mean = statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return mean if mean < 1e9 else 1e9


def _choose_loads(flags: Namespace) -> list[Load]:
    loads = built_in_loads()
    if flags.trace is not None:
        loads.append(read_trace(Path(flags.trace), flags.limit))
    chosen = [load for load in loads if re.search(flags.filter, load.name)]
    if not chosen:
        names = ", ".join(load.name for load in loads)
        raise ValueError(f"--filter {flags.filter!r} matches no load; the loads are {names}")
    return [load.reduced() for load in chosen] if flags.quick else chosen


def _locate_model(model: str | None, scratch: Path) -> tuple[str, bool]:
    """What vLLM is to load, and whether that is a config without weights."""
    if model is not None and not Path(model).is_file():
        folder = Path(model)
        return model, folder.is_dir() and not any(any(folder.glob(kind)) for kind in _WEIGHTS)
    folder = scratch / "model"
    if not folder.exists():
        folder.mkdir()
        if model is None:
            (folder / "config.json").write_text(json.dumps(_QUICK_MODEL))
        else:
            shutil.copyfile(model, folder / "config.json")
    return str(folder), True
