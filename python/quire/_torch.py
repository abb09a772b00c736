"""The Framework of torch tensors.

Eager calls go straight to the extension. Under torch.compile or any other tracer a call becomes
one operator, which declares what it writes and carries the arguments' names as a string.
"""

from collections.abc import Sequence
from typing import Any

import torch

from quire import _eager, _plan_ids
from quire._arrays import Array, Arrays, Numbers, columns, is_tracing
from quire._config import AUTO, Backend, with_torch_threads

IN_PLACE = True

# Marks in the operator's names: a number that a tensor holds, and an argument of a plan's batch.
_IN_TENSOR, _OF_BATCH = "#", "@"


def empty(like: Array, shape: tuple[int, ...], float32: bool = False) -> Array:
    sizes = shape or (shape,)  # torch parses separate sizes a microsecond sooner than a tuple.
    return like.new_empty(*sizes, dtype=torch.float32) if float32 else like.new_empty(*sizes)


def empty_fp8(like: Array, shape: tuple[int, ...]) -> Array:
    return like.new_empty(shape, dtype=torch.float8_e4m3fn)


def empty_indices(like: Array, shape: tuple[int, ...]) -> Array:
    return like.new_empty(shape, dtype=torch.int32)


def steps(like: Array, count: int, first: int, step: int) -> Array:
    if is_tracing():  # The numbers may be symbols, which arange would have to divide.
        return torch.arange(count, dtype=torch.int32, device=like.device) * step + first
    if step == 0:
        return torch.full((count,), first, dtype=torch.int32, device=like.device)
    return torch.arange(first, first + count * step, step, dtype=torch.int32, device=like.device)


def without_first_axis(array: Array) -> Array | None:
    sequences, tokens = array.shape[:2]
    if sequences > 1 and tokens > 1 and array.stride(0) != tokens * array.stride(1):
        return None
    return array.flatten(0, 1)


def unbroadcast(array: Array) -> Array:
    return array.contiguous() if array.stride(0) == 0 else array


def run(
    function: str, inputs: Arrays, outputs: Arrays, numbers: Numbers, backend: Backend
) -> Arrays:
    arrays = {**inputs, **outputs}  # torch 2.6 cannot compile `|` on dicts.
    if torch.is_grad_enabled():
        _refuse_gradients(arrays)
    if is_tracing():
        trace(function, inputs, outputs, numbers, backend)
    else:
        _run_now(function, arrays, numbers, backend, keep_plan=True)
    return outputs


def _refuse_gradients(arrays: Arrays) -> None:
    for name, array in arrays.items():
        if array is not None and getattr(array, "requires_grad", False):
            raise NotImplementedError(
                f"{name} requires a gradient, but Quire has no backward pass; call it under "
                "torch.no_grad() or torch.inference_mode()"
            )


def _run_now(
    function: str, arrays: Arrays, numbers: Numbers, backend: Backend, keep_plan: bool
) -> None:
    first = next(iter(arrays.values()))
    if not first.is_cuda:
        backend = with_torch_threads(backend)
    elif keep_plan and function in _eager.PLANNED:
        # A graph must own its workspace and replay its set-up, so it shares no plan.
        keep_plan = not torch.cuda.is_current_stream_capturing()
    _eager.run(
        function,
        arrays,
        numbers,
        backend,
        lambda size: first.new_empty(size, dtype=torch.uint8),
        keep_plan,
    )


def trace(
    function: str,
    inputs: Arrays,
    outputs: Arrays,
    numbers: Numbers,
    backend: Backend = AUTO,
    plan_id: int = 0,
    batch: tuple[Arrays, Numbers] | None = None,
) -> None:
    """Records a call in the graph. With `plan_id`, it is a method of that plan, on `batch`."""
    if batch is not None:
        inputs = {**inputs, **{_OF_BATCH + name: array for name, array in batch[0].items()}}
        numbers = {**numbers, **{_OF_BATCH + name: value for name, value in batch[1].items()}}
    read = {name: array for name, array in inputs.items() if array is not None}
    written = {name: array for name, array in outputs.items() if array is not None}
    integers: dict[str, Any] = {}
    reals: dict[str, float] = {}
    for name, value in numbers.items():
        if isinstance(value, torch.Tensor):  # As sizes are under torch.jit.trace.
            read[_IN_TENSOR + name] = value
        elif isinstance(value, (int, torch.SymInt)):
            integers[name] = value + 0  # A bool becomes an int, and a symbolic size stays symbolic.
        elif value is not None:
            reals[name] = value if isinstance(value, float) else float(value)
    operator = torch.ops.quire.run_in_jit if torch.jit.is_tracing() else torch.ops.quire.run
    operator(
        function,
        ",".join([*read, *written, *integers, *reals]),
        list(read.values()),
        list(written.values()),
        list(integers.values()),
        list(reals.values()),
        backend.name,
        backend.threads,
        backend.kv_splits,
        plan_id,
    )


def _run_operator(
    function: str,
    names: str,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    integers: Sequence[int],
    reals: Sequence[float],
    backend: str,
    threads: int,
    kv_splits: int,
    plan_id: int,
) -> None:
    keys, tensors = names.split(","), [*inputs, *outputs]
    arrays: Arrays = dict(zip(keys, tensors, strict=False))
    numbers: Numbers = dict(zip(keys[len(tensors) :], [*integers, *reals], strict=True))
    for name in [name for name in arrays if name.startswith(_IN_TENSOR)]:
        numbers[name.removeprefix(_IN_TENSOR)] = arrays.pop(name).item()
    if plan_id != 0:
        _run_plan(function, plan_id, arrays, numbers)
    else:
        # The compiler's CUDA graphs allow no allocation to outlive the operator that made it.
        _run_now(function, arrays, numbers, Backend(backend, threads, kv_splits), keep_plan=False)


def _run_plan(method: str, plan_id: int, arrays: Arrays, numbers: Numbers) -> None:
    plan = _plan_ids.plan_with(plan_id)
    del arrays["order"]
    batch = _take_batch(arrays), _take_batch(numbers)
    if method == "schedule":
        plan.schedule(*columns(*batch), None)
        return
    if batch[0]:  # The compiler is free to have moved the arrays since they were scheduled.
        plan.ensure_scheduled(*columns(*batch), None)
    getattr(plan, method)(*columns(arrays, numbers), None)


def _take_batch(arguments: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in arguments if name.startswith(_OF_BATCH)]
    return {name.removeprefix(_OF_BATCH): arguments.pop(name) for name in names}


# torch.library.custom_op would do the same at five times the cost per call.
_library = torch.library.Library("quire", "DEF")
_SCHEMA = (
    "(str function, str names, Tensor[] inputs, Tensor(a!)[] outputs, SymInt[] integers, "
    "float[] reals, str backend, int threads, int kv_splits, SymInt plan_id) -> ()"
)
_library.define(
    "run" + _SCHEMA,
    tags=(getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order),),
)
# TorchScript overlooks a write to a list's tensors, and would drop `run` as dead code.
_library.define("run_in_jit" + _SCHEMA.replace("(a!)", ""), alias_analysis="CONSERVATIVE")
_library.impl("run", _run_operator, "CompositeExplicitAutograd")
_library.impl("run_in_jit", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake("quire::run", lambda *arguments: None, lib=_library)
