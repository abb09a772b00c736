"""PyTorch's attention. Each gets contiguous keys in the layout that it likes, never pages."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from quire.compare.entry import (
    Entry,
    Skip,
    require,
    require_gpu,
    require_memory,
    require_no_options,
)
from quire.compare.problem import Problem

# ---- Sequences of one length ----


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2).contiguous()


def _tokens_first(output: Tensor) -> Tensor:
    return output.transpose(1, 2).flatten(0, 1)


def _needs_mask(problem: Problem) -> bool:
    return problem.case.causal and problem.case.q_lens[0] > 1


def _require_plain_batch(problem: Problem) -> None:
    require_no_options(problem.case)
    require(problem.case.uniform, "it takes only sequences of one length")


def sdpa(problem: Problem, *, materialize_mask: bool = False) -> Entry:
    """scaled_dot_product_attention, with the kernel of its own choice."""
    _require_plain_batch(problem)
    case = problem.case
    if case.latent:
        return _absorbed(problem, lambda q, k, v: scaled_dot_product_attention(q, k, v))
    queries, keys = case.q_lens[0], case.kv_lens[0]
    is_causal, mask = _needs_mask(problem) and queries == keys, None
    if _needs_mask(problem) and not is_causal:  # is_causal would align the mask to the first key.
        if materialize_mask or not problem.machine.is_gpu:
            mask = problem.q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        else:
            from torch.nn.attention.bias import causal_lower_right

            mask = causal_lower_right(queries, keys)
    grouped = case.heads_q != case.heads_kv
    q, k, v = (_heads_first(problem.batched(rows)) for rows in (problem.q, problem.k, problem.v))
    return Entry(
        lambda q, k, v: scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, enable_gqa=grouped
        ),
        q,
        (k, v),
        _tokens_first,
    )


def _absorbed(problem: Problem, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Entry:
    """MLA's heads share their keys, so they go in as more queries and the cache is read once."""
    case = problem.case
    require(not _needs_mask(problem), "it is not compared on MLA with a mask")
    shape = (len(case.q_lens), 1, -1, case.dim_qk)

    def call(q: Tensor, k: Tensor) -> Tensor:
        output = attend(q, k, k[..., : case.dim_v])
        return problem.project(output.reshape(-1, case.heads_q, case.dim_v))

    return Entry(call, problem.q.view(shape), (problem.k.view(shape),))


def _restricted(entry: Entry, kernel: SDPBackend) -> Entry:
    unrestricted = entry.call

    def call(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return unrestricted(*inputs)

    entry.call = call
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It lists why each kernel was passed over.
        try:
            entry.run()
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise Skip("PyTorch has no such kernel for this shape and type") from error
            raise
    return entry


def cudnn(problem: Problem) -> Entry:
    require_gpu(problem)
    return _restricted(sdpa(problem, materialize_mask=True), SDPBackend.CUDNN_ATTENTION)


def cudnn_unshared(problem: Problem) -> Entry:
    require(not problem.case.prefix_levels, "it would need a copy of the prefix for each sequence")
    return cudnn(problem)


def flash(problem: Problem) -> Entry:
    if problem.machine.is_gpu and not problem.case.uniform:
        return varlen(problem)
    return _restricted(sdpa(problem), SDPBackend.FLASH_ATTENTION)


def eager_mla(problem: Problem) -> Entry:
    """Two matrix products and a softmax. SDPA can be many times slower on MLA's one KV head."""
    require(problem.case.latent, "it is compared only on MLA")
    _require_plain_batch(problem)
    unused, scale = problem.q.new_zeros(()), problem.case.scale

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.baddbmm(unused, q[:, 0], k[:, 0].mT, beta=0, alpha=scale)
        return scores.softmax(-1) @ v[:, 0]

    return _absorbed(problem, attend)


# ---- Causal self-attention over any lengths. Padding and masks are made before timing. ----


def _padded(problem: Problem, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Entry:
    """Padding comes last, so the causal mask already hides it."""
    q, k, v = (_heads_first(problem.padded(rows)) for rows in (problem.q, problem.k, problem.v))
    return Entry(attend, q, (k, v), lambda output: problem.unpadded(output.transpose(1, 2)))


def naive(problem: Problem) -> Entry:
    case = problem.case
    scores = len(case.q_lens) * case.heads_q * max(case.q_lens) ** 2
    require_memory(problem, 3 * scores * problem.q.itemsize)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT).mul_(case.scale).masked_fill_(hidden, -torch.inf).softmax(-1) @ v

    entry = _padded(problem, attend)
    length = entry.query.shape[2]
    hidden = problem.q.new_ones(length, length, dtype=torch.bool).triu(1)
    return entry


def padded_sdpa(problem: Problem) -> Entry:
    return _padded(problem, lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True))


def nested(problem: Problem) -> Entry:
    require(problem.machine.is_gpu, "on a CPU, nested tensors take no causal mask")
    lengths, offsets = problem.case.q_lens, problem.indices(problem.q_starts)
    q, k, v = (
        torch.nested.nested_tensor_from_jagged(
            rows, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
        ).transpose(1, 2)
        for rows in (problem.q, problem.k, problem.v)
    )
    return Entry(
        lambda *values: scaled_dot_product_attention(q, k, v, is_causal=True),
        problem.q,
        problem.cache,
        lambda output: output.transpose(1, 2).values(),
    )


def flex(problem: Problem) -> Entry:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    lengths, tokens = problem.indices(problem.case.q_lens), len(problem.q)
    first_key = problem.indices(problem.q_starts[:-1]).repeat_interleave(lengths)
    require_memory(problem, 10 * tokens**2)  # The block mask is reduced from a whole one.

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_key[query])

    mask = create_block_mask(sees, None, None, tokens, tokens, device=problem.machine.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    q, k, v = (_heads_first(rows[None]) for rows in (problem.q, problem.k, problem.v))
    return Entry(lambda q, k, v: compiled(q, k, v, block_mask=mask), q, (k, v), _tokens_first)


def varlen(problem: Problem) -> Entry:
    require_gpu(problem)
    case = problem.case
    require_no_options(case)
    require(case.dim_qk == case.dim_v, "it takes only keys and values of one size")
    require(case.dtype != "fp32", "it takes only fp16 and bf16")
    from torch.nn.attention.varlen import varlen_attn

    offsets = problem.indices(problem.q_starts), problem.indices(problem.kv_starts)
    longest = max(case.q_lens), max(case.kv_lens)
    window = (-1, 0 if case.causal else -1)
    return Entry(
        lambda q, k, v: varlen_attn(q, k, v, *offsets, *longest, window_size=window),
        problem.q,
        problem.cache,
    )
