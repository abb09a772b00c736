"""What each study compares, on which cases, and by which rules."""

import itertools
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from quire.compare import contest
from quire.compare.case import Case, built_in_cases, step_cases, suite
from quire.compare.contenders import libraries, ours, pytorch, under_jax, vllm_kernels
from quire.compare.entry import Contender
from quire.compare.sparse import contest as sparse_contest
from quire.compare.sparse.cases import SparseCase, all_cases

_Case = TypeVar("_Case", Case, SparseCase)

_PLAN_NOTE = "quire-plan is one layer of a step that has been scheduled."
_VLLM_KERNELS: dict[str, Contender] = {
    "vllm-flash-attn-3": vllm_kernels.flash_attention_3,
    "vllm-flash-mla": vllm_kernels.flash_mla,
}


@dataclass(frozen=True)
class Study:
    cases: Sequence[contest.AnyCase]
    contenders: dict[str, Contender]  # Quire's names start with "quire", and come first.
    note: str
    eager: bool = False  # Timed from Python on the same inputs, even on a GPU.
    weight_bytes: int = 0  # As in measure.Method.
    rules: dict[str, Any] = field(default_factory=dict)  # Fields of contest.Rules.
    run_case: Callable[..., contest.Json] = contest.run_case


def _sized(cases: list[_Case], flags: Namespace) -> list[_Case]:
    return [case.reduced() for case in cases] if flags.quick else cases


def varlen(flags: Namespace) -> Study:
    if flags.min_length > flags.max_length:
        raise ValueError(f"--min-length is {flags.min_length}; it must be at most --max-length")
    random = np.random.default_rng(flags.seed)
    lengths = tuple(random.integers(flags.min_length, flags.max_length + 1, flags.batch).tolist())
    case = Case(
        name=f"varlen-b{flags.batch}",
        labels={"lengths": lengths},
        layout="ragged",
        heads_q=flags.heads,
        heads_kv=flags.heads,
        dim_qk=flags.dim,
        dim_v=flags.dim,
        dtype=flags.dtype,
        causal=True,
        q_lens=lengths,
        kv_lens=lengths,
    )
    contenders: dict[str, Contender] = {
        "quire": ours.step,
        "quire-jax": under_jax.ours,
        "torch-naive": pytorch.naive,
        "torch-sdpa-padded": pytorch.padded_sdpa,
        "torch-nested": pytorch.nested,
        "torch-flex": pytorch.flex,
        "torch-varlen": pytorch.varlen,
        "jax-naive": under_jax.naive,
        "jax-xla": under_jax.xla,
        "jax-cudnn": under_jax.cudnn,
    }
    note = (
        "Quire schedules in every call; the rivals' padding and masks are made beforehand. Peak "
        "memory is inputs, output, temporaries and workspace. FLOPs leave out padding."
    )
    return Study([case], contenders, note, eager=True, rules={"measure_memory": True})


def mla_decode(flags: Namespace) -> Study:
    cases = [replace(case, dtype=flags.dtype) for case in suite("mla-decode")]
    contenders: dict[str, Contender] = {"quire": ours.dense_decode, "quire-plan": ours.layer}
    if not flags.no_baseline:
        contenders["torch-eager"] = pytorch.eager_mla
    rules = {"max_error": 0.02, "check_peaked": True} if flags.check else {}
    note = f"quire is dense_decode_fwd, which prepares and schedules in every call. {_PLAN_NOTE}"
    return Study(_sized(cases, flags), contenders, note, rules=rules)


def mla_prefill(flags: Namespace) -> Study:
    shape = replace(suite("mla-prefill")[0], dtype=flags.dtype)
    cases = [
        replace(shape, name=f"mla-prefill-s{length}", q_lens=(length,), kv_lens=(length,))
        for length in flags.lengths
    ]
    contenders: dict[str, Contender] = {
        "quire": ours.flash_attention,
        "quire-plan": ours.layer,
        "torch-sdpa": pytorch.sdpa,
        "cudnn": pytorch.cudnn,
    }
    note = f"quire is flash_attn_func, which prepares and schedules in every call. {_PLAN_NOTE}"
    return Study(cases, contenders, note, rules={"whole_output_within": 2e-2})


