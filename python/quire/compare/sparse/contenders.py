"""Quire's plans, and the sparse kernels of the FlashMLA in vLLM's wheel, on the same bytes."""

import math
from typing import Any

import torch
from torch import Tensor

import quire
from quire.compare.entry import Entry, require
from quire.compare.sparse.cases import PAGE
from quire.compare.sparse.problem import Indexed, Selected

_FLASH_MLA_HEADS = 64  # It takes no fewer.


def _plan(problem: Selected | Indexed, **fields: Any) -> tuple[quire.Plan, int]:
    """A plan of exactly the problem's size, and the bytes of its workspace."""
    case, machine = problem.case, problem.machine
    fields |= {"kv_format": case.kv_format, "table_form": "table" if case.kv_format else "ragged"}
    config = quire.Config(
        query_heads=case.heads,
        kv_heads=1,
        key_dim=case.dim,
        dtype=torch.bfloat16,
        latent=True,
        page_size=PAGE,
        **fields,
    )
    limits = quire.Limits(
        max_sequences=case.batch,
        max_tokens=case.tokens,
        max_query_len=case.queries,
        max_kv_len=case.keys,
    )
    backend = quire.Backend(threads=0 if machine.is_gpu else machine.threads)
    return (
        quire.Plan(config, limits, machine.device, backend=backend),
        quire.Plan.workspace_bytes(config, limits, machine.device, backend=backend),
    )


def attend(problem: Selected) -> Entry:
    """It returns all that FlashMLA does: the LSE and, in prefill, the largest scores."""
    case, (slots, *extra_slots) = problem.case, problem.slots
    plan, workspace_bytes = _plan(
        problem,
        value_dim=512,
        causal=False,
        slots=True,
        max_entries=slots.shape[-1],
        max_extra_entries=case.k if extra_slots else 0,
    )
    plan.schedule(num_sequences=case.batch, num_tokens=case.tokens)
    options: dict[str, Any] = {
        "selection": quire.Selection(slots, slots=True),
        "scale": case.scale,
        "sinks": problem.sinks,
        "return_lse": True,
        "lse_omits_sinks": True,
        "empty_lse": math.inf,
    }
    if case.kind == "prefill":
        options["max_scores"] = problem.q.new_empty(problem.q.shape[:-1], dtype=torch.float32)
    view = problem.caches[0].view

    def call(q: Tensor, first: Tensor, second: Tensor | None = None) -> Tensor:
        extra = None if second is None else quire.ExtraKeys(view(second), extra_slots[0])
        return plan.attend(q, view(first), extra=extra, **options)[0]

    memory = tuple(cache.memory for cache in problem.caches)
    return Entry(call, problem.q, memory, workspace_bytes=workspace_bytes)


def top_keys(problem: Indexed) -> Entry:
    case, cache = problem.case, problem.cache
    plan, workspace_bytes = _plan(problem, causal=True, max_entries=case.k)
    lengths = cache.table.new_full((case.batch,), case.keys)
    plan.schedule(page_table=cache.table, kv_lens=lengths, num_tokens=case.tokens)

    def call(q: Tensor, memory: Tensor) -> Tensor:
        return plan.top_keys(q, problem.weights, cache.view(memory))

    return Entry(call, problem.q, (cache.memory,), workspace_bytes=workspace_bytes)


def flash_mla(problem: Selected) -> Entry:
    """Its heads are padded and its schedule is made beforehand."""
    require(problem.machine.is_gpu, "it needs a GPU")
    require(torch.cuda.get_device_capability()[0] == 9, "it needs a Hopper GPU")
    from vllm.third_party.flashmla import flash_mla_interface as module

    return flash_mla_entry(problem, module)


def flash_mla_entry(problem: Selected, module: Any) -> Entry:
    case, (slots, *extra_slots) = problem.case, problem.slots
    missing = max(_FLASH_MLA_HEADS - case.heads, 0)
    query = torch.nn.functional.pad(problem.q, (0, 0, 0, missing)) if missing else problem.q
    sinks = None if problem.sinks is None else torch.nn.functional.pad(problem.sinks, (0, missing))
    schedule, view = module.get_mla_metadata()[0], problem.caches[0].view

    def prefill(q: Tensor, memory: Tensor) -> Tensor:
        return module.flash_mla_sparse_fwd(q[0], view(memory), slots[0].unsqueeze(1), case.scale)[0]

    def decode(q: Tensor, first: Tensor, second: Tensor | None = None) -> Tensor:
        return module.flash_mla_with_kvcache(
            q,
            view(first),
            None,
            None,
            512,
            schedule,
            softmax_scale=case.scale,
            is_fp8_kvcache=True,
            indices=slots,
            attn_sink=sinks,
            extra_k_cache=None if second is None else view(second),
            extra_indices_in_kvcache=None if second is None else extra_slots[0],
        )[0]

    return Entry(
        prefill if case.kind == "prefill" else decode,
        query,
        tuple(cache.memory for cache in problem.caches),
        lambda output: output[..., : case.heads, :],
    )
