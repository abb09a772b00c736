"""Kernel libraries that may be installed. Those that schedule do so before timing."""

import itertools
from typing import Any

import torch
from torch import Tensor

from quire.compare.entry import Entry, require, require_gpu, require_no_options
from quire.compare.problem import Problem

_FLASHINFER_WORKSPACE_BYTES = 256 << 20
_VLLM_PAGE = 128  # Its default on a CPU.


def _require_16_bits_on_gpu(problem: Problem) -> None:
    require_gpu(problem)
    require(problem.case.dtype != "fp32", "it takes only fp16 and bf16")


def _flatten(output: Tensor) -> Tensor:
    return output.flatten(0, 1)


def _flash_options(problem: Problem) -> dict[str, Any]:
    case = problem.case
    _require_16_bits_on_gpu(problem)
    require_no_options(case, but=("window", "soft_cap"))
    return {"causal": case.causal, "window_size": case.window or (-1, -1), "softcap": case.soft_cap}


def _flash_varlen(problem: Problem, module: Any, options: dict[str, Any]) -> Entry:
    offsets = problem.indices(problem.q_starts), problem.indices(problem.kv_starts)
    longest = max(problem.case.q_lens), max(problem.case.kv_lens)
    return Entry(
        lambda q, k, v: module.flash_attn_varlen_func(q, k, v, *offsets, *longest, **options),
        problem.q,
        problem.cache,
    )


def flash_attention_2(problem: Problem) -> Entry:
    """Its pages are multiples of 256 tokens, so it gets contiguous keys."""
    import flash_attn

    case, options = problem.case, _flash_options(problem)
    require(case.dim_qk == case.dim_v, "it takes only keys and values of one size")
    if case.layout == "ragged" or not case.uniform:
        return _flash_varlen(problem, flash_attn, options)
    return Entry(
        lambda q, k, v: flash_attn.flash_attn_with_kvcache(q, k, v, **options),
        problem.batched(problem.q),
        tuple(map(problem.batched, problem.cache)),
        _flatten,
    )


def flash_attention_3(problem: Problem) -> Entry:
    import flash_attn_interface as module

    case, options = problem.case, _flash_options(problem)
    if case.layout == "ragged":
        return _flash_varlen(problem, module, options)
    cache, table = problem.pages
    options |= {
        "cache_seqlens": problem.indices(case.kv_lens),
        "page_table": table,
        "cu_seqlens_q": problem.indices(problem.q_starts),
        "max_seqlen_q": max(case.q_lens),
        "softmax_scale": case.scale,
    }

    def call(q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        if v is not None:
            return module.flash_attn_with_kvcache(q, k, v, **options)
        (qv, q_rope), (v, k_rope) = q.split(case.dim_v, -1), k.split(case.dim_v, -1)
        return module.flash_attn_with_kvcache(q_rope, k_rope, v, qv=qv, **options)

    return Entry(call, problem.q, cache)


def flash_mla(problem: Problem) -> Entry:
    import flash_mla as module

    case = problem.case
    _require_16_bits_on_gpu(problem)
    require_no_options(case)
    require(case.latent and case.page == 64, "it takes only absorbed MLA in pages of 64")
    require(len(set(case.q_lens)) == 1, "it takes only queries of one length")
    cache, table = problem.pages
    lengths = problem.indices(case.kv_lens)
    schedule = module.get_mla_metadata(lengths, case.q_lens[0] * case.heads_q, case.heads_kv)

    def call(q: Tensor, k: Tensor) -> Tensor:
        return module.flash_mla_with_kvcache(
            q, k, table, lengths, case.dim_v, *schedule, case.scale, case.causal
        )[0]

    return Entry(call, problem.batched(problem.q), cache, _flatten)


def flashinfer(problem: Problem) -> Entry:
    import flashinfer as module

    case = problem.case
    _require_16_bits_on_gpu(problem)
    require_no_options(case)
    workspace = problem.q.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    q_offsets, heads = problem.indices(problem.q_starts), (case.heads_q, case.heads_kv)
    types = {"q_data_type": problem.q.dtype, "kv_data_type": problem.k.dtype}
    if case.layout == "ragged":
        wrapper = module.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        kv_offsets = problem.indices(problem.kv_starts)
        wrapper.plan(
            q_offsets, kv_offsets, *heads, case.dim_qk, case.dim_v, causal=case.causal, **types
        )
        return Entry(wrapper.run, problem.q, problem.cache)

    cache, table = problem.pages
    counts = [-(-length // case.page) for length in case.kv_lens]
    offsets = problem.indices([0, *itertools.accumulate(counts)])
    entries = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    if case.latent:
        wrapper = module.mla.BatchMLAPagedAttentionWrapper(workspace)
        shape = case.heads_q, case.dim_v, case.dim_qk - case.dim_v, case.page
        lengths = problem.indices(case.kv_lens)
        wrapper.plan(q_offsets, offsets, entries, lengths, *shape, case.causal, case.scale, **types)
        return Entry(
            lambda q, k: wrapper.run(*q.split(case.dim_v, -1), *k[:, :, 0].split(case.dim_v, -1)),
            problem.q,
            cache,
        )

    last_page = problem.indices([(length - 1) % case.page + 1 for length in case.kv_lens])
    pages = offsets, entries, last_page, *heads, case.dim_qk, case.page
    if max(case.q_lens) == 1:
        wrapper = module.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*pages, **types)
    else:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(q_offsets, *pages, causal=case.causal, **types)
    return Entry(lambda q, k, v: wrapper.run(q, (k, v)), problem.q, cache)


def vllm_on_cpu(problem: Problem) -> Entry:
    from vllm import _custom_ops as ops
    from vllm.v1.attention.backends import cpu_attn

    case = problem.case
    require(hasattr(torch.ops._C, "cpu_attention_with_kv_cache"), "this vLLM has no CPU kernels")
    isa = cpu_attn._get_attn_isa(problem.q.dtype, _VLLM_PAGE, case.dim_qk)
    table, slots, count = problem.shuffled_table(_VLLM_PAGE)
    keys, values = problem.k.new_zeros(2, count, case.heads_kv, _VLLM_PAGE, case.dim_qk)
    ops.cpu_attn_reshape_and_cache(problem.k, problem.v, keys, values, slots, isa)
    batch = {
        "query_start_loc": problem.indices(problem.q_starts),
        "seq_lens": problem.indices(case.kv_lens),
        "causal": case.causal,
    }
    shape = len(case.q_lens), case.heads_q, case.heads_kv, case.dim_qk
    schedule = ops.cpu_attn_get_scheduler_metadata(
        *shape,
        dtype=problem.q.dtype,
        sliding_window_size=-1,
        isa=isa,
        enable_kv_split=True,
        **batch,
    )
    options = {"alibi_slopes": None, "sliding_window": -1, "softcap": 0.0, "s_aux": None, **batch}

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = torch.empty_like(q)
        ops.cpu_attention_with_kv_cache(
            q,
            k,
            v,
            output,
            scale=case.scale,
            block_table=table,
            scheduler_metadata=schedule,
            **options,
        )
        return output

    return Entry(call, problem.q, (keys, values))