def roofline(flags: Namespace) -> Study:
    shapes = [("mha", heads) for heads in flags.mha_heads if heads]
    shapes += [("mla", heads) for heads in flags.mla_heads if heads]
    if not shapes:
        raise ValueError("--mha-heads and --mla-heads are both 0; give one a count")
    cases = []
    for (kind, heads), length, block in itertools.product(shapes, flags.lengths, flags.blocks):
        latent = kind == "mla"
        case = Case(
            name=f"{kind}-h{heads}-q{block}-k{length}",
            labels={"shape": f"{kind}-h{heads}", "length": length, "block": block},
            layout="latent" if latent else "paged",
            heads_q=heads,
            heads_kv=1 if latent else heads,
            dim_qk=576 if latent else 128,
            dim_v=512 if latent else 128,
            projected_dim=128 if latent else 0,
            dtype="fp16",
            causal=False,
            page=64,
            q_lens=(block,),
            kv_lens=(length,),
        )
        cases.append(case)
    contenders: dict[str, Contender] = {
        "quire": ours.layer,
        "torch-sdpa": pytorch.sdpa,
        "torch-eager": pytorch.eager_mla,
    }
    note = "MLA's times include the value up-projection, by the same torch.bmm in every row."
    return Study(cases, contenders, note)


def _selected(cases: list[_Case], flags: Namespace, **unions: list[_Case]) -> list[_Case]:
    """By --suite and --filter. `unions` are names that stand for several suites."""
    known: dict[str, list[_Case]] = {}
    for case in cases:
        known.setdefault(case.labels["suite"], []).append(case)
    known |= unions
    for name in flags.suite:
        if name not in known:
            raise ValueError(f"--suite is {name!r}; the suites are {', '.join(known)}")
    chosen = {case.name for name in flags.suite or known for case in known[name]}
    cases = [case for case in cases if case.name in chosen and re.search(flags.filter, case.name)]
    if not cases:
        example = next(case.name for name in flags.suite or known for case in known[name])
        raise ValueError(
            f"--filter {flags.filter!r} matches no case; they are named like {example}"
        )
    return cases


def suites(flags: Namespace) -> Study:
    cases = _selected(built_in_cases(), flags, scored=suite("scored"))
    contenders: dict[str, Contender] = {
        "quire": ours.layer,
        "cudnn": pytorch.cudnn,
        "torch-flash": pytorch.flash,
        "flash-attn-2": libraries.flash_attention_2,
        "flash-attn-3": libraries.flash_attention_3,
        "flash-mla": libraries.flash_mla,
        "flashinfer": libraries.flashinfer,
        **_VLLM_KERNELS,
    }
    note = "Scheduling is left out. Quire reads shuffled pages, and PyTorch contiguous keys."
    return Study(_sized(cases, flags), contenders, note)


def steps(flags: Namespace) -> Study:
    contenders = {"quire": ours.layer, **_VLLM_KERNELS, "cudnn": pytorch.cudnn_unshared}
    note = (
        "In one-call cases everyone schedules in every call. cuDNN reads contiguous keys. Over "
        "FP8, FlashAttention-3 rounds queries to FP8 too, and for MLA rivals read a 16-bit copy."
    )
    cases = _sized(_selected(step_cases(), flags), flags)
    return Study(cases, contenders, note, weight_bytes=(1 if flags.quick else 128) << 20)


def sparse(flags: Namespace) -> Study:
    note = (
        "Only the keys that a call reads count towards that size. Scheduling is left out. Quire "
        "and FlashMLA read the same slots, and FlashMLA's heads are padded to 64 beforehand. "
        f"{sparse_contest.RECORDED} was not run: it is the time of DeepGEMM's scores and then "
        "FlashInfer's top-k on an H100, which has 70% of an H200's memory bandwidth."
    )
    cases = _sized(_selected(all_cases(), flags), flags)
    return Study(cases, sparse_contest.CONTENDERS, note, run_case=sparse_contest.run_case)


def cpu(flags: Namespace) -> Study:
    prefill = next(case for case in suite("prefill") if case.name == "prefill-s2048")
    cases = [
        replace(case, name=f"{case.name}-{dtype}", dtype=dtype)
        for dtype in ("bf16", "fp32")
        for case in (*suite("gqa-latency"), prefill)
    ]
    contenders: dict[str, Contender] = {
        "quire": ours.layer,
        "torch-sdpa": pytorch.sdpa,
        "vllm": libraries.vllm_on_cpu,
    }
    note = (
        "All rows have the same number of threads, and leave out scheduling. Quire decodes from "
        "shuffled pages; PyTorch has contiguous keys and enable_gqa, and vLLM its own page layout."
    )
    return Study(_sized(cases, flags), contenders, note)


STUDIES: dict[str, Callable[[Namespace], Study]] = {
    "varlen": varlen,
    "mla-decode": mla_decode,
    "mla-prefill": mla_prefill,
    "roofline": roofline,
    "suites": suites,
    "steps": steps,
    "sparse": sparse,
    "cpu": cpu,
}
