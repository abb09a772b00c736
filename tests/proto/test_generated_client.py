"""A client made from nothing but the installed proto file, checked against NumPy."""

import json
import queue

import grpc
import numpy
import pytest
from serving import serve

NOT_ENOUGH_PAGES = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]


class Engine:
    """Keeps each sequence's tokens, from which its Q, K and V follow."""

    def __init__(self, messages, stub):
        self.messages = messages
        self.group = stub.GetInfo(messages.GetInfoRequest()).model.groups[0]
        self.requests = queue.SimpleQueue()
        self.responses = stub.Session(iter(self.requests.get, None))
        self.tokens = {}

    def call(self, allowed=(0,), **operation):
        self.requests.put(self.messages.SessionRequest(id=7, **operation))
        response = next(self.responses)
        assert response.id == 7
        assert response.code in allowed, response.message
        return response

    def admit(self, sequence, prompt):
        cached = self.call(admit={"sequence": sequence, "tokens": prompt}).admitted.cached_tokens
        self.tokens[sequence] = prompt[:cached]
        return cached

    def step(self, batch):
        """False if there are too few pages."""
        entries = [{"sequence": sequence, "tokens": batch[sequence]} for sequence in batch]
        if self.call((0, NOT_ENOUGH_PAGES), begin_step={"step": 1, "entries": entries}).code:
            return False
        for sequence in batch:
            self.tokens[sequence] = self.tokens[sequence] + batch[sequence]
        for layer in self.group.layers:
            parts = [self.reference(self.tokens[s], len(batch[s]), layer) for s in batch]
            *inputs, expected = (numpy.concatenate(arrays) for arrays in zip(*parts, strict=True))
            query, key, value = ({"data": x.astype("<f4").tobytes()} for x in inputs)
            request = {"step": 1, "layer": layer, "query": query, "key": key, "value": value}
            output = self.call(attend_layer=request).attended.output.data
            numpy.testing.assert_allclose(
                numpy.frombuffer(output, "<f4"), expected.ravel(), atol=1e-4
            )
        self.call(commit={"step": 1})
        return True

    def reference(self, tokens, new, layer):
        """Q, K, V and the output of the last `new` tokens."""
        shape = self.group.shape
        heads = [shape.query_heads, shape.kv_heads, shape.kv_heads]
        rows = [
            numpy.random.default_rng([layer, end, *tokens[:end]]).normal(
                size=(sum(heads), shape.key_dim)
            )
            for end in range(1, len(tokens) + 1)
        ]
        q, k, v = numpy.split(numpy.array(rows), numpy.cumsum(heads[:2]), axis=1)
        all_k, all_v = (x.repeat(shape.query_heads // shape.kv_heads, axis=1) for x in (k, v))
        scores = numpy.einsum("qhd,khd->hqk", q, all_k) * self.group.scale
        weights = numpy.exp(scores) * numpy.tri(len(tokens))
        out = numpy.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), all_v)
        return [x[-new:] for x in (q, k, v, out)]


def test_prefill_decode_fork_and_recovery_from_running_out_of_pages(generated):
    messages, services = generated
    with (
        serve("--dtype=fp32", "--page-size=4", pages=8) as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        stub = services.AttentionServiceStub(channel)
        engine = Engine(messages, stub)
        assert engine.admit(1, list(range(10))) == 0
        assert engine.step({1: list(range(10))})
        engine.call(fork={"parent": 1, "child": 2})
        engine.tokens[2] = engine.tokens[1]
        while engine.step({1: [50], 2: [60]}):
            pass
        assert len(engine.tokens[1]) == 20  # Two pages in common, and three each.

        # As an engine preempts: free one, finish the other, and admit the first again.
        preempted = engine.tokens[2]
        engine.call(free={"sequence": 2})
        assert engine.step({1: [50]})
        engine.call(free={"sequence": 1})
        cached = engine.admit(2, [*preempted, 60])
        assert cached == 16
        assert engine.step({2: [*preempted[cached:], 60]})

        engine.requests.put(None)
        assert list(engine.responses) == []
        assert stub.GetStats(messages.GetStatsRequest()).pages_in_use == 0


def test_bytes_that_are_no_request_fail_alone(generated):
    messages, _ = generated
    admit = messages.SessionRequest(admit={"sequence": 1}).SerializeToString()
    free = messages.SessionRequest(free={"sequence": 1}).SerializeToString()
    bad_text = b"\x62\x03\x1a\x01\xff"  # A region's name that is not UTF-8, which Protobuf logs.
    with serve("--log-format=json") as server, grpc.insecure_channel(server.target) as channel:
        session = channel.stream_stream("/quire.v1.AttentionService/Session")
        responses = session(iter([admit, b"\xff", bad_text, free]))
        assert [messages.SessionResponse.FromString(r).code for r in responses] == [0, 3, 3, 0]
        assert all(json.loads(line) for line in server.log().splitlines())
        with pytest.raises(grpc.RpcError, match=r"not a quire\.v1\.AttendRequest"):
            channel.unary_unary("/quire.v1.AttentionService/Attend")(b"\xff")


def test_the_server_refuses_an_oversized_message_and_goes_on(generated):
    messages, services = generated
    with (
        serve("--max-message-bytes=1MiB") as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        stub = services.AttentionServiceStub(channel)
        large = {"query": {"data": bytes(8 << 20)}}
        for call in [
            lambda: stub.Attend(messages.AttendRequest(**large)),
            lambda: next(stub.Session(iter([messages.SessionRequest(attend_layer=large)]))),
        ]:
            with pytest.raises(grpc.RpcError, match="1048576") as refusal:
                call()
            assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert stub.GetStats(messages.GetStatsRequest()).total_pages == 64
