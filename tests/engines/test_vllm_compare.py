"""`python -m quire.compare vllm`, on real engines."""

import json

import pytest
from machine import GPUS

from quire.compare.__main__ import main
from quire.report.__main__ import main as report


@pytest.fixture
def compare(tmp_path):
    def run(*arguments):
        path = tmp_path / "run.json"
        status = main(["vllm", "--quick", f"--json={path}", f"--logs={tmp_path}", *arguments])
        loads = {load["name"]: load["rows"] for load in json.loads(path.read_text())["results"]}
        assert status == 0, loads
        assert report([str(path), "--out", str(tmp_path / "run.html")]) == 0
        return loads

    return run


@pytest.mark.parametrize("loads", ["^(decode|prompt|mixed|doc|samples)", "^spec", "^fp8"])
def test_every_load_is_served_and_agrees_with_vllms_own_backend(compare, loads):
    for ours, theirs in compare("--filter", loads).values():
        if "requires x86 with AVX-512" in theirs.get("failed", ""):
            pytest.skip("vLLM's own backend has no FP8 cache on this processor")
        assert ours["backends"] == ["QUIRE"] != theirs["backends"]
        assert ours["ok"] and ours["tokens_per_s"] > 0 and theirs["tokens_per_s"] > 0


@pytest.mark.skipif(GPUS > 0, reason="needs a CPU")
def test_batch_invariance_is_skipped_on_a_cpu(compare):
    [(ours,)] = compare("--filter=^invariant", "--rivals=").values()
    assert "needs a GPU" in ours["skipped"]


def test_an_mla_config_gets_weights_that_both_forms_agree_on(compare, saved_model):
    config = f"{saved_model('deepseek')}/config.json"
    [(ours, _)] = compare("--model", config, "--filter=^mixed").values()
    assert ours["backends"] == ["QUIRE_MLA"] and ours["ok"]
