"""What no generation reaches, driven through SGLang's own pool and layer classes."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from plain_attention import assert_close, attend, attend_each, normal
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.eagle_utils import per_step_draft_out_cache_loc
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

FP8 = torch.float8_e4m3fn
PAGE, SLOTS = 4, 64


def create_runner(kv_dtype=torch.bfloat16, **changes):
    runner = {
        "model_config": SimpleNamespace(is_encoder_decoder=False, attention_chunk_size=None),
        "spec_algorithm": SpeculativeAlgorithm.NONE,
        "kv_index_translator": SimpleNamespace(is_translating=False),
        "kv_cache_dtype": kv_dtype,
        "use_mla_backend": False,
        "is_draft_worker": False,
        "page_size": PAGE,
        "req_to_token_pool": ReqToTokenPool(2, SLOTS, "cpu", False),
        "token_to_kv_pool": MHATokenToKVPool(SLOTS, PAGE, kv_dtype, 2, 64, 1, "cpu", False),
    }
    return SimpleNamespace(**runner | changes)


def create_backend(*arguments, **changes):
    load_plugins()
    with get_parallel().override(dcp_enabled=False):
        return ATTENTION_BACKENDS["quire"](create_runner(*arguments, **changes))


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


@pytest.mark.parametrize("branches", [1, 3])
def test_each_draft_step_sees_the_prompt_and_its_own_branch(prompt, branches):
    _, k, v, slots = prompt
    layer, steps = RadixAttention(8, 64, 0.1, 2, 0), 4
    changes = {"is_draft_worker": True, "draft_attention_backend": "quire", "page_size": 1}
    backend = create_backend(**changes)
    run_prompt(backend, layer, *prompt)
    pools = {name: getattr(backend, name) for name in ("req_to_token_pool", "token_to_kv_pool")}
    factory = DraftBackendFactory(create_runner(**changes, **pools), branches, steps)
    factory.draft_model_runner.model_config.hf_config = None
    factory.draft_model_runner.model_config.hf_text_config = None
    with get_context().override_server_args(), get_parallel().override(dcp_enabled=False):
        drafting = factory.create_decode_backend()

    new_slots = 40 + torch.randperm(branches * steps)
    backend.req_to_token_pool.req_to_token[1, len(slots) :][: len(new_slots)] = new_slots
    forward_batch = SimpleNamespace(
        forward_mode=ForwardMode.DECODE,
        req_pool_indices=torch.tensor([1]),
        seq_lens=torch.tensor([len(slots)]),
        out_cache_loc=new_slots,
    )
    drafting.init_forward_metadata(forward_batch)
    assert len(drafting.attn_backends) == steps - 1
    keys, values = k.expand(branches, -1, -1, -1), v.expand(branches, -1, -1, -1)
    written = per_step_draft_out_cache_loc(new_slots, 1, branches, steps)
    for step, step_slots in zip(drafting.attn_backends, written, strict=False):
        q, k, v = 2 * normal(branches, 8, 64), normal(branches, 2, 64), normal(branches, 2, 64)
        keys, values = torch.cat([keys, k[:, None]], 1), torch.cat([values, v[:, None]], 1)
        output = step.forward(q.flatten(1), k, v, layer, forward_batch).view_as(q)
        assert torch.equal(backend.token_to_kv_pool.get_key_buffer(0)[step_slots], k)
        assert_close(output, attend_each(q.split(1), keys, values, scale=0.1)[0])


def test_what_the_plugin_cannot_do_is_refused_by_name(prompt):
    with pytest.raises(NotImplementedError, match="float8_e5m2"):
        create_backend(torch.float8_e5m2)
    with pytest.raises(NotImplementedError, match="topk_indices"):
        run_prompt(create_backend(), RadixAttention(8, 64, 0.1, 2, 0), *prompt, topk_indices=[0])


@pytest.mark.parametrize(
    ("algorithm", "settings", "name"),
    [
        ("DFLASH", {}, "DFLASH"),
        ("EAGLE", {"speculative_adaptive": True}, "adaptive"),
        ("EAGLE", {"enable_multi_layer_eagle": True}, "multi-layer"),
        ("NGRAM", {"speculative_num_draft_tokens": 65}, "65 drafts"),
        ("NGRAM", {"enable_two_batch_overlap": True}, "two-batch"),
    ],
)
def test_some_speculation_is_refused_by_name(algorithm, settings, name):
    settings = {"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4} | settings
    with (
        get_context().override_server_args(**settings),
        pytest.raises(NotImplementedError, match=name),
    ):
        create_backend(spec_algorithm=SpeculativeAlgorithm[algorithm])


def test_no_signature_has_moved():
    ours = type(create_backend())
    overridden = [x for x in vars(ours) if inspect.isfunction(getattr(AttentionBackend, x, None))]
    assert len(overridden) == 8
    for name in overridden:
        theirs = inspect.getfullargspec(getattr(AttentionBackend, name)).args
        assert inspect.getfullargspec(getattr(ours, name)).args == theirs, name
