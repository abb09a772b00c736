"""The one call for any batch."""

from quire._arrays import Array, Arrays, Numbers, library_of
from quire._config import AUTO, Backend, Shard, shard_numbers, window_pair
from quire._frameworks import Framework, framework_of
from quire._sparse import (
    ExtraKeys,
    KvFormat,
    Selection,
    format_code,
    format_value_dim,
    range_arrays,
    selection_arguments,
)


def attention(
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    page_table: Array | None = None,
    kv_lens: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    scale: float | None = None,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    tree_mask: Array | None = None,
    new_k: Array | None = None,
    new_v: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    value_dim: int | None = None,
    q_rope: Array | None = None,
    new_k_rope: Array | None = None,
    q_lens: Array | None = None,
    kv_starts: Array | None = None,
    kv_len_offset: int = 0,
    table_rows: Array | None = None,
    table_holds_slots: bool = False,
    shard: Shard | None = None,
    total_lens: Array | None = None,
    key_ranges: tuple[Array, Array] | None = None,
    kv_format: KvFormat | None = None,
    selection: Selection | None = None,
    extra: ExtraKeys | None = None,
    max_scores: Array | None = None,
    lse_omits_sinks: bool = False,
    max_query_len: int | None = None,
    max_kv_len: int | None = None,
    out: Array | None = None,
    out_scale: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    empty_lse: float | None = None,
    batch_invariant: bool = False,
    validate: bool = False,
    backend: Backend = AUTO,
) -> Array:
    """Attends a batch of sequences: decode, speculation, prefill or any mix of them.

    Query i of a sequence sits at position i + kv_len - q_len. A score is scaled, soft-capped,
    biased by ALiBi and then masked. A row that sees no key gives zeros. Arrays may have any strides
    but on their last axis, and index arrays are int32 or int64. On a GPU the work is enqueued on
    the framework's current stream, and the call does not wait for it. A sequence with a bad length
    or page id there appends nothing and gets rows of NaN, and a later call raises the ValueError.

    Keys and values come in one of four layouts:

    - Paged: k is [pages, page_size, kv_heads, dim], with page_table [sequences, pages] and kv_lens.
    - CSR: the same k, with a one-dimensional page_table whose rows start at kv_offsets.
    - Ragged: k is [tokens, kv_heads, dim], with kv_offsets.
    - Dense: k is [sequences, tokens, kv_heads, dim], with no page_table and optional kv_lens.

    Args:
        q: [tokens, heads, dim], or [sequences, tokens, heads, dim].
        k: Keys, in q's dtype or FP8 (float8_e4m3fn, or uint8 holding it).
        v: Values, laid out as k. None for absorbed MLA, whose values are the start of its keys.
        page_table: The pages of each sequence, in order. Unneeded entries may hold anything.
        kv_lens: [sequences]: keys of each sequence, including those of this call's queries.
        q_offsets: [sequences + 1]: the rows of q at which sequences start. Without it they share
            the rows equally. Rows of no sequence are neither read nor written.
        kv_offsets: [sequences + 1]: where sequences start in a CSR page_table or a ragged k.
        causal: A query sees only the keys up to its own position.
        window: (left, right): the query at p sees keys p - left to p + right; -1 is unbounded.
        scale: Default: 1 / sqrt(dim). MLA has no default.
        soft_cap: If positive, a score x becomes soft_cap * tanh(x / soft_cap).
        sinks: float32 [heads]: one more logit for each head, unscaled, whose value is 0.
        alibi_slopes: float32 [heads] or [sequences, heads]: adds -slope * distance to a score.
        tree_mask: int64 [tokens]: bit b of a token's word says whether it sees its sequence's
            query b. For sequences of up to 64 queries.
        new_k: Keys with q's leading axes, first stored in k as each sequence's last positions.
        new_v: Their values, stored in v.
        k_scale: float32, one element or [kv_heads]: an FP8 key x means x * k_scale.
        v_scale: The same for values.
        value_dim: MLA: how many of a key's elements are its value, such as 512 of 576.
        q_rope: MLA: the queries' rotary part, if q holds only their first value_dim elements.
        new_k_rope: MLA: the same part of new_k.
        q_lens: [sequences]: only the first so many of a sequence's rows are queries.
        kv_starts: [sequences]: positions below it are left padding, which no query sees.
        kv_len_offset: Added to each of kv_lens, for callers who count before appending.
        table_rows: [sequences]: each sequence's row of page_table, or of a dense k.
        table_holds_slots: page_table has an entry for each token, page * page_size + offset.
        shard: The keys that this rank holds under decode context parallelism.
        total_lens: [sequences]: with `shard`, the keys of all ranks together.
        key_ranges: (first, last), each [tokens]: the keys that a token sees, both included, in
            place of `causal` and `window`. Neither may decrease along a sequence.
        kv_format: "latent656" or "latent584": k is DeepSeek's packed latent cache, as uint8 or
            float8_e4m3fn of shape [pages, page_size, 1, that many], and holds its own scales.
        selection: Each token attends only to the keys in its list.
        extra: With a selection, more keys from a second cache.
        max_scores: With a selection, where to write each row's largest score, shaped as the LSE.
        lse_omits_sinks: With a selection, the LSE leaves out the sinks that the output includes.
        max_query_len: A bound on any sequence's queries. With q_offsets it lets a GPU choose
            better kernels. A sequence with more is an error.
        max_kv_len: The keys of the longest sequence, which only sizes scratch memory.
        out: Where to write the output. What a call writes may overlap no other argument.
        out_scale: float32, one positive element: the output is then x / out_scale in FP8,
            saturating, as float8_e4m3fn or uint8 holding it. Not with a selection or a kv_format.
        lse: Where to write the LSE.
        return_lse: Also return the natural logarithm of each row's softmax denominator.
        empty_lse: The LSE of a row that sees nothing. Default: minus infinity.
        batch_invariant: A token's output has the same bits in any batch and any chunk.
        validate: On a GPU, wait, and raise for a bad length or page id at once, as the CPU does.
        backend: The implementation, and its number of CPU threads.

    Returns:
        The output, shaped as q but for a last axis of value_dim. With return_lse, a tuple of that
        and the float32 LSE, which lacks the last axis.
    """
    framework = framework_of("q", q)
    library_of("k", k)
    if v is not None:
        library_of("v", v)
    lists, list_numbers = selection_arguments(selection, extra, max_scores, lse_omits_sinks)
    if max_scores is not None and not framework.IN_PLACE:
        raise TypeError("max_scores cannot be written into a JAX array; leave it out")
    if kv_format is not None and value_dim is None:
        value_dim = format_value_dim(kv_format)
    if out is None:
        dim = v.shape[-1:] if v is not None else (value_dim,) if value_dim else q.shape[-1:]
        empty = framework.empty if out_scale is None else framework.empty_fp8
        out = empty(q, (*q.shape[:-1], *dim))
    if lse is None and return_lse:
        lse = framework.empty(q, q.shape[:-1], True)
    window_left, window_right = window_pair(window)
    inputs: Arrays = {
        "q": q,
        "k": k,
        "v": v,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "tree_mask": tree_mask,
        "new_k": new_k,
        "new_v": new_v,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "out_scale": out_scale,
        "q_rope": q_rope,
        "new_k_rope": new_k_rope,
        "q_lens": q_lens,
        "kv_starts": kv_starts,
        "table_rows": table_rows,
        "total_lens": total_lens,
        **range_arrays(key_ranges),
        **lists,
    }
    outputs: Arrays = {"out": out, "lse": lse, "max_scores": max_scores}
    numbers: Numbers = {
        "causal": causal,
        "window_left": window_left,
        "window_right": window_right,
        "scale": scale,
        "soft_cap": soft_cap,
        "value_dim": value_dim,
        "kv_len_offset": kv_len_offset,
        "table_holds_slots": table_holds_slots,
        "max_query_len": max_query_len,
        "max_kv_len": max_kv_len,
        "empty_lse": empty_lse,
        "batch_invariant": batch_invariant,
        "validate": validate,
        "kv_format": format_code(kv_format),
        **shard_numbers(shard),
        **list_numbers,
    }
    for name in "q", "q_rope", "new_k", "new_v", "new_k_rope":
        # To the kernels, a stride of 0 between sequences means that their tokens are packed.
        array = inputs[name]
        if array is not None and getattr(array, "ndim", 0) == 4:
            inputs[name] = framework_of(name, array).unbroadcast(array)
    by_slots = selection is not None and selection.slots
    if page_table is None and kv_offsets is None and k.ndim == 4 and not by_slots:
        _locate_dense_keys(framework, inputs, numbers)
    if new_k is not None:
        if not framework.IN_PLACE:
            raise TypeError("new_k cannot change a JAX array; call quire.write_kv first")
        outputs["k"], outputs["v"] = inputs.pop("k"), inputs.pop("v")
    written = framework.run("attention", inputs, outputs, numbers, backend)
    return (written["out"], written["lse"]) if return_lse else written["out"]


