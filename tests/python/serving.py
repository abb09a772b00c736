"""Runs `quire serve` on loopback for a test."""

import contextlib
import os
import pathlib
import subprocess
import tempfile
import time

ROOT = pathlib.Path(__file__).parents[2]
BUILD = pathlib.Path(os.environ.get("QUIRE_BUILD", ROOT / "build"))
PROGRAM = os.environ.get("QUIRE_PROGRAM", ROOT / "build/quire")


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self.target = self.announced("listening on ")

    def announced(self, prefix):
        line = self.process.stdout.readline()
        assert line.startswith(prefix), self.log()
        return line.removeprefix(prefix).strip()

    def peak_mib(self):
        status = pathlib.Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def log(self):
        return pathlib.Path(self._log.name).read_text()


@contextlib.contextmanager
def serve(*flags, pages=64, backend="cpu", program=PROGRAM, listen="127.0.0.1:0"):
    command = [program, "serve", f"--listen={listen}", f"--pages={pages}", f"--backend={backend}"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, *map(str, flags)], stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()


def eventually(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.01)
    return True
