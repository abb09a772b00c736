"""Memory that a client lends to a server on its host: POSIX shared memory, or a GPU's."""

import contextlib
import ctypes
import functools
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy

from quire._arrays import Array
from quire.client._tensors import Result, host_bytes


class SharedMemory:
    """Holds arrays of any library and device."""

    def __init__(self, size: int, like: Array) -> None:
        self.size = size

    @staticmethod
    def check(query: Array) -> None:
        """Refuses a query whose results it could not give back in the same library and device."""

    @contextlib.contextmanager
    def offered(self) -> Iterator[dict[str, Any]]:
        """Allocates it, and gives the fields of RegisterRegion, which serve within the block."""
        name = f"/quire-{secrets.token_hex(16)}"
        file = os.open(f"/dev/shm{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try:  # Takes the pages now, so that a full /dev/shm is no SIGBUS later.
                os.posix_fallocate(file, 0, self.size)
            except OSError as error:
                raise MemoryError(
                    f"cannot get {self.size} bytes of shared memory: {error.strerror}; check that "
                    "/dev/shm has room"
                ) from None
            self._bytes = numpy.frombuffer(mmap.mmap(file, self.size), numpy.uint8)
            yield {"shared_memory_name": name}
        finally:
            os.close(file)
            os.unlink(f"/dev/shm{name}")

    def write(self, arrays: dict[int, Array]) -> None:
        """Puts each array at its offset."""
        for offset, array in arrays.items():
            self._bytes[offset : offset + array.nbytes] = host_bytes(array)

    def read(self, offset: int, result: Result) -> Array:
        return result.from_bytes(self._bytes[offset : offset + result.nbytes].data)


class CudaMemory:
    """Holds torch tensors, on the GPU of the first. Its methods are those of SharedMemory."""

    def __init__(self, size: int, like: Array) -> None:
        self.size = size
        self._device = like.device
        self._torch = sys.modules["torch"]

    @staticmethod
    def check(query: Array) -> None:
        if not getattr(query, "is_cuda", False):
            raise TypeError("transport is 'cuda-ipc', so q must be a torch tensor on a GPU")

    @contextlib.contextmanager
    def offered(self) -> Iterator[dict[str, Any]]:
        # Not from torch's allocator: a handle lends a whole allocation, with others' tensors in it.
        handle = ctypes.create_string_buffer(64)
        with _on_gpu(self._device), self._torch.inference_mode(False):
            allocation = _Allocation(self.size, self._device)
            _call_driver("cuIpcGetMemHandle", handle, allocation.address)
            self._bytes = self._torch.as_tensor(allocation, device=self._device)
        yield {"cuda_ipc_handle": handle.raw}

    def write(self, arrays: dict[int, Array]) -> None:
        for offset, array in arrays.items():
            place = self._bytes[offset : offset + array.nbytes]
            place.view(array.dtype).view(array.shape).copy_(array.detach())
        self._torch.cuda.current_stream(self._device).synchronize()

    def read(self, offset: int, result: Result) -> Array:
        dtype = self._torch.float32 if result.float32 else result.like.dtype
        copy = self._bytes[offset : offset + result.nbytes].view(dtype).view(result.shape).clone()
        self._torch.cuda.current_stream(self._device).synchronize()  # Before the region's next use.
        return copy


class _Allocation:
    """GPU memory that torch can view, and that is freed after its last view."""

    def __init__(self, size: int, device: object) -> None:
        self.address = ctypes.c_uint64()
        _call_driver("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(size))
        weakref.finalize(self, _free, self.address, device).atexit = False
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (self.address.value, False),
            "shape": (size,),
            "typestr": "|u1",
        }


def _free(address: ctypes.c_uint64, device: object) -> None:
    with _on_gpu(device):
        _call_driver("cuMemFree_v2", address)


@contextlib.contextmanager
def _on_gpu(device: object) -> Iterator[None]:
    cuda = sys.modules["torch"].cuda
    with cuda.device(device):
        cuda.synchronize()  # Also gives this thread the context that the driver's calls need.
        yield


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(function: str, *arguments: object) -> None:
    out_of_memory = 2
    if code := getattr(_driver(), function)(*arguments):
        kind = MemoryError if code == out_of_memory else RuntimeError
        raise kind(f"cannot lend GPU memory to the server: {function} gave CUDA error {code}")
