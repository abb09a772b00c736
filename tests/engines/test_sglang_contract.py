"""What no generation on a CPU reaches, driven through SGLang's own pool and layer classes."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from plain_attention import assert_close, attend, normal
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

FP8 = torch.float8_e4m3fn
PAGE, SLOTS = 4, 64


def create_backend(kv_dtype=torch.bfloat16, **changes):
    load_plugins()
    runner = {
        "model_config": SimpleNamespace(is_encoder_decoder=False, attention_chunk_size=None),
        "spec_algorithm": SpeculativeAlgorithm.NONE,
        "kv_index_translator": SimpleNamespace(is_translating=False),
        "kv_cache_dtype": kv_dtype,
        "use_mla_backend": False,
        "page_size": PAGE,
        "req_to_token_pool": ReqToTokenPool(2, SLOTS, "cpu", False),
        "token_to_kv_pool": MHATokenToKVPool(SLOTS, PAGE, kv_dtype, 2, 64, 1, "cpu", False),
    }
    with get_parallel().override(dcp_enabled=False):
        return ATTENTION_BACKENDS["quire"](SimpleNamespace(**runner | changes))


def run_prompt(backend, layer, q, k, v, slots, **keywords):
    backend.req_to_token_pool.req_to_token[1, : len(slots)] = slots
    forward_batch = SimpleNamespace(
        forward_mode=ForwardMode.EXTEND,
        req_pool_indices=torch.tensor([1]),
        seq_lens=torch.tensor([len(q)]),
        extend_seq_lens=torch.tensor([len(q)], dtype=torch.int32),
        extend_seq_lens_cpu=[len(q)],
        out_cache_loc=slots,
    )
    backend.init_forward_metadata(forward_batch)
    return backend.forward(q.flatten(1), k, v, layer, forward_batch, **keywords).view_as(q)


@pytest.fixture
def prompt():
    torch.manual_seed(0)
    return 2 * normal(30, 8, 64), normal(30, 2, 64), normal(30, 2, 64), torch.arange(8, 38)


def test_sinks_a_cap_and_a_window_that_excludes_the_query(prompt):
    layer = RadixAttention(8, 64, 0.1, 2, 0, logit_cap=5.0, sliding_window_size=7)
    sinks = torch.nn.Parameter(normal(8) + 2)
    output = run_prompt(create_backend(), layer, *prompt, sinks=sinks)
    options = {"causal": True, "window": (7, -1), "scale": 0.1, "soft_cap": 5.0}
    assert_close(output, attend(*prompt[:3], sinks=sinks.detach(), **options)[0])


@pytest.mark.parametrize("given_as", [torch.tensor, float])
def test_an_fp8_pool_is_scaled_once(prompt, given_as):
    q, k, v, slots = prompt
    backend, layer = create_backend(FP8), RadixAttention(8, 64, 0.1, 2, 0)
    layer.k_scale, layer.v_scale = given_as(0.25), given_as(0.5)
    output = run_prompt(backend, layer, *prompt)
    keys, values = (x[slots].float() for x in backend.token_to_kv_pool.get_kv_buffer(0))
    assert torch.equal(keys, (k / 0.25).to(FP8).float())
    assert torch.equal(values, (v / 0.5).to(FP8).float())
    assert_close(output, attend(q, keys * 0.25, values * 0.5, causal=True, scale=0.1)[0])


def test_a_windowed_layer_uses_its_own_pool_and_slots(prompt):
    q, k, v, slots = prompt
    pool = SWAKVPool(SLOTS, SLOTS, PAGE, torch.bfloat16, 2, 64, [0], [1], "cpu")
    to_window = torch.arange(SLOTS).reshape(-1, PAGE).flip(0).flatten()
    pool.register_mapping(to_window)
    backend = create_backend(token_to_kv_pool=pool)
    for layer_id, reach, written in (0, 7, to_window[slots]), (1, -1, slots):
        layer = RadixAttention(8, 64, 0.1, 2, layer_id, sliding_window_size=reach)
        output = run_prompt(backend, layer, *prompt)
        assert torch.equal(pool.get_key_buffer(layer_id)[written], k)
        assert_close(output, attend(q, k, v, causal=True, window=(reach, -1), scale=0.1)[0])


def test_what_the_plugin_cannot_do_is_refused_by_name(prompt):
    with pytest.raises(NotImplementedError, match="speculative"):
        create_backend(spec_algorithm=SpeculativeAlgorithm.EAGLE)
    with pytest.raises(NotImplementedError, match="float8_e5m2"):
        create_backend(torch.float8_e5m2)
    with pytest.raises(NotImplementedError, match="topk_indices"):
        run_prompt(create_backend(), RadixAttention(8, 64, 0.1, 2, 0), *prompt, topk_indices=[0])


def test_no_signature_has_moved():
    ours = type(create_backend())
    overridden = [x for x in vars(ours) if inspect.isfunction(getattr(AttentionBackend, x, None))]
    assert len(overridden) == 7
    for name in overridden:
        theirs = inspect.getfullargspec(getattr(AttentionBackend, name)).args
        assert inspect.getfullargspec(getattr(ours, name)).args == theirs, name
