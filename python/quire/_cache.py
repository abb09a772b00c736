"""A paged KV cache with prefix sharing, for callers who have none of their own."""

import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from quire import _native
from quire._arrays import Array, device_index, int32_list, refuse_tracing
from quire._config import AUTO, Backend, Config, with_torch_threads
from quire._fork import ForkLock
from quire._model import Model
from quire._plan import allocate_outputs
from quire._step import (
    CHUNK_BYTES,
    BaseStep,
    Content,
    ExportSource,
    chunks_of,
    content_runs,
    tree_mask_rows,
)


@dataclass(frozen=True)
class CacheStats:
    """Counts over all layer groups.

    total_pages is pages_in_use + cached_pages + free_pages. A cached page is held by nobody, but
    can be found as a prefix until its room is needed. From peak_pages_in_use on they run from the
    cache's creation, except for host_total_pages and host_cached_pages.

    host_tokens are those of cached_tokens that only the host tier made a hit. Pages are saved to
    that tier and loaded from it, and unsaved_pages were evicted before a copy of them had finished.
    """

    total_pages: int
    pages_in_use: int
    cached_pages: int
    free_pages: int
    sequences: int
    open_steps: int
    peak_pages_in_use: int
    admitted_tokens: int
    cached_tokens: int
    evicted_pages: int
    copied_pages: int
    host_total_pages: int = 0
    host_cached_pages: int = 0
    host_tokens: int = 0
    saved_pages: int = 0
    loaded_pages: int = 0
    host_evicted_pages: int = 0
    unsaved_pages: int = 0


@dataclass(frozen=True)
class _Layer:
    """As Layer, but a cache made from shapes knows no scale."""

    config: Config
    scale: float | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    keys_from: int | None = None
    chunk: int | None = None


