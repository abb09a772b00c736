"""What the package needs of an array library, and the module that provides it for an array."""

from typing import Protocol

from quire._arrays import Array, Arrays, Numbers, in_place_library_of, library_of
from quire._config import Backend


class Framework(Protocol):
    """What the modules _torch, _numpy and _jax each provide."""

    # Whether a call changes the arrays that it is given, rather than returning new ones.
    IN_PLACE: bool

    def empty(self, like: Array, shape: tuple[int, ...], float32: bool = False) -> Array:
        """An output on the device of `like`, in its dtype or in float32."""

    def empty_fp8(self, like: Array, shape: tuple[int, ...]) -> Array:
        """An output of e4m3 on the device of `like`."""

    def empty_indices(self, like: Array, shape: tuple[int, ...]) -> Array:
        """An int32 output on the device of `like`."""

    def steps(self, like: Array, count: int, first: int, step: int) -> Array:
        """The int32 array first, first + step, ... on the device of `like`."""

    def without_first_axis(self, array: Array) -> Array | None:
        """A view that joins the first two axes, or None if that would take a copy."""

    def unbroadcast(self, array: Array) -> Array:
        """`array`, or a copy if its first axis repeats the same memory."""

    def run(
        self, function: str, inputs: Arrays, outputs: Arrays, numbers: Numbers, backend: Backend
    ) -> Arrays:
        """Runs the package's function of that name, and returns the written outputs."""


def framework_of(name: str, array: Array) -> Framework:
    """The module that handles `array`, which is the argument `name`."""
    return _module_for(library_of(name, array))


def in_place_framework_of(name: str, array: Array) -> Framework:
    """As framework_of, for the objects that keep state between calls, which JAX cannot trace."""
    return _module_for(in_place_library_of(name, array))


def _module_for(library: str) -> Framework:
    if library == "torch":
        import quire._torch as for_torch

        return for_torch
    if library == "numpy":
        import quire._numpy as for_numpy

        return for_numpy
    import quire._jax as for_jax

    return for_jax
