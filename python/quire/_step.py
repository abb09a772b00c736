"""What a cache in this process and a session on a server share: steps, and their arguments."""

import abc
import contextlib
import io
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO, TypeAlias, TypeVar

from quire._arrays import int32_list

# Each item is (position, length, digest), and stands for a run of placeholder tokens.
Content: TypeAlias = Iterable[tuple[int, int, bytes | str]]
ExportSource: TypeAlias = bytes | bytearray | memoryview | BinaryIO | Iterable[bytes]

CHUNK_BYTES = 1 << 20

_Step = TypeVar("_Step", bound="BaseStep")


class BaseStep(abc.ABC):
    _open = True

    def commit(
        self, keep_counts: Sequence[int] = (), *, paths: Sequence[Sequence[int]] | None = None
    ) -> None:
        """Ends a step whose layers have all been written.

        Sequence i keeps the first keep_counts[i] of its new tokens, or all of them by default.
        After a tree it keeps those whose indices are paths[i]: a root, then a child of each.
        """
        counts = int32_list("keep_counts", keep_counts)
        if paths is None:
            self._commit(counts)
        elif counts:
            raise ValueError("both keep_counts and paths are given; give one")
        else:
            self._commit_paths([int32_list(f"paths[{i}]", path) for i, path in enumerate(paths)])
        self._open = False

    def abort(self) -> None:
        """Ends the step and leaves its sequences as they were before it."""
        self._abort()
        self._open = False

    def __enter__(self: _Step) -> _Step:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if self._open and kind is None:
                self.commit()
        finally:
            # The step may have timed out or died with its session, and that error is on its way.
            with contextlib.suppress(LookupError, ConnectionError):
                if self._open:
                    self.abort()

    @abc.abstractmethod
    def _commit(self, keep_counts: list[int]) -> None: ...

    @abc.abstractmethod
    def _commit_paths(self, paths: list[list[int]]) -> None: ...

    @abc.abstractmethod
    def _abort(self) -> None: ...


def content_runs(content: Content) -> list[tuple[int, int, bytes]]:
    """The argument `content`, with every digest as bytes."""
    runs = []
    for index, item in enumerate(content):
        match item:
            case (position, length, bytes() | str() as digest):
                position, length = int32_list(f"content[{index}][:2]", (position, length))
                runs.append(
                    (position, length, digest.encode() if isinstance(digest, str) else digest)
                )
            case _:
                raise TypeError(
                    f"content[{index}] must be (position, length, digest), with a digest of bytes "
                    "or text"
                )
    return runs


def tree_mask_rows(
    tokens: Mapping[int, Sequence[int]], tree_masks: Mapping[int, Sequence[int]] | None
) -> list[list[int]]:
    """The unsigned words of each sequence of `tokens`; none for one without a tree."""
    rows: dict[int, list[int]] = {sequence: [] for sequence in tokens}
    for sequence, mask in (tree_masks or {}).items():
        name = f"tree_masks[{sequence}]"
        if sequence not in rows:
            raise ValueError(f"{name} is of no sequence in this step; give it tokens too")
        listed = mask.tolist() if hasattr(mask, "tolist") else mask
        try:
            words = [operator.index(word) for word in listed]
        except TypeError as error:
            raise TypeError(f"{name} must be a sequence of integers: {error}") from None
        if len(words) != len(tokens[sequence]):
            raise ValueError(
                f"{name} has {len(words)} words for {len(tokens[sequence])} tokens; give one each"
            )
        # An int64 tensor holds the word of the 64th token as a negative number.
        if not all(word != 0 and -(2**63) <= word < 2**64 for word in words):
            raise ValueError(f"{name} must hold 64-bit words, each with its token's own bit set")
        rows[sequence] = [word % 2**64 for word in words]
    return list(rows.values())


def chunks_of(source: ExportSource) -> Iterator[memoryview]:
    """The bytes of an export, in pieces of at most CHUNK_BYTES."""
    if isinstance(source, str | os.PathLike | io.TextIOBase):
        raise TypeError("source is text or a path; give bytes, or a file opened with mode 'rb'")
    pieces: Iterable[bytes | bytearray | memoryview]
    if isinstance(source, bytes | bytearray | memoryview):
        pieces = [source]
    elif hasattr(source, "read"):
        pieces = iter(partial(source.read, CHUNK_BYTES), b"")
    else:
        pieces = source
    for piece in pieces:
        view = memoryview(piece).cast("B")
        for start in range(0, len(view), CHUNK_BYTES):
            yield view[start : start + CHUNK_BYTES]
