"""The manual agrees with the tree, the program and the results."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from serving import PROGRAM, ROOT, serve

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_every_flag_is_documented():
    documented = set(re.findall(r"--[a-z0-9-]+", "".join(page.read_text() for page in PAGES)))
    commands = re.findall(r"^  ([a-z]+)  ", output(PROGRAM, "--help"), re.M)
    assert "bench" in commands
    for command in commands:
        flags = re.findall(r"^  (--[a-z0-9-]+)", output(PROGRAM, command, "--help"), re.M)
        assert set(flags) - documented == set(), command


def test_the_performance_page_shows_every_measured_case(tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    output(sys.executable, ROOT / "scripts/performance_page.py", "--root", tmp_path)
    page = (tmp_path / "docs/performance.md").read_text()
    assert "## Method" in page
    for path in ROOT.glob("bench/results/*.json"):
        run = json.loads(path.read_text())
        assert path.name in page
        if run["schema"] == "quire.bench/1":
            assert [case["name"] for case in run["results"] if case["name"] not in page] == []


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S), ids=len
)
def test_a_readme_example_prints_what_its_last_comment_says(example):
    with serve() as server:
        printed = output(sys.executable, "-c", example.replace("127.0.0.1:50051", server.target))
    assert printed.strip() == example.rsplit("# ", 1)[1].strip()
