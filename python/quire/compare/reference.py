"""Judges an output against float64, by the accuracy rule of docs/semantics.md."""

import bisect
import random
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from quire.compare.problem import Problem

SAMPLED_ROWS = 64
_BLOCK_ROWS = 96

# One rounding's relative error. In fp32 the sums' own errors count too.
_ROUNDING = {"fp16": 2**-11, "bf16": 2**-8, "fp32": 2**-16}
_FP16_STEP = 2**-24


class Verdict(NamedTuple):
    error: float  # The largest difference from float64.
    ok: bool


def allowed_error(exact: Tensor, plain: Tensor, terms: Tensor, dtype: str) -> Tensor:
    """For each row, given plain attention's in `dtype` and the size of each element's terms."""
    floor = _ROUNDING[dtype] * (exact.abs().amax(1) + terms.amax(1))
    return 2 * ((plain - exact).abs().amax(1) + floor) + _FP16_STEP


class Reference:
    """A sample of a problem's output rows, with the error that each may have."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        heads = problem.case.heads_q
        count = len(problem.q) * heads
        self._rows = random.Random(0).sample(range(count), min(SAMPLED_ROWS, count))
        solved = [self._solve(*divmod(row, heads)) for row in self._rows]
        self._exact, plain, terms = map(torch.stack, zip(*solved, strict=True))
        self._tolerance = allowed_error(self._exact, plain, terms, problem.case.dtype)

    def judge(self, output: Tensor, relative_error: float | None = None) -> Verdict:
        """`output` is [tokens, heads, dim]. `relative_error` replaces the rule, for the sample."""
        difference = output.flatten(0, 1)[self._rows] - self._exact
        errors = difference.abs().amax(1)
        if relative_error is None:
            ok = (errors <= self._tolerance).all()
        else:
            ok = difference.norm() <= relative_error * self._exact.norm()
        return Verdict(errors.max().item(), bool(ok))

    @cached_property
    def whole_prefill(self) -> Tensor:
        """Every row, where the problem is plain causal self-attention over one sequence."""
        problem = self._problem
        q, k, v = (rows.double().transpose(0, 1) for rows in (problem.q, problem.k, problem.v))
        blocks = []
        for first in range(0, len(problem.q), _BLOCK_ROWS):
            end = first + _BLOCK_ROWS
            scores = q[:, first:end] @ k[:, :end].mT * problem.case.scale
            hidden = scores.new_ones(scores.shape[1:], dtype=torch.bool).triu(first + 1)
            blocks.append(scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v[:, :end])
        return torch.cat(blocks, 1).transpose(0, 1)

    def _solve(self, token: int, head: int) -> tuple[Tensor, Tensor, Tensor]:
        """The exact row, plain attention's in the output type, and the size of the row's terms."""
        problem, case = self._problem, self._problem.case
        sequence = bisect.bisect_right(problem.q_starts, token) - 1
        seen = case.visible_keys(sequence, token - problem.q_starts[sequence])
        whole = problem.head(sequence, head * case.heads_kv // case.heads_q)
        keys, values = (rows[seen.start : seen.stop] for rows in whole)
        scores = keys @ problem.q[token, head].double() * case.scale
        if case.soft_cap:
            scores = case.soft_cap * torch.tanh(scores / case.soft_cap)
        if problem.sinks is not None:
            scores = torch.cat([scores, problem.sinks[head, None]])

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.to(problem.q.dtype).double()

        weights = scores.softmax(0)[: len(seen)]
        exact = weights @ values
        plain = rounded(rounded(rounded(scores).softmax(0)[: len(seen)]) @ values)
        terms = (weights.square() @ values.square()).sqrt()
        if problem.projection is not None:
            matrix = problem.projection[head].double()
            exact, plain = exact @ matrix, rounded(plain @ matrix)
        return exact, plain, terms
