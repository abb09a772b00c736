"""Numbers that stand for plans in a traced graph, which can hold only numbers and tensors."""

import itertools
import os
import weakref

from quire import _native

_plans: weakref.WeakValueDictionary[int, _native.Plan] = weakref.WeakValueDictionary()
# From a random start, so that a graph saved by another process finds no plan here by chance.
_ids = itertools.count(int.from_bytes(os.urandom(6), "little") + 1)


def new_id(plan: _native.Plan) -> int:
    """Never 0."""
    number = next(_ids)
    _plans[number] = plan
    return number


def plan_with(number: int) -> _native.Plan:
    plan = _plans.get(number)
    if plan is None:
        raise LookupError(
            "the graph was traced with a Plan that this process does not hold; keep the Plan, or "
            "trace quire.attention for a graph that is to be saved"
        )
    return plan
