"""The indexer of a sparse model."""

from quire._arrays import Array, Arrays, Numbers, library_of
from quire._config import AUTO, Backend, window_pair
from quire._frameworks import framework_of
from quire._sparse import format_code, range_arrays


def top_keys(
    q: Array,
    weights: Array,
    index_cache: Array,
    *,
    k: int,
    page_table: Array,
    kv_lens: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    key_ranges: tuple[Array, Array] | None = None,
    q_lens: Array | None = None,
    kv_starts: Array | None = None,
    kv_len_offset: int = 0,
    table_rows: Array | None = None,
    table_holds_slots: bool = False,
    max_query_len: int | None = None,
    max_kv_len: int | None = None,
    out: Array | None = None,
    validate: bool = False,
    backend: Backend = AUTO,
) -> Array:
    """Finds each query token's k best keys, exactly, among those that its mask allows.

    Key j scores the sum over heads h of weights[h] * max(0, dot(q[h], key[j])), and ties go to the
    lower position. The batch and its mask are given as to quire.attention, but `causal` is the
    default.

    Args:
        q: float8_e4m3fn, or uint8 holding it: [tokens, heads, 128] or [sequences, tokens, heads,
            128]. Fold its scales into the weights.
        weights: float32, shaped as q without its last axis. They may be negative.
        index_cache: Bytes, [pages, page_size, 1, 132], as quire.write_kv fills them with
            kv_format="index132".
        k: How many keys to find.
        out: Where to write the result.

    Returns:
        int32 [tokens, k], or [sequences, tokens, k]: positions in ascending order, and then -1.
        These are the entries of a quire.Selection.
    """
    framework = framework_of("q", q)
    library_of("index_cache", index_cache)
    if not isinstance(k, int) and not hasattr(k, "__index__"):
        raise TypeError(f"k is {k!r}, but must be an integer")
    if k < 1:
        raise ValueError(f"k is {k}, but must be at least 1")
    if out is None:
        out = framework.empty_indices(q, (*q.shape[:-2], k))
    window_left, window_right = window_pair(window)
    inputs: Arrays = {
        "q": q,
        "weights": weights,
        "index_cache": index_cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "q_lens": q_lens,
        "kv_starts": kv_starts,
        "table_rows": table_rows,
        **range_arrays(key_ranges),
    }
    numbers: Numbers = {
        "k": k,
        "kv_format": format_code("index132"),
        "causal": causal,
        "window_left": window_left,
        "window_right": window_right,
        "kv_len_offset": kv_len_offset,
        "table_holds_slots": table_holds_slots,
        "max_query_len": max_query_len,
        "max_kv_len": max_kv_len,
        "validate": validate,
    }
    return framework.run("top_keys", inputs, {"out": out}, numbers, backend)["out"]