class PagedKvCache:
    """Owns the pages of a model's keys and values, and the sequences that hold them.

    It is thread-safe, and a call that fails changes nothing. Sequences are integer handles; one
    that has ended raises LookupError. The calls cannot be captured in a graph or compiled.

    Args:
        layers: A Model, or one causal Config for each layer. Layers that attend alike form a
            group, and a windowed group gives up the pages behind its window.
        num_pages: Pages of each group, or one count for each in order of first appearance.
        max_bytes: Memory for the pages, in place of num_pages.
        host_bytes: Pinned memory that keeps the prefixes which the device evicts.
        device: "cpu", "cuda", "cuda:N" or a torch.device.
        max_sequences: Alive at once.
        max_sequence_length: In tokens.
        max_step_tokens: New tokens of one step.
        max_open_steps: Steps begun and not yet ended.
        share_prefixes: Whether admit looks for cached prefixes. By default only with a Model,
            since True says that token ids, apart from placeholder_ids, determine keys and values.
        placeholder_ids: The tokens that stand for images or sounds. By default the Model's.
        backend: The implementation, and its number of CPU threads.
    """

    def __init__(
        self,
        layers: Model | Sequence[Config],
        *,
        num_pages: int | Sequence[int] | None = None,
        max_bytes: int | None = None,
        host_bytes: int = 0,
        device: object = "cpu",
        max_sequences: int = 1024,
        max_sequence_length: int = 131072,
        max_step_tokens: int = 16384,
        max_open_steps: int = 256,
        share_prefixes: bool | None = None,
        placeholder_ids: Sequence[int] | None = None,
        backend: Backend = AUTO,
    ) -> None:
        model = layers if isinstance(layers, Model) else None
        if share_prefixes is None:
            share_prefixes = model is not None
        if placeholder_ids is None:
            placeholder_ids = model.placeholder_ids if model else ()
        limits = {
            "max_sequences": max_sequences,
            "max_sequence_length": max_sequence_length,
            "max_step_tokens": max_step_tokens,
            "max_open_steps": max_open_steps,
        }
        self._layers = _layers_of(layers)
        self.layers = tuple(layer.config if layer else None for layer in self._layers)
        owners = [layer if layer and layer.keys_from is None else None for layer in self._layers]
        groups = list(dict.fromkeys(layer for layer in owners if layer))
        self._busy = ForkLock()  # Unlike a wait inside the library, Ctrl-C ends one for this.
        self._cache = _native.Cache(
            with_torch_threads(backend),
            device_index(device),
            [group.config for group in groups],
            [groups.index(layer) if layer else -1 for layer in owners],
            _page_counts(num_pages, len(groups)),
            0 if max_bytes is None else _positive("max_bytes", max_bytes, bits=63),
            0 if host_bytes == 0 else _positive("host_bytes", host_bytes, bits=63),
            share_prefixes=share_prefixes,
            placeholder_ids=int32_list("placeholder_ids", placeholder_ids),
            chunks=int32_list("chunk", [group.chunk or 0 for group in groups]),
            **{name: _positive(name, limit) for name, limit in limits.items()},
        )

    def admit(
        self, prompt: Sequence[int] = (), *, salt: str = "", content: Content = ()
    ) -> tuple[int, int]:
        """Starts a sequence that holds the longest cached prefix of `prompt`.

        Only whole pages are found, never the last token, and only under the same `salt`. Nothing is
        shared from the first placeholder on, unless `content` covers it: (position, length, digest)
        for each image or sound, where the digest is a hash of it.

        Returns:
            (sequence, cached_tokens). Steps append prompt[cached_tokens:], whole or in chunks.

        Raises:
            MemoryError: There is no room now for a sequence, or for its pages from the host tier.
        """
        return self._cache.admit(int32_list("prompt", prompt), salt, content_runs(content))

    def lookup(self, prompt: Sequence[int], *, salt: str = "", content: Content = ()) -> int:
        """How many tokens admit would find now. Holds and refreshes nothing."""
        return self._cache.lookup(int32_list("prompt", prompt), salt, content_runs(content))

    def drop_prefixes(self) -> None:
        """For new weights: nothing computed so far, or by a sequence now alive, is found again."""
        self._cache.drop_prefixes()

    def begin_step(
        self,
        tokens: Mapping[int, Sequence[int]],
        *,
        tree_masks: Mapping[int, Sequence[int]] | None = None,
        stream: int | None = None,
    ) -> "Step":
        """Reserves pages for the new token ids of each sequence, for all of them or for none.

        Steps over different sequences may overlap. `stream` overrides torch's current stream.

        A sequence in `tree_masks` adds a tree of drafts. Each token has a word in which its own bit
        and its ancestors' are set. Beside a tree, no sequence adds more than 64 tokens.

        Raises:
            MemoryError: There is no room now. Free a sequence and call again.
        """
        rows = [int32_list(f"tokens[{sequence}]", ids) for sequence, ids in tokens.items()]
        flat = [token for row in rows for token in row]
        words: list[int] = []
        if tree_masks:
            for row, mask in zip(rows, tree_mask_rows(tokens, tree_masks), strict=True):
                words += mask or [0] * len(row)
        counts = [len(row) for row in rows]
        with self._busy.lock:
            handle = self._cache.begin_step(list(tokens), counts, flat, words, stream)
        return Step(self, handle, len(rows), len(flat))

    def fork(self, sequence: int) -> int:
        """A second sequence with the same tokens, whose pages are copied only on write."""
        return self._cache.fork(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._cache.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its full pages can be found as a prefix until they are evicted."""
        self._cache.free(sequence)

    def length(self, sequence: int) -> int:
        """Committed tokens: those of an open step do not count."""
        return self._cache.length(sequence)

    def export_sequence(self, sequence: int) -> "Export":
        """The sequence as it is now, as chunks of bytes. It may go on, or be freed, meanwhile."""
        return Export(self._cache.start_export(sequence))

    def import_sequence(
        self, source: ExportSource, *, max_bytes: int | None = None
    ) -> tuple[int, int]:
        """Makes a sequence from an export of the same layers and any page size.

        `source` is bytes, a binary file or an iterable of bytes. One larger than `max_bytes` is
        refused before it is read.

        Returns:
            (sequence, length).

        Raises:
            ValueError: The export is cut short, corrupted, of other layers or of a later version.
            MemoryError: There is no room now.
        """
        limit = 0 if max_bytes is None else _positive("max_bytes", max_bytes, bits=63)
        with contextlib.closing(self._cache.start_import(limit)) as importer:
            for chunk in chunks_of(source):
                importer.write(chunk)
            return importer.finish()

    def stats(self) -> CacheStats:
        """The page counts now, and the totals so far."""
        return CacheStats(*self._cache.stats())


class Export:
    """An iterator over the bytes of a sequence. PagedKvCache.export_sequence makes one.

    It holds the sequence's pages until it is exhausted, closed or dropped.

    Attributes:
        total_bytes: Of all its chunks.
    """

    def __init__(self, native: _native.Export) -> None:
        self.total_bytes = native.unread
        self._chunks = _read_chunks(native)  # A generator refuses a second thread.

    def __iter__(self) -> "Export":
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        """Gives up the rest."""
        self._chunks.close()


class Step(BaseStep):
    """New tokens on their way through a model's layers. PagedKvCache.begin_step makes one.

    As a context manager it commits at the end of the block, or aborts on an exception. One that
    is dropped while it is open aborts too.
    """

    def __init__(self, owner: PagedKvCache, handle: int, sequences: int, tokens: int) -> None:
        self._cache = owner._cache
        self._busy = owner._busy
        self._layers = owner._layers
        self._handle = handle
        self._counts = sequences, tokens

    def __del__(self) -> None:
        # After a commit that the device failed, the step has ended all the same.
        with contextlib.suppress(LookupError):
            if self._open:
                self._abort()

    def attend(
        self,
        layer: int,
        q: Array,
        new_k: Array | None = None,
        new_v: Array | None = None,
        *,
        out: Array | None = None,
        out_scale: Array | None = None,
        lse: Array | None = None,
        return_lse: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        k_scale: Array | None = None,
        v_scale: Array | None = None,
        q_rope: Array | None = None,
        new_k_rope: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """Stores new_k and new_v in `layer` and attends.

        Arrays are [tokens, heads, dim], in the order given to begin_step. The other arguments and
        the result are those of Plan.attend. A layer already written in this step may omit new_k.
        With a Model, scale and soft_cap are the layer's by default, and a layer that reads
        another's keys comes after it and takes no new ones.
        """
        refuse_tracing("Step.attend")
        spec = self._layer(layer)
        if spec.keys_from is not None and (new_k is not None or new_v is not None):
            raise ValueError(
                f"layer {layer} reads the keys of layer {spec.keys_from}; pass no new_k or new_v"
            )
        if spec.has_sinks and sinks is None:
            raise ValueError(
                f"layer {layer} has attention sinks in its weights; pass them as sinks"
            )
        out, lse = allocate_outputs(q, spec.config.value_dim, out, out_scale, lse, return_lse)
        arrays = {"q": q, "new_k": new_k, "new_v": new_v, "out": out, "lse": lse}
        arrays |= {"sinks": sinks, "alibi_slopes": alibi_slopes, "k_scale": k_scale}
        arrays |= {"v_scale": v_scale, "q_rope": q_rope, "new_k_rope": new_k_rope}
        arrays["out_scale"] = out_scale
        numbers = {
            "scale": spec.scale if scale is None else scale,
            "soft_cap": spec.soft_cap if soft_cap is None else soft_cap,
        }
        stored_in = layer if spec.keys_from is None else spec.keys_from
        with self._busy.lock:
            self._cache.attend(self._handle, stored_in, *self._counts, arrays, numbers, stream)
        return (out, lse) if return_lse else out

    def _layer(self, layer: int) -> _Layer:
        if not 0 <= layer < len(self._layers):
            raise ValueError(f"layer is {layer}, but the layers are 0 to {len(self._layers) - 1}")
        if (spec := self._layers[layer]) is None:
            raise ValueError(f"layer is {layer}, which has no attention in this model; skip it")
        return spec

    def _commit(self, keep_counts: list[int]) -> None:
        self._cache.commit(self._handle, keep_counts)

    def _commit_paths(self, paths: list[list[int]]) -> None:
        self._cache.commit_paths(self._handle, paths)

    def _abort(self) -> None:
        self._cache.abort(self._handle)


def _read_chunks(native: _native.Export) -> Generator[bytes, None, None]:
    while native.unread > 0:
        yield native.read(CHUNK_BYTES)


def _layers_of(layers: Model | Sequence[Config]) -> list[_Layer | None]:
    if not isinstance(layers, Model):
        if isinstance(layers, Sequence) and layers and all(isinstance(c, Config) for c in layers):
            return [_Layer(config) for config in layers]
        raise TypeError(
            "layers must list a Config for each layer, such as [config] * 32, or be a Model"
        )
    if not any(layers.layers):
        raise ValueError(f"the model {layers.name} has no layer with attention")
    for index, layer in enumerate(layers.layers):
        if layer and layer.keys_from is not None:
            source = layers.layers[layer.keys_from] if 0 <= layer.keys_from < index else None
            if not source or source.keys_from is not None or source.config != layer.config:
                raise ValueError(
                    f"layer {index} has keys_from {layer.keys_from}, which must be an earlier "
                    "layer with the same config that stores its own keys"
                )
    return [_Layer(**vars(layer)) if layer else None for layer in layers.layers]


def _positive(name: str, value: object, bits: int = 31) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    if not 0 < int(value) < 2**bits:
        raise ValueError(f"{name} is {value}, but must be from 1 to {2**bits - 1}")
    return int(value)


def _page_counts(num_pages: int | Sequence[int] | None, groups: int) -> list[int] | None:
    if num_pages is None:
        return None
    counts = num_pages if isinstance(num_pages, Iterable) else [num_pages] * groups
    return [_positive("num_pages", count) for count in counts]
