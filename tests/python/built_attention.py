"""Finds out how a Transformers model attends, by running its attention modules on no data."""

import contextlib
import inspect

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface

import quire

_POSITION = 9000  # Of the query whose mask is looked at. No window is as long.
_LAYERS_RETURN_PAIRS = ("bamba", "falcon", "falcon_h1")


class _Recorded(Exception):
    """Ends an attention module's forward at the call that would compute attention."""


def _record(module, query, key, value, attention_mask, **options):
    raise _Recorded(query, key, value, attention_mask, options)


def _window_as_mask(mask_function, config, local_size=None, **_):
    """A stand-in for the mask, whose length is the most keys that a late query sees.

    Its other axis is 2 if the mask has chunks.
    """
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return torch.empty(1, 1, 2, local_size, device="meta")
    keys = torch.arange(_POSITION + 2)
    seen = mask_function(0, 0, torch.tensor(_POSITION), keys)
    count = int(seen.sum())
    assert seen[_POSITION + 1 - count : _POSITION + 1].all(), "the mask is no causal window"
    return torch.empty(1, 1, 1, count, device="meta")


transformers.AttentionInterface.register("record", _record)
AttentionMaskInterface.register("record", _window_as_mask)


def _attention_in(layer):
    """Linear attention, which is not Quire's to compute, has convolutions."""
    for module in layer.modules():
        convolves = any("conv" in name for name, _ in module.named_parameters())
        if type(module).__name__.endswith("Attention") and not convolves:
            return module
    return None


def _describe(module, query, key, value, mask, options):
    shape = {"kv_heads": key.shape[1], "key_dim": key.shape[3], "value_dim": value.shape[3]}
    if rank := getattr(module, "kv_lora_rank", None):
        width = rank + module.qk_rope_head_dim
        shape = {"kv_heads": 1, "key_dim": width, "value_dim": rank, "latent": True}
    left = -1 if mask.shape[-1] > _POSITION else mask.shape[-1] - 1
    # OPT scales its queries itself.
    scale = getattr(module, "scaling", None) or options["scaling"]
    return {
        "config": quire.Config(
            query_heads=query.shape[1], dtype="bfloat16", causal=True, window=(left, -1), **shape
        ),
        "scale": torch.tensor(scale, dtype=torch.float32).item(),
        "soft_cap": options.get("softcap"),
        "has_sinks": options.get("s_aux") is not None,
        "chunk": mask.shape[3] if mask.shape[2] == 2 else None,
    }


def built_layers(config):
    """A quire.Layer, or None, for each layer of the model that Transformers builds."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="record").eval()
    stack = next(
        module
        for module in model.modules()
        if isinstance(module, torch.nn.ModuleList) and any(map(_attention_in, module))
    )
    layers, keys = [], []

    def only_attention(layer):
        signature, module = inspect.signature(layer.forward), _attention_in(layer)

        def forward(hidden, *args, **kwargs):
            given = signature.bind(hidden, *args, **kwargs).arguments
            given |= given.pop("kwargs", {})
            taken = inspect.signature(module.forward).parameters if module else {}
            passed = {name: given.get(name) for name in taken.keys() & given.keys()}
            passed.pop("hidden_states", None)
            try:
                if module:
                    module(hidden[0] if hidden.ndim == 4 else hidden, **passed)
            except _Recorded as call:
                key = call.args[1]
                owner = next((i for i, earlier in enumerate(keys) if earlier is key), None)
                layers.append(quire.Layer(**_describe(module, *call.args), keys_from=owner))
                keys.append(key)
            else:
                assert module is None, f"{type(module).__name__} computes attention by itself"
                layers.append(None)
                keys.append(None)
            if len(layers) == len(stack):
                raise _Recorded
            return (hidden, None) if config.model_type in _LAYERS_RETURN_PAIRS else hidden

        return forward

    for layer in stack:
        layer.forward = only_attention(layer)
    tokens = torch.zeros(1, 2, dtype=torch.long, device="meta")
    with contextlib.suppress(_Recorded), torch.no_grad():
        model(tokens, attention_mask=torch.ones(1, 2), use_cache=False)
    return tuple(layers)
