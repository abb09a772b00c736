"""Runs clang-tidy on the C++ files of build/ that are not known to pass. `./dev lint` calls it.

A file is known to pass if it passed here after it was last compiled, or if neither it nor anything
that it includes has changed since the commit in .ci/tidy-passed, at which every file did.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BUILD = Path("build")
DATABASE = BUILD / "tidy" / "compile_commands.json"
# A change to any of these may change what is found in every file.
SETTINGS = {".clang-tidy", "cmake/toolchain.cmake", "scripts/dependencies.sh"}


@dataclass
class Source:
    path: str
    object: str
    entry: dict[str, str]

    @property
    def stamp(self) -> Path:
        return BUILD / f"{self.object}.tidy"


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def from_root(path: str) -> str:
    """A path as the build names it, as git would."""
    return os.path.relpath(os.path.realpath(BUILD / path))


def built_sources() -> list[Source]:
    """The project's own C++ files, each with its first command, less any precompiled header."""
    sources: dict[str, Source] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        path = from_root(entry["file"])
        command = re.sub(r" -include \S*cmake_pch\S*", "", entry["command"])
        built = command.rpartition(" -o ")[2].split()[0]
        own = not path.startswith(("build/", ".deps/", "../"))
        if own and path.endswith(".cc") and (BUILD / built).exists():
            sources.setdefault(path, Source(path, built, entry | {"command": command}))
    return list(sources.values())


def changed_files() -> set[str] | None:
    """None if every file must be taken for changed, as in a clone that lacks the commit."""
    commit = Path(".ci/tidy-passed").read_text().strip()
    try:
        listed = output_of("git", "diff", "--name-only", "--no-renames", "--relative", commit, "--")
    except subprocess.CalledProcessError:
        return None
    listed += output_of("git", "ls-files", "--others", "--exclude-standard")
    changed = set(listed.splitlines())
    return None if changed & SETTINGS else changed


def unaffected_objects(changed: set[str]) -> set[str]:
    """Those that the compiler made without reading any of the `changed` files."""
    generated = (".pb.h",) if any(path.endswith(".proto") for path in changed) else ()
    records = [
        [line.strip() for line in record.splitlines()]
        for record in output_of("ninja", "-C", str(BUILD), "-t", "deps").strip().split("\n\n")
    ]
    read = {path for record in records for path in record[1:]}
    touched = {path for path in read if path.endswith(generated) or from_root(path) in changed}
    return {record[0].partition(":")[0] for record in records if touched.isdisjoint(record[1:])}


def passed_here(source: Source) -> bool:
    newest = max(path.stat().st_mtime for path in (BUILD / source.object, Path(".clang-tidy")))
    return source.stamp.exists() and source.stamp.stat().st_mtime >= newest


def check(program: str, source: Source) -> bool:
    command = [program, "-p", str(DATABASE.parent), "--quiet", source.path]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        source.stamp.touch()
    else:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="clang-tidy")
    parser.add_argument("jobs", type=int)
    flags = parser.parse_args()

    sources, changed = built_sources(), changed_files()
    DATABASE.parent.mkdir(exist_ok=True)
    DATABASE.write_text(json.dumps([source.entry for source in sources]))
    known = set() if changed is None else unaffected_objects(changed)
    due = [source for source in sources if source.object not in known and not passed_here(source)]
    # The largest first, to balance the cores.
    due.sort(key=lambda source: -(BUILD / source.object).stat().st_size)
    print(f"clang-tidy reads {len(due)} of {len(sources)} files.", flush=True)
    with ThreadPoolExecutor(flags.jobs) as pool:
        passed = list(pool.map(lambda source: check(flags.program, source), due))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
