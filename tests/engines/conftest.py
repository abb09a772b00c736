import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))

# Engines talk to their own workers only, over loopback.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that every run forms the same batches.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a model from tiny_models.py, by name."""
    import tiny_models

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        tiny_models.save(name, folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def run_engine(tmp_path_factory):
    """Runs a script of this folder in a process of its own, and returns the JSON that it wrote."""

    def run(script, settings, **environment):
        result = tmp_path_factory.mktemp("run") / "result.json"
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        process = subprocess.run(
            [sys.executable, HERE / script, result, json.dumps(settings)],
            env=os.environ | {"PYTHONPATH": path} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=2400,
            check=False,
        )
        assert result.exists(), process.stdout[-12_000:]
        return json.loads(result.read_text())

    return run
