"""Causal self-attention under jax.jit: Quire's and JAX's own. JAX is imported only if one runs."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import quire
from quire.compare.contenders.ours import plan_for
from quire.compare.entry import Entry, Skip, require, require_gpu, require_memory
from quire.compare.problem import Problem


def _import_jax(problem: Problem) -> Any:
    # It would otherwise take most of the GPU's memory at once.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    try:
        jax.devices(problem.machine.device.type)
    except RuntimeError as error:
        raise Skip("this JAX was installed without CUDA") from error
    return jax


def _compiled(
    problem: Problem, function: Callable[..., Any], *, padded: bool, lengths: Tensor
) -> Entry:
    """Compiles function(q, k, v, lengths) ahead, which also gives the memory that XLA will use."""
    jax = _import_jax(problem)
    tensors = [problem.padded(t) if padded else t for t in (problem.q, problem.k, problem.v)]
    problem.machine.synchronize()
    q, k, v, last = (jax.dlpack.from_dlpack(tensor) for tensor in (*tensors, lengths))
    compiled = jax.jit(function).lower(q, k, v, last).compile()
    memory = compiled.memory_analysis()

    def unpack(output: Any) -> Tensor:
        tensor = torch.from_dlpack(output)
        return problem.unpadded(tensor) if padded else tensor

    return Entry(
        lambda q, k, v: compiled(q, k, v, last),
        q,
        (k, v),
        unpack,
        wait=jax.block_until_ready,
        allocated_bytes=memory.output_size_in_bytes + memory.temp_size_in_bytes,
    )


def ours(problem: Problem) -> Entry:
    longest, machine = max(problem.case.q_lens), problem.machine

    def attend(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        return quire.attention(
            q,
            k,
            v,
            q_offsets=offsets,
            kv_offsets=offsets,
            causal=True,
            max_query_len=longest,
            max_kv_len=longest,
            backend=quire.Backend(threads=0 if machine.is_gpu else machine.threads),
        )

    entry = _compiled(problem, attend, padded=False, lengths=problem.indices(problem.q_starts))
    entry.workspace_bytes = plan_for(problem)[1]  # Taken at run time, so XLA's figure lacks it.
    return entry


def _with_whole_scores(problem: Problem, attend: Callable[..., Any]) -> Entry:
    case = problem.case
    require_memory(problem, 10 * len(case.q_lens) * case.heads_q * max(case.q_lens) ** 2)
    return _compiled(problem, attend, padded=True, lengths=problem.indices(case.q_lens))


def naive(problem: Problem) -> Entry:
    jax = _import_jax(problem)
    jnp = jax.numpy

    def attend(q: Any, k: Any, v: Any, lengths: Any) -> Any:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * problem.case.scale
        weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    return _with_whole_scores(problem, attend)


def _built_in(problem: Problem, implementation: str) -> Callable[..., Any]:
    jax = _import_jax(problem)
    return lambda q, k, v, lengths: jax.nn.dot_product_attention(
        q,
        k,
        v,
        is_causal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )


def xla(problem: Problem) -> Entry:
    return _with_whole_scores(problem, _built_in(problem, "xla"))


def cudnn(problem: Problem) -> Entry:
    require_gpu(problem)
    require(problem.case.dtype != "fp32", "it takes only fp16 and bf16")
    lengths = problem.indices(problem.case.q_lens)
    return _compiled(problem, _built_in(problem, "cudnn"), padded=True, lengths=lengths)
