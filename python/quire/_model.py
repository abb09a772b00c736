"""What attention needs to know of a model."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quire import _native
from quire._config import Config

_MAX_FILE_BYTES = 4 << 20

Fields = list[tuple[str, str | None]]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The attention of one layer.

    Attributes:
        config: Its heads, dims and mask.
        scale: Multiplies q.k.
        soft_cap: If given, a score x becomes soft_cap * tanh(x / soft_cap).
        has_sinks: Whether its weights include attention sinks, which the caller passes.
        keys_from: The earlier layer whose keys and values it reads; None if it stores its own.
        chunk: If given, the query at p sees no key before p - p % chunk, which is less than the
            config's window shows it. PagedKvCache applies this; a plan needs key_ranges.
    """

    config: Config
    scale: float
    soft_cap: float | None = None
    has_sinks: bool = False
    keys_from: int | None = None
    chunk: int | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model's layers, under the model's own numbers.

    Attributes:
        name: Where the shape came from.
        layers: None for a layer without attention, such as a Mamba or linear one.
        placeholder_ids: The tokens that stand for images, video and audio.
    """

    name: str
    layers: tuple[Layer | None, ...]
    placeholder_ids: tuple[int, ...] = ()
    _description: str = field(default="", compare=False, repr=False)

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        dtype: Any = "bfloat16",
        kv_dtype: Any = None,
        page_size: int = 16,
        tensor_parallel: int = 1,
        layers: int | None = None,
    ) -> "Model":
        """Reads a model's attention as `quire serve --model` does. Print the result to see it.

        Args:
            config: A Transformers config, a dict, the path of a config.json or of its folder, or
                a preset such as "llama-3-8b". Without a model_type, it states the shape.
            dtype: As in Config.
            kv_dtype: As in Config.
            page_size: As in Config.
            tensor_parallel: Keeps one of this many ranks' share of the heads.
            layers: Keeps only the first so many.

        Raises:
            NotImplementedError: Quire does not know that family's attention.
        """
        for option, count in ("tensor_parallel", tensor_parallel), ("layers", layers):
            if count is not None and not 0 < count < 2**31:
                raise ValueError(f"{option} is {count}, but must be from 1 to {2**31 - 1}")
        name, (shapes, ids, description) = _read(config, layers or 0, tensor_parallel)
        storage = {"dtype": dtype, "kv_dtype": kv_dtype, "page_size": page_size}
        return cls(
            name=name,
            layers=tuple(_layer(index, shape, storage) for index, shape in enumerate(shapes)),
            placeholder_ids=tuple(ids),
            _description=description,
        )

    def __str__(self) -> str:
        return self._description or repr(self)


def _layer(index: int, shape: tuple[Any, ...], storage: dict[str, Any]) -> Layer | None:
    query_heads, kv_heads, key_dim, value_dim, latent, left = shape[:6]
    scale, soft_cap, sinks, owner, chunk = shape[6:]
    if query_heads == 0:
        return None
    config = Config(
        query_heads=query_heads,
        kv_heads=kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        latent=bool(latent),
        causal=True,
        window=(left, -1),
        **storage,
    )
    return Layer(
        config=config,
        scale=scale,
        soft_cap=soft_cap or None,
        has_sinks=bool(sinks),
        keys_from=None if owner == index else owner,
        chunk=chunk or None,
    )


def _read(config: Any, *options: int) -> tuple[str, Any]:
    """The model's name, and what the library reads from its config."""
    if isinstance(config, (str, os.PathLike)):
        name = os.fsencode(config).decode(errors="replace")
        if isinstance(config, str):
            try:
                return name, _native.read_model(name, None, *options)
            except LookupError as no_preset:
                if not os.path.exists(config):
                    raise FileNotFoundError(f"there is no such file, and {no_preset}") from None
        return name, _native.read_model(name, _file_fields(Path(config)), *options)
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config is of type {type(config).__name__}, but must be a Transformers config, "
            "a dict, a path or a preset's name"
        )
    name = str(config.get("model_type") or "config")
    return name, _native.read_model(name, list(_flatten("", config)), *options)


class _Members(list[tuple[str, Any]]):
    """A JSON object as it was written. A dict would hide a field that is given twice."""


def _file_fields(path: Path) -> Fields:
    if path.is_dir():
        path /= "config.json"
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {_MAX_FILE_BYTES} bytes")
    try:
        text = data.decode(json.detect_encoding(data), errors="replace")
        # Numbers stay as they were spelled, since "4.000" may mean four thousand.
        config = json.loads(text, object_pairs_hook=_Members, parse_float=str)
        if isinstance(config, _Members):
            return list(_flatten("", config))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    raise ValueError(f"{path}: a config.json holds one object, {{...}}, and this file does not")


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str | None]]:
    if isinstance(value, Mapping):
        value = _Members(value.items())
    if not isinstance(value, (list, tuple)):
        yield name, None if value is None else str(value)
    elif not value:
        yield name, None
    else:
        for key, member in value if isinstance(value, _Members) else enumerate(value):
            yield from _flatten(f"{name}.{key}", member)
