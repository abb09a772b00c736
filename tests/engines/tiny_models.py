"""Small models of real architectures, with seeded weights under which attention matters."""

import copy

VOCABULARY = 256
IMAGE = 1  # Gemma 4's placeholder. No prompt has it by chance.

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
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
                "original_max_position_embeddings": 512,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
            "initializer_range": 0.09,
        },
    ),
}
# Mistral Large 3's kind of MLA, whose queries grow with their position.
LLAMA_4_SCALING = {"beta": 0.5, "original_max_position_embeddings": 16}


_MLA = MODELS["deepseek"][1]
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 1.0}
_INDEXER = {"index_topk": 32, "index_n_heads": 32}
# These are compared only with Transformers.
FAMILIES = {
    "gemma-4": (
        "gemma4_text",
        {
            "num_hidden_layers": 6,
            "num_kv_shared_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "sliding_window": 96,
            "layer_types": _ALTERNATING["layer_types"] * 3,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "tie_word_embeddings": True,
        },
    ),
    "deepseek-v3.2": ("deepseek_v32", _MLA | _INDEXER),
    # Its second layer reads the keys that its first chose.
    "glm-5": (
        "glm_moe_dsa",
        _MLA
        | _INDEXER
        | {"index_topk_pattern": "FS", "indexer_rope_interleave": True}
        | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
        },
    ),
    # A model of one layer can be repeated by a draft: see checkpoints.py.
    "llama-1": ("llama", MODELS["llama"][1] | {"num_hidden_layers": 1, "attention_bias": True}),
    "deepseek-1": ("deepseek_v3", _MLA | {"num_hidden_layers": 1}),
    # Workspaces grow with the heads, and with the kinds of layer.
    "gemma-3-wide": (
        "gemma3_text",
        MODELS["gemma-3"][1]
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_hidden_layers": 4}
        | {"layer_types": _ALTERNATING["layer_types"] * 2},
    ),
    "mistral-small-4": ("deepseek_v3", _MLA | {"kv_lora_rank": 256, "qk_nope_head_dim": 64}),
    "mimo": (
        "mimo_v2_flash",
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "mlp_layer_types": ["dense"] * 2,
            **_ALTERNATING,
            "rope_parameters": dict.fromkeys(_ALTERNATING["layer_types"], _PLAIN_ROPE),
            # vLLM reads these under the names of the first checkpoints.
            "hybrid_layer_pattern": [1, 0],
            "moe_layer_freq": [0, 0],
            "sliding_window_size": 24,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 2,
            "swa_head_dim": 192,
            "swa_v_head_dim": 128,
            "add_swa_attention_sink_bias": True,
            "layernorm_epsilon": 1e-5,
        },
    ),
}


def save(name, folder):
    import torch
    import transformers

    model_type, settings = copy.deepcopy((MODELS | FAMILIES)[name])
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings)
    if name == "gemma-4":
        config = _with_vision(config, folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=3)
        elif name == "gemma-4" and parameter_name.endswith("q_norm.weight"):
            torch.nn.init.constant_(parameter, 0.1)  # Its scores have no other scale.
        elif parameter_name.endswith(("q_proj.bias", "k_proj.bias")) and name == "llama-1":
            torch.nn.init.ones_(parameter)  # Once rotated, these favour the latest keys.
        elif parameter_name.endswith("embed_tokens.weight") and name.endswith("-1"):
            # Drafts normalize an embedding in other places than their model does.
            parameter.data = torch.nn.functional.rms_norm(parameter.data, parameter.shape[1:])
    model.to(torch.bfloat16).save_pretrained(folder)


def _with_vision(text_config, folder):
    """Gemma 4's whole config. Saves a processor, which vLLM needs in order to take images."""
    import tokenizers
    import transformers as hf

    names = [
        "<pad>",
        "<image>",
        "<eos>",
        "<boi>",
        "<eoi>",
        "<|video|>",
        "<audio>",
        "<boa>",
        "<eoa>",
    ]
    words = names + [f"w{token}" for token in range(len(names), VOCABULARY)]
    vocabulary = tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, "<pad>")
    special = {f"{x[1:-1]}_token": x for x in names[1:] if x not in ("<eos>", "<|video|>")}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary),
        pad_token="<pad>",
        eos_token="<eos>",
        extra_special_tokens=special,
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessor(max_soft_tokens=70, **patches),
        tokenizer=tokenizer,
        video_processor=hf.Gemma4VideoProcessor(),
    ).save_pretrained(folder)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 80}
    ids = {"image": IMAGE, "boi": 3, "eoi": 4, "video": 5, "audio": 6, "boa": 7}
    return hf.Gemma4Config(
        text_config=text_config,
        vision_config=vision | patches | {"default_output_length": 70, "initializer_range": 0.12},
        initializer_range=0.12,
        **{f"{name}_token_id": token for name, token in ids.items()},
    )


def image(seed):
    import numpy as np
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))


def scaled_to_e4m3(x):
    """Each row as an indexer stores it, and its scale, which is a power of two."""
    import torch

    scales = (x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scales).to(torch.float8_e4m3fn), scales
