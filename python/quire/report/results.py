"""Reads the JSON files that the studies write."""

import dataclasses
import json
import pathlib
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

KINDS = ("bench", "roofline", "compare", "engine", "load")
MAX_BYTES = 64 << 20
OUTCOMES = ("win", "tie", "loss")
_TIE = 1.05  # Two cards of one kind differ by up to this much.


class ReportError(Exception):
    """A file cannot be used. The message names it and says why."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One result file."""

    name: str
    kind: str
    data: Json

    def facts(self, *, settings: bool = True) -> dict[str, str]:
        """Where the run was made, and those of its settings that are not off."""
        given = {key: self.data.get(key) for key in ("device", "backend", "commit")}
        given |= self.data.get("versions", {})
        if settings:
            given |= self.data.get("settings", {})
        return {key: _spell(value) for key, value in given.items() if value}

    def describe(self, *, settings: bool = True) -> str:
        return f"{self.name}: {list_facts(self.facts(settings=settings))}."


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return "/".join(map(str, value))
    return "on" if value is True else str(value)


def list_facts(facts: dict[str, str]) -> str:
    return ", ".join(text if key == "device" else f"{key} {text}" for key, text in facts.items())


def _refuse(constant: str) -> None:
    """Python would take NaN, and no time compares as slower than that."""
    raise ValueError(f"{constant} is not a number")


def read_run(path: pathlib.Path, kinds: Sequence[str] = KINDS) -> Run:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ReportError(f"{path} is over {MAX_BYTES >> 20} MiB, which no study writes")
    try:
        # Given bytes, json detects UTF-16 and byte order marks, as a shell's `>` may write them.
        data = json.loads(content, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not JSON ({error}); give a file that --json wrote") from None
    schemas = {f"quire.{kind}/1": kind for kind in kinds}
    schema = data.get("schema") if isinstance(data, dict) else None
    if str(schema) not in schemas:
        raise ReportError(f"{path} has schema {schema!r}; the report reads {', '.join(schemas)}")
    return Run(path.name, schemas[str(schema)], data)


def outcome(speed: float) -> str:
    """One of OUTCOMES, for a rival's time over Quire's."""
    return "win" if speed >= _TIE else "loss" if speed <= 1 / _TIE else "tie"


def fault(result: Json) -> str:
    """Why a case or a row has no time worth showing; empty if it has one."""
    for key in ("skipped", "failed"):
        if result.get(key):
            return f"{key}: {result[key]}"
    return "wrong result" if result.get("ok") is False else ""
