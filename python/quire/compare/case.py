"""The shape of one attention call, and the built-in suites of them."""

import json
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any, NamedTuple

ELEMENT_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "fp8_e4m3": 1}
OPTIONS = ("kv_dtype", "window", "soft_cap", "sinks", "append", "batch_invariant")

_QUICK_KEYS = 256
_QUICK_QUERIES = 32


class Level(NamedTuple):
    """A run of tokens that sequence s shares with its group, s % groups."""

    tokens: int
    groups: int = 1
    but: int = 0  # So many of the last sequences share nothing from this level on.


class Run(NamedTuple):
    """Consecutive tokens of a sequence. Runs are equal where sequences share them."""

    owner: int  # The first sequence that has them.
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Case:
    """Has the fields of a `quire bench` workload, with one length for each sequence."""

    name: str
    labels: dict[str, Any] = field(default_factory=dict)  # Repeated in the case's result.
    layout: str = "paged"
    heads_q: int
    heads_kv: int
    dim_qk: int
    dim_v: int
    dtype: str = "bf16"
    causal: bool = True
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page: int = 16
    table: str = "table"
    prefix_levels: tuple[Level, ...] = ()
    kv_dtype: str | None = None
    window: tuple[int, int] | None = None
    soft_cap: float = 0
    sinks: bool = False
    append: bool = False
    batch_invariant: bool = False
    one_call: bool = False  # Nothing is planned or scheduled ahead of the call.
    projected_dim: int = 0  # If not 0, each head's output is then projected to this many values.

    @property
    def latent(self) -> bool:
        return self.layout == "latent"

    @property
    def uniform(self) -> bool:
        return len(set(self.q_lens)) == 1 and len(set(self.kv_lens)) == 1

    @property
    def scale(self) -> float:
        return self.dim_qk**-0.5

    def visible_keys(self, sequence: int, query: int) -> range:
        length = self.kv_lens[sequence]
        position = query + length - self.q_lens[sequence]
        left, right = self.window or (-1, -1)
        right = 0 if self.causal else right
        first = 0 if left < 0 else max(position - left, 0)
        return range(first, length if right < 0 else min(position + right + 1, length))

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values."""
        dims = self.dim_qk + (0 if self.latent else self.dim_v)
        return self.heads_kv * dims * ELEMENT_BYTES[self.kv_dtype or self.dtype]

    def runs(self, sequence: int) -> list[Run]:
        """The whole pages that it shares at each level, and then its own tokens."""
        runs, start = [], 0
        for tokens, groups, but in self.prefix_levels:
            if sequence >= len(self.kv_lens) - but:
                break
            runs.append(Run(sequence % groups, start, start + tokens // self.page * self.page))
            start = runs[-1].end
        return [*runs, Run(sequence, start, self.kv_lens[sequence])]

    def distinct_runs(self) -> list[Run]:
        return list(dict.fromkeys(run for s in range(len(self.kv_lens)) for run in self.runs(s)))

    def cache_bytes_read(self) -> int:
        """Counts a shared prefix once, and nothing that lies behind the window."""
        read: dict[Run, int] = {}
        for sequence in range(len(self.kv_lens)):
            first = self.visible_keys(sequence, 0).start
            for run in self.runs(sequence):
                read[run] = max(read.get(run, 0), run.end - max(run.start, first))
        return sum(read.values()) * self.token_bytes

    def flops(self) -> int:
        pairs = sum(
            len(self.visible_keys(sequence, query))
            for sequence, count in enumerate(self.q_lens)
            for query in range(count)
        )
        projection = sum(self.q_lens) * self.dim_v * self.projected_dim
        return 2 * self.heads_q * (pairs * (self.dim_qk + self.dim_v) + projection)

    def reduced(self) -> "Case":
        """A small case of the same kind. The last sequence stays, so a mixed batch remains one."""
        kept = sorted({0, len(self.q_lens) - 1})
        kv_lens = tuple(min(self.kv_lens[s], _QUICK_KEYS) for s in kept)
        q_lens = tuple(
            min(
                self.q_lens[s], _QUICK_KEYS if self.q_lens[s] == self.kv_lens[s] else _QUICK_QUERIES
            )
            for s in kept
        )
        return replace(
            self,
            name=f"{self.name}-reduced",
            q_lens=q_lens,
            kv_lens=kv_lens,
            prefix_levels=tuple(
                level._replace(
                    tokens=min(level.tokens, _QUICK_KEYS // 2 // len(self.prefix_levels))
                )
                for level in self.prefix_levels
            ),
            window=self.window and (min(self.window[0], _QUICK_KEYS // 2), self.window[1]),
        )


def built_in_cases() -> list[Case]:
    return _read_file("scored.json") + _read_file("extra.json")


def step_cases() -> list[Case]:
    return _read_file("steps.json")


def suite(name: str) -> list[Case]:
    """As for `quire bench`, `scored` stands for every suite that has recorded peers."""
    if name == "scored":
        return _read_file("scored.json")
    return [case for case in built_in_cases() if case.labels["suite"] == name]


def _read_file(name: str) -> list[Case]:
    text = (resources.files("quire") / "_workloads" / name).read_text(encoding="utf-8")
    return [_read_case(workload) for workload in json.loads(text)]


def _read_case(fields: dict[str, Any]) -> Case:
    batch = fields.pop("batch")
    for key in ("q_len", "kv_len"):
        lengths = fields.pop(key)
        fields[f"{key}s"] = tuple(lengths) if isinstance(lengths, list) else (lengths,) * batch
    if "window" in fields:
        fields["window"] = tuple(fields["window"])
    levels = [Level(**level) for level in fields.pop("prefix_levels", ())]
    prefix = fields.pop("shared_prefix", 0)
    fields["prefix_levels"] = (Level(prefix),) if prefix else tuple(levels)
    fields.pop("baseline", None)
    return Case(labels={"suite": fields.pop("suite")}, **fields)
