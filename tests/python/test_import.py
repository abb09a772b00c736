"""What importing the package may and may not do. Each test is a fresh interpreter."""

import subprocess
import sys
import textwrap

import pytest

DECODE = """
def decode(device):
    import torch, quire
    q = torch.ones(1, 1, 2, 64, dtype=torch.bfloat16, device=device)
    k = torch.ones(1, 4096, 2, 64, dtype=torch.bfloat16, device=device)
    assert quire.attention(q, k, 3 * k).mean().item() == 3
"""


def run(script):
    code = DECODE + textwrap.dedent(script)
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr


def test_it_loads_no_framework_and_no_driver():
    run("""
        import sys, quire
        assert not {"torch", "jax", "numpy", "grpc"} & set(sys.modules)
        assert "libcuda" not in open("/proc/self/maps").read()
    """)


@pytest.mark.parametrize("order", ["quire, torch, grpc", "grpc, torch, quire"])
def test_import_order_makes_no_difference(order):
    run(f"""
        import {order}
        from concurrent.futures import ThreadPoolExecutor
        decode("cpu")
        server = grpc.server(ThreadPoolExecutor(1))
        echo = grpc.unary_unary_rpc_method_handler(lambda request, context: request)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", {{"e": echo}})])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        direct = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{{port}}", direct) as channel:
            assert channel.unary_unary("/t/e")(b"hello", timeout=60) == b"hello"
        server.stop(None)
    """)


def test_a_forked_child_gets_threads_of_its_own():
    run("""
        import os, signal, numpy, quire
        def prefill():
            x = numpy.ones((1, 256, 4, 64), numpy.float32)
            return abs(quire.attention(x, x, x, backend=quire.Backend(threads=2)) - 1).max() < 1e-5
        assert prefill()
        if os.fork() == 0:
            signal.alarm(60)
            raise SystemExit(0 if prefill() else 1)
        assert os.wait()[1] == 0
    """)


def test_a_forked_child_chooses_its_gpu(gpu):
    run("""
        import os
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A CUDA call now would leave the child no GPU.
        import quire
        config = quire.Config(query_heads=2, kv_heads=2, key_dim=64, dtype="bfloat16", causal=True)
        assert quire.why_unsupported(config, "cuda") is None
        if os.fork() == 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            decode("cuda")
            os._exit(0)
        assert os.wait()[1] == 0
    """)
