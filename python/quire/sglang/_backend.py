"""SGLang's attention backend class."""

import functools
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from torch import Tensor

from quire._config import Config
from quire._engine_step import KeptPlans, holds_fp8
from quire._operations import write_kv
from quire.sglang._batch import Batch, Drafts
from quire.sglang._trees import MAX_TREE, tree_words

_CACHE_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
_SPECULATION = "EAGLE", "EAGLE3", "STANDALONE", "NGRAM"
_DRAFTS_ONLY = VerifyMask(torch.empty(0, dtype=torch.bool), TreeMaskMode.QLEN_ONLY, max_bs=0)


class QuireAttnBackend(AttentionBackend):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        super().__init__()
        _check_runner(runner)
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.page_size = runner.page_size
        self.max_context_len = self.req_to_token_pool.req_to_token.shape[1]
        self._latent = runner.use_mla_backend
        self._configs: dict[object, Config] = {}
        self._plans = KeptPlans()
        self._tree_mask: Tensor | None = None
        if _verifies_trees(runner):
            table = self.req_to_token_pool.req_to_token
            tokens = len(table) * get_spec().speculative_num_draft_tokens
            self._tree_mask = table.new_full((tokens,), -1, dtype=torch.int64)

    @property
    def verify_mask(self) -> VerifyMask:
        """Has SGLang make each step's mask anew, and with no columns for earlier tokens."""
        return _DRAFTS_ONLY

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        mode = forward_batch.forward_mode
        if mode.is_target_verify():
            self._verified_lens = forward_batch.seq_lens
            self.update_verify_buffers_to_fill_after_draft(forward_batch.spec_info, None)
        elif in_capture and not mode.is_decode_or_idle():
            raise NotImplementedError(
                "a prefill is being captured whole, but Quire's plugin needs its lengths on the "
                "host; choose breakable or disabled prefill graphs"
            )

    def update_verify_buffers_to_fill_after_draft(
        self, spec_info: Any, cuda_graph_bs: int | None
    ) -> None:
        # Warm-up and capture have no drafts. They and a graph's padding keep earlier trees.
        if self._tree_mask is not None and spec_info.draft_token is not None:
            tokens, drafts = spec_info.draft_token.numel(), spec_info.draft_token_num
            seq_lens = self._verified_lens[: tokens // drafts]
            self._tree_mask[:tokens] = tree_words(spec_info.custom_mask, seq_lens, drafts)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_target_verify():
            count = forward_batch.spec_info.draft_token_num
            tokens = count * len(forward_batch.seq_lens)
            mask = None if self._tree_mask is None else self._tree_mask[:tokens]
            self.start(forward_batch, Drafts(forward_batch.out_cache_loc, count, count, mask))
        elif not forward_batch.forward_mode.is_idle():
            self.start(forward_batch)

    def start(self, forward_batch: Any, drafts: Drafts | None = None) -> None:
        self.forward_metadata = Batch(
            forward_batch,
            self.req_to_token_pool.req_to_token,
            self.page_size,
            lambda slots: self.token_to_kv_pool.translate_loc_from_full_to_swa(slots),
            self._plans,
            drafts,
        )

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each graph makes its own plans. The largest may be padded beyond the pool of requests."""
        if self._tree_mask is not None and max_num_tokens > len(self._tree_mask):
            self._tree_mask = self._tree_mask.new_full((max_num_tokens,), -1)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        # Every layer reads req_to_token itself, so the scheduler must wait for the last of them.
        is_replayed = fm.is_decode() or fm.is_target_verify()
        return SharedReadEnds.POST_REPLAY if is_replayed else SharedReadEnds.UNKNOWN

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        sinks: Tensor | None = None,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None:
                raise NotImplementedError(f"{name} is given, but Quire's plugin does not apply it")
        q = _by_head(q, layer.tp_q_head_num)
        options = {
            "scale": layer.scaling,
            "soft_cap": layer.logit_cap,
            "sinks": None if sinks is None else sinks.detach().float(),
            "q_rope": None if q_rope is None else _by_head(q_rope, layer.tp_q_head_num),
        }
        keys = self.token_to_kv_pool.get_key_buffer(layer.layer_id)
        if self._latent and layer.qk_head_dim != keys.shape[-1]:
            return self._attend_expanded(q, k, v, layer, forward_batch, options).flatten(1)

        batch = self.forward_metadata
        own_pool = self._has_window_pool(layer)
        keys, values = self._as_pages(keys), None
        scales: dict[str, Any] = {}
        if not self._latent:
            values = self._as_pages(self.token_to_kv_pool.get_value_buffer(layer.layer_id))
            # SGLang also writes an MLA cache itself, and never scales that.
            if holds_fp8(keys):
                scales = {
                    x: _on_device(getattr(layer, x), q.device) for x in ("k_scale", "v_scale")
                }
        if save_kv_cache and k is not None:
            write_kv(
                k,
                None if self._latent else v,
                keys,
                values,
                (batch.window_slots if own_pool else batch.slots)[: len(k)],
                k_rope=None if k_rope is None else _by_head(k_rope, 1),
                **scales,
            )
        config, options = self._config(layer, q, keys), options | scales
        if batch.branches is not None:
            return batch.attend_in_branches(layer, config, q, keys, values, **options).flatten(1)
        step = batch.windowed(layer.sliding_window_size) if own_pool else batch.cached
        return step.plan_for(layer, config, q.device).attend(q, keys, values, **options).flatten(1)

    forward_extend = forward_decode

    def _attend_expanded(
        self, q: Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, options: dict[str, Any]
    ) -> Tensor:
        """An MLA prefill on ordinary heads, which SGLang chooses when nothing is cached."""
        if any(forward_batch.extend_prefix_lens_cpu):
            raise NotImplementedError("Quire's plugin reads a cached MLA prefix only absorbed")
        config = replace(self._config(layer, q, k), latent=False, table_form="ragged")
        plan = self.forward_metadata.uncached.plan_for(layer, config, q.device)
        return plan.attend(q, k, v, **options)

    def _has_window_pool(self, layer: Any) -> bool:
        pool = self.token_to_kv_pool
        return isinstance(pool, SWAKVPool) and bool(pool.layers_mapping[layer.layer_id][1])

    def _as_pages(self, buffer: Tensor) -> Tensor:
        if buffer.ndim == 4:  # [pages, heads, page_size, dim].
            return buffer.transpose(1, 2)
        return buffer.unflatten(0, (-1, self.page_size))

    def _config(self, layer: Any, q: Tensor, keys: Tensor) -> Config:
        if layer not in self._configs:
            if layer.is_cross_attention or layer.xai_temperature_len > 0:
                raise NotImplementedError("Quire's plugin has no cross-attention or temperature")
            causal = layer.attn_type == AttentionType.DECODER
            reach = layer.sliding_window_size
            self._configs[layer] = Config(
                query_heads=layer.tp_q_head_num,
                kv_heads=layer.tp_k_head_num,
                key_dim=layer.qk_head_dim,
                value_dim=layer.v_head_dim,
                latent=self._latent,
                dtype=q.dtype,
                kv_dtype=keys.dtype,
                page_size=self.page_size,
                causal=causal,
                window=(reach, -1 if causal else reach),
            )
        return self._configs[layer]


def _on_device(scale: Tensor | float | None, device: torch.device) -> Tensor | None:
    """A checkpoint's scales are tensors, and those of --quantization-param-path floats."""
    return scale if scale is None or isinstance(scale, Tensor) else _constant(scale, device)


@functools.cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows if rows.ndim == 3 else rows.unflatten(1, (heads, -1))


def _verifies_trees(runner: Any) -> bool:
    algorithm = runner.spec_algorithm
    if algorithm.is_none() or runner.is_draft_worker:
        return False
    return bool(algorithm.is_ngram() or get_spec().speculative_eagle_topk > 1)


def _refused_speculation(runner: Any) -> dict[str, bool]:
    name, settings, trees = runner.spec_algorithm.name, get_spec(), _verifies_trees(runner)
    size = settings.speculative_num_draft_tokens
    return {
        f"speculative decoding with {name}": name not in _SPECULATION,
        "adaptive speculative decoding": settings.speculative_adaptive,
        "multi-layer EAGLE": settings.enable_multi_layer_eagle,
        f"trees of {size} drafts, which is above {MAX_TREE}": trees and size > MAX_TREE,
        "draft trees with two-batch overlap": trees and get_exec().overlap.enable_two_batch_overlap,
    }


def _check_runner(runner: Any) -> None:
    model = runner.model_config
    refused = {
        "context parallelism": get_parallel().dcp_enabled,
        "an encoder-decoder model": model.is_encoder_decoder,
        "chunked local attention": model.attention_chunk_size is not None,
        "a unified memory pool": runner.kv_index_translator.is_translating,
        f"a cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype not in _CACHE_DTYPES,
    }
    if not runner.spec_algorithm.is_none():
        refused |= _refused_speculation(runner)
    for feature, is_used in refused.items():
        if is_used:
            raise NotImplementedError(
                f"Quire's plugin does not serve {feature}; use another backend"
            )
