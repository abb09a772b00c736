"""A case's inputs, and the float64 check of a sample of its tokens."""

import random

import torch
from torch import Tensor

from quire.compare.machine import Machine
from quire.compare.reference import Verdict, allowed_error
from quire.compare.sparse.cases import WINDOW, SparseCase
from quire.compare.sparse.pages import FP8, Pages

_SAMPLED_TOKENS = 4  # Each with all its heads.
# Of the largest sum of a score's magnitudes. Hopper's FP8 products keep fewer bits than fp32.
_SCORE_ROUNDING = 2**-10


def _sample(case: SparseCase) -> list[int]:
    others = random.Random(0).choices(range(case.tokens), k=_SAMPLED_TOKENS - 2)
    return sorted({0, case.tokens - 1, *others})


class Selected:
    """Attention in which each query has picked its own keys at random, in no order.

    As in DeepSeek V4's engines, the first of two caches is the window's.
    """

    def __init__(self, case: SparseCase, machine: Machine) -> None:
        self.case, self.machine = case, machine
        device, shape = machine.device, (case.batch, case.queries)
        self.q = torch.randn(*shape, case.heads, case.dim, device=device, dtype=torch.bfloat16)
        self.caches = [Pages(case, case.keys, device)]
        picks = torch.rand(*shape, case.keys, device=device).topk(case.k).indices
        self.slots = [self.caches[0].slots(picks)]
        self.sinks = None
        if case.kind == "v4":
            self.caches.insert(0, Pages(case, WINDOW, device))
            latest = torch.arange(WINDOW, device=device).repeat(*shape, 1)
            self.slots.insert(0, self.caches[0].slots(latest))
            self.sinks = 6 + torch.randn(case.heads, device=device)  # About as large as the LSE.
        self._solved = {token: self._solve(token) for token in _sample(case)}

    def judge(self, output: Tensor) -> Verdict:
        """Holds [..., heads, 512] to the accuracy rule."""
        exact, allowed = map(torch.stack, zip(*self._solved.values(), strict=True))
        rows = output.flatten(0, -3)[list(self._solved)]
        errors = (rows - exact).abs().amax(-1)
        return Verdict(errors.max().item(), bool((errors <= allowed).all()))

    def _solve(self, token: int) -> tuple[Tensor, Tensor]:
        lists = zip(self.caches, self.slots, strict=True)
        keys = torch.cat([cache.keys(slots.flatten(0, 1)[token]) for cache, slots in lists])
        scores, values = (
            self.q.flatten(0, 1)[token].double() @ keys.T * self.case.scale,
            keys[:, :512],
        )
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None]], 1)

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.bfloat16().double()

        weights = scores.softmax(1)[:, : len(keys)]
        exact = weights @ values
        plain = rounded(rounded(rounded(scores).softmax(1)[:, : len(keys)]) @ values)
        terms = (weights.square() @ values.square()).sqrt()
        return exact, allowed_error(exact, plain, terms, "bf16")


class Indexed:
    """An indexer's step, under the causal mask."""

    def __init__(self, case: SparseCase, machine: Machine) -> None:
        self.case, self.machine = case, machine
        shape = (case.batch, case.queries, case.heads)
        self.q = torch.randn(*shape, case.dim, device=machine.device).to(FP8)
        self.weights = torch.randn(shape, device=machine.device)
        self.cache = Pages(case, case.keys, machine.device)

    def judge(self, entries: Tensor) -> Verdict:
        """The error is how far a key that was left out scores above one that was chosen."""
        verdicts = [self._judge_token(token, entries) for token in _sample(self.case)]
        return Verdict(max(v.error for v in verdicts), all(v.ok for v in verdicts))

    def _judge_token(self, token: int, entries: Tensor) -> Verdict:
        """REQUIRES: the token sees more than k keys."""
        case = self.case
        where = sequence, query = divmod(token, case.queries)
        seen, chosen = case.keys - case.queries + query + 1, entries[where].long()
        if not (chosen[0] >= 0 and chosen[-1] < seen and (chosen.diff() > 0).all()):
            return Verdict(float("inf"), False)
        positions = torch.arange(seen, device=chosen.device).expand(case.batch, -1)
        keys = self.cache.keys(self.cache.slots(positions)[sequence])
        dots, weights = self.q[where].float().double() @ keys.T, self.weights[where].double()
        scores = weights @ dots.relu()
        error = (scores.index_fill(0, chosen, -torch.inf).max() - scores[chosen].min()).item()
        allowed = _SCORE_ROUNDING * (weights.abs() @ dots.abs()).max().item()
        return Verdict(max(error, 0), error <= allowed)
