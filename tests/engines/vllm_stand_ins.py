"""Lets vLLM build a model where parts of it that have no bearing on Quire are missing."""

import importlib.util
import sys
from types import SimpleNamespace

import torch
from tiny_models import scaled_to_e4m3
from vllm.platforms import current_platform


def install():
    (_for_a_cpu if current_platform.is_cpu() else _for_a_gpu)()


class PlainExperts(torch.nn.Module):
    """gpt-oss's experts in PyTorch, for a model in which each of them takes every token."""

    def __init__(self, vllm_config, layer_idx, prefix):
        super().__init__()
        config = vllm_config.model_config.hf_config
        count, outer, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        assert config.num_experts_per_tok == count
        self.router = torch.nn.Linear(outer, count).requires_grad_(False)
        self.experts = torch.nn.Module()
        for name, rows, columns in ("w13", 2 * inner, outer), ("w2", outer, inner):
            for part, shape in ("weight", (count, rows, columns)), ("bias", (count, rows)):
                parameter = torch.nn.Parameter(torch.empty(shape), requires_grad=False)
                self.experts.register_parameter(f"{name}_{part}", parameter)

    def forward(self, x):
        experts = self.experts
        both = x @ experts.w13_weight.mT + experts.w13_bias[:, None]
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        outputs = hidden @ experts.w2_weight.mT + experts.w2_bias[:, None]
        return (outputs * self.router(x).softmax(-1).T[..., None]).sum(0)


def _for_a_gpu():
    from triton.runtime import Autotuner
    from vllm.model_executor.layers import sparse_attn_indexer

    # Tuning the kernels of linear attention takes minutes, and any candidate is right.
    candidates = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, arguments: candidates(tuner, arguments)[:1]
    if importlib.util.find_spec("vllm._moe_C_stable_libtorch") is None:
        from vllm.model_executor.models import gpt_oss

        gpt_oss.TransformerBlock.mlp_cls = PlainExperts
    # The indexer's constructor asks for DeepGEMM, which Quire then replaces.
    sparse_attn_indexer.has_deep_gemm = lambda: True
    if importlib.util.find_spec("cutlass") is None:  # vLLM then takes its Triton kernel.
        sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = SimpleNamespace(
            fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *args, **kwargs: False
        )


def _for_a_cpu():
    """This platform refuses every sparse backend, and rounds the indexer's queries in Triton."""
    from vllm.model_executor.models import deepseek_v2

    stock = current_platform.get_attn_backend_cls

    def choose(backend, attn_selector_config, **options):
        if attn_selector_config.use_sparse:
            return backend.get_path()
        return stock(backend, attn_selector_config, **options)

    current_platform.get_attn_backend_cls = choose
    deepseek_v2.per_token_group_quant_fp8 = lambda x, *args, **kwargs: scaled_to_e4m3(x)
