"""Starts the engines that the selected tests need, all at once.

A module lists its engines' settings in JOBS. Among them, a name in capitals is an environment
variable, `model` and `draft` name models of checkpoints.py, and `script` runs the engine. A test
with the parameter `job` needs that job, and any other test that takes `runs` needs all of them.
"""

import functools
import json
import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

from engines import Engines

# Engines talk to their own workers only, over loopback.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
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
    """The folder of a model, by name."""
    import checkpoints

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        base, _, variant = name.partition("+")
        if variant:
            checkpoints.derive(variant, Path(save(base)), folder)
        else:
            checkpoints.save(name, folder)
        return str(folder)

    return save


def _full_name(module, job):
    return f"{module.__name__.rpartition('test_')[2]}.{job}"


def _needed_jobs(items):
    jobs = {}
    for item in items:
        if "runs" not in item.fixturenames:
            continue
        given = item.callspec.params if hasattr(item, "callspec") else {}
        for name, job in item.module.JOBS.items():
            if given.get("job", name) == name:
                jobs[_full_name(item.module, name)] = job
    return jobs


def _start(engines, jobs, saved_model):
    import machine

    processes = {}
    # The slowest start first, so that all end at about the same time.
    for name, job in sorted(jobs.items(), key=lambda item: -machine.cost_of_starting(item[1])):
        settings = {key: x for key, x in job.items() if not key.isupper()}
        settings |= {key: saved_model(job[key]) for key in ("model", "draft") if key in job}
        script = settings.pop("script", "vllm_generate.py")
        environment = machine.environment_for(job) | {k: x for k, x in job.items() if k.isupper()}
        # Once n-gram drafts have loaded numba, vLLM cannot start again in that process.
        if machine.GPUS or script != "vllm_generate.py" or "ngram" in name:
            engines.start(script, {name: settings}, environment)
        else:  # Like jobs share a process, since importing vLLM takes longer than one of them.
            processes.setdefault(json.dumps(environment), {})[name] = settings
    for environment, alike in processes.items():
        engines.start("vllm_generate.py", alike, json.loads(environment))


@pytest.fixture(scope="session")
def engines(request, tmp_path_factory, saved_model):
    """QUIRE_ENGINES_SECONDS bounds the time that they may take together."""
    seconds = float(os.environ.get("QUIRE_ENGINES_SECONDS", "inf"))
    started = Engines(tmp_path_factory.mktemp("runs"), seconds)
    request.addfinalizer(started.close)
    _start(started, _needed_jobs(request.session.items), saved_model)
    return started


@pytest.fixture
def runs(request, engines):
    """The result of one of this module's jobs, by name."""
    return lambda job: engines.result(_full_name(request.module, job))


@pytest.fixture
def run_alone(request, engines, tmp_path_factory, saved_model):
    """Runs a job once every other engine has ended."""

    def run(job):
        name, alone = _full_name(request.module, "alone"), Engines(folder, seconds=2400)
        request.addfinalizer(alone.close)
        saved_model(job["model"])
        engines.wait_for_all()
        _start(alone, {name: job}, saved_model)
        return alone.result(name)

    folder = tmp_path_factory.mktemp("runs")
    return run
