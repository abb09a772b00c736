"""The FlashAttention-3 and FlashMLA in vLLM's wheel, called as its backends call them."""

from typing import Any

import torch
from torch import Tensor

from quire.compare.entry import Entry, require, require_gpu, require_no_options
from quire.compare.problem import Problem

_FP8_QUERY_ERROR = 0.08  # Of the output's norm. Rounding queries and weights costs up to 0.04.


def _require_hopper(problem: Problem) -> None:
    require_gpu(problem)
    require(torch.cuda.get_device_capability()[0] == 9, "it needs a Hopper GPU")
    require(problem.case.dtype != "fp32", "it takes only fp16 and bf16")


def flash_attention_3(problem: Problem) -> Entry:
    """Over an FP8 cache its queries are FP8 too. It has no FP8 MLA, and gets a 16-bit copy."""
    _require_hopper(problem)
    from vllm.vllm_flash_attn import flash_attn_interface as module

    case, q = problem.case, problem.q
    require_no_options(case, but=("kv_dtype", "window", "soft_cap", "sinks", "batch_invariant"))
    shape = {
        "cu_seqlens_q": problem.indices(problem.q_starts),
        "max_seqlen_q": max(case.q_lens),
        "max_seqlen_k": max(case.kv_lens),
        "causal": case.causal,
        "window_size": case.window or (-1, -1),
        "num_splits": 1 if case.batch_invariant else 0,
    }
    options: dict[str, Any] = {
        "fa_version": 3,
        "softmax_scale": case.scale,
        "softcap": case.soft_cap,
        "s_aux": None if problem.sinks is None else problem.sinks.to(q.dtype),
    }
    if case.layout == "ragged":
        cache, options["cu_seqlens_k"] = problem.cache, problem.indices(problem.kv_starts)
    else:
        cache, options["block_table"] = problem.pages
        options["seqused_k"] = problem.indices(case.kv_lens)
    if case.latent:
        cache = (cache[0].to(q.dtype),)
        options["q_v"], q = (part.contiguous() for part in q.split(case.dim_v, -1))
    elif case.kv_dtype:
        q = q.to(cache[0].dtype)

    def schedule() -> Any:
        return module.get_scheduler_metadata(
            batch_size=len(case.q_lens),
            num_heads_q=case.heads_q,
            num_heads_kv=case.heads_kv,
            headdim=q.shape[-1],
            headdim_v=case.dim_v,
            cache_seqlens=options["seqused_k"],
            qkv_dtype=q.dtype,
            page_size=case.page,
            has_softcap=case.soft_cap > 0,
            **shape,
        )

    def call(q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        if v is None:
            v, k = k.split(case.dim_v, -1)
        return module.flash_attn_varlen_func(q, k, v, **shape, **options)

    entry = Entry(call, q, cache, relative_error=_FP8_QUERY_ERROR if q.itemsize == 1 else None)
    if case.layout != "ragged" and not case.one_call:
        options["scheduler_metadata"], entry.schedule = schedule(), schedule
    return entry


def flash_mla(problem: Problem) -> Entry:
    """Over FP8 it gets a 16-bit copy. It schedules within a call, so only one-call cases pay."""
    _require_hopper(problem)
    case = problem.case
    require(case.latent and case.page == 64, "it takes only absorbed MLA in pages of 64")
    require(len(set(case.q_lens)) == 1, "it takes only queries of one length")
    require_no_options(case, but=("kv_dtype",))
    from vllm.third_party.flashmla import flash_mla_interface as module

    (cache,), table = problem.pages
    lengths, kept = problem.indices(case.kv_lens), module.get_mla_metadata()[0]

    def call(q: Tensor, k: Tensor) -> Tensor:
        schedule = module.get_mla_metadata()[0] if case.one_call else kept
        return module.flash_mla_with_kvcache(
            q, k, table, lengths, case.dim_v, schedule, softmax_scale=case.scale, causal=case.causal
        )[0]

    query = problem.batched(problem.q)
    return Entry(call, query, (cache.to(query.dtype),), lambda output: output.flatten(0, 1))
