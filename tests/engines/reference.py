"""Holds what an engine generated to Transformers' eager attention in float32."""

from unittest import mock

import numpy as np
import tiny_models
import torch
import transformers


def errors(folder, run, mistaken=False, change=None):
    """The absolute error of every log-probability in a run.

    A `mistaken` model shows what the error is worth: it reads all keys in spite of its indexer, or
    keeps its images causal. `change` is first called on the model.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    if change:
        change(model)
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            _round_as_vllm_does(module)
            module.index_topk = (
                model.config.max_position_embeddings if mistaken else module.index_topk
            )
    found = []
    for request in run["requests"]:
        tokens = torch.tensor([request["prompt"] + request["tokens"][:-1]])
        inputs = {}
        if seeds := request.get("images"):
            processor = transformers.AutoImageProcessor.from_pretrained(folder)
            pixels = processor([tiny_models.image(seed) for seed in seeds], return_tensors="pt")
            inputs = {name: pixels[name] for name in ("pixel_values", "image_position_ids")}
            inputs["mm_token_type_ids"] = (tokens == tiny_models.IMAGE).long() * (not mistaken)
        with torch.no_grad():
            logits = model(tokens, **inputs).logits[0, len(request["prompt"]) - 1 :]
        found.append(np.abs(logits.log_softmax(-1).numpy() - request["logprobs"]))
    return np.concatenate(found)


def _round_as_vllm_does(indexer):
    """An engine scores keys in e4m3, and so chooses a few others."""
    forward, matmul = indexer.forward, torch.matmul

    def rounded(x):
        values, scales = tiny_models.scaled_to_e4m3(x)
        return values.float() * scales

    def product(q, k):
        return matmul(rounded(q), rounded(k.mT).mT) if q.shape[-1] == 128 else matmul(q, k)

    indexer.forward = mock.patch.object(torch, "matmul", product)(forward)
