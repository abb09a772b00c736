"""What passes between an engine's process and the study that started it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    seeded: bool  # The model is a config without weights.
    backend: str  # One of vLLM's names, or "auto" for its own choice.
    setup: str
    longest: int
    quick: bool
    cache_bytes: int | None
    overrides: dict[str, Any]  # Arguments of vllm.LLM.


class EngineError(Exception):
    """The engine failed, for the reason given, and takes no further call."""


class Unavailable(EngineError):
    """vLLM cannot run this setup on this machine, with any backend."""
