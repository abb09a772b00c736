from functools import partial

import pytest
import torch
from plain_attention import assert_close, attend_each, integers, normal, offsets, paged_batch
from torch.fx.experimental.proxy_tensor import make_fx

import quire
from quire.compat import flash_attn, flash_attn_3, flash_mla


@pytest.fixture
def compiled(device):
    """Inductor takes half a minute to start on a CPU, and what it adds is for GPUs."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return partial(torch.compile, fullgraph=True, backend=backend)


def test_a_varlen_call_with_changing_sizes(device, compiled):
    @compiled(dynamic=True)
    def varlen(q, k, v, bounds, longest):
        return quire.attention(
            q,
            k,
            v,
            q_offsets=bounds,
            kv_offsets=bounds,
            causal=True,
            scale=0.3,
            max_query_len=longest,
            return_lse=True,
        )

    for lengths in ([5, 30, 2], [70, 3, 9, 11]):
        tensors = [normal(sum(lengths), 4, 64, device=device) for _ in range(3)]
        out, lse = varlen(*tensors, offsets(lengths, device), max(lengths))
        expected = attend_each(*(x.split(lengths) for x in tensors), causal=True, scale=0.3)
        assert_close(out, expected[0])
        assert_close(lse, expected[1])


def test_writes_reach_the_callers_cache_in_order(device, compiled):
    q, (k, v) = normal(2, 4, 64, device=device), normal(2, 3, 2, 64, device=device)
    pool = torch.zeros(2, 2, 16, 2, 64, dtype=q.dtype, device=device)
    slots, table, lengths = (integers(x, device) for x in ([16], [[1]], [3]))

    @compiled()
    def step(pool):
        quire.write_kv(k[:1], v[:1], pool[0], pool[1], slots)
        return quire.attention(
            q, pool[0], pool[1], page_table=table, kv_lens=lengths, new_k=k[1:], new_v=v[1:]
        )

    assert_close(step(pool), attend_each([q], [k], [v])[0])
    assert torch.equal(pool[:, 1, :3], torch.stack([k, v]))


def test_a_plan_and_a_merge(device, compiled):
    batch = paged_batch(device=device)
    config = quire.Config(query_heads=8, kv_heads=2, key_dim=64, dtype="bfloat16", causal=False)
    limits = quire.Limits(max_sequences=4, max_tokens=46, max_query_len=46, max_kv_len=80)
    plan, layout = quire.Plan(config, limits, device), batch.layout()

    @compiled()
    def in_two_parts(q, k, v):
        cut = layout["kv_lens"].clamp(max=6)
        plan.schedule(**{**layout, "kv_lens": cut}, num_tokens=46)
        head = plan.attend(q, k, v, return_lse=True)
        plan.schedule(**layout, kv_starts=cut, num_tokens=46)
        return quire.merge(*head, *plan.attend(q, k, v, return_lse=True))[0]

    assert_close(in_two_parts(*batch.tensors), batch.expected()[0])


@pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["fa2", "fa3"])
def test_the_drop_in_varlen_call(device, compiled, module):
    tensors, bounds = normal(3, 50, 4, 64, device=device).unbind(), offsets([13, 37], device)
    varlen = compiled()(module.flash_attn_varlen_func)
    out, lse = varlen(*tensors, bounds, bounds, 37, 37, causal=True, return_attn_probs=True)[:2]
    expected = attend_each(*(x.split([13, 37]) for x in tensors), causal=True)
    assert_close(out, expected[0])
    assert_close(lse.T, expected[1])


def test_the_drop_in_decodes():
    q, cache = normal(2, 1, 1, 576), normal(2, 16, 1, 576)
    lengths, table = integers([3, 9]), integers([[0], [1]])
    cos, sin = torch.rand(2, 16, 8)

    def decode(q, cache):
        options = {"rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": lengths}
        new, k, v = q[..., :64], cache[..., :64], cache[..., 64:128]
        return (
            flash_attn.flash_attn_with_kvcache(new, k, v, new, new, **options),
            flash_attn_3.flash_attn_with_kvcache(new, k, v, new, new, **options, attention_chunk=4),
            flash_mla.dense_decode_fwd(q, cache, 512, lengths, table, 0.1, True, None, None)[0],
            cache,
        )

    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, cache.clone()), decode(q, cache.clone()))


def decode_plan(device):
    config = quire.Config(query_heads=4, kv_heads=2, key_dim=64, dtype="bfloat16", causal=True)
    limits = quire.Limits(max_sequences=2, max_tokens=2, max_query_len=1, max_kv_len=64)
    return quire.Plan(config, limits, device)


def test_a_plan_reads_arrays_that_the_graph_computed_and_dropped(device, compiled):
    plan, (k, v) = decode_plan(device), normal(2, 16, 16, 2, 64, device=device)
    tables, lengths = torch.randperm(16, device=device).view(4, 4), integers([60, 40], device)

    def two_steps(q, rows):
        for step in range(2):
            plan.schedule(page_table=tables[rows + step], kv_lens=lengths + step)
            q = plan.attend(plan.attend(q, k, v) * 2, k, v)
        return q

    q, rows = normal(2, 4, 64, device=device), torch.tensor([0, 2], device=device)
    expected, next_layer = two_steps(q, rows), plan.attend(q, k, v)
    assert torch.equal(compiled()(two_steps)(q, rows), expected)
    assert torch.equal(plan.attend(q, k, v), next_layer)


def exported(function, inputs):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    tokens = {1: torch.export.Dim("tokens", min=2, max=4096)}
    return torch.export.export(Layer(), inputs, dynamic_shapes=(tokens,) * 3).module()


TRACERS = {
    "export": exported,
    "jit": lambda function, inputs: torch.jit.trace(function, inputs),
    "make_fx": lambda function, inputs: make_fx(function, tracing_mode="symbolic")(*inputs),
}


def dense(q, k, v):
    return flash_attn.flash_attn_func(q, k, v, causal=True)


def varlen(q, k, v):
    length = q.shape[1]
    bounds = torch.arange(3, dtype=torch.int32, device=q.device) * length
    flat = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn_3.flash_attn_varlen_func(*flat, bounds, bounds, length, length, causal=True)


def appending(q, k, v):
    caches = [q.new_zeros(2, 4096, 2, 64) for _ in range(2)]
    return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, causal=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [dense, varlen, appending])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_attends_to_other_inputs_of_another_length(device, tracer, function):
    def inputs(length):
        return tuple(normal(2, length, heads, 64, device=device) for heads in (4, 2, 2))

    graph, fresh = TRACERS[tracer](function, inputs(20)), inputs(33)
    assert_close(graph(*fresh).reshape(66, 4, 64), attend_each(*fresh, causal=True)[0])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", [torch.jit.trace, lambda f, inputs: make_fx(f)(*inputs)])
def test_a_traced_graph_holds_a_plans_calls(device, tracer):
    plan, (k, v) = decode_plan(device), normal(2, 2, 16, 2, 64, device=device)
    table = integers([[0], [1]], device)

    def step(q, lengths):
        plan.schedule(page_table=table, kv_lens=lengths + 1)
        return plan.attend(q, k, v)

    first, second = ((normal(2, 4, 64, device=device), integers([n, 9], device)) for n in (1, 5))
    assert torch.equal(tracer(step, first)(*second), step(*second))
