"""Floods `quire serve` with ten times the clients and message sizes that its flags allow.

Each flood has a server of its own. It passes if every call is served or refused in time, the server
still answers, and its peak memory grew by no more than its flags say.
"""

import collections
import contextlib
import sys
import threading
import time

import grpc
import numpy
from serving import serve

from quire.client import Client

MIB = 1 << 20
MESSAGE_MEMORY_MIB, STAGING_MIB = 512, 128  # So a message has at most 64 MiB.
FLAGS = [f"--max-message-memory={MESSAGE_MEMORY_MIB}MiB", f"--max-staging-bytes={STAGING_MIB}MiB"]
SECONDS = 120
# Of 48 MiB each, and so 15 times what the memory for decoded requests holds.
LARGE_CALLS, LARGE_KEYS = 40, 24576


class Raw:
    """Calls as a generated client makes them, announcing nothing, each on its own connection."""

    def __init__(self, client, target, stack):
        self.encode = lambda *method, **fields: client._connection.request(
            *method, **fields
        ).SerializeToString()
        self._decode = client._connection.response("Session").FromString
        self._target, self._stack = target, stack

    def _channel(self):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        return self._stack.enter_context(grpc.insecure_channel(self._target, options))

    def attend(self, request, count):
        method = "/quire.v1.AttentionService/Attend"
        calls = [self._channel().unary_unary(method).future(request, SECONDS) for _ in range(count)]
        return [call.code().name for call in calls]

    def sessions(self, requests, count):
        """Sends `requests` on `count` sessions, which stay open until all are answered."""
        answered = threading.Event()

        def send():
            yield from requests
            answered.wait()

        def outcome(call):
            try:
                code = [self._decode(next(call)).code for _ in requests][-1]
            except grpc.RpcError as error:
                return f"{error.code().name} and the stream's end"
            return next(each.name for each in grpc.StatusCode if each.value[0] == code)

        method = "/quire.v1.AttentionService/Session"
        calls = [self._channel().stream_stream(method)(send(), SECONDS) for _ in range(count)]
        outcomes = [outcome(call) for call in calls]
        answered.set()
        return outcomes


def attend_request(raw, keys):
    """One query over `keys` keys, of 2 KiB each with their values."""
    rows = {"data": bytes(keys * 1024)}
    return raw.encode(
        "Attend",
        shape={"query_heads": 4, "kv_heads": 4, "key_dim": 128},
        query_lengths=[1],
        kv_lengths=[keys],
        query={"data": bytes(1024)},
        key=rows,
        value=rows,
    )


def layer_request(raw, size):
    """It names no step, so one that is read and decoded gives NOT_FOUND."""
    return raw.encode("Session", attend_layer={"query": {"data": bytes(size)}})


def many_sessions(raw):
    return raw.sessions([raw.encode("Session", admit={})], 640)


def many_small_calls(raw):
    return raw.attend(attend_request(raw, 256), 640)


def many_large_calls(raw):
    return raw.attend(attend_request(raw, LARGE_KEYS), LARGE_CALLS)


def many_large_requests_after_reserve(raw):
    large = layer_request(raw, LARGE_KEYS * 2048)
    return raw.sessions([raw.encode("Session", reserve={"bytes": len(large)}), large], LARGE_CALLS)


def many_large_requests_unannounced(raw):
    return raw.sessions([layer_request(raw, LARGE_KEYS * 2048)], LARGE_CALLS)


def messages_of_ten_times_the_limit(raw):
    huge = layer_request(raw, 640 * MIB)
    return raw.sessions([huge], 1) + raw.attend(huge, 1)


def millions_of_empty_entries(raw):
    # Encodings that follow one another are merged, so this is one BeginStep.
    return raw.sessions([raw.encode("Session", begin_step={"entries": [{}] * 10_000}) * 1000], 10)


FLOODS = [
    many_sessions,
    many_small_calls,
    many_large_calls,
    many_large_requests_after_reserve,
    many_large_requests_unannounced,
    messages_of_ten_times_the_limit,
    millions_of_empty_entries,
]


def run(flood):
    """Prints a line, and returns whether the flood passed."""
    with serve(*FLAGS) as server, Client(server.target) as client, contextlib.ExitStack() as stack:
        idle, start = server.peak_mib(), time.monotonic()
        outcomes = collections.Counter(flood(Raw(client, server.target, stack)))
        seconds, growth = time.monotonic() - start, server.peak_mib() - idle
        stack.close()
        ones = numpy.ones((1, 1, 8), numpy.float32)
        assert Client(server.target).attend(ones, ones, ones).tolist() == ones.tolist()
    print(
        f"{flood.__name__}: {growth:.0f} MiB above idle, {seconds:.1f} s, {dict(outcomes)}",
        flush=True,
    )
    late = any("DEADLINE_EXCEEDED" in outcome for outcome in outcomes)
    return not late and growth <= MESSAGE_MEMORY_MIB + STAGING_MIB


def main(*names):
    print(f"The flags allow {MESSAGE_MEMORY_MIB + STAGING_MIB} MiB")
    chosen = [flood for flood in FLOODS if not names or flood.__name__ in names]
    failed = [flood.__name__ for flood in chosen if not run(flood)]
    assert not failed, failed


if __name__ == "__main__":
    main(*sys.argv[1:])
