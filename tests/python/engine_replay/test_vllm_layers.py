"""The vLLM plugin's layers on their own: conventions, and context parallelism."""

import math
from unittest import mock

import pytest
import torch
from plain_attention import assert_close, attend_each, integers, normal, offsets

import quire
from quire._engine_step import KeptPlans
from quire.vllm._layers import GqaLayer, LatentLayer, Ranks, Step

BLOCK = 16
# The first sequence is too short for the second rank to hold any of it.
Q_LENS, KV_LENS = [1, 1, 4, 20], [1, 50, 37, 20]


def unit_scales(device):
    return torch.ones((), device=device), torch.ones((), device=device)


def rank_batch(shard, device, q_lens=Q_LENS, kv_lens=KV_LENS, kept=None):
    """The step that one rank sees, and its slot for each token of every sequence, or -1."""
    rank, world_size, interleave = shard or quire.Shard()
    width = max(kv_lens) // BLOCK + 1
    table = torch.randperm(len(kv_lens) * width).reshape(-1, width)
    slots, local_lens = [], []
    for blocks, length in zip(table, kv_lens, strict=True):
        held = torch.arange(length) // interleave % world_size == rank
        local = held.cumsum(0) - 1
        slots.append(torch.where(held, blocks[local // BLOCK] * BLOCK + local % BLOCK, -1))
        local_lens.append(int(held.sum()))
    step = Step(
        query_start_loc=offsets(q_lens, device),
        seq_lens=integers(kv_lens, device),
        block_table=table.to(device, torch.int32),
        block_size=BLOCK,
        num_tokens=sum(q_lens),
        max_query_len=max(q_lens),
        shard=shard,
        local_seq_lens=integers(local_lens, device),
        kept=kept,
    )
    return step, torch.cat(slots).to(device), table.numel()


def poisoned(*shape, device):
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)


def test_slot_minus_one_writes_nothing(device):
    cache = torch.full((2, 1, 4, 128), 7, dtype=torch.bfloat16, device=device)
    rows = torch.tensor([1, torch.nan, 2]).to(cache)[:, None, None].repeat(1, 1, 64)
    slots = torch.tensor([2, -1, 5], device=device)
    GqaLayer(scale=1).write(rows, rows, cache, slots, unit_scales(device))
    assert cache.reshape(8, 128).tolist() == [[x] * 128 for x in (7, 7, 1, 7, 7, 2, 7, 7)]


@pytest.mark.parametrize(("window", "mean"), [(8, 35.5), (9, 35), (1, 39), (64, 19.5)])
def test_a_window_counts_the_query_itself(window, mean, device):
    step, slots, blocks = rank_batch(None, device, [1], [40])
    cache = poisoned(blocks, 1, BLOCK, 128, device=device)
    values = torch.arange(40).to(cache)[:, None, None].repeat(1, 1, 64)
    layer = GqaLayer(scale=1, sliding_window=window)
    layer.write(values, values, cache, slots, unit_scales(device))
    output = poisoned(1, 2, 64, device=device)
    layer.attend(step, torch.zeros_like(output), cache, output, unit_scales(device))
    assert output.unique().tolist() == [mean]


def mean_of_values(layer, step, slots, blocks, values, device):
    """What a query of zeros gives, where keys are 192 wide and values 128, as in MiMo."""
    cache = poisoned(blocks, 1, BLOCK, 192 + 128, device=device)
    rows = torch.tensor(values).to(cache)[:, None, None].repeat(1, 1, 192)
    layer.write(rows, rows[..., :128], cache, slots, unit_scales(device))
    output = poisoned(1, 2, 128, device=device)
    layer.attend(step, output.new_zeros(1, 2, 192), cache, output, unit_scales(device))
    return output.unique().item()


def test_sinks_that_are_reloaded_in_place_take_effect(device):
    sinks = torch.zeros(2, dtype=torch.bfloat16, device=device)
    layer, batch = GqaLayer(scale=1, sinks=sinks), rank_batch(None, device, [1], [1])
    assert mean_of_values(layer, *batch, [8], device) == 4
    sinks.fill_(-100)
    assert mean_of_values(layer, *batch, [8], device) == 8


def test_steps_of_like_size_share_a_plan_and_keep_their_own_batches(device):
    kept, layers = KeptPlans(), [GqaLayer(scale=1) for _ in range(2)]
    short, long = (rank_batch(None, device, [1], [length], kept) for length in (2, 4))
    with mock.patch("quire._engine_step.Plan", wraps=quire.Plan) as plans_made:
        for layer in layers:
            assert mean_of_values(layer, *short, [1, 3], device) == 2
            assert mean_of_values(layer, *long, [1, 3, 5, 7], device) == 4
    assert plans_made.call_count == 1


@pytest.mark.parametrize("interleave", [1, 16, 64], ids=["by-token", "by-block", "one-rank-empty"])
def test_two_gqa_ranks_match_one(interleave, device):
    query = 2 * normal(sum(Q_LENS), 8, 64, device=device)
    keys, values = normal(2, sum(KV_LENS), 1, 64, device=device)
    sinks = normal(8, device=device) + 2
    slopes = torch.linspace(0.01, 0.3, 8, device=device)
    parts = {}

    def run(rank):
        """The collectives are played from the whole tensors and the other rank's last result."""
        own = slice(4 * rank, 4 * rank + 4)

        def gather(tensor, axis):
            for whole in query, sinks, slopes:
                if whole.ndim == tensor.ndim and whole.chunk(2, axis)[rank].to(tensor).equal(
                    tensor
                ):
                    return whole.to(tensor)
            raise AssertionError("gathered something other than this rank's heads")

        def combine(output, lse):
            parts[rank] = output, lse
            other = parts.get(1 - rank, (output, lse))
            return quire.merge(output, lse, *other)[0][:, own]

        step, slots, blocks = rank_batch(quire.Shard(rank, 2, interleave), device)
        cache = poisoned(blocks, 1, BLOCK, 128, device=device)
        layer = GqaLayer(scale=0.125, ranks=Ranks(rank, gather, combine))
        layer.sinks, layer.slopes = sinks[own], slopes[own]
        layer.write(keys, values, cache, slots, unit_scales(device))
        output = poisoned(sum(Q_LENS), 4, 64, device=device)
        layer.attend(step, query[:, own], cache, output, unit_scales(device))
        return output

    run(1)
    sequences = query.split(Q_LENS), keys.split(KV_LENS), values.split(KV_LENS)
    expected, _ = attend_each(*sequences, causal=True, sinks=sinks, slopes=slopes)
    assert_close(torch.cat([run(0), run(1)], 1), expected)


@pytest.mark.parametrize("interleave", [1, 16, 64], ids=["by-token", "by-block", "one-rank-empty"])
def test_two_latent_ranks_match_one(interleave, device):
    query = normal(sum(Q_LENS), 16, 576, device=device)
    keys = normal(sum(KV_LENS), 1, 576, device=device)
    scale, k_scale = 1 / math.sqrt(192), unit_scales(device)[0]

    def run(rank):
        step, slots, blocks = rank_batch(quire.Shard(rank, 2, interleave), device)
        cache = poisoned(blocks, BLOCK, 576, device=device)
        layer = LatentLayer(scale=scale, latent_dim=512)
        layer.write(keys[:, 0, :512], keys[..., 512:], cache, slots, k_scale)
        return layer.attend(step, query, cache, k_scale)

    output, _ = quire.merge(*run(0), *run(1))
    sequences = query.split(Q_LENS), keys.split(KV_LENS), keys[..., :512].split(KV_LENS)
    assert_close(output, attend_each(*sequences, causal=True, scale=scale)[0])
