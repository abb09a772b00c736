import gc
import io
import json
import os
import signal
import socket
import threading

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
    with serve("--page-size=4", "--allow-shm") as server, Client(server.target) as connected:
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


@pytest.mark.parametrize("transport", ["inline", "shm"])
def test_a_session_prefills_forks_and_finds_its_prefix(client, device, transport):
    q, k, v = qkv(10, device)
    expected, expected_lse = plain_attention.attend(q, k, v, causal=True)
    prompt = torch.arange(10)
    with client.session(transport=transport) as session:
        session.drop_prefixes()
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
        assert session.length(child) == 10
        assert session.lookup(prompt, salt=device) == session.admit(prompt, salt=device)[1] == 8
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


def check_pipelining(session, device):
    """More calls in flight than there are regions, of sizes that make the regions grow."""
    calls = []
    for tokens in [3] * 10 + [1500, 2]:
        sequence, _ = session.admit()
        arrays = qkv(tokens, device)
        step = session.begin_step({sequence: [1] * tokens}, wait=False)
        calls.append((step.submit(0, *arrays, return_lse=True), [x.clone() for x in arrays]))
        for array in arrays:
            array.zero_()
    for pending, arrays in calls:
        expected = plain_attention.attend(*arrays, causal=True)
        for result, wanted in zip(pending.result(), expected, strict=True):
            assert result.device == arrays[0].device
            plain_attention.assert_close(result, wanted)


@pytest.mark.parametrize("transport", ["inline", "shm"])
def test_calls_in_flight_keep_their_own_tensors(transport):
    flags = "--allow-shm", "--max-session-regions=3"
    with serve(*flags, pages=128) as server, Client(server.target) as client:
        check_pipelining(client.session(transport=transport), "cpu")


def test_tensors_stay_on_the_gpu_by_cuda_ipc(gpu):
    with (
        serve("--allow-cuda-ipc", backend="cuda", pages=128) as server,
        Client(server.target) as client,
        client.session(transport="cuda-ipc") as session,
    ):
        check_pipelining(session, gpu)
        with pytest.raises(TypeError, match="on a GPU"):
            run_step(session, {session.admit()[0]: [1]}, *qkv(1))


def test_a_step_that_was_not_awaited_raises_its_refusal_at_its_first_result(client):
    with (
        client.session() as session,
        pytest.raises(MemoryError, match="more pages"),
        session.begin_step({session.admit()[0]: range(300)}, wait=False) as step,
    ):
        step.attend(0, *qkv(300))


def test_a_tree_of_drafts_keeps_its_accepted_path(client):
    q, k, v = qkv(4)
    kept = [0, 2, 3]
    expected, _ = plain_attention.attend(q[kept], k[kept], v[kept], causal=True)
    with client.session() as session:
        sequence, _ = session.admit()
        with session.begin_step({sequence: [5, 6, 7]}, tree_masks={sequence: [1, 3, 5]}) as step:
            outs = [step.attend(layer, q[:3], k[:3], v[:3]) for layer in client.layers]
            step.commit(paths=[[0, 2]])
        plain_attention.assert_close(outs[1][[0, 2]], expected[:2])
        out, _ = run_step(session, {sequence: [8]}, q[3:], k[3:], v[3:])
        plain_attention.assert_close(out, expected[2:])


def test_images_are_told_apart_by_their_digests():
    prompt = [9] * 32 + [1]
    with serve("--model=tiny-vision") as server, Client(server.target) as client:
        session = client.session()
        for content in [(), [(0, 32, b"cat")]]:
            sequence, cached = session.admit(prompt, content=content)
            assert cached == 0
            run_step(session, {sequence: prompt}, *qkv(33))
        found = [session.lookup(prompt, content=[(0, 32, name)]) for name in ["cat", "dog"]]
        assert (found, session.lookup(prompt)) == ([32, 0], 0)


def test_hybrid_models_attend_in_the_layers_that_can():
    q, k, v = qkv(3)
    with serve("--model=tiny-linear") as server, Client(server.target) as client:
        assert (client.num_layers, client.layers) == (4, (1, 3))
    with serve("--model=tiny-shared") as server, Client(server.target) as client:
        session = client.session()
        with session.begin_step({session.admit()[0]: [1, 2, 3]}) as step:
            stored = [step.attend(layer, q, k, v) for layer in (0, 1)]
            assert torch.equal(step.attend(3, q), stored[1])


