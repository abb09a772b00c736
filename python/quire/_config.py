"""The plain records that describe a model, a graph and a backend."""

import sys
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from quire import _native
from quire._arrays import dtype_name
from quire._sparse import KvFormat, format_value_dim


class Backend(NamedTuple):
    """Which implementation runs a call.

    Attributes:
        name: "cuda", "cpu", "reference" (float64, slow), or "auto" for that of the arrays' device.
        threads: CPU threads. 0 is torch.get_num_threads() for torch tensors, and for a Plan or a
            PagedKvCache made after importing torch; otherwise it is one for each core.
        kv_splits: Parts to cut each sequence's keys into; 0 lets the backend choose.
    """

    name: str = "auto"
    threads: int = 0
    kv_splits: int = 0


AUTO = Backend()


def with_torch_threads(backend: Backend) -> Backend:
    """Lets torch.set_num_threads and OMP_NUM_THREADS govern Quire like the rest of a model."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(backend, Backend) or backend.threads != 0:
        return backend
    return Backend(backend.name, torch.get_num_threads(), backend.kv_splits)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A group of layers that share a shape and a mask.

    Attributes:
        query_heads: Query head h reads KV head h // (query_heads // kv_heads).
        kv_heads: 1 for absorbed MLA.
        key_dim: Values in a query or key head.
        dtype: Of queries, outputs and new keys and values: float16, bfloat16 or float32, as a name
            or a framework's dtype. It is stored as the name.
        causal: Whether a query sees only the keys up to its own position.
        value_dim: Default: key_dim.
        kv_dtype: Of the cache, which may also be float8_e4m3fn. Default: dtype.
        latent: Absorbed MLA, where a token's value is the first value_dim elements of its key.
        page_size: Tokens in a page.
        table_form: "table" for a two-dimensional page_table, "csr" for a one-dimensional one with
            kv_offsets, or "ragged" for unpaged keys and values with kv_offsets.
        window: The query at position p sees keys p - left to p + right; -1 is unbounded.
        batch_invariant: A token's output has the same bits in any batch and any chunk.
        kv_format: A packed cache: "latent656", "latent584" or, for top_keys, "index132". It implies
            `latent`, and gives the defaults of value_dim and kv_dtype.
        max_entries: If not 0, every attend has a Selection with lists of this length. With
            "index132" it is the k of top_keys.
        span: That of each Selection.
        slots: That of each Selection.
        max_extra_entries: If not 0, every attend has ExtraKeys with lists of this length.
    """

    query_heads: int
    kv_heads: int
    key_dim: int
    dtype: Any
    causal: bool
    value_dim: int = 0
    kv_dtype: Any = None
    latent: bool = False
    page_size: int = 16
    table_form: Literal["table", "csr", "ragged"] = "table"
    window: tuple[int, int] = (-1, -1)
    batch_invariant: bool = False
    kv_format: KvFormat | None = None
    max_entries: int = 0
    span: int = 1
    slots: bool = False
    max_extra_entries: int = 0

    def __post_init__(self) -> None:
        stored, value_dim = self.dtype, self.key_dim
        if self.kv_format is not None:
            stored, value_dim = "float8_e4m3fn", format_value_dim(self.kv_format)
            object.__setattr__(self, "latent", True)
        kv_dtype = stored if self.kv_dtype is None else self.kv_dtype
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "kv_dtype", dtype_name(kv_dtype))
        object.__setattr__(self, "value_dim", self.value_dim or value_dim)
        object.__setattr__(self, "window", window_pair(self.window))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest batch that a plan must take.

    Attributes:
        max_sequences: Sequences in a batch, padding included.
        max_tokens: Query tokens of all sequences together.
        max_query_len: Query tokens of one sequence. 1 selects the kernels for pure decode.
        max_kv_len: Keys of one sequence. It only sizes the workspace: a generous value costs no
            time, and a longer sequence is computed in full.
    """

    max_sequences: int
    max_tokens: int
    max_query_len: int
    max_kv_len: int


class Shard(NamedTuple):
    """Decode context parallelism: the keys that this rank holds, packed in order.

    They are the positions p with (p // interleave) % world_size == rank.
    """

    rank: int = 0
    world_size: int = 1
    interleave: int = 1


def window_pair(window: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}, but must be (left, right), with -1 for unbounded")
    return window[0], window[1]


def shard_numbers(shard: Shard | None) -> dict[str, int]:
    if shard is None:
        return {}
    rank, world_size, interleave = shard
    return {"shard_rank": rank, "shard_world_size": world_size, "shard_interleave": interleave}


def why_unsupported(config: Config, backend: str) -> str | None:
    """Why the backend of that name ("cuda" or "cpu") refuses `config`, or None if it does not.

    No device is touched, so an engine can ask before it starts its workers.
    """
    return _native.why_unsupported(backend, config)
