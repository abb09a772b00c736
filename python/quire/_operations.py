"""The calls that need no plan."""

from quire import _native
from quire._arrays import Array, Numbers
from quire._config import AUTO, Backend
from quire._frameworks import framework_of
from quire._sparse import KvFormat, format_code


def write_kv(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_rope: Array | None = None,
    kv_format: KvFormat | None = None,
    backend: Backend = AUTO,
) -> tuple[Array, Array | None]:
    """Stores keys and values in a paged cache.

    Args:
        k: [tokens, kv_heads, dim]. Rows past the end of `slots` are padding.
        v: The same for values, or None for an MLA cache.
        k_cache: [pages, page_size, kv_heads, dim], in k's dtype or FP8.
        v_cache: The same for values, or None for an MLA cache.
        slots: [tokens]: page * page_size + offset. One outside the cache, such as -1, is skipped.
        k_scale: float32, one element or [kv_heads]: an FP8 cache stores k / k_scale, saturating.
        v_scale: The same for values.
        k_rope: MLA: the keys' rotary part, if k holds only their latent part.
        kv_format: "latent656", "latent584" or "index132": k_cache is bytes, [pages, page_size, 1,
            that many], and the write chooses its scales.
        backend: The implementation, and its number of CPU threads.

    Returns:
        (k_cache, v_cache). With torch and NumPy they are the arguments, changed in place. With JAX
        they are new arrays, which reuse the arguments' memory if those are donated to jit.
    """
    inputs = {
        "k": k,
        "v": v,
        "slots": slots,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "k_rope": k_rope,
    }
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    numbers: Numbers = {"kv_format": format_code(kv_format)}
    written = framework_of("k", k).run("write_kv", inputs, caches, numbers, backend)
    return written["k_cache"], written["v_cache"]


def copy_pages(
    k_cache: Array,
    v_cache: Array | None,
    sources: Array,
    destinations: Array,
    *,
    kv_format: KvFormat | None = None,
    backend: Backend = AUTO,
) -> tuple[Array, Array | None]:
    """Copies whole pages within a cache. The caches and the result are as in write_kv.

    Args:
        sources: [pairs]: page ids. A pair with an id outside the cache, such as -1, is skipped.
        destinations: [pairs]: the pages to overwrite, none of which may also be a source.
    """
    inputs = {"sources": sources, "destinations": destinations}
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    numbers: Numbers = {"kv_format": format_code(kv_format)}
    written = framework_of("sources", sources).run("copy_pages", inputs, caches, numbers, backend)
    return written["k_cache"], written["v_cache"]


def merge(
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    *,
    out: Array | None = None,
    lse: Array | None = None,
    empty_lse: float | None = None,
    backend: Backend = AUTO,
) -> tuple[Array, Array]:
    """Combines two results over disjoint keys into the result over all of them.

    Give sinks to only one of the two calls that made the parts.

    Args:
        out_a: [tokens, heads, dim].
        lse_a: float32 [tokens, heads], natural log. Either infinity means a row with no keys.
        out_b: The other part.
        lse_b: Its LSE.
        out: Where to write the output, which may be either part's.
        lse: Where to write the LSE, which may be either part's.
        empty_lse: The LSE of a row with no keys in either part. Default: minus infinity.
        backend: The implementation, and its number of CPU threads.

    Returns:
        (out, lse).
    """
    framework = framework_of("out_a", out_a)
    inputs = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    outputs = {
        "out": framework.empty(out_a, out_a.shape) if out is None else out,
        "lse": framework.empty(out_a, out_a.shape[:-1], True) if lse is None else lse,
    }
    written = framework.run("merge", inputs, outputs, {"empty_lse": empty_lse}, backend)
    return written["out"], written["lse"]


def call_count() -> int:
    """How many attention calls this process has run, to prove that an engine is using Quire.

    A call in a CUDA graph counts once, when it is captured.
    """
    return _native.call_count()
