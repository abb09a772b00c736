"""The Python package's modules import each other in one direction."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

PYTHON = Path(__file__).parents[2] / "python"


def name_of(path):
    return ".".join(path.relative_to(PYTHON).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path, modules):
    """Imports inside functions and for type checkers count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(path.relative_to(PYTHON).parent.parts)
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield inner if (inner := f"{source}.{alias.name}") in modules else source


def test_no_module_imports_itself_through_others():
    paths = {name_of(path): path for path in PYTHON.glob("quire/**/*.py")}
    modules = {*paths, "quire._native"}
    graph = {name: set(imports_of(path, modules)) & modules for name, path in paths.items()}
    assert "quire._arrays" in graph["quire._plan"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which names the modules.
