"""`quire load` against a scripted server on loopback, made from the installed proto file.

tests/bench/load has the same cases on a fake clock, where every figure is exact.
"""

import concurrent.futures
import json
import subprocess
import time

import grpc
import pytest
from serving import PROGRAM

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE.value[0]
INTERNAL = grpc.StatusCode.INTERNAL.value[0]
INFO = {
    "version": "0.1.0+abc1234",
    "backend": "mock",
    "model": {
        "groups": [
            {
                "shape": {"query_heads": 1, "kv_heads": 1, "key_dim": 8, "causal": True},
                "page_size": 16,
                "layers": [0],
                "pages": 64,
            }
        ]
    },
    "limits": {
        "max_message_bytes": 1 << 20,
        "max_staging_bytes": 1 << 20,
        "max_step_tokens": 64,
        "max_sequence_length": 64,
    },
}


class MockServer:
    """Serves one sequence at a time. Each hook returns a status code."""

    def __init__(self, messages):
        self.messages = messages
        self.on_admit = lambda sequence: 0
        self.on_step = lambda sequence, earlier_steps: 0

    def get_info(self, request, context):
        return self.messages.GetInfoResponse(**INFO)

    def session(self, requests, context):
        context.send_initial_metadata([("quire-session", "1")])
        for request in requests:
            response = self.messages.SessionResponse(id=request.id)
            if request.HasField("admit"):
                sequence, steps = request.admit.sequence, 0
                response.code = self.on_admit(sequence)
            elif request.HasField("attend_layer"):
                response.code = self.on_step(sequence, steps)
                response.attended.output.data = request.attend_layer.query.data
                steps += 1
            response.message = "as scripted" if response.code else ""
            yield response


@pytest.fixture
def mock(generated):
    messages, services = generated
    mock = MockServer(messages)
    servicer = services.AttentionServiceServicer()
    servicer.GetInfo, servicer.Session = mock.get_info, mock.session
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4))
    services.add_AttentionServiceServicer_to_server(servicer, server)
    mock.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield mock
    server.stop(None).wait()


def load(mock, folder, rows, *flags):
    """Replays (milliseconds, output tokens) rows. Returns the exit status, text and JSON."""
    trace, results = folder / "trace.csv", folder / "run.json"
    lines = "".join(f"{arrival},4,{output}\n" for arrival, output in rows)
    trace.write_text("time (ms),input_tokens,output_tokens\n" + lines)
    command = [PROGRAM, "load", "--target", mock.target, "--trace", trace, "--json", results]
    command += ["--max-batch=1", "--warmup=0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    return done.returncode, done.stdout, json.loads(results.read_text())


def test_latency_runs_from_the_scheduled_time(mock, tmp_path):
    mock.on_step = lambda *_: time.sleep(0.1) or 0
    status, text, run = load(mock, tmp_path, [(10 * index, 1) for index in range(20)])
    assert status == 0
    # The server's sleeps make these bounds certain. A busy machine only widens the margins.
    assert run["latency_ms"]["max"] >= 1810
    assert run["send_lag_ms"]["max"] >= 1710
    assert max(run["sent_rate"], run["achieved_rate"]) <= 10
    assert run["offered_rate"] == pytest.approx(100)
    assert all(words in text for words in ["send lag", "100.00 offered", "achieved"])
    assert (run["backend"], run["commit"]) == ("mock", "abc1234")


def test_failures_are_counted_by_status_and_add_nothing(mock, tmp_path):
    mock.on_admit = lambda sequence: UNAVAILABLE if sequence < 3 else 0
    mock.on_step = lambda sequence, earlier: INTERNAL if sequence >= 8 and earlier else 0
    status, text, run = load(mock, tmp_path, [(0, 3)] * 10)
    assert status == 1
    assert run["requests"] == {"total": 10, "succeeded": 5, "failed": 5, "skipped": 0}
    assert run["failures"] == {"UNAVAILABLE": 3, "INTERNAL": 2}
    assert (run["input_tokens"], run["output_tokens"]) == (20, 15)
    assert run["latency_ms"]["max"] < 1000 * run["seconds"], "the last to end had failed"
    assert all(words in text for words in ["5 succeeded, 5 failed", "3 UNAVAILABLE", "2 INTERNAL"])

    mock.on_admit = lambda sequence: UNAVAILABLE
    status, text, run = load(mock, tmp_path, [(0, 3)] * 10)
    assert (status, run["failures"], run["tokens_per_s"]) == (1, {"UNAVAILABLE": 10}, 0)
    assert [run[key] for key in ["ttft_ms", "tpot_ms", "latency_ms"]] == [None] * 3
    assert "TTFT" not in text
