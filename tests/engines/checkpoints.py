"""Saves models. "BASE+VARIANT" is one of tiny_models.py, in another form or as its own draft."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny_models import save

__all__ = ["derive", "save"]

_LAYER = "model.layers.0."


def derive(variant, base, folder):
    config = json.loads((base / "config.json").read_text())
    change = {"fp8": _quantize_output_projections, "eagle": _eagle_head, "mtp": _add_mtp_layer}
    change["sglang-eagle"] = _sglang_eagle_head
    weights = change[variant](config, load_file(base / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: x.clone() for name, x in weights.items()}, folder / "model.safetensors")


def _quantize_output_projections(config, weights):
    """With a static scale for their input, which is attention's output."""
    modules = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    quantized = [name for name in modules if name.endswith("o_proj")]
    for name in quantized:
        weight = weights[f"{name}.weight"].float()
        scale = weight.abs().max() / 448
        weights[f"{name}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
        weights |= {f"{name}.weight_scale": scale, f"{name}.input_scale": torch.tensor(0.03)}
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "ignored_layers": [name for name in modules if name not in quantized],
    }
    return weights


# A draft layer takes the next token's embedding beside the model's last hidden state. These drop
# the state and repeat the model's only layer. They thus guess what it will say, if and only if
# their attention is right too, and but for the sequence's first token, which they never see.


def _embedding_alone(config):
    return torch.eye(config["hidden_size"], 2 * config["hidden_size"], dtype=torch.bfloat16)


def _layer_as(prefix, weights):
    return {prefix + k.removeprefix(_LAYER): x for k, x in weights.items() if k.startswith(_LAYER)}


def _eagle_head(config, weights):
    head = _layer_as("layers.0.", weights)
    del head["layers.0.input_layernorm.weight"]
    embeddings = weights["model.embed_tokens.weight"]
    return head | {"fc.weight": _embedding_alone(config), "embed_tokens.weight": embeddings}


def _sglang_eagle_head(config, weights):
    config["architectures"] = ["LlamaForCausalLMEagle"]
    return _eagle_head(config, weights) | {"fc.bias": torch.zeros(config["hidden_size"])}


def _add_mtp_layer(config, weights):
    config["num_nextn_predict_layers"] = 1
    own = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], weights["model.norm.weight"])
    own["eh_proj"] = _embedding_alone(config)
    own["embed_tokens"] = weights["model.embed_tokens.weight"]
    own["shared_head.head"] = weights["lm_head.weight"]
    own = {f"model.layers.1.{name}.weight": x for name, x in own.items()}
    return weights | own | _layer_as("model.layers.1.", weights)
