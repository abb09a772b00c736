"""Finds the models whose layers compute attention themselves, and would never call Quire."""

import inspect
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface


def refuse_attention_of_its_own(model: Any) -> None:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} computes attention itself and does not call Transformers' AttentionInterface, "
            "so Quire cannot serve it; use attn_implementation='eager', which a dict by sub-config "
            "can do for one part of a model"
        )

    name, source = type(model).__name__, inspect.getmodule(type(model))
    members = vars(source) if source else {}
    for member in members.values():  # Some look their layer's class up by the attention's name.
        if isinstance(member, dict) and isinstance(member.get("eager"), type):
            member["quire"] = refuse
    # The image or audio encoder of a language model may keep its own, as it does under "sdpa".
    if model.config.base_config_key or "text_config" in model.config.sub_configs:
        return
    has_layer = any("Attention" in key and _is_layer(x, source) for key, x in members.items())
    if has_layer and not any(isinstance(x, AttentionInterface) for x in members.values()):
        refuse()


def _is_layer(member: object, source: Any) -> bool:
    """One that is written out in this module, and not derived from a layer of another model."""
    is_direct = isinstance(member, type) and torch.nn.Module in member.__bases__
    return is_direct and member.__module__ == source.__name__
