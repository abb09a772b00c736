"""The planned form: prepare once, schedule once a step, attend once a layer."""

import sys

from quire import _native, _plan_ids
from quire._arrays import HOST, Array, Arrays, Numbers, columns, device_index, is_tracing
from quire._config import AUTO, Backend, Config, Limits, Shard, shard_numbers, with_torch_threads
from quire._frameworks import in_place_framework_of
from quire._sparse import ExtraKeys, Selection, range_arrays, selection_arguments

_LAYER_ARRAYS: tuple[str, ...] = ("q", "k", "v", "out", "lse", "new_k", "new_v", "sinks")
_LAYER_ARRAYS += ("alibi_slopes", "k_scale", "v_scale", "q_rope", "new_k_rope")
_LAYER_NUMBERS: tuple[str, ...] = ("scale", "soft_cap", "empty_lse")


class Plan:
    """Attention for a group of like layers, within fixed limits.

    schedule and attend neither allocate (given `out`) nor wait, so both can be captured in a CUDA
    graph and replayed after the batch's arrays have been changed in place. A plan takes torch
    tensors and NumPy arrays, and serves one thread and one stream at a time: it raises
    RuntimeError if two threads call it at once, or if one attends after another has replaced its
    batch.

    Args:
        config: The layers' shape and mask.
        limits: The largest batch.
        device: "cpu", "cuda", "cuda:N" or a torch.device.
        backend: The implementation, and its number of CPU threads.
        workspace: A uint8 array of at least Plan.workspace_bytes, which belongs to the plan from
            now on. By default the plan allocates it.
    """

    def __init__(
        self,
        config: Config,
        limits: Limits,
        device: object = "cpu",
        *,
        backend: Backend = AUTO,
        workspace: Array | None = None,
    ) -> None:
        index, backend = device_index(device), with_torch_threads(backend)
        if workspace is None:
            workspace = _allocate(_native.workspace_bytes(backend, index, config, limits), index)
        elif device_index(getattr(workspace, "device", "cpu")) != index:
            raise ValueError(f"workspace is not on the plan's device, {device}")
        self.config = config
        self.limits = limits
        self._workspace = workspace
        self._plan = _native.Plan(backend, config, limits, workspace, None)
        self._id = _plan_ids.new_id(self._plan)
        # The last batch, if a graph scheduled it. The graph may have given the plan copies of its
        # arrays, and may reuse their memory unless each attend names them too.
        self._traced_batch: tuple[Arrays, Numbers] | None = None
        # Traced calls claim to write this tensor, which keeps a compiler from reordering them.
        self._order = _allocate(1, index)

    @staticmethod
    def workspace_bytes(
        config: Config, limits: Limits, device: object = "cpu", *, backend: Backend = AUTO
    ) -> int:
        """The scratch memory that such a plan needs."""
        return _native.workspace_bytes(
            with_torch_threads(backend), device_index(device), config, limits
        )

    def schedule(
        self,
        *,
        page_table: Array | None = None,
        kv_lens: Array | None = None,
        q_offsets: Array | None = None,
        num_tokens: int | None = None,
        kv_offsets: Array | None = None,
        tree_mask: Array | None = None,
        q_lens: Array | None = None,
        kv_starts: Array | None = None,
        kv_len_offset: int = 0,
        table_rows: Array | None = None,
        table_holds_slots: bool = False,
        shard: Shard | None = None,
        total_lens: Array | None = None,
        key_ranges: tuple[Array, Array] | None = None,
        num_sequences: int | None = None,
        stream: int | None = None,
    ) -> None:
        """Divides a step's work. The arrays must not change until its last attend has run.

        The arguments are those of quire.attention, and:

        Args:
            num_tokens: The rows of q, padding included. Required with q_offsets; without them the
                default is one for each sequence.
            num_sequences: For a config with `slots`, whose batch may have no array to count them
                by. The default is then 1.
            stream: A cudaStream_t to use in place of torch's current stream.
        """
        arrays = {
            "page_table": page_table,
            "kv_lens": kv_lens,
            "q_offsets": q_offsets,
            "kv_offsets": kv_offsets,
            "tree_mask": tree_mask,
            "q_lens": q_lens,
            "kv_starts": kv_starts,
            "table_rows": table_rows,
            "total_lens": total_lens,
            **range_arrays(key_ranges),
        }
        numbers: Numbers = {
            "num_tokens": num_tokens,
            "num_sequences": num_sequences,
            "kv_len_offset": kv_len_offset,
            "table_holds_slots": table_holds_slots,
            **shard_numbers(shard),
        }
        if is_tracing():
            self._traced_batch = arrays, numbers
            self._trace("schedule", {}, {}, (), stream)
        else:
            self._traced_batch = None
            self._plan.schedule(*columns(arrays, numbers), stream)

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array | None = None,
        *,
        out: Array | None = None,
        out_scale: Array | None = None,
        lse: Array | None = None,
        return_lse: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        new_k: Array | None = None,
        new_v: Array | None = None,
        k_scale: Array | None = None,
        v_scale: Array | None = None,
        q_rope: Array | None = None,
        new_k_rope: Array | None = None,
        empty_lse: float | None = None,
        selection: Selection | None = None,
        extra: ExtraKeys | None = None,
        max_scores: Array | None = None,
        lse_omits_sinks: bool = False,
        stream: int | None = None,
    ) -> Array:
        """Attends one layer of the batch last scheduled.

        The arguments and the result are those of quire.attention. No gradient flows through it.

        Args:
            stream: A cudaStream_t to use in place of torch's current stream.
        """
        if out is None or (return_lse and lse is None):
            out, lse = allocate_outputs(q, self.config.value_dim, out, out_scale, lse, return_lse)
        # This runs once a layer, and building dictionaries would double its Python time.
        names, number_names = _LAYER_ARRAYS, _LAYER_NUMBERS
        tensors: tuple[Array, ...] = (
            q,
            k,
            v,
            out,
            lse,
            new_k,
            new_v,
            sinks,
            alibi_slopes,
            k_scale,
            v_scale,
            q_rope,
            new_k_rope,
        )
        values: tuple[float | None, ...] = (scale, soft_cap, empty_lse)
        if out_scale is not None:
            names, tensors = (*names, "out_scale"), (*tensors, out_scale)
        if selection is not None or extra is not None or max_scores is not None or lse_omits_sinks:
            lists, options = selection_arguments(selection, extra, max_scores, lse_omits_sinks)
            names, tensors = (*names, *lists, "max_scores"), (*tensors, *lists.values(), max_scores)
            number_names, values = (*number_names, *options), (*values, *options.values())
        if is_tracing():
            arrays = dict(zip(names, tensors, strict=True))
            numbers = dict(zip(number_names, values, strict=True))
            written = ("out", "lse", "max_scores", *(() if new_k is None else ("k", "v")))
            self._trace("attend", arrays, numbers, written, stream)
        else:
            if self._traced_batch is not None:
                self._schedule_traced_batch(stream)
            self._plan.attend(names, tensors, number_names, values, stream)
        return (out, lse) if return_lse else out

    def top_keys(
        self,
        q: Array,
        weights: Array,
        index_cache: Array,
        *,
        out: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """In place of attend, if the config's kv_format is "index132". Its max_entries is k.

        The arguments and the result are those of quire.top_keys.
        """
        if out is None:
            shape = (*q.shape[:-2], self.config.max_entries)
            out = in_place_framework_of("q", q).empty_indices(q, shape)
        arrays = {"q": q, "weights": weights, "index_cache": index_cache, "out": out}
        if is_tracing():
            self._trace("top_keys", arrays, {}, ("out",), stream)
        else:
            self._schedule_traced_batch(stream)
            self._plan.top_keys(*columns(arrays, {}), stream)
        return out

    def validate(self, num_pages: int, *, stream: int | None = None) -> None:
        """Checks the scheduled lengths and page ids against the limits and a cache of `num_pages`.

        On a GPU a bad one otherwise gives rows of NaN, and an error from a later call. This waits
        for the stream, so it cannot be captured.
        """
        self._schedule_traced_batch(stream)
        self._plan.validate(num_pages, stream)

    def describe(self) -> str:
        """Names the plan's kernels, for reports. The wording may change between releases."""
        return self._plan.describe()

    def _schedule_traced_batch(self, stream: int | None) -> None:
        if self._traced_batch is not None:
            self._plan.schedule(*columns(*self._traced_batch), stream)
            self._traced_batch = None

    def _trace(
        self,
        method: str,
        arrays: Arrays,
        numbers: Numbers,
        written: tuple[str, ...],
        stream: int | None,
    ) -> None:
        import quire._torch as for_torch

        if stream is not None:
            raise ValueError("stream is given, but a traced graph chooses the stream")
        inputs = {name: array for name, array in arrays.items() if name not in written}
        outputs = {name: arrays.get(name) for name in written}
        outputs["order"] = self._order
        for_torch.trace(
            method, inputs, outputs, numbers, plan_id=self._id, batch=self._traced_batch
        )


def allocate_outputs(
    q: Array,
    value_dim: int,
    out: Array | None,
    out_scale: Array | None,
    lse: Array | None,
    return_lse: bool,
) -> tuple[Array, Array | None]:
    """`out`, and `lse` if it is wanted, each newly allocated unless given."""
    framework = in_place_framework_of("q", q)
    rows = tuple(q.shape)[:-1]  # Slicing a torch.Size takes a microsecond.
    if out is None:
        empty = framework.empty if out_scale is None else framework.empty_fp8
        out = empty(q, (*rows, value_dim))
    if return_lse and lse is None:
        lse = framework.empty(q, rows, True)
    return out, lse


def _allocate(size: int, device: int) -> Array:
    if device == HOST and "torch" not in sys.modules:
        return bytearray(size)
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu" if device == HOST else device)
