"""Stands in for SGLang's kernel package, whose CPU build is not published as a wheel.

SGLang imports it even where it goes on to use PyTorch. Any name can be imported from this module,
and fails if it is called, except for the bookkeeping of speculative decoding. EAGLE's trees are
built and verified by SGLang's own Triton kernels, which Triton interprets.
"""

import ctypes
import sys
from unittest import mock

sys.modules["sgl_kernel.speculative"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} needs SGLang's own CPU build")

    return missing


def _interpreted(launcher, kernel):
    def run(*arguments, **keywords):
        from sglang.kernels.ops.speculative import spec_tree as module
        from triton.runtime.interpreter import InterpretedFunction

        with mock.patch.object(module, kernel, InterpretedFunction(getattr(module, kernel).fn)):
            getattr(module, launcher)(*arguments, *keywords.values())  # Their spellings differ.

    return run


build_tree_kernel_efficient_cpu = _interpreted(
    "sgl_build_tree_kernel_triton", "sgl_build_tree_kernel_efficient_triton"
)
verify_tree_greedy_cpu = _interpreted(
    "verify_tree_greedy_triton", "verify_tree_greedy_kernel_triton"
)


def reconstruct_indices_from_tree_mask(mask, lengths, positions, rows, children, siblings, _, size):
    children, siblings = children.view(-1, size).fill_(-1), siblings.view(-1, size).fill_(-1)
    for row, sees in reversed(list(enumerate(mask.view(-1, size)))):
        request, draft = divmod(row, size)
        ancestors = sees[:draft].nonzero()[:, 0].tolist()
        rows.view(-1)[row], positions[row] = row, lengths[request] + len(ancestors)
        if ancestors:
            siblings[request, draft] = children[request, ancestors[-1]]
            children[request, ancestors[-1]] = draft


def _spans(rows, table, starts, ends, slots):
    """Pairs of views: a span of a request's row, and the part of `slots` that goes with it."""
    spans = [table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)]
    lengths = [len(span) for span in spans]
    return zip(spans, slots[: sum(lengths)].split(lengths), strict=True)


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, width):
    for span, part in _spans(rows, table, starts, ends, slots):
        span.copy_(part)


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, width):
    for span, part in _spans(rows, table, starts, ends, slots):
        part.copy_(span)


def assign_draft_cache_locs_contiguous_cpu(rows, table, starts, slots, width, branches, steps):
    assign_extend_cache_locs_cpu(rows, table, starts, starts + branches * steps, slots, width)


def fill_accept_out_cache_loc_cpu(accepted, slots, accepted_slots):
    chosen = slots[accepted[accepted >= 0]]
    accepted_slots[: len(chosen)] = chosen


def fill_bonus_tokens_cpu(tokens, lengths, bonus, stride):
    bonus.copy_(tokens.view(-1, stride).gather(1, lengths[:, None].long() - 1)[:, 0])


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * size, row, size)
