"""The arrows of docs/architecture.md are what each folder includes and links, no more or less."""

import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Tests, examples and scripts may use anything.
FOLDERS = {
    folder.name
    for folder in ROOT.iterdir()
    if not re.match(r"\.|build|bundle|examples|tests", folder.name)
    and any(folder.glob("**/CMakeLists.txt"))
}


def texts(*patterns):
    for folder in FOLDERS:
        for pattern in patterns:
            for path in (ROOT / folder).rglob(pattern):
                yield folder, path.read_text()


def included():
    public = {
        str(header.relative_to(include)): folder
        for folder in FOLDERS
        for include in (ROOT / folder).rglob("include")
        for header in include.rglob("*.h")
    }
    for folder, text in texts("*.h", "*.cc", "*.cu", "*.cuh"):
        for name in re.findall(r'^#include ["<](.+)[">]', text, re.MULTILINE):
            if name.endswith(".pb.h") and not name.startswith("google/"):
                yield folder, "proto"
            elif name in public or (ROOT / name).is_file():
                yield folder, public.get(name, name.split("/")[0])


def linked():
    scripts = [(f, re.sub("#.*", "", text)) for f, text in texts("CMakeLists.txt", "*.cmake")]
    homes = {
        name: folder
        for folder, text in scripts
        for name in re.findall(r"(?:quire_library\(|add_library\(quire::)(\w+)", text)
    }
    for folder, text in scripts:
        for name in re.findall(r"quire::(\w+)", text):
            yield folder, homes[name]


def drawn():
    page = (ROOT / "docs/architecture.md").read_text()
    lines = re.findall(r"^(\w+) +──► ([\w, ]+)$", page, re.MULTILINE)
    return {folder: set(targets.split(", ")) for folder, targets in lines}


def test_the_arrows_are_true_and_point_one_way():
    used = {}
    for folder, target in {*included(), *linked()}:
        if folder != target:
            used.setdefault(folder, set()).add(target)
    order = reversed(list(graphlib.TopologicalSorter(used).static_order()))
    picture = "\n".join(f"{f:8} ──► {', '.join(sorted(used[f]))}" for f in order if f in used)
    assert drawn() == used, f"the code's arrows are\n{picture}"
