"""Runs a study's cases, and gathers the document that --json writes."""

import contextlib
import sys
from argparse import Namespace

import torch

import quire
from quire.compare.contest import Json, Rules, skip_case
from quire.compare.entry import Contender
from quire.compare.machine import open_machine
from quire.compare.measure import Method
from quire.compare.studies import STUDIES
from quire.compare.text import show_progress

_LIBRARIES = ("torch", "jax", "flash_attn", "flash_mla", "flashinfer", "vllm")


class StudyRun:
    def __init__(self, flags: Namespace) -> None:
        """Raises ValueError if the flags ask for something that does not exist."""
        self._flags = flags
        self._study = STUDIES[flags.study](flags)
        self._contenders = _choose(self._study.contenders, flags.rivals)
        self._machine = open_machine(flags.device, flags.threads)
        self.interrupted = False

    def run(self) -> Json:
        flags, study, machine = self._flags, self._study, self._machine
        method = Method(
            rounds=flags.rounds,
            rotate=not study.eager and not flags.quick,
            graph=not study.eager and machine.is_gpu,
            weight_bytes=study.weight_bytes,
        )
        with contextlib.redirect_stdout(sys.stderr):  # Some libraries print as they load.
            results = self._run_cases(Rules(method, **study.rules))
        settings = {k: v for k, v in vars(flags).items() if k not in ("study", "json", "device")}
        return {
            "schema": "quire.compare/1",
            "study": flags.study,
            "device": machine.name,
            "backend": machine.device.type,
            "versions": self._versions(),
            "settings": settings | {"threads": None if machine.is_gpu else machine.threads},
            "method": f"{method.describe()} {study.note}",
            "results": results,
        }

    def _run_cases(self, rules: Rules) -> list[Json]:
        """A study takes minutes, so an interruption keeps the cases that have finished."""
        cases, results = self._study.cases, []
        try:
            for index, case in enumerate(cases):
                show_progress(f"[{index + 1}/{len(cases)}] {case.name}")
                results.append(self._study.run_case(case, self._contenders, self._machine, rules))
        except KeyboardInterrupt:
            if not results:
                raise
            self.interrupted = True
        show_progress("")
        left = cases[len(results) :]
        return results + [skip_case(c, self._contenders, "the run was interrupted") for c in left]

    def _versions(self) -> dict[str, str]:
        versions = {"quire": quire.__version__}
        for name in _LIBRARIES:
            if name in sys.modules:
                versions[name] = str(getattr(sys.modules[name], "__version__", "unknown"))
        if self._machine.is_gpu:
            versions["cudnn"] = str(torch.backends.cudnn.version())
        return versions


def _choose(contenders: dict[str, Contender], rivals: str | None) -> dict[str, Contender]:
    if rivals is None:
        return contenders
    chosen = [name.strip() for name in rivals.split(",") if name.strip()]
    optional = list(contenders)[1:]
    for name in chosen:
        if name not in contenders:
            raise ValueError(f"--rivals has {name!r}, but this study's are {', '.join(optional)}")
    return {name: run for name, run in contenders.items() if name in chosen or name not in optional}
