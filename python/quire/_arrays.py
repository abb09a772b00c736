"""Tells torch, NumPy and JAX arrays apart without importing any of those libraries."""

import re
import sys
from array import array as typed_array
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

# A torch.Tensor, numpy.ndarray or jax.Array. Naming them would make each library a dependency.
Array: TypeAlias = Any
# A call's arguments by name, where None is an argument that was not given.
Arrays: TypeAlias = dict[str, Array]
Numbers: TypeAlias = dict[str, float | None]

HOST = -1  # In place of a GPU's index.


def library_of(name: str, array: Array) -> Literal["torch", "numpy", "jax"]:
    """Whose array the argument `name` is. Refuses anything else."""
    # An array of a library that nobody has imported cannot exist.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return "torch"
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        return "numpy"
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(array, jax.Array):
        return "jax"
    raise TypeError(
        f"{name} has type {type(array).__name__}, but must be a torch, NumPy or JAX array"
    )


def in_place_library_of(name: str, array: Array) -> Literal["torch", "numpy"]:
    """As library_of, for a call that needs the array's memory."""
    library = library_of(name, array)
    if library == "jax":
        raise TypeError(f"{name} is a JAX array; with JAX, use quire.attention and quire.write_kv")
    return library


def is_tracing() -> bool:
    """Whether torch is recording operators, and would miss a direct call of the extension.

    torch.export, make_fx and fake tensors all work through a dispatch mode.
    """
    torch = sys.modules.get("torch")
    return torch is not None and (
        torch.compiler.is_dynamo_compiling()
        or torch.jit.is_tracing()
        or torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    )


def refuse_tracing(call: str) -> None:
    """For a call that no graph can hold. torch.compile breaks its graph there by itself."""
    if not is_tracing():
        return
    import torch
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if not torch.compiler.is_dynamo_compiling() and (torch.jit.is_tracing() or get_proxy_mode()):
        raise NotImplementedError(
            f"{call} changes a cache, which a traced graph cannot do; use quire.attention there"
        )


def dtype_name(dtype: object) -> str:
    """The name that torch, NumPy and JAX agree on, from a dtype of any of them or that name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def device_index(device: object) -> int:
    """The GPU that "cuda", "cuda:1" or a torch.device names, or HOST for "cpu"."""
    match = re.fullmatch(r"cpu(?::\d+)?|(cuda)(?::(\d+))?", str(device))
    if match is None:
        raise ValueError(f"device is {device!r}; use 'cpu', 'cuda' or 'cuda:N'")
    if match[1] is None:
        return HOST
    if match[2] is not None:
        return int(match[2])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def columns(
    arrays: Arrays, numbers: Numbers
) -> tuple[tuple[str, ...], tuple[Array, ...], tuple[str, ...], tuple[float | None, ...]]:
    """A call's arguments as the methods of the extension's Plan take them."""
    return tuple(arrays), tuple(arrays.values()), tuple(numbers), tuple(numbers.values())


def int32_list(name: str, values: Sequence[int]) -> list[int]:
    """The argument `name`, which may also be a one-dimensional array, as a list."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    try:
        # Given bytes themselves, array would read every four of them as one number.
        return typed_array("i", list(listed)).tolist()
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{name} must be a sequence of 32-bit integers: {error}") from None


# The extension calls the two functions below for arrays that it cannot read by itself.


def describe(name: str, array: Array) -> tuple[int, list[int], list[int], str, int, bool]:
    """Address, shape, strides in elements, dtype, device and whether `array` may be written."""
    in_place_library_of(name, array)
    shape, dtype = list(array.shape), dtype_name(array.dtype)
    if hasattr(array, "data_ptr"):
        if array.device.type not in ("cpu", "cuda") or str(array.layout) != "torch.strided":
            raise ValueError(
                f"{name} is a {array.layout} tensor on {array.device}, but must be a dense one on "
                "the CPU or a CUDA device"
            )
        if array.data_ptr() == 0 and array.numel() > 0:
            raise ValueError(f"{name} has no memory, as under torch.func; pass an ordinary tensor")
        device = device_index(array.device)
        return array.data_ptr(), shape, list(array.stride()), dtype, device, True
    if any(stride % array.itemsize for stride in array.strides):
        raise ValueError(f"{name} has strides that are not whole elements; pass a copy")
    strides = [stride // array.itemsize for stride in array.strides]
    return array.ctypes.data, shape, strides, dtype, HOST, array.flags.writeable


def current_stream(device: int) -> int:
    """torch's current stream on that GPU, or the default stream without torch."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_stream(device).cuda_stream) if torch else 0
