"""The Framework of torch tensors.

Eager calls go straight to the extension. Under torch.compile a call becomes one operator, which
declares what it writes and carries the arguments' names as a string.
"""

from collections.abc import Sequence

import torch

from quire import _eager
from quire._arrays import Array, Arrays, Numbers
from quire._config import AUTO, Backend, with_torch_threads
from quire._plan import live_plans

IN_PLACE = True


def empty(like: Array, shape: tuple[int, ...], float32: bool = False) -> Array:
    sizes = shape or (shape,)  # torch parses separate sizes a microsecond sooner than a tuple.
    return like.new_empty(*sizes, dtype=torch.float32) if float32 else like.new_empty(*sizes)


def steps(like: Array, count: int, first: int, step: int) -> Array:
    if step == 0:
        return torch.full((count,), first, dtype=torch.int32, device=like.device)
    return torch.arange(first, first + count * step, step, dtype=torch.int32, device=like.device)


def without_first_axis(array: Array) -> Array | None:
    sequences, tokens = array.shape[:2]
    if sequences > 1 and tokens > 1 and array.stride(0) != tokens * array.stride(1):
        return None
    return array.flatten(0, 1)


def run(
    function: str, inputs: Arrays, outputs: Arrays, numbers: Numbers, backend: Backend
) -> Arrays:
    arrays = {**inputs, **outputs}  # torch 2.6 cannot compile `|` on dicts.
    if torch.is_grad_enabled():
        _refuse_gradients(arrays)
    if torch.compiler.is_compiling():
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
    elif keep_plan and function == "attention":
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
) -> None:
    """Records a call in the graph being compiled. With `plan_id`, it is a method of that plan."""
    read = {name: array for name, array in inputs.items() if array is not None}
    written = {name: array for name, array in outputs.items() if array is not None}
    reals = {name: value for name, value in numbers.items() if isinstance(value, float)}
    integers = {
        name: value + 0  # A bool becomes an int, and a symbolic size stays symbolic.
        for name, value in numbers.items()
        if value is not None and name not in reals
    }
    torch.ops.quire.run(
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
    arrays = dict(zip(keys, tensors, strict=False))
    numbers: Numbers = dict(zip(keys[len(tensors) :], [*integers, *reals], strict=True))
    if plan_id != 0:
        method = getattr(live_plans[plan_id], function)
        method(tuple(arrays), tuple(tensors), tuple(numbers), tuple(numbers.values()), None)
    else:
        # The compiler's CUDA graphs allow no allocation to outlive the operator that made it.
        _run_now(function, arrays, numbers, Backend(backend, threads, kv_splits), keep_plan=False)


# torch.library.custom_op would do the same at five times the cost per call.
_library = torch.library.Library("quire", "DEF")
_library.define(
    "run(str function, str names, Tensor[] inputs, Tensor(a!)[] outputs, SymInt[] integers, "
    "float[] reals, str backend, int threads, int kv_splits, SymInt plan_id) -> ()",
    tags=(getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order),),
)
_library.impl("run", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake("quire::run", lambda *arguments: None, lib=_library)
