"""What vLLM asks of the plugin only on a GPU, put to it with vLLM's own classes on the CPU."""

import inspect
import logging
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from plain_attention import assert_close, attend_each, normal, offsets
from vllm.config import AttentionConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
)
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

import quire.vllm
from quire import Plan

load_general_plugins()
GQA, MLA = AttentionBackendEnum.QUIRE.get_class(), AttentionBackendEnum.QUIRE_MLA.get_class()
SPARSE = AttentionBackendEnum.QUIRE_MLA_SPARSE.get_class()
PREFILL = MLAPrefillBackendEnum.QUIRE.get_class()


def objections(backend, capability=(9, 0), **settings):
    plain = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    selector = AttentionSelectorConfig(**plain | settings)
    reasons = backend.validate_configuration(
        device_capability=DeviceCapability(*capability), **selector._asdict()
    )
    return "; ".join(reasons)


def test_installing_the_plugin_changes_no_default():
    assert not AttentionBackendEnum.CPU_ATTN.get_path().startswith("quire")
    assert not AttentionBackendEnum.CUSTOM.is_overridden()


@pytest.mark.parametrize(("asked", "given"), [("QUIRE", "QUIRE"), (None, "FLASH_ATTN_DIFFKV")])
def test_a_model_that_names_its_own_backend_gets_quire_only_if_asked(asked, given):
    with set_current_vllm_config(VllmConfig(attention_config=AttentionConfig(backend=asked))):
        assert AttentionBackendEnum.FLASH_ATTN_DIFFKV.get_class().get_name() == given


@pytest.mark.parametrize(("version", "warns"), [("0.33.1+cu130", False), ("0.34.0", True)])
def test_an_untested_version_is_named(version, warns, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with mock.patch.object(logging.getLogger("vllm.quire"), "warning") as warning:
        quire.vllm.register.__wrapped__()
    assert [call.args[-1] for call in warning.call_args_list] == [version] * warns


def test_the_names_parse_and_reach_a_process_that_has_loaded_no_plugin():
    config = AttentionConfig(backend="quire_mla", mla_prefill_backend="quire")
    program = (
        "import pickle, sys; config = pickle.load(sys.stdin.buffer); "
        "print(config.backend.get_path(), config.mla_prefill_backend.name)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(config))
    assert printed.decode().splitlines()[-1] == "quire.vllm._mla.QuireMlaBackend QUIRE"


def test_the_gpu_platform_accepts_what_quire_computes():
    assert not objections(GQA, has_sink=True, has_sliding_window=True, use_dcp=True)
    assert not objections(GQA, (8, 0), head_size=72, kv_cache_dtype="fp8", use_batch_invariant=True)
    assert not objections(MLA, head_size=576, use_mla=True, kv_cache_dtype="fp8", use_dcp=True)
    assert not objections(GQA, (8, 0), head_size=512, use_mm_prefix=True)
    assert not objections(MLA, (8, 0), head_size=320, use_mla=True)
    sparse = {"head_size": 576, "use_mla": True, "use_sparse": True, "has_sink": True}
    assert not objections(SPARSE, (8, 0), kv_cache_dtype="fp8_ds_mla", **sparse)
    assert "DCP" in objections(SPARSE, use_dcp=True, **sparse)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"head_size": 1024}, "head_size"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"capability": (7, 5)}, "compute capability"),
        ({"attn_type": "encoder_only"}, "attention type"),
        ({"use_mla": True, "use_sparse": True}, "--attention-backend QUIRE_MLA_SPARSE"),
        ({"use_mla": True}, "--attention-backend QUIRE_MLA"),
    ],
)
def test_the_gpu_platform_is_told_what_it_does_not(settings, reason):
    assert reason in objections(GQA, **settings)


@pytest.mark.parametrize(
    ("backend", "has_images", "support"),
    [
        *((backend, False, AttentionCGSupport.ALWAYS) for backend in (GQA, MLA, SPARSE)),
        (GQA, True, AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE),
    ],
)
def test_graphs_are_declared_for_mixed_batches_without_images(backend, has_images, support):
    config = SimpleNamespace(model_config=SimpleNamespace(is_mm_prefix_lm=has_images))
    assert backend.get_builder_cls().get_cudagraph_support(config, None) == support


