"""The vLLM study's loads and verdicts. tests/engines runs it on real engines."""

import itertools
import json

import pytest

from quire.compare import flags
from quire.compare.engine import study
from quire.compare.engine.loads import Load, Request, built_in_loads, read_trace
from quire.compare.engine.messages import EngineError
from quire.compare.text import format_engine_run
from quire.report.__main__ import main as report


def run_with(monkeypatch, ours=None, rivals="A,B"):
    """Each backend answers as its entry here says. A has 100 tokens a second, and B 200."""
    behaviours = {"QUIRE": {"rate": 300, "calls": 1} | (ours or {}), "A": {}, "B": {"rate": 200}}

    class ScriptedEngine:
        def __init__(self, settings, log):
            self.name = settings.backend
            self.does = {"rate": 100, "calls": 0, "offset": 0} | behaviours[self.name]
            self.rates = itertools.cycle(self.does.get("rates", [self.does["rate"]]))

        def call(self, method, argument=None):
            if method == self.does.get("fails"):
                raise EngineError("out of memory")
            if method == "measure":
                return {"tokens_per_s": next(self.rates), "first_token_ms": 1.0}
            return {
                "log_probabilities": [-5 + self.does["offset"] + (argument is True)] * 4,
                "describe": {"backends": [self.name], "calls": self.does["calls"], "vllm": "0"},
                "why_unfit": None,
            }[method]

        def close(self):
            pass

    monkeypatch.setattr(study, "Engine", ScriptedEngine)
    given = flags.parse(["vllm", "--model=any", "--filter=^mixed", f"--rivals={rivals}"])
    return study.EngineStudy(given).run()


def test_quire_is_set_against_the_best_rival(monkeypatch, tmp_path):
    run = run_with(monkeypatch, {"offset": 0.1})
    assert run["results"][0]["rows"][0]["ok"]
    assert "1.50x win" in format_engine_run(run)
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert report([str(tmp_path / "run.json"), "--out", str(tmp_path / "run.html")]) == 0
    assert "1.50x B" in (tmp_path / "run.html").read_text()


def test_a_figure_is_the_median_round_and_comes_with_their_spread(monkeypatch):
    run = run_with(monkeypatch, {"rates": [330, 255, 300]})
    ours, steady, _ = run["results"][0]["rows"]
    assert (ours["tokens_per_s"], ours["spread_percent"], steady["spread_percent"]) == (300, 25, 0)
    assert "25.00" in format_engine_run(run)


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        ({"offset": 0.5}, "DISAGREES"),
        ({"offset": float("nan")}, "DISAGREES"),
        ({"calls": 0}, "quire failed on every case: vLLM chose"),
        ({"fails": "measure"}, "quire failed on every case: out of memory"),
    ],
)
def test_a_wrong_absent_or_broken_quire_gets_no_speed(monkeypatch, ours, message):
    run = run_with(monkeypatch, ours)
    text = format_engine_run(json.loads(json.dumps(run, allow_nan=False)))
    assert message in text
    assert "1.50x" not in text


def test_documents_share_a_system_prompt_and_every_eighth_a_document():
    [load] = (load for load in built_in_loads() if load.name == "documents")
    first, second, ninth = (load.requests[i].prompt(1000) for i in (0, 1, 8))
    assert first[:1024] == second[:1024] and first[1024:1040] != second[1024:1040]
    assert first[:8192] == ninth[:8192] and first[8192:] != ninth[8192:]
    assert load.cache_tokens == 1024 + 8 * 7168 + 64 * (128 + 128)


def test_a_warm_up_takes_few_long_prompts_but_every_primed_one():
    requests = [Request((("own", 30_000),), 1)] * 5
    assert len(Load("cold", requests).warm_up) == 2
    assert len(Load("cold", [Request((("own", 90_000),), 1)]).warm_up) == 1
    assert len(Load("primed", requests, primed=True).warm_up) == 5


def test_a_trace_shares_the_blocks_that_it_names(tmp_path):
    rows = [{"input_length": n, "output_length": 3, "hash_ids": [7, n]} for n in (600, 1100, 5)]
    path = tmp_path / "trace.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    first, second = (request.prompt(1000) for request in read_trace(path, 2).requests)
    assert (len(first), len(second)) == (600, 1100)
    assert first[:512] == second[:512] and first[512:520] != second[512:520]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no requests"),
        (b"\nTIMESTAMP,ContextTokens\n", "line 2, is not a JSON object"),
        (b'{"input_length": 0, "output_length": 1}', "has input_length 0"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_trace(tmp_path / "trace", 100)
