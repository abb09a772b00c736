"""Runs a call on arrays that have memory, keeping recent plans so that later layers reuse them."""

from collections.abc import Callable

from quire import _native
from quire._arrays import Array, Arrays, Numbers
from quire._config import Backend

PLANNED = ("attention", "top_keys")  # The functions that need a plan.

_MAX_PLANS = 8
_MAX_KEPT_BYTES = 32 << 20  # Of one workspace. A call that needs more dwarfs its preparation.

# Least recently used first. A plan is taken out while it runs, so no two threads share one.
_plans: dict[bytes, tuple[_native.Prepared, Array]] = {}


def run(
    function: str,
    arrays: Arrays,
    numbers: Numbers,
    backend: Backend,
    allocate: Callable[[int], Array],
    keep_plan: bool = True,
) -> None:
    """`allocate` returns that many bytes on the arrays' device."""
    if function not in PLANNED:
        _native.run(function, backend, arrays, numbers)
        return
    call = _native.Attention(backend, arrays, numbers)
    key = call.plan_key()
    entry = _plans.pop(key, None) if keep_plan else None
    if entry is None:
        size = call.workspace_bytes()
        workspace = allocate(size)
        entry = call.prepare(workspace), workspace
        keep_plan = keep_plan and size <= _MAX_KEPT_BYTES
    call.run(entry[0])
    if keep_plan:
        _plans[key] = entry
        if len(_plans) > _MAX_PLANS:
            for oldest in list(_plans)[:-_MAX_PLANS]:
                _plans.pop(oldest, None)
