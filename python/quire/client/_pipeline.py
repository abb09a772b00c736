"""The layer calls that a session has in flight, and the memory that carries their tensors."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from quire._arrays import Array
from quire.client._connection import Message
from quire.client._regions import CudaMemory, SharedMemory
from quire.client._stream import Stream, Ticket, checked
from quire.client._tensors import Result, inline, unpack_inline

# Reads a call's results, by field, once its response has come.
Unpack: TypeAlias = Callable[[Message], list[Array]]
Memory: TypeAlias = SharedMemory | CudaMemory

DEPTH = 8  # As far as the server works ahead.
_ALIGNMENT = 256
_MIN_REGION_BYTES = 2 << 20  # CUDA would put smaller ones together, and lend them together.


class Pending:
    """A layer's result, on its way. Step.submit makes one."""

    def __init__(self, tickets: list[Ticket], unpack: Unpack) -> None:
        self._tickets = tickets  # Its own is the last, after any that it depends on.
        self._unpack: Unpack | None = unpack
        self._arrays: list[Array] = []
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Whether `result` would return without waiting for the server."""
        return self._tickets[-1].done()

    def result(self) -> Array:
        """Waits, and returns or raises what Step.attend would have."""
        self._collect()
        for ticket in self._tickets:
            checked(ticket.result())
        return self._arrays[0] if len(self._arrays) == 1 else tuple(self._arrays)

    def _collect(self) -> None:
        """Waits, and copies the results out of the memory that carried them."""
        response = self._tickets[-1].result()
        with self._lock:
            if self._unpack is not None and not response.code:
                self._arrays = self._unpack(response)
            self._unpack = None


class _Lane:
    """Carries one call at a time: in its messages, or in a region that grows to fit."""

    def __init__(self, stream: Stream, kind: type[Memory] | None) -> None:
        self.user: Pending | None = None
        self._stream = stream
        self._kind = kind
        self._memory: Memory | None = None
        self._region = 0

    def is_free(self) -> bool:
        return self.user is None or self.user._unpack is None

    def pack(
        self, inputs: dict[str, Array], results: dict[str, Result]
    ) -> tuple[dict[str, Any], Unpack]:
        """The fields of AttendLayer for these tensors, and how to read the results."""
        if self._kind is None:
            fields = {field: inline(array) for field, array in inputs.items()}
            return fields, lambda response: unpack_inline(response.attended, results)
        self._kind.check(inputs["query"])
        sizes = {field: tensor.nbytes for field, tensor in (inputs | results).items()}
        padded = (size + -size % _ALIGNMENT for size in sizes.values())
        *starts, end = itertools.accumulate(padded, initial=0)
        offsets = dict(zip(sizes, starts, strict=True))
        memory = self._fit(self._kind, end, inputs["query"])
        memory.write({offsets[field]: array for field, array in inputs.items()})
        slices = {
            field: {"region": self._region, "offset": offsets[field], "size": sizes[field]}
            for field in sizes
        }
        return (
            slices | {field: {"slice": slices[field]} for field in inputs},
            lambda _: [memory.read(offsets[field], result) for field, result in results.items()],
        )

    def _fit(self, kind: type[Memory], size: int, like: Array) -> Memory:
        if self._memory is not None and self._memory.size >= size:
            return self._memory
        memory = kind(max(1 << (size - 1).bit_length(), _MIN_REGION_BYTES), like)
        stream = self._stream
        if self._memory is not None:
            self._memory = None
            stream.call(unregister_region={"region": self._region})
            stream.lent.pop(self._region, None)
        name = {"region": (region := next(stream.numbers))}
        with memory.offered() as source:
            request = name | source | {"size": memory.size}
            stream.call(undo={"unregister_region": name}, register_region=request)
        self._region = region
        self._memory = stream.lent[region] = memory
        return memory


class Pipeline:
    """Thread-safe."""

    def __init__(self, stream: Stream, kind: type[Memory] | None, max_regions: int) -> None:
        self._stream = stream
        self._new_lane = functools.partial(_Lane, stream, kind)
        self._depth = DEPTH if kind is None else min(DEPTH, max_regions)
        self._lanes: list[_Lane] = []  # The one that was used longest ago comes first.
        self._lock = threading.Lock()

    def submit(
        self,
        request: dict[str, Any],
        inputs: dict[str, Array],
        results: dict[str, Result],
        after: Ticket,
    ) -> Pending:
        """Sends an AttendLayer. If `after` fails, that is the error which the result raises."""
        with self._lock:
            lane = self._take_lane()
            fields, unpack = lane.pack(inputs, results)
            try:
                ticket = self._stream.send(attend_layer=request | fields)
                lane.user = Pending([after, ticket], unpack)
            except KeyboardInterrupt:
                # The call may be on its way. The lane is free once a later request is answered.
                lane.user = Pending([self._stream.send(reserve={})], lambda _: [])
                raise
            return lane.user

    def clear(self) -> None:
        """Lets go of the regions, once the stream has ended. Results can still be read."""
        self._lanes = []

    def _take_lane(self) -> _Lane:
        lane = next((lane for lane in reversed(self._lanes) if lane.is_free()), None)
        if lane is None:
            lane = self._new_lane() if len(self._lanes) < self._depth else self._lanes[0]
        if lane.user is not None:
            lane.user._collect()
        self._lanes = [*(other for other in self._lanes if other is not lane), lane]
        return lane
