import gc

import numpy
import plain_attention
import pytest
import torch
from serving import eventually, serve

pytest.importorskip("grpc_reflection")

from quire.client import Client

HEADS, KV_HEADS, DIM = 4, 2, 64  # Of the tiny model.


@pytest.fixture(scope="module")
def client():
    with serve("--page-size=4") as server, Client(server.target) as connected:
        yield connected


def qkv(tokens, device="cpu"):
    return [
        torch.randn(tokens, heads, DIM, dtype=torch.bfloat16, device=device)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    ]


def run_step(session, tokens, *arrays):
    with session.begin_step(tokens) as step:
        step.attend(0, *arrays)
        return step.attend(1, *arrays, return_lse=True)


def test_a_session_prefills_forks_and_finds_its_prefix(client, device):
    q, k, v = qkv(10, device)
    expected, expected_lse = plain_attention.attend(q, k, v, causal=True)
    prompt = torch.arange(10)
    with client.session() as session:
        sequence, cached = session.admit(prompt[:9], salt=device)
        assert cached == 0
        out, lse = run_step(session, {sequence: prompt[:9]}, q[:9], k[:9], v[:9])
        assert (out.device, out.dtype, lse.dtype) == (q.device, q.dtype, torch.float32)
        plain_attention.assert_close(out, expected[:9])
        plain_attention.assert_close(lse, expected_lse[:9])

        child = session.fork(sequence)
        session.free(sequence)
        session.truncate(child, 7)
        out, _ = run_step(session, {child: prompt[7:]}, q[7:], k[7:], v[7:])
        plain_attention.assert_close(out, expected[7:])
        assert session.admit(prompt, salt=device)[1] == 8
    assert client.stats().pages_in_use == 0


@pytest.mark.parametrize("library", ["torch", "numpy", "jax"])
def test_attend_returns_the_kind_of_array_that_it_was_given(client, library):
    q, k, v = (x.float() for x in qkv(7))
    sinks = torch.randn(HEADS)
    options = {"causal": True, "window": (2, -1), "scale": 0.3, "soft_cap": 5.0, "sinks": sinks}
    expected, _ = plain_attention.attend_each(
        q[:4].split([1, 3]), k.split([4, 3]), v.split([4, 3]), **options
    )
    arrays = [q[:4], k, v]
    if library != "torch":
        module = numpy if library == "numpy" else pytest.importorskip("jax.numpy")
        arrays = [module.asarray(x.numpy()) for x in arrays]
    out = client.attend(*arrays, q_lens=[1, 3], kv_lens=[4, 3], **options)
    assert type(out) is type(arrays[0])
    plain_attention.assert_close(torch.tensor(out.tolist()), expected)


def test_a_latent_fp8_model_takes_its_scales():
    with serve("--model=tiny-mla", "--kv-dtype=fp8") as server, Client(server.target) as client:
        q = torch.zeros(1, 4, 576, dtype=torch.bfloat16)
        k = torch.full((1, 1, 576), 1024, dtype=torch.bfloat16)
        with client.session() as session:
            session.configure_layer(1, k_scale=4)
            with session.begin_step({session.admit()[0]: [7]}) as step:
                assert step.attend(0, q, k).unique().tolist() == [448]
                assert step.attend(1, q, k).unique().tolist() == [1024]


def test_an_error_names_its_cause_and_aborts_the_step(client):
    q, k, v = qkv(2)
    with client.session() as session:
        sequence, _ = session.admit()
        for arrays, kind, names in [
            ((q.float(), k, v), TypeError, "q has dtype float32"),
            ((q, k[:1], v), ValueError, "new_k has shape"),
            ((q, k), TypeError, "new_v has type NoneType"),
        ]:
            with pytest.raises(kind, match=names):
                run_step(session, {sequence: [1, 2]}, *arrays)
        with pytest.raises(MemoryError, match="more pages"):
            session.begin_step({sequence: range(1000)})
        with pytest.raises(LookupError, match="sequence is 99"):
            session.free(99)
        assert client.stats().pages_in_use == 0
        run_step(session, {sequence: [1, 2]}, q, k, v)
    with pytest.raises(RuntimeError, match="closed"):
        session.admit()


def test_arguments_of_the_wrong_kind_are_named(client):
    with pytest.raises(TypeError, match="window is 8"):
        client.attend(*qkv(1), window=8)
    with pytest.raises(TypeError, match="suites is 'prefill'"):
        client.benchmark(suites="prefill")
    with pytest.raises(TypeError, match="ca has type str"):
        Client("127.0.0.1:0", ca="ca.pem")


def test_a_dropped_session_frees_its_sequences(client):
    session = client.session()
    session.admit()
    assert client.stats().sequences == 1
    del session
    gc.collect()
    assert eventually(lambda: client.stats().sessions == 0)


def test_large_messages_pass_or_are_refused_without_loss(client):
    q = torch.zeros(256, 128, 128, dtype=torch.bfloat16)  # 8 MiB, and as much comes back.
    k = torch.ones(1, 1, 128, dtype=torch.bfloat16)
    assert client.attend(q, k, k).unique().tolist() == [1]

    flags = "--max-message-bytes=1MiB", "--max-sessions=1"
    with serve(*flags, pages=128) as server, Client(server.target) as small:
        with pytest.raises(MemoryError, match="1048576"):
            small.attend(q, k, k)
        with small.session() as session:
            sequence, _ = session.admit()
            with pytest.raises(MemoryError, match="1048576"):
                run_step(session, {sequence: range(2000)}, *qkv(2000))
            run_step(session, {sequence: [1]}, *qkv(1))
            with pytest.raises(MemoryError, match="max_sessions"):
                small.session()


def test_benchmark_yields_each_case(client):
    [case] = client.benchmark(filter="^gqa-b1-k256$", quick=True, check=True)
    assert (case.name, case.ok) == ("gqa-b1-k256", True)


def test_a_lost_server_is_a_connection_error():
    with serve() as server, Client(server.target) as client, client.session() as session:
        server.process.kill()
        server.process.wait()
        with pytest.raises(ConnectionError, match=server.target):
            session.admit()
