"""Attention as the textbook writes it, and batches to try Quire on."""

from dataclasses import dataclass
from itertools import accumulate

import torch


def attend(
    q, k, v, *, causal=False, window=(-1, -1), scale=None, soft_cap=0.0, sinks=None, slopes=None
):
    """One sequence of [tokens, heads, dim], in float64. Returns the output and the LSE."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if slopes is not None:
        scores -= slopes.cpu()[:, None, None] * behind.abs()
    left, right = window[0], 0 if causal else window[1]
    hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.cpu().double()[:, None])
    weights = (scores - lse[..., None]).exp().nan_to_num()
    return torch.einsum("hqk,khd->qhd", weights, v), lse.T


def attend_each(queries, keys, values, **options):
    """Several sequences, with their results packed as [tokens, ...]."""
    results = [attend(*parts, **options) for parts in zip(queries, keys, values, strict=True)]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def assert_close(actual, expected):
    """Allows a few roundings of values near 1. A float32 LSE may come from 16-bit products."""
    tolerance = {torch.bfloat16: 2.5e-2, torch.float16: 4e-3}.get(actual.dtype, 1e-4)
    if actual.is_cuda:
        tolerance = max(tolerance, 4e-3)
    assert actual.shape == expected.shape
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance / 2
    )


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths, device="cpu"):
    return integers([0, *accumulate(lengths)], device)


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


@dataclass
class PagedBatch:
    """Pages are shuffled, unused slots hold NaN, and unused table entries are out of range."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    table: torch.Tensor
    q_lens: list[int]
    keys: list[torch.Tensor]
    values: list[torch.Tensor]

    @property
    def tensors(self):
        return self.q, self.k_cache, self.v_cache

    def layout(self):
        return {
            "page_table": self.table,
            "kv_lens": integers([len(keys) for keys in self.keys], self.q.device),
            "q_offsets": offsets(self.q_lens, self.q.device),
        }

    def expected(self, **options):
        return attend_each(self.q.split(self.q_lens), self.keys, self.values, **options)


def paged_batch(
    q_lens=(1, 5, 0, 40),
    kv_lens=(33, 5, 7, 70),
    *,
    device="cpu",
    dtype=torch.bfloat16,
    heads=(8, 2),
    dim=64,
    page_size=16,
):
    width = max(kv_lens) // page_size + 1
    table = torch.randperm(len(kv_lens) * width).reshape(-1, width)
    pools = torch.full((2, table.numel(), page_size, heads[1], dim), torch.nan, dtype=dtype)
    sequences = [normal(2, length, heads[1], dim, dtype=dtype) for length in kv_lens]
    for row, sequence in zip(table, sequences, strict=True):
        positions = torch.arange(sequence.shape[1])
        pools[:, row[positions // page_size], positions % page_size] = sequence
        row[-(-len(positions) // page_size) :] = 2**30
    # Large queries make softmax peaked, so that a misplaced key shows.
    q = 2 * normal(sum(q_lens), heads[0], dim, device=device, dtype=dtype)
    keys, values = ([sequence[part].to(device) for sequence in sequences] for part in (0, 1))
    return PagedBatch(
        q, *pools.to(device), table.to(device, torch.int32), list(q_lens), keys, values
    )
