"""Attention over a paged KV cache: one call for any batch, on a CPU or a GPU.

Arrays are torch tensors, NumPy arrays or JAX arrays, and are read where they lie. Importing this
package imports none of those libraries and makes no CUDA call.

A bad argument raises ValueError or TypeError, naming it. What a backend does not compute raises
NotImplementedError, and running out of pages or memory raises MemoryError.
"""

from quire import _native
from quire._attention import attention
from quire._cache import CacheStats, Export, PagedKvCache, Step
from quire._config import Backend, Config, Limits, Shard, why_unsupported
from quire._model import Layer, Model
from quire._operations import call_count, copy_pages, merge, write_kv
from quire._plan import Plan
from quire._sparse import ExtraKeys, Selection
from quire._top_keys import top_keys

__version__: str = _native.version()

__all__ = [
    "Backend",
    "CacheStats",
    "Config",
    "Export",
    "ExtraKeys",
    "Layer",
    "Limits",
    "Model",
    "PagedKvCache",
    "Plan",
    "Selection",
    "Shard",
    "Step",
    "attention",
    "call_count",
    "copy_pages",
    "merge",
    "top_keys",
    "why_unsupported",
    "write_kv",
]
