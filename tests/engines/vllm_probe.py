"""A worker extension for vLLM that counts Quire's calls and records the steps that it is given."""

from contextlib import ExitStack
from unittest import mock

import torch
import vllm_stand_ins

import quire

vllm_stand_ins.install()  # vLLM imports this module just before it builds the model.
_fp8_outputs = []


def _counting_fp8_outputs(attend):
    def counted(*arguments, **options):
        if options.get("out_scale") is not None:
            _fp8_outputs.append(options["out"].dtype)
        return attend(*arguments, **options)

    return counted


quire.Plan.attend = _counting_fp8_outputs(quire.Plan.attend)


def _strides(tensor):
    return list(tensor.stride())


class Probe:
    def quire_start_recording(self, as_captured=False, records=False):
        """With `as_captured`, every step gets the metadata that a graph is captured with."""
        from vllm.v1.worker.utils import AttentionGroup

        from quire.vllm._layers import GqaLayer, LatentLayer, Step

        self._quire_layers = {}
        self._quire_calls_before = quire.call_count()
        self._quire_patches = ExitStack()
        self._quire_largest, new_step = [0, 0], Step.__init__

        def measured(step, **batch):
            sizes = len(batch["seq_lens"]), batch["num_tokens"]
            self._quire_largest = list(map(max, self._quire_largest, sizes))
            new_step(step, **batch)

        self._quire_patches.enter_context(mock.patch.object(Step, "__init__", measured))
        if as_captured:
            self._quire_patches.enter_context(
                mock.patch.object(AttentionGroup, "build_metadata", _build_as_captured)
            )
        for kind in (GqaLayer, LatentLayer) if records else ():
            for name, record in ("write", _record_write), ("attend", _record_attend):
                recording = self._quire_recording(getattr(kind, name), record)
                self._quire_patches.enter_context(mock.patch.object(kind, name, recording))

    def quire_report(self):
        from vllm.compilation.counter import compilation_counter

        self._quire_patches.close()
        compilation = self.vllm_config.compilation_config
        runner = "V2" if self.use_v2_model_runner else "V1"
        free, total = torch.cuda.mem_get_info() if self.device.type == "cuda" else (1, 1)
        groups = [group for groups in self.model_runner.attn_groups for group in groups]
        return {
            "backends": sorted({group.backend.get_name() for group in groups}),
            "calls": quire.call_count() - self._quire_calls_before,
            "mode": f"{runner}, {compilation.mode.name}, graphs {compilation.cudagraph_mode.name}",
            "graphs": compilation_counter.num_cudagraph_captured,
            "fused_draft_graphs": _fused_draft_graphs(
                getattr(self.model_runner, "speculator", None)
            ),
            "fp8_outputs": _fp8_outputs.count(torch.float8_e4m3fn),
            "largest_step": self._quire_largest,
            "memory_in_use": 1 - free / total,
            "held_bytes": _held_bytes(self.vllm_config),
            "mla_prefill": str(self.vllm_config.attention_config.mla_prefill_backend),
            "layers": list(self._quire_layers.values()),
        }

    def _quire_recording(self, method, record):
        def recorded(layer, *arguments):
            record(self._quire_layers.setdefault(layer, {"steps": []}), layer, *arguments)
            return method(layer, *arguments)

        return recorded


def _fused_draft_graphs(speculator):
    manager = getattr(speculator, "decode_cudagraph_manager", None)
    return len(manager.graphs) if manager and speculator.supports_decode_metadata_update else 0


def _held_bytes(vllm_config):
    """What Quire's layers hold for the memory profile now, and what they held after loading."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    impls = [x.impl for x in layers if hasattr(getattr(x, "impl", None), "is_profiled")]
    totals = []
    for _ in range(2):
        totals.append(sum(impl.held.nbytes for impl in impls if impl.held is not None))
        for impl in impls:
            impl.is_profiled = False
            impl.process_weights_after_loading(None)
    return totals


def _build_as_captured(group, common_attn_metadata, *arguments, **keywords):
    return group.build_metadata_for_cudagraph_capture(common_attn_metadata)


def _record_write(record, layer, key, value, cache, slots, scales):
    record["cache"] = {"shape": list(cache.shape[1:]), "strides": _strides(cache)}
    record["key"] = {"shape": list(key.shape[1:]), "strides": _strides(key)}
    record["value"] = {"shape": list(value.shape[1:]), "strides": _strides(value)}
    record["steps"].append({"slots": slots.tolist()})


def _record_attend(record, layer, step, query, *rest):
    parts = query if isinstance(query, tuple) else (query,)
    record["query"] = [{"shape": list(x.shape[1:]), "strides": _strides(x)} for x in parts]
    record["scale"] = layer.scale
    record["sliding_window"] = getattr(layer, "sliding_window", None)
    record["has_sinks"] = getattr(layer, "sinks", None) is not None
    record["steps"][-1] |= {
        "query_start_loc": step.batch["q_offsets"].tolist(),
        "seq_lens": step.batch["kv_lens"].tolist(),
        "block_table": step.batch["page_table"].tolist(),
    }
