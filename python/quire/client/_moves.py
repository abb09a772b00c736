"""A sequence on its way out of a server or into one, with a few pieces in flight at a time."""

import collections
import weakref
from collections.abc import Iterable, Iterator

from quire.client._pipeline import DEPTH
from quire.client._stream import Stream, Ticket, checked

_PIECE_BYTES = 512 << 10


class Export(Iterator[bytes]):
    """The bytes of a sequence, a piece at a time. Session.export_sequence makes one.

    The server holds the pages until the last piece is read, or this is closed or dropped.

    Attributes:
        total_bytes: Of all the pieces.
    """

    def __init__(self, session: object, stream: Stream, sequence: int) -> None:
        self._session = session  # Which would end if it were dropped.
        self._stream = stream
        self._name = {"number": next(stream.numbers)}
        undo = {"abort_export": self._name}
        size = stream.call(undo, begin_export=self._name | {"sequence": sequence}).export_size
        self._abort = weakref.finalize(self, stream.post, **undo)
        self.total_bytes: int = size.total_bytes
        self._unasked = -(-size.total_bytes // size.piece_bytes)
        self._tickets: collections.deque[Ticket] = collections.deque()
        self._closed = False

    def __next__(self) -> bytes:
        if self._closed:
            raise ValueError("the export is closed; export the sequence again")
        while self._unasked and len(self._tickets) < DEPTH:
            self._tickets.append(self._stream.send(read_export=self._name))
            self._unasked -= 1
        if not self._unasked:
            self._abort.detach()  # The last piece ends the export.
        if not self._tickets:
            raise StopIteration
        piece: bytes = checked(self._tickets[0].result()).piece
        self._tickets.popleft()
        return piece

    def close(self) -> None:
        """Gives up the rest."""
        self._closed = True
        self._tickets.clear()
        self._abort()

    def __enter__(self) -> "Export":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def import_chunks(
    stream: Stream, chunks: Iterable[memoryview], max_bytes: int | None, max_message_bytes: int
) -> tuple[int, int]:
    """The new sequence and its length. A failure leaves nothing in the server."""
    name, sequence = {"number": next(stream.numbers)}, {"sequence": next(stream.numbers)}
    undo = {"abort_import": name}
    stream.call(undo, begin_import=name | {"max_bytes": max_bytes})
    try:
        tickets: collections.deque[Ticket] = collections.deque()
        for piece in _pieces(chunks, min(_PIECE_BYTES, max_message_bytes // 2)):
            if len(tickets) == DEPTH:
                checked(tickets.popleft().result())
            tickets.append(stream.send(write_import=name | {"data": piece}))
        for ticket in tickets:
            checked(ticket.result())
    except BaseException:
        stream.post(**undo)
        raise
    response = stream.call({"free": sequence}, finish_import=name | sequence)
    return sequence["sequence"], response.length


def _pieces(chunks: Iterable[memoryview], size: int) -> Iterator[bytes]:
    for view in chunks:
        for start in range(0, len(view), size):
            yield bytes(view[start : start + size])
