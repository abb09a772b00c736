"""The SGLang plugin's batches, without SGLang. On a GPU a decode is replayed from a graph."""

from types import SimpleNamespace

import pytest
import torch
from plain_attention import assert_close, attend_each, normal

import quire
from quire.sglang._batch import Batch

REQUESTS, CONTEXT, REACH = 4, 192, 23


class Pools:
    """SGLang's table of slots, with a main pool and a window pool that holds the same tokens."""

    def __init__(self, page_size, device):
        pages = REQUESTS * CONTEXT // page_size
        main, window = (
            (torch.randperm(pages)[:, None] * page_size + torch.arange(page_size)).flatten()
            for _ in range(2)
        )
        self.page_size = page_size
        self.req_to_token = main.reshape(REQUESTS, CONTEXT).to(device, torch.int32)
        self.to_window = window.to(device)
        self.main = normal(2, REQUESTS * CONTEXT, 2, 64, device=device)
        self.window = torch.empty_like(self.main)
        self.window[:, self.to_window] = self.main

    def attend(self, forward_batch, q, windowed):
        batch = Batch(forward_batch, self.req_to_token, self.page_size, self.to_window.__getitem__)
        step, pool = (batch.windowed(REACH), self.window) if windowed else (batch.cached, self.main)
        config = quire.Config(
            query_heads=8,
            kv_heads=2,
            key_dim=64,
            dtype=q.dtype,
            causal=True,
            page_size=self.page_size,
            window=(REACH if windowed else -1, -1),
        )
        plan = step.plan_for(self, config, q.device)
        return plan.attend(q, *pool.unflatten(1, (-1, self.page_size)))

    def expected(self, forward_batch, queries, windowed):
        requests = zip(forward_batch.req_pool_indices, forward_batch.seq_lens, strict=True)
        slots = [self.req_to_token[row, :length] for row, length in requests]
        keys, values = ([part[x] for x in slots] for part in self.main)
        window = (REACH if windowed else -1, -1)
        return attend_each(queries, keys, values, causal=True, window=window)[0]


def forward_batch_of(kv_lens, device, q_lens=None):
    return SimpleNamespace(
        forward_mode=SimpleNamespace(is_decode=lambda: q_lens is None),
        req_pool_indices=torch.tensor([2, 0, 3], device=device),
        seq_lens=torch.tensor(kv_lens, device=device),
        extend_seq_lens=q_lens and torch.tensor(q_lens, dtype=torch.int32, device=device),
        extend_seq_lens_cpu=q_lens,
        out_cache_loc=None,
    )


@pytest.mark.parametrize("windowed", [False, True], ids=["main-pool", "window-pool"])
@pytest.mark.parametrize("page_size", [1, 16])
class TestBatch:
    def test_extend(self, page_size, windowed, device):
        pools, q_lens = Pools(page_size, device), [40, 1, 9]
        forward_batch = forward_batch_of([40, CONTEXT, 95], device, q_lens)
        q = 2 * normal(sum(q_lens), 8, 64, device=device)
        expected = pools.expected(forward_batch, q.split(q_lens), windowed)
        assert_close(pools.attend(forward_batch, q, windowed), expected)

    def test_decode_follows_lengths_changed_in_place(self, page_size, windowed, device):
        pools, forward_batch = Pools(page_size, device), forward_batch_of([1, 1, 1], device)
        q = 2 * normal(3, 8, 64, device=device)
        output = pools.attend(forward_batch, q, windowed)
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                output = pools.attend(forward_batch, q, windowed)
        for kv_lens in [CONTEXT, 24, 25], [1, 39, 40]:
            forward_batch.seq_lens.copy_(torch.tensor(kv_lens))
            if device == "cuda":
                graph.replay()
            else:
                output = pools.attend(forward_batch, q, windowed)
            assert_close(output, pools.expected(forward_batch, q.split(1), windowed))
