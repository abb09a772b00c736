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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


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


def test_every_flag_of_the_comparisons_is_documented():
    page = (ROOT / "docs/compare.md").read_text()
    program = sys.executable, "-m", "quire.compare"
    studies = re.findall(r"^    ([a-z-]+)", output(*program, "--help"), re.M)
    assert "varlen" in studies
    for study in studies:
        flags = re.findall(r"^  (--[a-z-]+)", output(*program, study, "--help"), re.M)
        assert [flag for flag in flags if f"`{flag}" not in page] == [], study


def test_the_performance_page_and_its_charts_are_current(tmp_path):
    def written(root):
        pages = [root / name for name in ("README.md", "docs/performance.md", "docs/results.md")]
        paths = [*pages, *root.glob("docs/charts/*")]
        return {str(path.relative_to(root)): path.read_text() for path in paths}

    shutil.copy(ROOT / "README.md", tmp_path)
    output(sys.executable, ROOT / "scripts/performance_page.py", "--root", tmp_path)
    stale = {name for name, _ in written(ROOT).items() ^ written(tmp_path).items()}
    assert stale == set(), "run scripts/performance_page.py"


def test_the_performance_page_is_short_and_has_the_method():
    lines = (ROOT / "docs/performance.md").read_text().splitlines()
    assert "## Method" in lines
    assert len(lines) <= 150


def write_pages(root, name, run):
    shutil.copy(ROOT / "README.md", root)
    (root / name).write_text(json.dumps(run))
    output(sys.executable, ROOT / "scripts/performance_page.py", "--root", root, "--results", root)


def test_the_headline_comes_from_the_steps_and_counts_a_small_difference_as_a_tie(tmp_path):
    ours = {"won": {"us": 94}, "ahead": {"us": 96}, "behind": {"us": 104}, "lost": {"us": 106}}
    ours["broken"] = {"us": 1, "ok": False}
    rivals = [{"name": "cudnn", "us": 100}, {"name": "vllm-flash-attn-3", "us": 120}]
    cases = [
        {"name": name, "suite": "short", "rows": [{"name": "quire", **row}, *rivals]}
        for name, row in ours.items()
    ]
    run = {"schema": "quire.compare/1", "study": "steps", "device": "A100", "results": cases}
    write_pages(tmp_path, "steps.json", run)

    readme = " ".join((tmp_path / "README.md").read_text().split())
    assert "in one run with cuDNN and vLLM's FlashAttention-3" in readme
    assert "on 1 of 5 cases, is within 5% on 2 and loses 2." in readme
    assert "(docs/charts/steps.svg)" in readme
    assert (tmp_path / "docs/charts/steps.svg").exists()
    losses = "| steps | broken wrong result (cudnn), lost 0.94x (cudnn) |"
    assert losses in (tmp_path / "docs/performance.md").read_text()


def test_a_load_that_is_lost_inside_vllm_is_among_the_losses(tmp_path):
    rows = [
        {"name": "quire", "backends": ["QUIRE"], "tokens_per_s": 80},
        {"name": "default", "backends": ["FLASH_ATTN"], "tokens_per_s": 100},
    ]
    run = {"schema": "quire.engine/1", "method": "", "results": [{"name": "chat", "rows": rows}]}
    write_pages(tmp_path, "vllm.json", run)
    assert "| vllm | chat 0.80x (FLASH_ATTN) |" in (tmp_path / "docs/performance.md").read_text()
    assert "| chat | FLASH_ATTN | 100 |" in (tmp_path / "docs/results.md").read_text()


def test_a_run_of_llama_inside_vllm_gives_the_readme_its_chart(tmp_path):
    def load(name, rate):
        rows = [("quire", rate), ("vllm-auto", 100)]
        rows = [{"name": who, "backends": [who], "tokens_per_s": x} for who, x in rows]
        return {"name": name, "rows": rows}

    settings = {"model": "bench/models/llama-3-8b.json", "engine_args": {"enforce_eager": True}}
    run = {"schema": "quire.engine/1", "method": "", "device": "A100", "settings": settings}
    write_pages(tmp_path, "vllm.json", run | {"results": [load("chat", 90), load("shared", 200)]})
    readme = " ".join((tmp_path / "README.md").read_text().split())
    assert "(docs/charts/vllm.svg)" in readme and "0.90 to 2.00 times" in readme
    assert "shared" in (tmp_path / "docs/charts/vllm.svg").read_text()
    assert """'{"enforce_eager": true}'""" in (tmp_path / "docs/results.md").read_text()


def test_the_results_page_shows_every_measured_case():
    page = (ROOT / "docs/results.md").read_text()
    for path in ROOT.glob("bench/results/*.json"):
        run = json.loads(path.read_text())
        assert path.name in page
        if run["schema"] in ("quire.bench/1", "quire.compare/1"):
            assert [case["name"] for case in run["results"] if case["name"] not in page] == []


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S), ids=len
)
def test_a_readme_example_prints_what_its_last_comment_says(example):
    with serve() as server:
        printed = output(sys.executable, "-c", example.replace("127.0.0.1:50051", server.target))
    assert printed.strip() == example.rsplit("# ", 1)[1].strip()
