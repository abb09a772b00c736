import functools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))

# Engines talk to their own workers only, over loopback.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that every run forms the same batches.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",  # These two compile kernels when an engine starts.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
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

    folder = tmp_path_factory.mktemp("runs")

    def run(script, settings, **environment):
        result = Path(tempfile.mkdtemp(dir=folder)) / "result.json"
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
        result.with_name("log.txt").write_text(process.stdout)
        assert result.exists(), process.stdout[-12_000:]
        return json.loads(result.read_text())

    return run


@pytest.fixture(scope="session")
def run_vllm(run_engine):
    """Runs jobs of vllm_generate.py, and returns a function that gives a job's result by name."""
    from machine import GPUS

    def with_backend(settings):
        config = json.loads(Path(settings["model"], "config.json").read_text())
        kind = "_MLA_SPARSE" if "index_topk" in config else "_MLA" * ("kv_lora_rank" in config)
        return {"attention_backend": f"QUIRE{kind}"} | settings

    def run_alone(name, settings):
        environment = {"TORCH_COMPILE_DISABLE": "0"} | settings.pop("environment", {})
        return run_engine("vllm_generate.py", {name: settings}, **environment)[name]

    def run(jobs, quire):
        jobs = {name: with_backend(x) if quire else dict(x) for name, x in jobs.items()}
        if not GPUS:  # One process serves all, since importing vLLM takes longer than a job.
            return run_engine("vllm_generate.py", jobs, QUIRE_VLLM_CPU=str(int(quire))).__getitem__
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            started = {name: pool.submit(run_alone, name, x) for name, x in jobs.items()}
        return lambda name: started[name].result()

    return run
