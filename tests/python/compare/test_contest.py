"""How one case judges, counts and reports its implementations."""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quire.compare.case import built_in_cases, step_cases
from quire.compare.contenders import libraries, ours, vllm_kernels
from quire.compare.contest import Rules, run_case
from quire.compare.entry import Entry
from quire.compare.machine import open_machine
from quire.compare.measure import Method, prepare_round
from quire.compare.problem import Problem
from quire.compare.text import format_run
from quire.compat import flash_attn_3, flash_mla

CASES = {case.name: case for case in built_in_cases() + step_cases()}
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


def test_nested_prefixes_are_stored_once_and_shared_by_group():
    case = CASES["prefix-system-and-documents"]
    assert case.cache_bytes_read() == (1024 + 8 * 7168 + 64 * 256) * 4096
    odd = Problem(CASES["prefix-one-odd-request"].reduced(), CPU)
    assert (odd.pages.table[0] == odd.pages.table[1]).tolist() == [True] * 4 + [False] * 12
    assert len(odd.pages.cache[0]) == 4 + 2 * 12
    assert torch.equal(odd.pages.cache[0][odd.pages.table].flatten(0, 2), odd.k)


def test_a_call_in_a_model_follows_a_product_and_its_step_is_scheduled(monkeypatch):
    events = []
    monkeypatch.setattr(torch, "mm", lambda *operands, out: events.append("product"))
    entry = Entry(lambda q, k: events.append("call"), None, (torch.empty(1),))
    entry.schedule = lambda: events.append("schedule")
    prepare_round(entry, CPU, replace(ONCE, weight_bytes=1 << 20))()
    assert events[:3] == ["product", "call", "schedule"]


def test_a_difference_under_5_percent_is_a_tie():
    def case(rival_us):
        figures = {"gb_per_s": 1, "tflop_per_s": 1, "error": 0}
        times = {"quire": 100, "quire-plan": 1, "slow": 900, "fast": rival_us}
        rows = [{"name": name, "us": us, **figures} for name, us in times.items()]
        return {"name": "case", "suite": "s", "rows": rows}

    run = {"study": "steps", "device": "GPU", "backend": "cuda", "method": ""}
    text = format_run(run | {"results": [case(us) for us in (94, 96, 104, 106, 200)]})
    assert "s: 1.15x the best rival, 0.94x at worst; won 2, tied 2 (within 5%), lost 1" in text


def vllm_varlen(q, k, v, *, max_seqlen_k, fa_version, s_aux, q_v=None, **options):
    """vLLM's fork of the function, on the drop-in for the original."""
    options.pop("scheduler_metadata", None)
    if q.itemsize == 1:
        q = q.bfloat16()
    if "block_table" not in options:
        return flash_attn_3.flash_attn_varlen_func(q, k, v, max_seqlen_k=max_seqlen_k, **options)
    options["page_table"] = options.pop("block_table")
    options["cache_seqlens"] = options.pop("seqused_k")
    return flash_attn_3.flash_attn_with_kvcache(q, k, v, qv=q_v, **options)


@pytest.mark.parametrize(
    ("contender", "name"),
    [
        (vllm_kernels.flash_attention_3, "prefix-spec-q4"),
        (vllm_kernels.flash_attention_3, "fp8-spec-d256-q2-b64"),
        (vllm_kernels.flash_attention_3, "fp8-spec-mla-h16-q2-b64"),
        (vllm_kernels.flash_attention_3, "vision-d80-64x64"),
        (vllm_kernels.flash_mla, "fp8-spec-mla-h16-q2-b64"),
        (vllm_kernels.flash_mla, "call-mla-h16-b16-k1024"),
    ],
)
def test_vllms_kernels_are_given_the_case(monkeypatch, contender, name):
    fork = SimpleNamespace(flash_attn_varlen_func=vllm_varlen, get_scheduler_metadata=dict)
    packages = {
        "vllm.vllm_flash_attn": SimpleNamespace(flash_attn_interface=fork),
        "vllm.third_party.flashmla": SimpleNamespace(flash_mla_interface=flash_mla),
    }
    for package, stand_in in packages.items():
        monkeypatch.setitem(sys.modules, package, stand_in)
    monkeypatch.setattr(vllm_kernels, "_require_hopper", lambda problem: None)
    row = row_of(contender, CASES[name].reduced())
    assert row.get("ok"), row
