"""Starts one vLLM and times loads on it. It runs in a process of its own, made by process.py."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import vllm
from vllm import LLM, SamplingParams
from vllm.config import ModelConfig
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

import quire.vllm
from quire.compare.engine import extension
from quire.compare.engine.loads import Load, Request
from quire.compare.engine.messages import Settings, Unavailable

Json = dict[str, Any]

_DRAFTS = 3
_REPEATED_TOKEN = 7
_CHECKED_LENGTHS = 5, 40, 130, 300, 700, 1500


class Driver:
    def __init__(self, settings: Settings) -> None:
        if settings.setup == "invariant" and current_platform.is_cpu():
            raise Unavailable("VLLM_BATCH_INVARIANT needs a GPU")
        quire.vllm.register()
        self._speculates = settings.setup == "speculation"
        self._llm = LLM(**_engine_arguments(settings))
        self._config = self._llm.llm_engine.vllm_config
        self._vocabulary = self._config.model_config.get_vocab_size()
        self._ids = map(str, itertools.count())
        self._warmed_up: set[str] = set()

    def describe(self) -> Json:
        workers = self._llm.collective_rpc("quire_describe")
        return {
            "backends": workers[0]["backends"],
            "calls": min(worker["calls"] for worker in workers),
            "device": None if current_platform.is_cpu() else current_platform.get_device_name(),
            "vllm": vllm.__version__,
        }

    def log_probabilities(self, altered: bool) -> list[float]:
        """Of forced tokens, so that every engine has the same context at every step.

        With `altered`, the first half of each prompt is another, as if attention had misread it.
        """
        room = self._config.model_config.max_model_len - 8
        lengths = sorted({min(length, room) for length in _CHECKED_LENGTHS})
        halves = [((f"first {altered}", n // 2), (f"second {n}", n - n // 2)) for n in lengths]
        prompts = [{"prompt_token_ids": Request(x, 8).prompt(self._vocabulary)} for x in halves]
        forced = [
            _sampling(8, temperature=0, logprobs=0, allowed_token_ids=[_REPEATED_TOKEN + i])
            for i in range(len(prompts))
        ]
        outputs = [x.outputs[0] for x in self._llm.generate(prompts, forced, use_tqdm=False)]
        return [
            step[token].logprob
            for output in outputs
            for token, step in zip(output.token_ids, output.logprobs, strict=True)
        ]

    def why_unfit(self, load: Load) -> str | None:
        longest = self._config.model_config.max_model_len
        room = self._config.cache_config.kv_cache_size_tokens
        if load.longest > longest:
            return f"it has a request of {load.longest} tokens, and the model takes {longest}"
        if room and load.cache_tokens > room:
            return f"it needs a cache of {load.cache_tokens} tokens, and the engine has {room}"
        return None

    def measure(self, load: Load) -> Json:
        prompts = [request.prompt(self._vocabulary) for request in load.requests]
        if self._speculates:  # Every draft is found and accepted, so all engines do the same work.
            prompts = [[*prompt[:-8], *[_REPEATED_TOKEN] * 8][-len(prompt) :] for prompt in prompts]
        if load.name not in self._warmed_up:
            self._warmed_up.add(load.name)
            self._llm.reset_prefix_cache()
            self._serve(prompts, _cut_short(load.warm_up, 4), None)
        if load.primed:  # This computes only what the warm-up or the last round has not left.
            self._serve(prompts, _cut_short(load.requests, 1), None)
        else:
            self._llm.reset_prefix_cache()
        seconds, firsts, paces = self._serve(prompts, load.requests, load.at_once)
        figures = {"tokens_per_s": load.counted_tokens / seconds}
        figures["first_token_ms"] = statistics.median(firsts) * 1e3
        return figures | ({"token_ms": statistics.median(paces) * 1e3} if paces else {})

    def _serve(
        self, prompts: Sequence[list[int]], requests: Sequence[Request], at_once: int | None
    ) -> tuple[float, list[float], list[float]]:
        """The seconds from the first step on, and each request's to its first token and for each
        token after that."""
        engine = self._llm.llm_engine
        waiting = deque(zip(prompts, requests, strict=False))
        live: dict[str, tuple[Request, list[float]]] = {}
        firsts, paces, start = [], [], 0.0
        while waiting or live:
            while waiting and len(live) < (at_once or len(requests)):
                (prompt, request), name = waiting.popleft(), next(self._ids)
                live[name] = request, [time.perf_counter()]
                engine.add_request(name, {"prompt_token_ids": prompt}, self._sampling_of(request))
            start = start or time.perf_counter()
            outputs, now = engine.step(), time.perf_counter()
            for output in outputs:
                request, times = live[output.request_id]
                times.append(now)
                if output.finished:
                    del live[output.request_id]
                    firsts.append(times[1] - times[0])
                    if request.new_tokens > 1:
                        paces.append((now - times[1]) / (request.new_tokens - 1))
        return time.perf_counter() - start, firsts, paces

    def _sampling_of(self, request: Request) -> SamplingParams:
        return _sampling(
            request.new_tokens,
            n=request.samples,
            temperature=float(request.samples > 1),
            allowed_token_ids=[_REPEATED_TOKEN] if self._speculates else None,
            output_kind=RequestOutputKind.DELTA,
        )

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


def _sampling(new_tokens: int, **options: Any) -> SamplingParams:
    return SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)


def _cut_short(requests: Sequence[Request], new_tokens: int) -> list[Request]:
    return [
        request._replace(new_tokens=min(request.new_tokens, new_tokens)) for request in requests
    ]


def _engine_arguments(settings: Settings) -> Json:
    trusted = settings.overrides.get("trust_remote_code", False)
    model = ModelConfig(settings.model, skip_tokenizer_init=True, trust_remote_code=trusted)
    backend = settings.backend
    if backend == "QUIRE" and model.use_mla:
        backend = "QUIRE_MLA_SPARSE" if hasattr(model.hf_text_config, "index_topk") else "QUIRE_MLA"
    arguments: Json = {
        "model": settings.model,
        "load_format": extension.SEEDED if settings.seeded else "auto",
        "skip_tokenizer_init": True,
        "worker_extension_cls": f"{extension.__name__}.Extension",
        "attention_config": {"backend": backend},
        "max_model_len": min(model.max_model_len, max(settings.longest, 256)),
        "max_num_seqs": 256,
        "enable_prefix_caching": True,
        "enforce_eager": settings.quick,
    }
    if settings.cache_bytes:
        # vLLM would otherwise refuse to start unless most of the GPU were free.
        arguments |= {"kv_cache_memory_bytes": settings.cache_bytes, "gpu_memory_utilization": 0.01}
    if settings.setup == "fp8":
        arguments["kv_cache_dtype"] = "fp8"
    if settings.setup == "speculation":
        # Under "ngram" the GPU would wait for the scheduler, as it does not with EAGLE or MTP.
        method = "ngram" if current_platform.is_cpu() else "ngram_gpu"
        lookup = {"method": method, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        arguments["speculative_config"] = lookup | {"num_speculative_tokens": _DRAFTS}
    return arguments | settings.overrides
