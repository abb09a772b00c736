"""A Llama model's forward pass over packed tokens, with Quire as its attention."""

import torch
import transformers


class Llama:
    """Borrows Transformers' weights and layers, but not its attention or its cache."""

    def __init__(self, name, device="cpu"):
        self.device = torch.device(device)
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self.module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype)
        self.config = self.module.config
        if self.config.model_type != "llama":
            raise ValueError(f"{name} is a {self.config.model_type} model; name a llama one")
        self.module.to(self.device)
        stop = self.module.generation_config.eos_token_id
        self.stop_tokens = set(stop if isinstance(stop, list) else [stop])

    @torch.inference_mode()
    def choose(self, step, tokens, positions, rows):
        """Runs the tokens of `step`, and returns the likeliest one after each of `rows`."""
        body = self.module.model
        x = body.embed_tokens(torch.tensor(tokens, device=self.device))
        angles = body.rotary_emb(x, torch.tensor([positions], device=self.device))
        cos, sin = (table[0, :, None] for table in angles)
        for index, layer in enumerate(body.layers):
            weights, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                projection(normed).unflatten(-1, (-1, weights.head_dim))
                for projection in (weights.q_proj, weights.k_proj, weights.v_proj)
            )
            attended = step.attend(index, rotated(q, cos, sin), rotated(k, cos, sin), v)
            x = x + weights.o_proj(attended.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.module.lm_head(body.norm(x[rows])).argmax(-1).tolist()


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin
