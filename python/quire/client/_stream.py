"""A Session stream, on which requests go out without waiting for earlier responses."""

import itertools
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, TypeAlias

import grpc

from quire.client._connection import Connection, Message, error_of

Ticket: TypeAlias = Future[Message]
Operation: TypeAlias = Mapping[str, Any]

_ACCEPTED = "quire-session"


def checked(response: Message) -> Message:
    if response.code:
        raise error_of(response.code, response.message)
    return response


class Stream:
    """Thread-safe. A thread of its own reads, so that Ctrl-C can end a wait and nothing else.

    Attributes:
        numbers: Names for requests, sequences, steps and the rest, each used once.
        lent: The regions that the server may be using, by number, kept until the stream ends.
    """

    def __init__(self, connection: Connection) -> None:
        self.numbers = itertools.count(1)
        self.lent: dict[int, object] = {}
        self._connection = connection
        self._outbox: queue.SimpleQueue[list[Message] | None] = queue.SimpleQueue()
        self._tickets: dict[int, Ticket] = {}
        self._closed = False
        self._ending: Message | None = None  # What every request gets once the stream has ended.
        requests = itertools.chain.from_iterable(iter(self._outbox.get, None))
        self._call = connection.open_session(requests)
        self._reader = threading.Thread(target=self._read, name="quire session", daemon=True)
        self._reader.start()
        try:
            if not self._accepted():
                self._reader.join()
                checked(self._ending)
        except BaseException:
            self.cancel()
            raise

    def send(self, **operation: Operation) -> Ticket:
        if self._closed:
            raise RuntimeError("the session is closed; open another")
        request = self._connection.request("Session", id=next(self.numbers), **operation)
        messages, size = [request], self._connection.size_of(request)
        if size > self._connection.info.limits.max_unreserved_bytes:
            messages.insert(0, self._connection.request("Session", reserve={"bytes": size}))
        ticket = self._tickets[request.id] = Future()
        self._outbox.put(messages)
        if self._ending is not None:
            self._answer(request.id, self._ending)
        return ticket

    def post(self, **operation: Operation) -> None:
        """Sends a small request and ignores the response. It takes no lock, for finalisers."""
        self._outbox.put([self._connection.request("Session", **operation)])

    def call(self, undo: Operation | None = None, **operation: Operation) -> Message:
        """The response. If the wait is interrupted, `undo` ends what the request makes."""
        try:
            response = self.send(**operation).result()
        except BaseException:
            if undo is not None:
                self.post(**undo)
            raise
        return checked(response)

    def end(self) -> None:
        """The server answers what has been sent, and then frees what the session holds."""
        self._closed = True
        self._outbox.put(None)

    def cancel(self) -> None:
        """As `end`, but the server abandons what has been sent."""
        self.end()
        self._call.cancel()

    def join(self) -> None:
        self._reader.join()

    def _accepted(self) -> bool:
        return _ACCEPTED in dict(self._call.initial_metadata() or ())

    def _read(self) -> None:
        code, reason = grpc.StatusCode.UNAVAILABLE, "the session has ended"
        try:
            for response in self._call:
                self._answer(response.id, response)
        except grpc.RpcError as error:
            code, reason = error.code(), error.details()
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and self._accepted():
            # A MemoryError would say that the session goes on.
            code, reason = grpc.StatusCode.UNAVAILABLE, f"the server is short of memory: {reason}"
        self._ending = self._connection.response(
            "Session", code=code.value[0], message=f"{self._connection.target}: {reason}"
        )
        for request_id in list(self._tickets):
            self._answer(request_id, self._ending)
        self._outbox.put(None)  # Ends the thread in which gRPC sends.
        self.lent.clear()

    def _answer(self, request_id: int, response: Message) -> None:
        ticket = self._tickets.pop(request_id, None)
        if ticket is not None:
            ticket.set_result(response)