@pytest.mark.parametrize(
    "ours",
    [PREFILL, *(x for b in (GQA, MLA, SPARSE) for x in (b, b.get_impl_cls(), b.get_builder_cls()))],
    ids=lambda cls: cls.__name__,
)
def test_no_signature_has_moved(ours):
    assert not inspect.isabstract(ours)
    compared = 0
    for name, method in inspect.getmembers(ours, inspect.isroutine):
        owners = [cls for cls in ours.__mro__ if name in vars(cls)]
        theirs = [cls for cls in owners if cls.__module__.startswith("vllm")]
        if theirs and owners[0] is not theirs[0] and name != "__init__":
            inherited = inspect.signature(getattr(theirs[0], name))
            # Ours may end with a parameter that only a later release passes.
            taken = list(inspect.signature(method).parameters)
            assert taken[: len(inherited.parameters)] == list(inherited.parameters), name
            compared += 1
    assert compared > 0


def test_only_static_fp8_is_fused_and_an_mla_prefill_writes_it():
    prefill = PREFILL(4, 0.1, 512, 128, 64, 128, None)
    with set_current_vllm_config(VllmConfig()):
        layer = GQA.get_impl_cls()(8, 64, 0.1)
    for fuses in prefill.supports_quant_output, layer.fused_output_quant_supported:
        assert fuses(kFp8StaticTensorSym) and not fuses(kFp8DynamicTokenSym)
    prefill.prepare_metadata(SimpleNamespace(query_start_loc=offsets([40, 3]), max_query_len=40))
    q, k, v = normal(43, 4, 192), normal(43, 4, 192), normal(43, 4, 128)
    out = torch.empty_like(v, dtype=torch.float8_e4m3fn)
    prefill.run_prefill_new_tokens(q, k, v, False, out, torch.tensor([0.02]))
    expected = prefill.run_prefill_new_tokens(q, k, v, False).float()
    torch.testing.assert_close(out.float() * 0.02, expected, rtol=0.07, atol=1e-3)


def test_the_layers_of_an_mla_prefill_share_one_schedule_a_step():
    prefill = PREFILL(4, 0.1, 512, 128, 64, 128, None)
    steps = [100, 3], [5, 90], [130]  # The first two are of like size.
    with mock.patch.object(Plan, "schedule", autospec=True, side_effect=Plan.schedule) as schedule:
        for lengths in steps:
            tokens = sum(lengths)
            prefill.prepare_metadata(
                SimpleNamespace(query_start_loc=offsets(lengths), max_query_len=max(lengths))
            )
            for _ in range(2):
                q, k, v = (normal(tokens, 4, dim) for dim in (192, 192, 128))
                out, lse = prefill.run_prefill_new_tokens(q, k, v, True)
                sequences = (x.split(lengths) for x in (q, k, v))
                expected = attend_each(*sequences, causal=True, scale=0.1)
                assert lse.is_contiguous()
                assert_close(out, expected[0])
                assert_close(lse.T, expected[1])
    plans = [call.args[0] for call in schedule.call_args_list]
    assert len(plans) == len(steps)
    assert plans[0] is plans[1]


@pytest.mark.parametrize("will_be_merged", [False, True])
def test_an_mla_prefill_writes_the_layers_output_unless_it_will_be_merged(will_be_merged):
    prefill = PREFILL(4, 0.1, 512, 128, 64, 128, None)
    prefill.prepare_metadata(SimpleNamespace(query_start_loc=offsets([43]), max_query_len=43))
    q, k, v = (normal(43, 4, dim) for dim in (192, 192, 128))
    prefill.destination = output = v.new_zeros(43, 4 * 128)
    prefill.run_prefill_new_tokens(q, k, v, will_be_merged)
    prefill.run_prefill_new_tokens(q, k, -v, False)  # Another layer's, which names no output.
    expected = attend_each([q], [k], [v], causal=True, scale=0.1)[0].flatten(1)
    assert_close(output, torch.zeros_like(expected) if will_be_merged else expected)


def test_mla_prefill_over_a_cached_context_matches_vllms_own():
    """vLLM's CPU platform never chunks an MLA prompt, so no generation gets here."""
    torch.manual_seed(0)
    chunk = SimpleNamespace(
        query_start_loc=offsets([40, 3]),
        max_query_len=40,
        cu_seq_lens=offsets([70, 130]),
        max_seq_len=130,
    )
    q, k, v = normal(43, 4, 192), normal(200, 4, 192), normal(200, 4, 256)[..., 128:]
    ours, theirs = (
        backend(4, 0.1, 512, 128, 64, 128, None).run_prefill_context_chunk(chunk, q, k, v)
        for backend in (PREFILL, MLAPrefillBackendEnum.CPU.get_class())
    )
    assert ours[1].is_contiguous()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)