def test_an_image_sees_ahead_in_gemma_4s_windows(tmp_path):
    text = {"num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    text |= {"head_dim": DIM, "global_head_dim": DIM, "use_bidirectional_attention": "vision"}
    config = {"model_type": "gemma4", "text_config": text, "image_token_id": 9}
    (tmp_path / "config.json").write_text(json.dumps(config))
    q, k, v = qkv(5)
    q, v = q * 0, torch.arange(5)[:, None, None].expand_as(v).to(v).contiguous()
    with serve(f"--model={tmp_path}") as server, Client(server.target) as client:
        session = client.session()
        sequence, _ = session.admit()
        with pytest.raises(ValueError, match=r"spans\[0\] holds token 2"):
            session.begin_step({sequence: [1, 9, 9, 9, 2]}, spans={sequence: [(1, 4)]})
        with session.begin_step({sequence: [1, 9, 9, 9, 2]}, spans={sequence: [(1, 3)]}) as step:
            means = [step.attend(layer, q, k, v)[:, 0, 0].tolist() for layer in (0, 1)]
    assert means == [[0, 1.5, 1.5, 1.5, 2], [0, 0.5, 1, 1.5, 2]]


def test_a_sequence_moves_to_another_server_with_its_bits():
    prefill, decode = qkv(1100), qkv(1)
    with (
        serve("--batch-invariant", pages=80) as first,
        serve("--batch-invariant", "--page-size=64", "--max-message-bytes=64KiB") as second,
        Client(first.target) as source_client,
        Client(second.target) as destination_client,
    ):
        source, destination = source_client.session(), destination_client.session()
        sequence, _ = source.admit()
        run_step(source, {sequence: range(1100)}, *prefill)
        export = source.export_sequence(sequence)
        saved = b"".join(export)
        assert len(saved) == export.total_bytes > 1 << 20
        sources = [source.export_sequence(sequence), saved, io.BytesIO(saved)]
        moved = [destination.import_sequence(each) for each in sources]
        expected, _ = run_step(source, {sequence: [7]}, *decode)
        for copy, length in moved:
            assert length == 1100
            assert torch.equal(run_step(destination, {copy: [7]}, *decode)[0], expected)


def test_a_move_that_is_refused_or_dropped_leaves_nothing(client):
    with client.session() as session:
        sequence, _ = session.admit()
        run_step(session, {sequence: range(9)}, *qkv(9))
        saved = b"".join(session.export_sequence(sequence))
        session.export_sequence(sequence)
        session.free(sequence)
        for source, limit in [(saved[:-1], None), (b"x" + saved, None), (saved, len(saved) - 1)]:
            with pytest.raises(ValueError, match="export"):
                session.import_sequence(source, max_bytes=limit)
        with pytest.raises(ZeroDivisionError):
            session.import_sequence(saved[: 9000 // count] for count in (1, 0))
        assert eventually(lambda: client.stats().pages_in_use == 0)
        assert session.import_sequence(saved)[1] == 9


def test_a_dropped_step_aborts(client):
    with client.session() as session:
        sequence, _ = session.admit()
        session.begin_step({sequence: range(9)})
        run_step(session, {sequence: [1]}, *qkv(1))
        assert client.stats().pages_in_use == 1


def test_ctrl_c_ends_a_wait_and_the_session_goes_on():
    def interrupt(call):
        server.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()
        server.process.send_signal(signal.SIGCONT)

    def attend_and_abort():
        with step:
            step.attend(0, *qkv(1))

    with serve() as server, Client(server.target) as client, client.session() as session:
        sequence, _ = session.admit()
        step = session.begin_step({sequence: [1]})
        interrupt(attend_and_abort)
        interrupt(lambda: session.begin_step({sequence: [1]}))
        interrupt(session.admit)
        interrupt(lambda: session.fork(sequence))
        run_step(session, {sequence: [1]}, *qkv(1))
        assert (session.length(sequence), client.stats().sequences) == (1, 1)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///127.0.0.1", "ipv4:127.0.0.1"])
def test_loopback_never_goes_through_a_proxy(client, monkeypatch, host):
    port = client._connection.target.rpartition(":")[2]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ["no_proxy", "no_grpc_proxy"]:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with Client(f"{host}:{port}", timeout=20) as direct:
            assert direct.num_layers == 2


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
    for transport, names in [("tcp", "inline, shm"), ("cuda-ipc", "--allow-cuda-ipc")]:
        with pytest.raises(ValueError, match=names):
            client.session(transport=transport)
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
