"""`quire info`, `quire bench` and `quire roofline`, run as a user runs them."""

import json
import re
import subprocess

import pytest
from serving import PROGRAM, ROOT, serve

from quire.report.__main__ import main as report

SMALL = ["--quick", "--check", "--filter", "^gqa-b1-k256$"]


def quire(*arguments):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def json_of(*arguments):
    done = quire(*arguments, "--json", "-")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_info_says_what_auto_chooses():
    assert re.search(r"^auto +chooses (cpu|cuda)$", quire("info").stdout, re.M)


def test_info_about_an_absent_gpu_blames_only_cuda():
    done = quire("info", "--device", "99")
    assert done.returncode == 1
    assert re.findall(r"^(\w+) +unavailable", done.stdout, re.M) == ["cuda"]


def test_a_roofline_that_measured_nothing_fails():
    done = quire("roofline", "--backend", "cpu", "--quick", "--lengths", "1000000000")
    assert done.returncode == 1
    assert "every point was skipped" in done.stderr


def test_bench_writes_json_alone_to_standard_output():
    run = json_of("bench", *SMALL)
    assert {"schema", "device", "backend", "commit"} <= run.keys()
    [case] = run["results"]
    assert case["ok"] is True
    assert "as_step" not in case
    assert {"suite", "schedule_us", "tflop_per_s", "workspace_bytes", "kernel"} <= case.keys()
    # 256 keys and values of 8 heads, and a query and output of 32, at 128 halves a head.
    assert case["gb_per_s"] * case["us"] * 1e3 == pytest.approx((4096 + 64) * 256, rel=1e-3)


def test_a_step_is_marked_as_one():
    chosen = "--quick", "--check", "--suite", "steps", "--filter", "layer-b1-k256|call-b1-k1024"
    layer, call = json_of("bench", *chosen)["results"]
    assert [case["ok"] and case["as_step"] for case in (layer, call)] == [True, True]
    assert call["schedule_us"] == 0
    assert json_of("bench", *SMALL, "--as-steps")["results"][0]["as_step"] is True


def test_a_cpu_skips_a_large_case_by_name():
    run = json_of(
        "bench", "--backend", "cpu", "--quick", "--filter", "^gqa-b1-k256$|^prefill-s8192"
    )
    assert "us" in run["results"][0]
    assert "too large" in run["results"][1]["skipped"]


def test_the_documented_workloads_file_runs_as_windows_saves_it(tmp_path):
    [example] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/cli.md").read_text(), re.S)
    path = tmp_path / "cases.json"
    path.write_bytes(example.replace("\n", "\r\n").encode("utf-16"))
    run = json_of("bench", "--quick", "--check", "--workloads", path)
    assert [case["ok"] for case in run["results"]] == [True] * len(json.loads(example))


def test_the_report_reads_what_the_studies_write(tmp_path):
    bench, roofline, page = (tmp_path / name for name in ("b.json", "r.json", "page.html"))
    assert quire("bench", *SMALL, "--json", bench).returncode == 0
    text = quire("roofline", "--quick", "--check", "--lengths", "64,128", "--json", roofline).stdout
    assert "predicted D*" in text
    assert "up-projections" in text
    assert report([str(bench), str(roofline), "--out", str(page)]) == 0
    assert "gqa-b1-k256" in page.read_text()
    assert "Decode latency of mla-h16" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bench", "--suite", "gqa"], 1, "the suites are"),
        (["bench", "--filter", "("], 1, "not a regular expression"),
        (["bench", "--filter", "nothing"], 1, "matches no case"),
        (["bench", "--backend", "abacus"], 1, "abacus"),
        (["bench", "--dtype", "int3"], 1, "int3"),
        (["bench", "--dtype", "fp8"], 1, "only a cache"),
        (["bench", "--workloads", "absent.json"], 1, "absent.json"),
        (["bench", "--json", "absent/run.json"], 1, "absent/run.json"),
        (["bench", "--json", ""], 1, "--json is empty"),
        (["bench", "--workloads", ""], 1, "--workloads is empty"),
        (["bench", "--without", "wgmma,tma"], 1, '"tma"; the features are wgmma, tensor_copies'),
        (["bench", "--threads", "-2"], 2, "--threads"),
        (["bench", "--max-shared-bytes", "lots"], 2, "not a size"),
        (["roofline", "--lengths", "512,x"], 2, "--lengths"),
        (["roofline", "--mha-heads", "0", "--mla-heads", "0"], 1, "both 0"),
        (["bnech"], 2, "bnech"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, status, message):
    done = quire(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


@pytest.fixture(scope="module")
def target():
    with serve(backend="auto") as server:
        yield server.target


def test_a_server_runs_the_same_cases(target):
    selection = ["--quick", "--check", "--filter", "b1-k256$", "--dtype", "fp32"]
    here, there = (json_of("bench", *selection, *more) for more in ([], ["--target", target]))

    def outcomes(run):
        return [[c.get(key) for key in ("name", "baseline", "ok", "error")] for c in run["results"]]

    assert outcomes(there) == outcomes(here)
    assert there["device"] == here["device"]
    assert there["settings"]["dtype"] == here["settings"]["dtype"] == "fp32"


def test_a_server_is_not_told_what_it_chose_itself(target):
    done = quire("bench", "--target", target, "--threads", "1")
    assert done.returncode == 2
    assert "--threads" in done.stderr


def test_a_server_refuses_a_huge_workloads_file(target, tmp_path):
    path = tmp_path / "cases.json"
    case = {"name": "a", "heads_q": 1, "dim_qk": 8, "q_len": 1, "kv_len": 1}
    path.write_text(json.dumps([case]) + " " * 2**20)
    assert "send fewer cases" in quire("bench", "--target", target, "--workloads", path).stderr
