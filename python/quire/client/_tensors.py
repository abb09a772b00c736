"""The passage of arrays through the service's messages."""

import math
import sys
from typing import Any, NamedTuple

import numpy

from quire._arrays import Array, dtype_name, library_of
from quire.client._connection import Message

_DTYPES = {1: "float16", 2: "bfloat16", 3: "float32"}  # By DataType.


def dtype_of(data_type: int) -> str:
    return _DTYPES[data_type]


def data_type_of(name: str, dtype: str) -> int:
    for number, known in _DTYPES.items():
        if dtype == known:
            return number
    raise TypeError(f"{name} has dtype {dtype}, but must be one of {', '.join(_DTYPES.values())}")


def shape_of(name: str, array: Array) -> tuple[int, ...]:
    library_of(name, array)  # Refuses anything but an array.
    if array.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must be [tokens, heads, dim]")
    return tuple(array.shape)


def require(name: str, array: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """The argument `name`, which must be as described."""
    if shape_of(name, array) != shape:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must be {shape}")
    if dtype_name(array.dtype) != dtype:
        raise TypeError(f"{name} has dtype {dtype_name(array.dtype)}, but must be {dtype}")
    return array


def floats(values: Array | float | None) -> list[float]:
    """A number, a list or an array of any device as a flat list."""
    if values is None:
        return []
    listed = values.tolist() if hasattr(values, "tolist") else values
    return [float(value) for value in numpy.ravel(listed)]


def scores(
    scale: float | None, soft_cap: float | None, sinks: Array | None, slopes: Array | None
) -> dict[str, Any]:
    """The fields of a ScoreOptions message."""
    return {
        "scale": scale,
        "soft_cap": soft_cap,
        "sinks": floats(sinks),
        "alibi_slopes": floats(slopes),
    }


def host_bytes(array: Array) -> Array:
    """The elements in row-major order, as a flat NumPy array of bytes."""
    if hasattr(array, "data_ptr"):  # NumPy has no bfloat16, so a tensor goes as bytes.
        array = array.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8)
    return numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)


def inline(array: Array) -> dict[str, bytes]:
    """The fields of a Tensor message."""
    return {"data": host_bytes(array).tobytes()}


class Result(NamedTuple):
    """An array to come, of the kind and on the device of `like`, in its dtype or in float32."""

    shape: tuple[int, ...]
    like: Array
    float32: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.float32 else int(self.like.itemsize))

    def from_bytes(self, data: bytes | memoryview) -> Array:
        shape, like, float32 = self
        raw = numpy.frombuffer(bytearray(data), numpy.uint8)
        if hasattr(like, "data_ptr"):
            torch = sys.modules["torch"]
            result = like.new_empty(shape, dtype=torch.float32 if float32 else like.dtype)
            result.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
            return result
        result = raw.view(numpy.float32 if float32 else like.dtype).reshape(shape)
        if isinstance(like, numpy.ndarray):
            return result
        return sys.modules["jax"].device_put(result, like.sharding)


def results_of(q: Array, value_dim: int, return_lse: bool) -> dict[str, Result]:
    """By their fields in AttendLayer and AttendResponse."""
    rows = tuple(q.shape[:2])
    lse = {"lse": Result(rows, q, float32=True)} if return_lse else {}
    return {"output": Result((*rows, value_dim), q)} | lse


def unpack_inline(response: Message, results: dict[str, Result]) -> list[Array]:
    return [result.from_bytes(getattr(response, field).data) for field, result in results.items()]
