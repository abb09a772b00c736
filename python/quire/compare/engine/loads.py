"""The requests that each engine serves. They depend on seeds alone, so all get the same."""

import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

_TRACE_BLOCK = 512  # Tokens that one of Mooncake's hash_ids stands for.
_LONGEST_TRACE_LINE = 1 << 20
_LONGEST_REQUEST = 1 << 24
_WARM_UP_TOKENS = 1 << 16


class Request(NamedTuple):
    parts: tuple[tuple[str, int], ...]  # Runs of the prompt, as a name and a length.
    new_tokens: int
    samples: int = 1

    @property
    def prompt_length(self) -> int:
        return sum(length for _, length in self.parts)

    def prompt(self, vocabulary: int) -> list[int]:
        """Runs of the same name hold the same tokens."""
        ids = range(3, vocabulary)
        return [
            t for name, length in self.parts for t in random.Random(name).choices(ids, k=length)
        ]


@dataclass(frozen=True)
class Load:
    name: str
    requests: Sequence[Request]
    setup: str = "plain"  # Loads of one setup share an engine: also fp8, speculation or invariant.
    at_once: int | None = None  # Requests in flight. By default all.
    primed: bool = False  # The prompts are cached beforehand, and only new tokens count.

    @property
    def longest(self) -> int:
        return max(request.prompt_length + request.new_tokens for request in self.requests)

    @property
    def counted_tokens(self) -> int:
        return sum(
            request.new_tokens * request.samples + (0 if self.primed else request.prompt_length)
            for request in self.requests
        )

    @property
    def cache_tokens(self) -> int:
        """What the cache must hold if the load is to measure what it is named for."""
        if not self.primed:
            return self.longest
        shared = dict(part for request in self.requests for part in request.parts)
        return sum(shared.values()) + self.counted_tokens

    @property
    def warm_up(self) -> Sequence[Request]:
        """Those that start together, or as many as make a few full steps."""
        if self.primed:
            return self.requests
        first = self.requests[: self.at_once]
        totals = itertools.accumulate(request.prompt_length for request in first)
        return first[: max(1, sum(total <= _WARM_UP_TOKENS for total in totals))]

    def reduced(self) -> "Load":
        def small(request: Request) -> Request:
            parts = tuple((name, min(-(-length // 64), 64)) for name, length in request.parts)
            return Request(parts, min(request.new_tokens, 6), min(request.samples, 2))

        requests = [small(request) for request in self.requests[:4]]
        return replace(self, requests=requests, at_once=self.at_once and 2)


def _decode(name: str, count: int, own: int, shared: int = 0, setup: str = "plain") -> Load:
    new_tokens = 512 if setup == "speculation" else 128  # Either takes 128 steps.
    requests = [Request((("shared", shared), (f"own {i}", own)), new_tokens) for i in range(count)]
    return Load(name, requests, setup, primed=True)


def _prompts(name: str, count: int, length: int, setup: str = "plain") -> Load:
    return Load(name, [Request(((f"own {i}", length),), 1) for i in range(count)], setup, at_once=1)


def built_in_loads() -> list[Load]:
    draw = random.Random(0)
    mixed = [
        Request(((f"own {i}", round(2 ** draw.uniform(7, 13))),), draw.randint(16, 160))
        for i in range(96)
    ]
    documents = [
        Request((("system", 1024), (f"document {i % 8}", 7168), (f"own {i}", 128)), 128)
        for i in range(64)
    ]
    return [
        _decode("decode-b1-k4096", 1, 4096),
        _decode("decode-b64-k2048", 64, 2048),
        _decode("decode-b256-k256", 256, 256),
        _prompts("prompt-8k", 3, 8192),
        _prompts("prompt-32k", 1, 32768),
        Load("mixed", mixed, at_once=32),
        Load("documents", documents, primed=True),
        Load("samples", [Request((("shared", 8192),), 128, samples=16)], primed=True),
        _decode("speculation-b64-shared-8k", 64, 128, 8192, "speculation"),
        _decode("fp8-decode-b64-k2048", 64, 2048, setup="fp8"),
        _prompts("fp8-prompt-32k", 1, 32768, "fp8"),
        _decode("invariant-b1-k32768", 1, 32768, setup="invariant"),
    ]


def read_trace(path: Path, limit: int) -> Load:
    """The first requests of a trace in Mooncake's format, 32 at a time."""
    requests: list[Request] = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_TRACE_LINE), ""), 1):
                if line.strip():
                    requests.append(_read_request(line, f"--trace {path}, line {number},"))
                if len(requests) == limit:
                    break
    except OSError as error:
        raise ValueError(f"--trace {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"--trace {path} is not UTF-8 text; save it as that") from None
    if not requests:
        raise ValueError(f"--trace {path} has no requests")
    return Load("trace", requests, at_once=32)


def _read_request(line: str, where: str) -> Request:
    try:
        fields = json.loads(line)
        left, new_tokens = fields["input_length"], fields["output_length"]
        names = [f"block {name}" for name in fields.get("hash_ids", ())]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"{where} is not a JSON object with input_length, output_length and maybe hash_ids"
        ) from None
    for key, value in ("input_length", left), ("output_length", new_tokens):
        if type(value) is not int or not 1 <= value <= _LONGEST_REQUEST:
            raise ValueError(
                f"{where} has {key} {value!r}; write a whole number from 1 to {_LONGEST_REQUEST}, "
                "without quotes or a point"
            )
    parts = []
    for name in names[: -(-left // _TRACE_BLOCK)]:
        parts.append((name, min(left, _TRACE_BLOCK)))
        left -= parts[-1][1]
    return Request((*parts, (where, left)), new_tokens)
