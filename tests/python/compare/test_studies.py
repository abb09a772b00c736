"""Each study, from its command line to its JSON."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from quire.compare import flags, studies
from quire.compare.__main__ import main
from quire.compare.contenders import ours
from quire.report.__main__ import main as report


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(tmp_path):
    """Runs a study at its quick size, and returns each case's rows by name."""

    def run_study(*arguments):
        path = tmp_path / "run.json"
        assert main([*arguments, "--quick", "--rounds=1", "--threads=1", f"--json={path}"]) == 0
        assert report([str(path), "--out", str(tmp_path / "run.html")]) == 0
        results = json.loads(path.read_text())["results"]
        cases = {case["name"]: {row["name"]: row for row in case["rows"]} for case in results}
        for rows in cases.values():
            for row in rows.values():
                assert row.get("skipped") or (row.get("ok") and row["us"] > 0), row
        return cases

    return run_study


def timed(rows):
    return {name for name, row in rows.items() if "us" in row}


def test_varlen_times_every_row_that_the_device_allows(run, device):
    [rows] = run("varlen", "--device", device).values()
    gpu_only = {"torch-nested", "torch-varlen", "jax-cudnn"}
    assert len(rows) == 10
    assert set(rows) - timed(rows) == (gpu_only if device == "cpu" else set())

    tokens = np.random.default_rng(42).integers(16, 129, 3).sum()
    inputs_and_output = 4 * tokens * 4 * 64 * 2
    assert rows["quire"]["peak_bytes"] == inputs_and_output + rows["quire"]["workspace_bytes"]
    assert rows["torch-naive"]["peak_bytes"] > rows["torch-sdpa-padded"]["peak_bytes"]


def test_varlen_defaults_to_the_built_in_case():
    [case] = studies.varlen(flags.parse(["varlen"])).cases
    assert case.q_lens == (299, 1614, 1385, 971, 959, 1777, 293, 1467)
    assert case.flops() == 97_317_486_592


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--check"], {"quire", "quire-plan", "torch-eager"}),
        (["--check", "--dtype=fp16", "--no-baseline"], {"quire", "quire-plan"}),
    ],
)
def test_mla_decode(run, device, arguments, expected):
    cases = run("mla-decode", "--device", device, *arguments)
    assert [timed(rows) for rows in cases.values()] == [expected] * 12


def test_mla_prefill(run, device):
    cases = run("mla-prefill", "--device", device, "--lengths=200,64")
    assert list(cases) == ["mla-prefill-s64", "mla-prefill-s200"]
    assert all(timed(rows) >= {"quire", "torch-sdpa"} for rows in cases.values())


def test_roofline(run, device):
    cases = run("roofline", "--device", device)
    both = {"quire", "torch-sdpa"}
    assert [timed(rows) for rows in cases.values()] == [both] * 2 + [both | {"torch-eager"}] * 2
    assert "mla-h16-q4-k256" in cases


def test_suites_take_every_option_and_name_what_they_skip(run, device):
    names = (
        "mixed-64d|prefix|^fp8-b64|window-chunk|cap-b64|sinks-b64|append|pointers-b1-k256|odd-q7"
    )
    cases = run("suites", "--device", device, "--filter", names)
    pointers = cases.pop("fp32-pointers-b1-k256-reduced")
    assert "quire bench" in pointers["quire"]["skipped"]
    assert len(cases) == 10
    assert all("quire" in timed(rows) for rows in cases.values())
    assert "torch-flash" in timed(cases["odd-q7-b13-k6007-reduced"])
    assert "sinks" in cases["sinks-b64-k4096-reduced"]["torch-flash"]["skipped"]


def test_suites_are_named_as_for_quire_bench():
    cases = studies.suites(
        flags.parse(["suites", "--suite", "scored,fp8", "--suite=prefill"])
    ).cases
    assert len(cases) == 104 + 3


def test_steps_take_each_kind_of_case(run, device):
    names = "fp8-spec-d256|128-mixed|d80|system-and|page1|invariant-b1|call-mla-h16-b1-|call-prompt"
    cases = run("steps", "--device", device, "--filter", names)
    assert len(cases) == 8
    assert all("quire" in timed(rows) for rows in cases.values())
    assert len(studies.steps(flags.parse(["steps"])).cases) == 57


def test_sparse_takes_each_kind_of_case(run, device):
    names = (
        "dsa-h8-b16-q2|v4-h16-b128|dsa-prefill-h64.*k8192|indexer-h32-b16-q2|indexer-prefill-h32"
    )
    cases = run("sparse", "--device", device, "--filter", names)
    assert len(cases) == 6
    assert all("quire" in timed(rows) for rows in cases.values())


def test_cpu(run):
    cases = run("cpu", "--rivals=torch-sdpa")
    assert [set(rows) for rows in cases.values()] == [{"quire", "torch-sdpa"}] * 10
    assert all(timed(rows) == set(rows) for rows in cases.values())


def test_a_wrong_quire_is_named_and_fails_the_run(monkeypatch, capsys):
    right = ours.layer

    def wrong(problem):
        entry = right(problem)
        entry.unpack = torch.zeros_like
        return entry

    monkeypatch.setattr(ours, "layer", wrong)
    assert main(["roofline", "--quick", "--rounds=1", "--rivals="]) == 1
    assert "quire failed on mha-h8-q1-k256: on flat scores it errs by" in capsys.readouterr().out


def test_an_interrupted_run_keeps_the_cases_that_finished(monkeypatch, capsys):
    right = ours.layer

    def interrupted_at_mla(problem):
        if problem.case.latent:
            raise KeyboardInterrupt
        return right(problem)

    monkeypatch.setattr(ours, "layer", interrupted_at_mla)
    assert main(["roofline", "--quick", "--rounds=1", "--rivals=", "--json=-"]) == 130
    rows = [case["rows"][0] for case in json.loads(capsys.readouterr().out)["results"]]
    assert [row.get("ok") for row in rows] == [True, True, None, None]
    assert rows[-1]["skipped"] == "the run was interrupted"


def test_standard_output_holds_only_the_json():
    command = ["mla-prefill", "--quick", "--rounds=1", "--lengths=8", "--device=cpu", "--json", "-"]
    done = subprocess.run(
        [sys.executable, "-m", "quire.compare", *command],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout)["schema"] == "quire.compare/1"
    assert "[1/1] mla-prefill-s8" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("varlen --batch 0", "--batch: '0' is not a whole number from 1"),
        ("varlen --min-length 4000", "--min-length is 4000"),
        ("varlen --rivals torch-flx", "'torch-flx', but this study's are quire-jax,"),
        ("varlen --device tpu", "--device is 'tpu'"),
        ("varlen --device cuda:99", "--device is cuda:99"),
        ("roofline --blocks 1,,2", "--blocks: '' is not"),
        ("roofline --mha-heads 0 --mla-heads 0", "both 0"),
        ("suites --suite gqa", "the suites are gqa-latency,"),
        ("steps --suite gqa", "the suites are layer-decode,"),
        ("suites --filter (", "not a regular expression"),
        ("suites --filter nothing", "matches no case"),
        ("cpu --json missing/run.json", "a folder that exists"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(arguments.split()))
    assert exit.value.code == 2
    error = capsys.readouterr().err
    assert message in error
    assert "[1/" not in error
