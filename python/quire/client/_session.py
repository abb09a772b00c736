"""Sessions and their steps, which work like quire.PagedKvCache and its own."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from quire._arrays import Array, int32_list, refuse_tracing
from quire._step import BaseStep, Content, ExportSource, chunks_of, content_runs, tree_mask_rows
from quire.client._connection import Connection, Message
from quire.client._moves import Export, import_chunks
from quire.client._pipeline import Memory, Pending, Pipeline
from quire.client._regions import CudaMemory, SharedMemory
from quire.client._stream import Stream, checked
from quire.client._tensors import dtype_of, floats, require, results_of, scores


def shapes_of(model: Message) -> dict[int, Message]:
    """The AttentionShape of each layer that attends."""
    shapes = {layer: group.shape for group in model.groups for layer in group.layers}
    return shapes | {layer: shapes[source] for layer, source in model.borrowed_keys.items()}


class Session:
    """Sequences in the server's cache, which end with the session. Client.session makes one.

    It is thread-safe, and a call that fails changes nothing. After Ctrl-C it goes on, without
    whatever the interrupted call was making. As a context manager it closes itself.
    """

    def __init__(self, connection: Connection, transport: str) -> None:
        memory = _memory_for(transport, connection.info)
        self._info = connection.info
        self._shapes = shapes_of(self._info.model)
        self._stream = Stream(connection)
        self._pipeline = Pipeline(self._stream, memory, self._info.limits.max_session_regions)
        weakref.finalize(self, self._stream.end)  # So that the server frees its pages.

    def configure_layer(
        self,
        layer: int,
        *,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        k_scale: Array | None = None,
        v_scale: Array | None = None,
    ) -> None:
        """Replaces a layer's parameters, while the session has no sequences.

        `scale` and `soft_cap` default to the model's. A model with sinks needs them. The scales of
        an FP8 cache are one number, or one for each KV head.
        """
        parameters = {"layer": layer, "scores": scores(scale, soft_cap, sinks, alibi_slopes)}
        parameters |= {"key_scales": floats(k_scale), "value_scales": floats(v_scale)}
        self._stream.call(configure_layer=parameters)

    def admit(
        self, prompt: Sequence[int] = (), *, salt: str = "", content: Content = ()
    ) -> tuple[int, int]:
        """Starts a sequence that holds the longest cached prefix of `prompt`.

        `content` has a (position, length, digest) for each image or sound. No page is shared from
        the first placeholder id that it does not cover.

        Returns:
            (sequence, cached_tokens). Steps append prompt[cached_tokens:], whole or in chunks.
        """
        name = {"sequence": next(self._stream.numbers)}
        response = self._stream.call({"free": name}, admit=name | _prompt(prompt, salt, content))
        return name["sequence"], response.admitted.cached_tokens

    def lookup(self, prompt: Sequence[int], *, salt: str = "", content: Content = ()) -> int:
        """How many tokens `admit` would find now. It holds and refreshes nothing."""
        return int(self._stream.call(lookup=_prompt(prompt, salt, content)).length)

    def drop_prefixes(self) -> None:
        """For when weights change: nothing that this tenant has computed is found again."""
        self._stream.call(drop_prefixes={})

    def begin_step(
        self,
        tokens: Mapping[int, Sequence[int]],
        *,
        tree_masks: Mapping[int, Sequence[int]] | None = None,
        spans: Mapping[int, Sequence[tuple[int, int]]] | None = None,
        wait: bool = True,
    ) -> "Step":
        """Reserves pages for the new token ids of each sequence, for all of them or for none.

        Args:
            tokens: By sequence.
            tree_masks: For a sequence whose tokens are a tree of drafts, a word for each, with the
                bits of its ancestors and its own.
            spans: By sequence, the (position, length) of each image that ends in this step, for a
                model such as Gemma 4 whose image tokens see each other.
            wait: If false, this saves a round trip, and the step's first result raises its error.

        Raises:
            MemoryError: There is no room now. Free a sequence and call again.
        """
        masks = tree_mask_rows(tokens, tree_masks)
        entries = [
            {"sequence": name, "tokens": int32_list(f"tokens[{name}]", ids), "tree_mask": mask}
            for (name, ids), mask in zip(tokens.items(), masks, strict=True)
        ]
        by_sequence = dict(zip(tokens, entries, strict=True))
        for name, pairs in (spans or {}).items():
            if name not in tokens:
                raise ValueError(
                    f"spans[{name}] is of no sequence in this step; give it tokens too"
                )
            checked = [int32_list(f"spans[{name}]", pair) for pair in pairs]
            if any(len(pair) != 2 for pair in checked):
                raise TypeError(f"spans[{name}] must hold a (position, length) for each image")
            by_sequence[name]["spans"] = [{"position": p, "length": n} for p, n in checked]
        return Step(self, entries, wait)

    def fork(self, sequence: int) -> int:
        """A second sequence with the same tokens, whose pages are copied only on write."""
        child = next(self._stream.numbers)
        self._stream.call({"free": {"sequence": child}}, fork={"parent": sequence, "child": child})
        return child

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._stream.call(truncate={"sequence": sequence, "length": length})

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its full pages can be found as a prefix until they are evicted."""
        self._stream.call(free={"sequence": sequence})

    def length(self, sequence: int) -> int:
        """Committed tokens: those of an open step do not count."""
        return int(self._stream.call(get_length={"sequence": sequence}).length)

    def export_sequence(self, sequence: int) -> Export:
        """The sequence as it is now, as an iterator of bytes. A session has one open at a time."""
        return Export(self, self._stream, sequence)

    def import_sequence(
        self, source: ExportSource, *, max_bytes: int | None = None
    ) -> tuple[int, int]:
        """Starts a sequence from an export of the same model, at any page size.

        Returns:
            (sequence, length).

        Raises:
            ValueError: It is cut short, corrupted, of another model or a later version, or larger
                than `max_bytes` or the server's limit.
        """
        limit = self._info.limits.max_message_bytes
        return import_chunks(self._stream, chunks_of(source), max_bytes, limit)

    def close(self) -> None:
        """Ends the session, and returns once the server has freed what it held."""
        self._stream.end()
        self._stream.join()
        self._pipeline.clear()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is KeyboardInterrupt:
            self._stream.cancel()  # A long kernel may be running, which nobody wants now.
        self.close()


