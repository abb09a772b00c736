"""FlashMLA's sparse functions, against plain torch and, on Hopper, against vLLM's build of them."""

import math

import pytest
import torch
from plain_attention import assert_close, integers, normal
from plain_sparse import FP8, attend_listed, latent_cache, listed, random_entries
from torch.utils._python_dispatch import TorchDispatchMode

from quire.compat import flash_mla

SCALE = 0.06


@pytest.fixture
def original(gpu):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    name = "vllm.third_party.flashmla.flash_mla_interface"
    return pytest.importorskip(name, exc_type=ImportError)


def random_sinks(heads, device):
    """As large as the LSE, so that they matter. Engines pad them with minus infinity."""
    sinks = 5 + torch.randn(heads, device=device)
    sinks[0] = -math.inf
    return sinks


def decode_problem(device, kv_format, *, heads, k, queries=2, everything=True):
    """The arguments, and each token's keys. The first token of sequence 1 has none.

    The original takes a multiple of 64 indices, of which only -1 is skipped, and with 656 bytes
    neither lengths nor a second cache.
    """
    cache, keys = latent_cache(kv_format, 4, 64, device)
    indices = random_entries(3, queries, k, keys=len(keys))
    indices[1, 0] = -1
    arguments = {
        "q": normal(3, queries, heads, keys.shape[1], device=device),
        "k_cache": cache,
        "indices": indices.to(device),
        "attn_sink": random_sinks(heads, device) if everything else None,
    }
    if not everything or kv_format != "latent584":
        return arguments, [listed(keys, row) for row in indices.flatten(0, 1)]

    second, more = latent_cache(kv_format, 50, 2, device)
    extra = random_entries(3, queries, 64, keys=len(more))
    lengths, extra_lengths = [k, 5, k // 2 + 1], [33, 0, 64]
    arguments |= {
        "topk_length": integers(lengths, device),
        "extra_k_cache": second,
        "extra_indices_in_kvcache": extra.to(device),
        "extra_topk_length": integers(extra_lengths, device),
    }
    return arguments, [
        torch.cat([listed(keys, indices[s, i], lengths[s]), listed(more, extra[s, i], count)])
        for s, count in enumerate(extra_lengths)
        for i in range(queries)
    ]


def decode(module, **arguments):
    fixed = {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "softmax_scale": SCALE}
    fixed |= {"tile_scheduler_metadata": module.get_mla_metadata()[0], "is_fp8_kvcache": True}
    return module.flash_mla_with_kvcache(**fixed | arguments)


def prefill_problem(device, dim, *, heads, k, everything=True):
    """Token 1 has no keys, and some indices lie beyond kv. The original takes multiples of 128."""
    cache, keys = latent_cache(None, 200, 1, device, dim)
    indices = random_entries(5, 1, k, keys=220)
    indices[1] = -1
    lengths = [k, k, 3, k // 2 + 1, k - 1] if everything else [k] * 5
    arguments = {
        "q": normal(5, heads, dim, device=device),
        "kv": cache[:, 0],
        "indices": indices.to(device),
        "sm_scale": SCALE,
        "attn_sink": random_sinks(heads, device) if everything else None,
        "topk_length": integers(lengths, device) if everything else None,
    }
    return arguments, list(map(listed, [keys] * 5, indices[:, 0], lengths))


def assert_same(ours, theirs):
    """Each of two results may be as far from the truth as assert_close allows."""
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        tolerance = 2.5e-2 if actual.dtype == torch.bfloat16 else 8e-3
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize("kv_format", [None, "latent656", "latent584"])
def test_sparse_decode(device, kv_format, queries):
    arguments, seen = decode_problem(device, kv_format, heads=8, k=20, queries=queries)
    q = arguments["q"]
    buffer = q.new_empty(3, queries, 8, 512)
    out, lse = decode(flash_mla, **arguments, is_fp8_kvcache=kv_format is not None, out=buffer)
    expected = attend_listed(q.flatten(0, 1), seen, SCALE, arguments["attn_sink"])
    assert out is buffer
    assert_close(out.flatten(0, 1), expected[0])
    assert_close(lse.transpose(1, 2).flatten(0, 1), expected[1].nan_to_num(neginf=math.inf))


@pytest.mark.parametrize("dim", [576, 512])
def test_sparse_prefill(device, dim):
    arguments, seen = prefill_problem(device, dim, heads=8, k=20)
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(**arguments)
    expected = attend_listed(arguments["q"], seen, SCALE, arguments["attn_sink"])
    assert_close(out, expected[0])
    assert_close(lse, expected[1].nan_to_num(neginf=math.inf))
    assert_close(max_logits, expected[2])


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_the_cache_may_be_any_kind_of_bytes(dtype):
    arguments, _ = decode_problem("cpu", "latent584", heads=8, k=20)
    caches = {name: arguments[name].view(dtype) for name in ("k_cache", "extra_k_cache")}
    assert torch.equal(
        decode(flash_mla, **arguments | caches)[0], decode(flash_mla, **arguments)[0]
    )


def test_quire_is_the_only_operator_that_computes():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and "empty" not in operator.name():
                computing.append(operator.name())
            return operator(*args, **kwargs or {})

    computing = []
    of_decode, _ = decode_problem("cpu", "latent584", heads=8, k=20)
    of_prefill, _ = prefill_problem("cpu", 576, heads=8, k=20)
    with Recorder():
        decode(flash_mla, **of_decode)
        flash_mla.flash_mla_sparse_fwd(**of_prefill)
    assert computing == ["quire::run"] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "causal is True"),
        ({"is_fp8_kvcache": False}, "pass is_fp8_kvcache=True"),
        ({"k_cache": torch.zeros(1, 64, 1, 528).byte()}, "k_cache has 528 bytes"),
        ({"indices": torch.zeros(3, 2, 20).long()}, "indices's dtype is int64"),
        ({"topk_length": integers([1])}, r"topk_length has shape \(1,\)"),
        ({"extra_indices_in_kvcache": None}, "needs extra_indices_in_kvcache"),
        ({"extra_k_cache": torch.zeros(1, 2, 1, 288).byte()}, "extra_k_cache has shape"),
    ],
)
def test_a_mistake_has_the_originals_name(changes, message):
    arguments, _ = decode_problem("cpu", "latent584", heads=8, k=20)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        decode(flash_mla, **arguments | changes)


@pytest.mark.parametrize("everything", [False, True], ids=["bare", "every option"])
@pytest.mark.parametrize(("heads", "k", "queries"), [(64, 64, 1), (64, 2048, 2), (128, 512, 2)])
@pytest.mark.parametrize("kv_format", ["latent656", "latent584"])
def test_decode_agrees_with_the_original(original, kv_format, heads, k, queries, everything):
    shape = {"heads": heads, "k": k, "queries": queries, "everything": everything}
    arguments, _ = decode_problem("cuda", kv_format, **shape)
    assert_same(decode(flash_mla, **arguments), decode(original, **arguments))


@pytest.mark.parametrize("everything", [False, True], ids=["bare", "every option"])
@pytest.mark.parametrize(("heads", "k"), [(64, 128), (128, 2048)])
@pytest.mark.parametrize("dim", [576, 512])
def test_prefill_agrees_with_the_original(original, dim, heads, k, everything):
    arguments, _ = prefill_problem("cuda", dim, heads=heads, k=k, everything=everything)
    ours = flash_mla.flash_mla_sparse_fwd(**arguments)
    assert_same(ours, original.flash_mla_sparse_fwd(**arguments))
