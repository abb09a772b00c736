"""python -m quire.compare STUDY."""

import importlib.util
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quire.compare import flags as command_line
from quire.compare.text import format_engine_run, format_run

_INTERRUPTED = 130


def _check_writable(path: Path) -> None:
    """A study takes minutes, so a bad path is refused before it starts."""
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--json is {str(path)!r}, but must be a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--json is {str(path)!r}, which you may not write; choose another place")


def _prepare(flags: Namespace) -> Any:
    for package in ("vllm",) if flags.study == "vllm" else ("torch", "numpy"):
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"this study needs {package}; run `pip install {package}`")
    if flags.study == "vllm":
        from quire.compare.engine.study import EngineStudy

        return EngineStudy(flags)
    from quire.compare.run import StudyRun

    return StudyRun(flags)


def main(arguments: Sequence[str] | None = None) -> int:
    flags = command_line.parse(arguments)
    try:
        if flags.json not in (None, "-"):
            _check_writable(Path(flags.json))
        study_run = _prepare(flags)
    except ValueError as error:
        print(f"quire.compare: {error}", file=sys.stderr)
        return 2

    run = study_run.run()
    document = json.dumps(run, indent=1) + "\n"
    if flags.json == "-":
        sys.stdout.write(document)
    else:
        print(format_engine_run(run) if flags.study == "vllm" else format_run(run))
        if flags.json is not None:
            Path(flags.json).write_text(document, encoding="utf-8")
    if study_run.interrupted:
        return _INTERRUPTED
    rows = (row for case in run["results"] for row in case["rows"])
    ours = (row for row in rows if row["name"].startswith("quire"))
    return int(any("failed" in row or row.get("ok") is False for row in ours))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\nquire.compare: interrupted", file=sys.stderr)
        sys.exit(_INTERRUPTED)
