"""What an implementation hands over to be checked and timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from quire.compare.case import OPTIONS, Case
from quire.compare.problem import Problem


@dataclass
class Entry:
    """One implementation, with a problem's inputs already in its own layout."""

    call: Callable[..., Any]  # call(query, *cache) starts the work and returns the output.
    query: Any
    cache: tuple[Any, ...]
    # Turns that output into a [tokens, heads, dim] tensor. It is not timed.
    unpack: Callable[[Any], Tensor] = lambda output: output
    workspace_bytes: int | None = None
    # For work that PyTorch does not see: how to wait for it, and what a call allocates.
    wait: Callable[[Any], object] = lambda output: None
    allocated_bytes: int | None = None
    schedule: Callable[[], object] | None = None  # What it runs once a step, for all layers.
    relative_error: float | None = None  # Allowed to one that multiplies in fewer than 16 bits.
    bytes_read: int | None = None  # By a call that reads only a part of its cache.

    def run(self) -> Any:
        output = self.call(self.query, *self.cache)
        self.wait(output)
        return output


Contender = Callable[[Problem], Entry]


class Skip(Exception):
    """An implementation cannot take a case, for the reason given."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def require_gpu(problem: Problem) -> None:
    require(problem.machine.is_gpu, "it needs a GPU")


def require_no_options(case: Case, *, but: tuple[str, ...] = ()) -> None:
    for option in OPTIONS:
        require(option in but or not getattr(case, option), f"it is not compared with {option}")


def require_memory(problem: Problem, size: int) -> None:
    """The host kills a process that runs out, so that case must be seen ahead."""
    require(size < problem.machine.free_bytes(), f"it needs {size / 1e9:.1f} GB of memory")
