"""The vLLM plugin's layers on their own: conventions, and context parallelism."""

import math
from unittest import mock

import pytest
import torch
from plain_attention import assert_close, attend, attend_each, integers, normal, offsets

import quire
from quire._engine_step import KeptPlans
from quire.vllm._images import ImageSteps, keys_ahead
from quire.vllm._layers import GqaLayer, IndexLayer, LatentLayer, Ranks, Step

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


def test_an_output_scale_gives_fp8(device):
    step, slots, blocks = rank_batch(None, device, [1], [7])
    cache = poisoned(blocks, 1, BLOCK, 128, device=device)
    values, layer = torch.arange(7).to(cache)[:, None, None].repeat(1, 1, 64), GqaLayer(scale=1)
    layer.write(values, values, cache, slots, unit_scales(device))
    query = cache.new_zeros(1, 2, 64)
    output = torch.empty_like(query, dtype=torch.float8_e4m3fn)
    layer.attend(step, query, cache, output, unit_scales(device), torch.tensor(0.25, device=device))
    assert output.float().unique().tolist() == [12]


@pytest.mark.parametrize(
    ("window", "means"),
    [(None, [9.5, 2.5, 2.5, 2.5, 3, 4, 4]), (2, [18.5, 3.5, 4, 4.5, 5.5, 7, 7.5])],
)
def test_an_image_sees_ahead_to_its_end_but_no_further_back(window, means, device):
    """The first sequence is past its image. The step cuts both images of the second."""
    q_lens, kv_lens, spans = [1, 6], [20, 9], {0: [(2, 9)], 1: [(1, 5), (7, 12)]}
    step, slots, blocks = rank_batch(None, device, q_lens, kv_lens)
    cache = poisoned(blocks, 1, BLOCK, 2 * 512, device=device)
    values = torch.cat(list(map(torch.arange, kv_lens))).to(cache)[:, None, None].repeat(1, 1, 512)
    layer, output = GqaLayer(scale=1, sliding_window=window), poisoned(7, 2, 512, device=device)
    layer.write(values, values, cache, slots, unit_scales(device))
    step = ImageSteps(step, keys_ahead(spans, [0, 1, 7], kv_lens)).within(window)
    layer.attend(step, torch.zeros_like(output), cache, output, unit_scales(device))
    assert output[:, 0, 0].tolist() == means
    assert keys_ahead(spans, [0, 1, 2], kv_lens) is None


@pytest.mark.parametrize("kv_format", [None, "latent656"])
def test_a_sparse_layer_reads_the_keys_that_its_indexer_chose(kv_format, device):
    step, slots, blocks = rank_batch(None, device)
    # Each key scores its own number, which e4m3 holds exactly. Ties go to the earlier key.
    scores = torch.randint(1, 16, (sum(KV_LENS),))
    index_cache = torch.full((blocks, BLOCK, 132), 255, dtype=torch.uint8, device=device)
    indexer = IndexLayer(heads=32, k=16, dtype=torch.bfloat16)
    indexer.write(scores[:, None].repeat(1, 128).to(device, torch.bfloat16), index_cache, slots)
    rows = sum(Q_LENS) + 3  # vLLM's buffers are longer than a step.
    ones = torch.ones(rows, 32, 128, device=device)
    positions = torch.empty(rows, 16, dtype=torch.int32, device=device)
    indexer.choose(step, ones.to(torch.float8_e4m3fn), ones[..., 0].clone(), index_cache, positions)

    query, sinks = normal(sum(Q_LENS), 8, 576, device=device), normal(8, device=device)
    keys = normal(sum(KV_LENS), 1, 576).to(torch.float8_e4m3fn).to(query)  # Exact in either cache.
    cache = poisoned(blocks, BLOCK, 576, device=device)
    if kv_format:
        cache = index_cache.new_full((blocks, BLOCK, 656), 255)
    layer = LatentLayer(scale=0.07, latent_dim=512, kv_format=kv_format, sinks=sinks)
    k_scale = unit_scales(device)[0]
    layer.write(keys[:, 0, :512], keys[..., 512:], cache, slots, k_scale)
    output, _ = layer.attend(step, query.split(512, 2), cache, k_scale, positions[:-3])

    sequences = (
        output.split(Q_LENS),
        query.split(Q_LENS),
        keys.split(KV_LENS),
        scores.split(KV_LENS),
    )
    for out, q, k, own_scores in zip(*sequences, strict=True):
        for row in range(len(q)):
            visible = own_scores[: len(k) - len(q) + row + 1]
            best = k[visible.argsort(descending=True, stable=True)[:16]]
            expected, _ = attend(q[row, None], best, best[..., :512], scale=0.07, sinks=sinks)
            assert_close(out[row, None], expected)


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
        layer = LatentLayer(scale=scale, latent_dim=512, returns_lse=True)
        layer.write(keys[:, 0, :512], keys[..., 512:], cache, slots, k_scale)
        return layer.attend(step, query, cache, k_scale)

    output, _ = quire.merge(*run(0), *run(1))
    sequences = query.split(Q_LENS), keys.split(KV_LENS), keys[..., :512].split(KV_LENS)
    assert_close(output, attend_each(*sequences, causal=True, scale=scale)[0])
