"""The Framework of JAX arrays: each call is one custom call of XLA, under jit or not."""

import jax
import jax.numpy as jnp
import numpy as np

from quire import _native
from quire._arrays import Array, Arrays, Numbers, library_of
from quire._config import Backend

IN_PLACE = False

_TARGET = "quire"
try:
    jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(False), platform="cpu")
    jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(True), platform="CUDA")
except jax.errors.JaxRuntimeError as error:
    raise ImportError(
        f"JAX {jax.__version__} refuses Quire's handler, as it does if Quire was built with a "
        "newer jaxlib; upgrade JAX, or build Quire with an older jaxlib"
    ) from error


def empty(like: Array, shape: tuple[int, ...], float32: bool = False) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.float32 if float32 else like.dtype)


def empty_fp8(like: Array, shape: tuple[int, ...]) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn)


def empty_indices(like: Array, shape: tuple[int, ...]) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def steps(like: Array, count: int, first: int, step: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32) * step + first


def without_first_axis(array: Array) -> Array | None:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def unbroadcast(array: Array) -> Array:
    return array


def run(
    function: str, inputs: Arrays, outputs: Arrays, numbers: Numbers, backend: Backend
) -> Arrays:
    operands = {name: array for name, array in inputs.items() if array is not None}
    results = {name: array for name, array in outputs.items() if array is not None}
    # An output that exists already, such as a cache, is an operand that XLA updates in place.
    aliases = {}
    for index, (name, array) in enumerate(results.items()):
        if not isinstance(array, jax.ShapeDtypeStruct):
            aliases[len(operands)] = index
            operands[name] = array
    for name, array in operands.items():
        library_of(name, array)
    given = {name: _static(name, value) for name, value in numbers.items() if value is not None}
    call = jax.ffi.ffi_call(
        _TARGET,
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in results.values()],
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    written = call(
        *operands.values(),
        function=function,
        names="".join(f"{name}," for name in [*operands, *results, *given]),
        numbers=np.array(list(given.values()), np.float64),
        backend=backend.name,
        threads=np.int32(backend.threads),
        kv_splits=np.int32(backend.kv_splits),
    )
    return outputs | dict(zip(results, written, strict=True))


def _static(name: str, value: float) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be a Python number; mark it as static")
    return value
