"""An engine in a process of its own, since vLLM reads its environment once and keeps its memory."""

import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from quire.compare.engine.messages import EngineError, Settings, Unavailable

_EXIT_S = 20


class Engine:
    """Starts at once, in the background. `call` runs a method of driver.Driver."""

    def __init__(self, settings: Settings, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(settings, log, theirs))
        self._process.start()
        theirs.close()
        self._failure: EngineError | None = None
        self._is_busy = False

    def call(self, method: str, *arguments: Any) -> Any:
        if self._failure is None:
            self._is_busy = True
            with contextlib.suppress(OSError):  # One that failed to start has left its reason.
                self._pipe.send((method, arguments))
            try:
                self._failure, result = self._pipe.recv()
            except (EOFError, OSError):
                self._process.join(_EXIT_S)
                self._failure = EngineError(f"it ended with status {self._process.exitcode}")
            self._is_busy = False
        if self._failure is not None:
            raise self._failure
        return result

    def close(self) -> None:
        self._pipe.close()
        self._process.join(0 if self._is_busy else _EXIT_S)
        self._process.kill()
        self._process.join()


def _serve(settings: Settings, log: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    with log.open("wb") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    os.environ |= {
        "QUIRE_VLLM_CPU": str(int(settings.backend == "QUIRE")),
        "VLLM_BATCH_INVARIANT": str(int(settings.setup == "invariant")),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that every engine forms the same batches.
    }
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    try:
        from quire.compare.engine.driver import Driver

        driver = Driver(settings)
        while request := _next_request(pipe):
            pipe.send((None, getattr(driver, request[0])(*request[1])))
        driver.close()
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        pipe.send((error if isinstance(error, Unavailable) else EngineError(reason), None))
        _next_request(pipe)  # Closing a socket with unread data could lose the reason.


def _next_request(pipe: Connection) -> tuple[str, tuple[Any, ...]] | None:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        return None
