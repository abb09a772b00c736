"""How one case judges, counts and reports its implementations."""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from quire.compare.case import built_in_cases
from quire.compare.contenders import libraries, ours
from quire.compare.contest import Rules, run_case
from quire.compare.entry import Entry
from quire.compare.machine import open_machine
from quire.compare.measure import Method, prepare_round
from quire.compare.problem import Problem

CASES = {case.name: case for case in built_in_cases()}
ONCE = Method(rounds=1, rotate=False, graph=False)
CPU = open_machine("cpu", None)


def row_of(contender, case, machine=CPU, **rules):
    return run_case(case, {"it": contender}, machine, Rules(ONCE, **rules))["rows"][0]


def altered(change):
    def contender(problem):
        return replace(ours.layer(problem), unpack=change)

    return contender


def test_flops_agree_with_the_recorded_figures():
    recorded = json.loads((Path(__file__).parents[3] / "bench/peers/h200.json").read_text())
    assert len(recorded) == 104
    for case in recorded:
        assert CASES[case["name"]].flops() == case["flops"], case["name"]


def test_bytes_leave_out_a_repeated_prefix_and_keys_behind_the_window():
    assert CASES["prefix-b64-p8192"].cache_bytes_read() == (8192 + 64 * 256) * 4096
    assert CASES["window-b64-k32768"].cache_bytes_read() == 64 * 4096 * 4096


@pytest.mark.parametrize(
    "change",
    [
        torch.zeros_like,
        lambda out: out * 1.1,
        lambda out: out.roll(1, 1),
        lambda out: out * torch.nan,
    ],
    ids=["zeros", "a tenth too large", "the wrong head", "NaN"],
)
def test_a_wrong_result_is_not_timed_even_where_it_is_small(change):
    row = row_of(altered(change), CASES["mla-h16-b1-k4096"])
    assert set(row) == {"name", "failed"}
    assert "accuracy rule" in row["failed"]


def test_a_mask_that_is_off_by_one_fails():
    case = replace(CASES["mla-prefill-s512"], q_lens=(40,), kv_lens=(40,))

    def one_key_too_many(problem):
        problem.case = replace(case, causal=False, window=(-1, 1))
        return ours.layer(problem)

    assert "failed" in row_of(one_key_too_many, case)


def test_peaked_scores_expose_a_softmax_that_overflows():
    def without_maximum(problem):
        def call(q, k):
            weights = (q[0].float() @ k[:, 0].float().T * problem.case.scale).exp().half().float()
            return (weights @ k[:, 0, :512].float() / weights.sum(1, keepdim=True))[None]

        return Entry(call, problem.q, problem.cache)

    assert row_of(without_maximum, CASES["mla-h16-b1-k256"])["ok"]
    assert (
        "peaked" in row_of(without_maximum, CASES["mla-h16-b1-k256"], check_peaked=True)["failed"]
    )


def test_the_whole_output_check_sees_one_element():
    def spoil(output):
        output[150, 3, 7] += 0.1
        return output

    case = replace(CASES["mla-prefill-s512"], q_lens=(200,), kv_lens=(200,))
    assert row_of(altered(spoil), case)["ok"]
    assert "atol" in row_of(altered(spoil), case, whole_output_within=2e-2)["failed"]


def test_the_others_run_whatever_one_raises():
    contenders = {
        "absent": lambda problem: importlib.import_module("no_such_library"),
        "broken": lambda problem: 1 / 0,
        "quire": ours.layer,
    }
    absent, broken, quire = run_case(CASES["gqa-b1-k256"], contenders, CPU, Rules(ONCE))["rows"]
    assert absent["skipped"] == "no_such_library is not installed"
    assert broken["failed"] == "division by zero"
    assert quire["gb_per_s"] == pytest.approx(2**20 / quire["us"] / 1e3, rel=1e-3)


def test_a_case_too_large_for_the_machine_is_skipped():
    assert "too slow on a CPU" in row_of(ours.layer, CASES["prefill-s8192"])["skipped"]
    huge = replace(CASES["gqa-b1-k256"], kv_lens=(2**40,))
    assert "GB of memory" in row_of(ours.layer, huge)["skipped"]


def test_calls_rotate_through_256_mib_of_caches():
    seen = set()
    entry = Entry(lambda q, k: seen.add(k.data_ptr()), None, (torch.empty(25 << 20),))
    prepare_round(entry, CPU, replace(ONCE, rotate=True))()
    assert len(seen) == 3


def test_sequences_share_the_pages_of_their_prefix():
    table = Problem(CASES["prefix-b64-p8192"].reduced(), CPU).pages.table
    assert (table[0] == table[1]).tolist() == [True] * 8 + [False] * 8


@pytest.mark.parametrize(
    ("contender", "module", "stand_in", "names"),
    [
        (
            libraries.flash_attention_2,
            "flash_attn",
            "flash_attn",
            ["window-b64-k32768", "odd-mixed-b7"],
        ),
        (
            libraries.flash_attention_3,
            "flash_attn_interface",
            "flash_attn_3",
            ["mixed-64d-1p", "mla-h16-b4-k1024", "mla-prefill-s512"],
        ),
        (libraries.flash_mla, "flash_mla", "flash_mla", ["odd-mla-h128-q3-b19-k2777"]),
    ],
)
def test_libraries_are_called_as_their_drop_in_twins_expect(
    monkeypatch, contender, module, stand_in, names
):
    monkeypatch.setitem(sys.modules, module, importlib.import_module(f"quire.compat.{stand_in}"))
    monkeypatch.setattr(libraries, "require_gpu", lambda problem: None)
    for name in names:
        row = row_of(contender, CASES[name].reduced())
        assert row.get("ok"), (name, row)
