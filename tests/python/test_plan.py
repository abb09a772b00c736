import gc

import pytest
import torch
from plain_attention import assert_close, attend, integers, normal, paged_batch

import quire

CONFIG = quire.Config(query_heads=8, kv_heads=2, key_dim=64, dtype=torch.bfloat16, causal=True)
LIMITS = quire.Limits(max_sequences=4, max_tokens=46, max_query_len=46, max_kv_len=8192)


def test_one_schedule_serves_many_layers(device):
    batch = paged_batch(device=device)
    plan = quire.Plan(CONFIG, LIMITS, device)
    plan.schedule(**batch.layout(), num_tokens=len(batch.q))
    gc.collect()  # The plan keeps the arrays of layout() alive.
    plan.validate(len(batch.k_cache))
    for scale in (0.05, 0.2):
        out, lse = plan.attend(*batch.tensors, scale=scale, return_lse=True)
        expected_out, expected_lse = batch.expected(causal=True, scale=scale)
        assert_close(out, expected_out)
        assert_close(lse, expected_lse)
    assert plan.describe()


def test_a_workspace_of_the_stated_size(device):
    batch = paged_batch(device=device)
    size = quire.Plan.workspace_bytes(CONFIG, LIMITS, device)
    memory = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device=device)
    plan = quire.Plan(CONFIG, LIMITS, device, workspace=memory[:size])
    plan.schedule(**batch.layout(), num_tokens=len(batch.q))
    assert_close(plan.attend(*batch.tensors), batch.expected(causal=True)[0])
    assert (memory[size:] == 0xFF).all()
    with pytest.raises(ValueError, match=f"workspace.*{size}"):
        quire.Plan(CONFIG, LIMITS, device, workspace=memory[:16])


def test_calls_out_of_turn_or_beyond_the_plan(device):
    batch = paged_batch(device=device)
    plan = quire.Plan(CONFIG, LIMITS, device)
    plan.schedule(**batch.layout(), num_tokens=len(batch.q))
    with pytest.raises(ValueError, match="q's dtype is float16"):
        plan.attend(batch.q.half(), batch.k_cache, batch.v_cache)
    with pytest.raises(ValueError, match="max_tokens"):
        plan.schedule(**batch.layout(), num_tokens=47)
    with pytest.raises(RuntimeError, match="call schedule first"):
        plan.attend(*batch.tensors)


def replay_with_other_lengths(step):
    """`step(q, k, v, table, lengths)` decodes four sequences."""
    q, (k, v) = normal(4, 8, 64, device="cuda"), normal(2, 512, 16, 2, 64, device="cuda")
    table = torch.arange(512, dtype=torch.int32, device="cuda").repeat(4, 1)
    lengths = integers([1] * 4, "cuda")
    step(q, k, v, table, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(q, k, v, table, lengths)
    for kv_lens in ([8192, 3, 0, 700], [2, 0, 0, 0]):
        for count in range(1, 11):  # Enough other calls to push out any plan that was kept.
            quire.attention(q[None], k[:1, :count], v[:1, :count])
        q.normal_()
        lengths.copy_(integers(kv_lens))
        graph.replay()
        for row, length in enumerate(kv_lens):
            keys, values = k.flatten(0, 1)[:length], v.flatten(0, 1)[:length]
            assert_close(out[row : row + 1], attend(q[row : row + 1], keys, values)[0])


def test_a_planned_graph(gpu):
    limits = quire.Limits(max_sequences=4, max_tokens=4, max_query_len=1, max_kv_len=8192)
    plan = quire.Plan(CONFIG, limits, gpu)

    def step(q, k, v, table, lengths):
        plan.schedule(page_table=table, kv_lens=lengths)
        return plan.attend(q, k, v)

    replay_with_other_lengths(step)


def test_a_graph_of_the_one_call(gpu):
    replay_with_other_lengths(
        lambda q, k, v, table, lengths: quire.attention(q, k, v, page_table=table, kv_lens=lengths)
    )


@pytest.mark.parametrize("explicit", [False, True], ids=["current", "explicit"])
def test_work_follows_the_stream(gpu, explicit):
    batch = paged_batch(device=gpu)
    layout, plan = batch.layout(), quire.Plan(CONFIG, LIMITS, gpu)
    late, out = torch.zeros_like(batch.q), torch.empty_like(batch.q)

    def step(stream):
        plan.schedule(**layout, num_tokens=len(late), stream=stream)
        plan.attend(late, batch.k_cache, batch.v_cache, out=out, stream=stream)

    step(None)  # A kernel's first launch may wait for the whole device.
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        late.copy_(batch.q)
        if not explicit:
            step(None)
    if explicit:
        step(side.cuda_stream)
    torch.cuda.synchronize()
    assert_close(out, batch.expected(causal=True)[0])
