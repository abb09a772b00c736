"""The device that a study runs on."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Machine:
    device: torch.device
    threads: int  # On the CPU, for Quire and PyTorch alike.

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return _system_field("cpuinfo", "model name") or platform.machine()

    def free_bytes(self) -> int:
        if self.is_gpu:
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            return torch.cuda.mem_get_info()[0] + cached
        return int(_system_field("meminfo", "MemAvailable").removesuffix(" kB")) * 1024

    def reclaim_memory(self) -> None:
        """PyTorch keeps what earlier cases used, and cannot release it while capturing a graph."""
        if self.is_gpu and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()


def open_machine(device: str, threads: int | None) -> Machine:
    """Makes `device` and `threads` PyTorch's. Raises ValueError if there is no such device."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if gpu := re.fullmatch(r"cuda(?::([0-9]+))?", device):
        index, count = int(gpu[1] or 0), torch.cuda.device_count()
        if index >= count:
            raise ValueError(f"--device is {device}, but PyTorch sees {count} GPUs; try cpu")
        torch.cuda.set_device(index)
        device = f"cuda:{index}"
    elif device != "cpu":
        raise ValueError(f"--device is {device!r}; use auto, cpu, cuda or cuda:N")
    if threads is not None:
        torch.set_num_threads(threads)
    return Machine(torch.device(device), torch.get_num_threads())


def _system_field(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else ""
