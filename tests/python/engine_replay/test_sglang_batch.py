"""The SGLang plugin's batches, without SGLang. On a GPU most are replayed from a graph."""

from types import SimpleNamespace

import pytest
import torch
from plain_attention import assert_close, attend_each, normal

import quire
from quire.sglang._batch import Batch, Drafts
from quire.sglang._trees import tree_words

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

    def attend(self, forward_batch, q, windowed, drafts=None, **options):
        to_window = self.to_window.__getitem__
        batch = Batch(forward_batch, self.req_to_token, self.page_size, to_window, drafts=drafts)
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
        cache = pool.unflatten(1, (-1, self.page_size))
        if batch.branches is not None:
            return batch.attend_in_branches(self, config, q, *cache, **options)
        return step.plan_for(self, config, q.device).attend(q, *cache, **options)

    def expected_on_paths(self, forward_batch, q, paths, windowed=False, **options):
        """Each query follows its request's tokens and then the drafts at its path's offsets."""
        requests = zip(forward_batch.req_pool_indices, forward_batch.seq_lens.tolist(), strict=True)
        slots = [
            self.req_to_token[row, [*range(length), *(length + x for x in path)]]
            for row, length in requests
            for path in paths
        ]
        keys, values = ([part[x] for x in slots] for part in self.main)
        window = (REACH if windowed else -1, -1)
        return attend_each(q.split(1), keys, values, causal=True, window=window, **options)[0]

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


def replayed(forward, device):
    """On a GPU, `forward` is called now, and a graph of it stands in for later calls."""
    if device != "cuda":
        return forward
    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()
    return lambda: graph.replay() or output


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
        forward = replayed(lambda: pools.attend(forward_batch, q, windowed), device)
        for kv_lens in [CONTEXT, 24, 25], [1, 39, 40]:
            forward_batch.seq_lens.copy_(torch.tensor(kv_lens))
            assert_close(forward(), pools.expected(forward_batch, q.split(1), windowed))

    def test_a_chain_is_drafted_beyond_seq_lens(self, page_size, windowed, device):
        pools, forward_batch = Pools(page_size, device), forward_batch_of([1, 22, 95], device)
        q = 2 * normal(3, 8, 64, device=device)
        output = pools.attend(forward_batch, q, windowed, Drafts(None, queries=1, uncounted=3))
        assert_close(output, pools.expected_on_paths(forward_batch, q, [[0, 1, 2]], windowed))

    @pytest.mark.parametrize("full_layout", [False, True], ids=["drafts-only", "full"])
    def test_trees_are_verified(self, full_layout, page_size, windowed, device):
        pools, forward_batch = Pools(page_size, device), forward_batch_of([1, 1, 1], device)
        count = 64
        q, words = 2 * normal(3 * count, 8, 64, device=device), torch.ones(3 * count).long()
        drafts = Drafts(None, count, count, words.to(device))
        forward = replayed(lambda: pools.attend(forward_batch, q, windowed, drafts), device)
        for seq_lens, children in ([CONTEXT - count, 3, 25], 2), ([1, 39, 40], 5):
            paths = [[0]]
            for draft in range(1, count):
                paths.append([*paths[(draft - 1) // children], draft])
            mask = [
                [True] * length * full_layout + [draft in path for draft in range(count)]
                for length in seq_lens
                for path in paths
            ]
            mask = torch.tensor([x for row in mask for x in row], device=device)
            forward_batch.seq_lens.copy_(torch.tensor(seq_lens))
            drafts.tree_mask.copy_(tree_words(mask, forward_batch.seq_lens, count))
            assert_close(forward(), pools.expected_on_paths(forward_batch, q, paths, windowed))


def test_a_drafted_branch_sees_no_other(device):
    pools, forward_batch = Pools(1, device), forward_batch_of([1, 1, 1], device)
    branches, steps, depth = 3, 4, 2
    q, sinks = 2 * normal(3 * branches, 8, 64, device=device), torch.arange(8.0, device=device)
    slots = torch.zeros(3 * branches, steps, dtype=torch.int64, device=device)
    drafts = Drafts(None, branches, branches=slots[:, :depth])
    forward = replayed(lambda: pools.attend(forward_batch, q, False, drafts, sinks=sinks), device)
    forward_batch.seq_lens.copy_(torch.tensor([150, 1, 7]))
    columns = forward_batch.seq_lens[:, None] + torch.arange(branches * steps, device=device)
    slots.view(3, -1).copy_(pools.req_to_token[forward_batch.req_pool_indices[:, None], columns])
    paths = [range(branch * steps, branch * steps + depth) for branch in range(branches)]
    assert_close(forward(), pools.expected_on_paths(forward_batch, q, paths, sinks=sinks))
    with pytest.raises(NotImplementedError, match="window"):
        pools.attend(forward_batch, q, True, drafts)
