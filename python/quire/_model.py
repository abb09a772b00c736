"""What attention needs to know of a model."""

from dataclasses import dataclass

from quire._config import Config


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The attention of one layer.

    Attributes:
        config: Its heads, dims and mask.
        scale: Multiplies q.k.
        soft_cap: If given, a score x becomes soft_cap * tanh(x / soft_cap).
        has_sinks: Whether its weights include attention sinks, which the caller passes.
        keys_from: The earlier layer whose keys and values it reads; None if it stores its own.
    """

    config: Config
    scale: float
    soft_cap: float | None = None
    has_sinks: bool = False
    keys_from: int | None = None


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
