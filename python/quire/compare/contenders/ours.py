"""Quire, through its plans and its drop-in functions."""

from typing import Any

from torch import Tensor

import quire
from quire.compare.entry import Entry, require
from quire.compare.problem import Problem


def plan_for(problem: Problem) -> tuple[quire.Plan, int]:
    """A plan of exactly the problem's size, and the bytes of its workspace."""
    case, machine = problem.case, problem.machine
    require(case.table == "table", "Python has no tables of pointers; time them with `quire bench`")
    config = quire.Config(
        query_heads=case.heads_q,
        kv_heads=case.heads_kv,
        key_dim=case.dim_qk,
        value_dim=case.dim_v,
        dtype=problem.q.dtype,
        kv_dtype=problem.kv_dtype,
        causal=case.causal,
        latent=case.latent,
        page_size=case.page,
        table_form="ragged" if case.layout == "ragged" else "table",
        window=case.window or (-1, -1),
        batch_invariant=case.batch_invariant,
    )
    limits = quire.Limits(
        max_sequences=len(case.q_lens),
        max_tokens=sum(case.q_lens),
        max_query_len=max(case.q_lens),
        max_kv_len=max(case.kv_lens),
    )
    backend = quire.Backend(threads=0 if machine.is_gpu else machine.threads)
    return (
        quire.Plan(config, limits, machine.device, backend=backend),
        quire.Plan.workspace_bytes(config, limits, machine.device, backend=backend),
    )


def _arguments(problem: Problem) -> tuple[tuple[Tensor, ...], dict[str, Any], dict[str, Any]]:
    """The cache, what describes the batch, and what belongs to a layer."""
    case = problem.case
    batch = {"q_offsets": problem.indices(problem.q_starts)}
    if case.layout == "ragged":
        cache, batch["kv_offsets"] = problem.cache, problem.indices(problem.kv_starts)
    else:
        cache, batch["page_table"] = problem.pages
        batch["kv_lens"] = problem.indices(case.kv_lens)
    options: dict[str, Any] = {
        "scale": case.scale,
        "soft_cap": case.soft_cap,
        "sinks": problem.sinks,
    }
    if case.append:
        options |= zip(("new_k", "new_v"), map(problem.newest, problem.cache), strict=False)
    return cache, batch, options


def layer(problem: Problem, *, schedule_each_call: bool = False) -> Entry:
    """One layer of a step that has been scheduled."""
    if problem.case.one_call:
        return _one_call(problem)
    plan, workspace_bytes = plan_for(problem)
    cache, batch, options = _arguments(problem)

    def schedule() -> None:
        plan.schedule(**batch, num_tokens=len(problem.q))

    def call(*inputs: Tensor) -> Tensor:
        if schedule_each_call:
            schedule()
        return problem.project(plan.attend(*inputs, **options))

    schedule()
    return Entry(call, problem.q, cache, workspace_bytes=workspace_bytes, schedule=schedule)


def _one_call(problem: Problem) -> Entry:
    case = problem.case
    cache, batch, options = _arguments(problem)
    arguments: dict[str, Any] = {
        **batch,
        **options,
        "causal": case.causal,
        "window": case.window or (-1, -1),
        "batch_invariant": case.batch_invariant,
        "value_dim": case.dim_v if case.latent else None,
        "max_query_len": max(case.q_lens),
    }

    def call(q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        return quire.attention(q, k, v, **arguments)

    return Entry(call, problem.q, cache)


def step(problem: Problem) -> Entry:
    """A step of one layer, so that scheduling counts in full."""
    return layer(problem, schedule_each_call=True)


def dense_decode(problem: Problem) -> Entry:
    from quire.compat.flash_mla import dense_decode_fwd

    case = problem.case
    cache, table = problem.pages
    lengths = problem.indices(case.kv_lens)

    def call(q: Tensor, k: Tensor) -> Tensor:
        return dense_decode_fwd(
            q, k, case.dim_v, lengths, table, case.scale, case.causal, None, None
        )[0]

    return Entry(call, problem.batched(problem.q), cache, lambda output: output.flatten(0, 1))


def flash_attention(problem: Problem) -> Entry:
    from quire.compat.flash_attn import flash_attn_func

    return Entry(
        lambda q, k, v: flash_attn_func(q, k, v, causal=problem.case.causal),
        problem.batched(problem.q),
        tuple(map(problem.batched, problem.cache)),
        lambda output: output.flatten(0, 1),
    )
