"""The study of sparse attention: its cases, its checks and its report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quire.compare.__main__ import main
from quire.compare.machine import Machine
from quire.compare.sparse import contenders, contest
from quire.compare.sparse.cases import all_cases, recorded_times
from quire.compare.sparse.problem import Indexed, Selected
from quire.compat import flash_mla

ROOT = Path(__file__).parents[3]
CASES = {case.name: case for case in all_cases()}
CPU = Machine(torch.device("cpu"), 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_cases_are_those_that_were_recorded():
    recorded = json.loads((ROOT / "bench/peers/sparse_h100.json").read_text())["cases"]
    for expected in recorded:
        case = CASES[expected["name"]]
        assert (case.suite, case.flops()) == (expected["suite"], expected["flops"])
        if case.kind != "indexer":
            moved = case.cache_bytes_read() + case.tokens * case.heads * (case.dim + 512) * 2
            assert moved == pytest.approx(expected["bytes"], rel=0.01)
    others = {case.suite for name, case in CASES.items() if name not in recorded_times()}
    assert others == {"sparse-few-heads"}


@pytest.mark.parametrize(
    "name",
    [
        "dsa-h8-b16-q2-top2048-k32768",
        "v4-h8-b128-q2-top512-k32768",
        "dsa-prefill-h64-q4096-top2048-k8192",
    ],
)
def test_the_check_takes_flash_mlas_form_and_catches_one_wrong_key(name):
    problem = Selected(CASES[name].reduced(), CPU)
    entry = contenders.flash_mla_entry(problem, flash_mla)
    assert problem.judge(entry.unpack(entry.run())).ok
    problem.slots[-1][-1, -1, 0] = -1
    assert not problem.judge(entry.unpack(entry.run())).ok


def test_the_check_catches_an_indexer_that_drops_a_head():
    problem = Indexed(CASES["indexer-h32-b16-q2-k32768"].reduced(), CPU)
    entries = contenders.top_keys(problem).run()
    assert problem.judge(entries).ok
    assert not problem.judge(entries.flip(-1)).ok
    problem.weights.scatter_(-1, problem.weights.abs().argmax(-1, keepdim=True), 0)
    assert not problem.judge(entries).ok


def test_a_failing_case_leaves_the_others_and_the_page(monkeypatch, tmp_path, capsys):
    def fails_with_two_queries(case, machine):
        if case.queries == 2:
            raise RuntimeError("no such luck")
        return Indexed(case, machine)

    monkeypatch.setattr(contest, "Indexed", fails_with_two_queries)
    monkeypatch.setitem(contest.CONTENDERS, "quire", contenders.top_keys)
    monkeypatch.setitem(contest.CONTENDERS, contest.RECORDED, lambda problem: 20.0)
    path = tmp_path / "compare-sparse.json"
    flags = [
        "--quick",
        "--rounds=1",
        "--device=cpu",
        "--filter=indexer-h32-b16?-",
        f"--json={path}",
    ]
    assert main(["sparse", *flags]) == 1
    rows = [case["rows"][0] for case in json.loads(path.read_text())["results"]]
    assert [row.get("failed") or row["ok"] for row in rows] == [True, "no such luck"] * 2
    assert "indexer-decode: " in capsys.readouterr().out

    (tmp_path / "README.md").write_text("<!-- scripts/performance_page.py -->\n" * 2)
    script = ROOT / "scripts/performance_page.py"
    subprocess.run([sys.executable, script, "--results", tmp_path, "--root", tmp_path], check=True)
    assert "| indexer-decode | 2/2 |" in (tmp_path / "docs/performance.md").read_text()
    assert "## Sparse attention on " in (tmp_path / "docs/results.md").read_text()
