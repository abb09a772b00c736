"""Small models of real architectures, with seeded weights under which attention matters."""

VOCABULARY = 256

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.12,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}

# The model type in Transformers, and what differs from _COMMON.
MODELS = {
    "llama": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}),
    "gemma-3": (
        "gemma3_text",
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "query_pre_attn_scalar": 32,
            "tie_word_embeddings": True,
            **_ALTERNATING,
        },
    ),
    # Every expert is active, so that a rounding error cannot change the routing.
    "gpt-oss": (
        "gpt_oss",
        {
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            **_ALTERNATING,
        },
    ),
    "deepseek": (
        "deepseek_v3",
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 2,
            "moe_layer_freq": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10_000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
            "initializer_range": 0.09,
        },
    ),
}
# Mistral Large 3's kind of MLA, whose queries grow with their position.
LLAMA_4_SCALING = {"beta": 0.5, "original_max_position_embeddings": 16}


def save(name, folder):
    import torch
    import transformers

    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=3)
    model.to(torch.bfloat16).save_pretrained(folder)


def prompt_rounds():
    """Two batches of token ids. The second shares prefixes with the first."""
    import random

    generator = random.Random(0)

    def tokens(count):
        return [generator.randrange(3, VOCABULARY) for _ in range(count)]

    first = [tokens(length) for length in (5, 150, 33, 70)]
    return [first, [first[1][:140] + tokens(9), first[3] + tokens(20), tokens(1)]]
