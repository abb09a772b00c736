"""Selections, key ranges and packed formats, and the names under which the extension has them."""

from typing import Literal, NamedTuple, TypeAlias

from quire._arrays import Array, Arrays, Numbers

KvFormat: TypeAlias = Literal["latent656", "latent584", "index132"]

# Each format's quire_kv_format and value_dim.
_FORMATS = {"latent656": (1, 512), "latent584": (2, 512), "index132": (3, 128)}


class Selection(NamedTuple):
    """The keys that each query token attends to.

    A negative entry, and a key outside the sequence or the cache, is skipped. A key that is listed
    twice counts twice.

    Attributes:
        entries: int32 [tokens, k], or [tokens, kv_heads, k] for a list for each KV head. Its
            leading axes are those of q, so also [sequences, tokens].
        counts: int32 [tokens] or [tokens, kv_heads]: only so many leading entries are read.
        span: Entry e names the keys from e * span to e * span + span - 1.
        slots: Keys are slots of the cache, page * page_size + offset, and not positions in the
            sequence. No mask hides them, and the batch has no page_table or kv_lens.
    """

    entries: Array
    counts: Array | None = None
    span: int = 1
    slots: bool = False


class ExtraKeys(NamedTuple):
    """More keys under the softmax of a selection, from a second cache.

    Attributes:
        k: Laid out as the first cache, but for the number and the size of its pages.
        entries: Slots of that cache, each of one key, shaped as those of a Selection.
        counts: As in Selection.
        v: Its values, unless it is a latent cache.
        k_scale: Its scales, if it is plain FP8.
        v_scale: The same for values.
    """

    k: Array
    entries: Array
    counts: Array | None = None
    v: Array | None = None
    k_scale: Array | None = None
    v_scale: Array | None = None


def format_code(kv_format: str | None) -> int | None:
    return None if kv_format is None else _format(kv_format)[0]


def format_value_dim(kv_format: str) -> int:
    return _format(kv_format)[1]


def _format(name: str) -> tuple[int, int]:
    if not isinstance(name, str) or name not in _FORMATS:
        names = ", ".join(map(repr, _FORMATS))
        raise ValueError(f"kv_format is {name!r}; use {names}, or None for a plain cache")
    return _FORMATS[name]


def range_arrays(key_ranges: tuple[Array, Array] | None) -> Arrays:
    if key_ranges is None:
        return {}
    is_pair = isinstance(key_ranges, (tuple, list)) and len(key_ranges) == 2
    if not is_pair or key_ranges[0] is None or key_ranges[1] is None:
        raise TypeError("key_ranges must be (first, last): two arrays with a key for each token")
    return {"key_ranges[0]": key_ranges[0], "key_ranges[1]": key_ranges[1]}


def selection_arguments(
    selection: Selection | None,
    extra: ExtraKeys | None,
    max_scores: Array | None,
    lse_omits_sinks: bool,
) -> tuple[Arrays, Numbers]:
    """What a call reads of these arguments. It writes max_scores, which is only checked here."""
    if selection is None:
        if extra is None and max_scores is None and not lse_omits_sinks:
            return {}, {}
        name = "lse_omits_sinks" if lse_omits_sinks else "max_scores" if extra is None else "extra"
        raise ValueError(f"{name} is given, but needs a selection")
    if not isinstance(selection, Selection) or selection.entries is None:
        raise TypeError("selection must be a quire.Selection(entries)")
    arrays = {"selection.entries": selection.entries, "selection.counts": selection.counts}
    if extra is not None:
        if not isinstance(extra, ExtraKeys) or extra.k is None or extra.entries is None:
            raise TypeError("extra must be a quire.ExtraKeys(k, entries)")
        arrays["extra.k"], arrays["extra.v"] = extra.k, extra.v
        arrays["extra.entries"], arrays["extra.counts"] = extra.entries, extra.counts
        arrays["extra.k_scale"], arrays["extra.v_scale"] = extra.k_scale, extra.v_scale
    numbers: Numbers = {
        "selection.span": selection.span,
        "selection.slots": selection.slots,
        "lse_omits_sinks": lse_omits_sinks,
    }
    return arrays, numbers
