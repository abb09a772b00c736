"""The Framework of NumPy arrays. bfloat16 and float8_e4m3fn are those of ml_dtypes."""

import numpy as np

from quire import _eager
from quire._arrays import Array, Arrays, Numbers
from quire._config import Backend

IN_PLACE = True


def empty(like: Array, shape: tuple[int, ...], float32: bool = False) -> Array:
    return np.empty(shape, np.float32 if float32 else like.dtype)


def empty_fp8(like: Array, shape: tuple[int, ...]) -> Array:
    return np.empty(shape, np.uint8)  # NumPy itself has no FP8.


def empty_indices(like: Array, shape: tuple[int, ...]) -> Array:
    return np.empty(shape, np.int32)


def steps(like: Array, count: int, first: int, step: int) -> Array:
    return np.arange(count, dtype=np.int32) * step + first


def without_first_axis(array: Array) -> Array | None:
    if array.size > 0 and array.strides[0] != array.shape[1] * array.strides[1]:
        return None
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def unbroadcast(array: Array) -> Array:
    return array.copy() if array.strides[0] == 0 else array


def run(
    function: str, inputs: Arrays, outputs: Arrays, numbers: Numbers, backend: Backend
) -> Arrays:
    _eager.run(function, inputs | outputs, numbers, backend, lambda size: np.empty(size, np.uint8))
    return outputs
