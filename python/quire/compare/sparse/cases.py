"""The shapes of the study, and the times that were recorded for them."""

import itertools
import json
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from typing import Literal

PAGE = 64
WINDOW = 128  # DeepSeek V4 attends to so many of the latest keys, beside its selection.
_V4_RATIO = 4  # It selects among one compressed key for so many positions.

Kind = Literal["dsa", "v4", "prefill", "indexer"]
# The cache's format, a key's elements and its bytes. The prefill is DeepSeek V3.2's, over bf16.
_CACHES = {
    "dsa": ("latent656", 576, 656),
    "v4": ("latent584", 512, 584),
    "prefill": (None, 576, 1152),
    "indexer": ("index132", 128, 132),
}


@dataclass(frozen=True)
class SparseCase:
    name: str
    suite: str
    kind: Kind
    heads: int
    batch: int
    queries: int  # Of each sequence.
    k: int
    keys: int  # Of each sequence, that a query chooses from.

    @property
    def labels(self) -> dict[str, str]:
        return {"suite": self.suite}

    @property
    def kv_format(self) -> str | None:
        return _CACHES[self.kind][0]

    @property
    def dim(self) -> int:
        return _CACHES[self.kind][1]

    @property
    def token_bytes(self) -> int:
        return _CACHES[self.kind][2]

    @property
    def tokens(self) -> int:
        return self.batch * self.queries

    @property
    def scale(self) -> float:
        return self.dim**-0.5

    def flops(self) -> int:
        if self.kind == "indexer":
            pairs = self.tokens * (2 * self.keys - self.queries + 1) // 2
            return 2 * self.heads * pairs * self.dim
        pairs = self.tokens * (self.k + (WINDOW if self.kind == "v4" else 0))
        return 2 * self.heads * pairs * (self.dim + 512)

    def cache_bytes_read(self) -> int:
        """Counts each key once: for a selection, as many as random lists name on average."""
        share = 1 if self.kind == "indexer" else 1 - (1 - self.k / self.keys) ** self.queries
        keys = round(self.keys * share) + (WINDOW if self.kind == "v4" else 0)
        return self.batch * keys * self.token_bytes

    def reduced(self) -> "SparseCase":
        name, batch, queries = f"{self.name}-reduced", min(self.batch, 2), min(self.queries, 8)
        return replace(self, name=name, batch=batch, queries=queries, k=128, keys=256)


def _decodes(suite: str, fewer: int, more: int) -> list[SparseCase]:
    """With the heads that a rank has of a model of 64, and of one of 128."""
    cases = []
    for heads, batch, queries in itertools.product((fewer, more), (1, 16, 64, 128), (1, 2)):
        name = f"dsa-h{heads}-b{batch}-q{queries}-top2048-k32768"
        cases.append(SparseCase(name, suite, "dsa", heads, batch, queries, 2048, 32768))
    for heads, k in ((fewer, 512), (more, 1024)):
        for batch, queries in ((1, 1), (16, 1), (64, 1), (128, 2)):
            name = f"v4-h{heads}-b{batch}-q{queries}-top{k}-k32768"
            cases.append(
                SparseCase(name, suite, "v4", heads, batch, queries, k, 32768 // _V4_RATIO)
            )
    return cases


def all_cases() -> list[SparseCase]:
    cases = _decodes("sparse-decode", 64, 128) + _decodes("sparse-few-heads", 8, 16)
    for heads, keys in itertools.product((64, 128), (8192, 32768)):
        name = f"dsa-prefill-h{heads}-q4096-top2048-k{keys}"
        cases.append(SparseCase(name, "sparse-prefill", "prefill", heads, 1, 4096, 2048, keys))
    steps = list(itertools.product((64, 32), (1, 16, 64, 128), (1, 2), (32768,)))
    for heads, batch, queries, keys in (*steps, (64, 1, 1, 131072), (64, 16, 1, 131072)):
        name = f"indexer-h{heads}-b{batch}-q{queries}-k{keys}"
        cases.append(
            SparseCase(name, "indexer-decode", "indexer", heads, batch, queries, 2048, keys)
        )
    for heads, keys in itertools.product((64, 32), (8192, 32768)):
        name = f"indexer-prefill-h{heads}-q4096-k{keys}"
        cases.append(SparseCase(name, "indexer-prefill", "indexer", heads, 1, 4096, 2048, keys))
    return cases


@cache
def recorded_times() -> dict[str, dict[str, float]]:
    """Microseconds on an H100, by case and peer."""
    text = (resources.files("quire") / "_peers" / "sparse_h100.json").read_text(encoding="utf-8")
    return {case["name"]: case["us"] for case in json.loads(text)["cases"]}