def _locate_dense_keys(framework: Framework, inputs: Arrays, numbers: Numbers) -> None:
    """Restates [sequences, tokens, kv_heads, dim] as ragged, or as one page for each sequence."""
    q, k, v, rows = inputs["q"], inputs["k"], inputs["v"], inputs["table_rows"]
    sequences, length = k.shape[:2]
    if v is not None and v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v has shape {tuple(v.shape)}, but k has shape {tuple(k.shape)}")
    if rows is None and q.ndim == 4 and q.shape[0] != sequences:
        raise ValueError(
            f"k has shape {tuple(k.shape)}, but q has {q.shape[0]} sequences; if k is a pool of "
            "pages, pass page_table"
        )
    if v is not None and rows is None and (inputs["kv_lens"] is None or length == 0):
        keys, values = framework.without_first_axis(k), framework.without_first_axis(v)
        if keys is not None and values is not None:
            inputs["k"], inputs["v"] = keys, values
            inputs["kv_offsets"] = framework.steps(q, sequences + 1, 0, length)
            if numbers["max_kv_len"] is None:
                numbers["max_kv_len"] = length
            return
    if rows is None:
        rows = framework.steps(q, sequences, 0, 1)
    library_of("table_rows", rows)
    inputs["page_table"], inputs["table_rows"] = rows[:, None], None
    if inputs["kv_lens"] is None:
        inputs["kv_lens"] = framework.steps(q, rows.shape[0], length, 0)
