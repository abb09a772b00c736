from functools import partial

import pytest
import torch
from plain_attention import assert_close, attend_each, integers, normal, offsets, paged_batch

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
