"""Runs engines in processes of their own, side by side, and keeps their logs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

HERE = Path(__file__).parent
_GRACE_S = 3


class Engines:
    """A script is called as `SCRIPT FOLDER '{"NAME": settings, ...}'`, and writes FOLDER/NAME.json.

    `seconds` from now, those that still run are interrupted, and no more are started.
    """

    def __init__(self, folder, seconds):
        self._folder, self._deadline = folder, time.monotonic() + seconds
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self._started, self._logs = {}, {}

    def start(self, script, jobs, environment):
        """One process takes these jobs in turn. After a failure, another takes the rest."""
        started = self._pool.submit(self._run, script, jobs, environment)
        self._started |= dict.fromkeys(jobs, started)

    def wait_for_all(self):
        wait(self._started.values())

    def result(self, name):
        self._started[name].result()
        path = self._folder / f"{name}.json"
        if not path.exists():
            log = self._logs.get(name)
            ending = log.read_text(errors="replace")[-6000:] if log else "It was never started."
            raise AssertionError(f"{name} gave no result. {log or ''}\n{ending}")
        return json.loads(path.read_text())

    def close(self):
        self._deadline = 0
        self._pool.shutdown()

    def _run(self, script, jobs, environment):
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | environment
        while jobs and time.monotonic() < self._deadline:
            log = self._folder / f"{next(iter(jobs))}.log"
            self._logs |= dict.fromkeys(jobs, log)
            arguments = ["-X", "faulthandler", HERE / script, self._folder, json.dumps(jobs)]
            self._call([sys.executable, *arguments], environment, log)
            unfinished = [name for name in jobs if not (self._folder / f"{name}.json").exists()]
            jobs = {name: jobs[name] for name in unfinished[1:]}

    def _call(self, command, environment, log):
        began = time.monotonic()
        with log.open("a") as file:
            process = subprocess.Popen(
                command, env=environment, stdout=file, stderr=file, start_new_session=True
            )
            while process.poll() is None and time.monotonic() < self._deadline:
                time.sleep(0.1)
            is_late = process.poll() is None
            # The first signal leaves a traceback, and the second ends whatever the engine started.
            for number in signal.SIGINT, signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_GRACE_S)
            ending = "Out of time" if is_late else f"Status {process.returncode}"
            print(f"{ending} after {time.monotonic() - began:.0f} s", file=file)