class Step(BaseStep):
    """New tokens on their way through the model's layers. Session.begin_step makes one.

    As a context manager it commits at the end of the block, or aborts on an exception. It also
    aborts if it is dropped.
    """

    def __init__(self, session: Session, entries: list[dict[str, Any]], wait: bool) -> None:
        self._session = session
        self._stream = stream = session._stream
        self._name = {"step": next(stream.numbers)}
        self._tokens = sum(len(entry["tokens"]) for entry in entries)
        self._last: Pending | None = None
        self._abandon = weakref.finalize(self, stream.post, abort=self._name)
        try:
            self._begun = stream.send(begin_step=self._name | {"entries": entries})
            response = self._begun.result() if wait else None
        except BaseException:
            self._abandon()
            raise
        if response is not None and response.code:
            self._abandon.detach()
            checked(response)

    def attend(
        self,
        layer: int,
        q: Array,
        new_k: Array | None = None,
        new_v: Array | None = None,
        *,
        return_lse: bool = False,
    ) -> Array:
        """Stores new_k and new_v in `layer` and attends.

        Arrays are [tokens, heads, dim] in the model's dtype, in the order given to begin_step. A
        latent layer takes no new_v, and one that borrows another's keys takes only q.
        Returns the output, or (output, lse) with `return_lse`.
        """
        return self.submit(layer, q, new_k, new_v, return_lse=return_lse).result()

    def submit(
        self,
        layer: int,
        q: Array,
        new_k: Array | None = None,
        new_v: Array | None = None,
        *,
        return_lse: bool = False,
    ) -> Pending:
        """`attend` without waiting, so that other work, such as another step's, goes on meanwhile.

        The arrays have been copied when it returns. With 8 calls in flight it waits for the oldest.
        """
        refuse_tracing("Step.attend")
        shapes = self._session._shapes
        if layer not in shapes:
            raise ValueError(f"layer is {layer}, but the layers that attend are {sorted(shapes)}")
        shape, tokens = shapes[layer], self._tokens
        dtype = dtype_of(shape.data_type)
        stores = layer not in self._session._info.model.borrowed_keys
        inputs = {"query": require("q", q, (tokens, shape.query_heads, shape.key_dim), dtype)}
        if new_k is not None or stores:
            inputs["key"] = require("new_k", new_k, (tokens, shape.kv_heads, shape.key_dim), dtype)
        if new_v is not None or (stores and not shape.latent):
            value_shape = (tokens, shape.kv_heads, shape.value_dim)
            inputs["value"] = require("new_v", new_v, value_shape, dtype)
        request = self._name | {"layer": layer, "return_lse": return_lse}
        results = results_of(q, shape.value_dim, return_lse)
        self._last = self._session._pipeline.submit(request, inputs, results, self._begun)
        return self._last

    def _commit(self, keep_counts: list[int]) -> None:
        self._end(commit=self._name | {"keep_counts": keep_counts})

    def _commit_paths(self, paths: list[list[int]]) -> None:
        if not paths:  # The server would take that for a commit of every token.
            raise ValueError("paths is empty; give one for each sequence of the step")
        self._end(commit=self._name | {"paths": [{"indices": path} for path in paths]})

    def _abort(self) -> None:
        if not (self._last or self._begun).done():
            self._abandon()  # As after Ctrl-C: its turn comes after a kernel that may be long.
        elif not self._begun.result().code:
            self._end(abort=self._name)

    def _end(self, **operation: Mapping[str, Any]) -> None:
        response = self._stream.send(**operation).result()
        checked(self._begun.result())
        checked(response)
        self._abandon.detach()


def _prompt(prompt: Sequence[int], salt: str, content: Content) -> dict[str, Any]:
    runs = [
        {"position": position, "length": length, "digest": digest}
        for position, length, digest in content_runs(content)
    ]
    return {"tokens": int32_list("prompt", prompt), "salt": salt.encode(), "content": runs}


def _memory_for(transport: str, info: Message) -> type[Memory] | None:
    kinds: dict[str, tuple[type[Memory] | None, bool]] = {
        "inline": (None, True),
        "shm": (SharedMemory, info.shared_memory),
        "cuda-ipc": (CudaMemory, info.cuda_ipc),
    }
    if transport not in kinds:
        raise ValueError(f"transport is {transport!r}, but must be one of {', '.join(kinds)}")
    kind, allowed = kinds[transport]
    if not allowed:
        raise ValueError(f"transport is {transport!r}; start the server with --allow-{transport}")
    return kind
