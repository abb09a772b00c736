"""A tiny config of any model type in Transformers, with each kind of layer that its default has."""

import transformers as hf

VOCABULARY = 128
WINDOW = 6

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: """hidden_size d_model n_embd embedding_size word_embed_proj_dim intermediate_size ffn_dim
        decoder_ffn_dim encoder_ffn_dim n_inner dff intermediate_size_mlp dense_intermediate_size
        ffn_hidden_size max_position_embeddings n_positions lru_width input_embedding_size
        output_embedding_size mamba_d_ssm""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank global_head_dim""",
    16: """head_dim swa_head_dim v_head_dim qk_head_dim index_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state
        ssm_state_size mamba_chunk_size chunk_size kv_channels mamba_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    WINDOW: "sliding_window attention_chunk_size attention_window_size sliding_window_size",
    4: """num_attention_heads n_head num_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads linear_num_value_heads linear_num_heads""",
    # Every expert is chosen, so that rounding cannot change a token's route.
    2: """num_key_value_heads swa_num_key_value_heads num_global_key_value_heads index_n_heads
        linear_num_key_heads num_experts num_local_experts n_routed_experts moe_num_experts
        num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts zero_expert_num
        encoder_layers o_groups""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id depth",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"

# What the rules above get wrong for a type.
_EXPERTS = {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 2}
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"n_heads": 4, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xlm": {"emb_dim": 64, "n_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type):
    return _shrunk(hf.AutoConfig.for_model(model_type))


def _shrunk(default):
    given = default.to_dict()
    settings = {name: size for name, size in _TINY.items() if type(given.get(name)) is int}
    settings |= _few_layers(given)
    for name in "head_dim", "num_key_value_heads", "moe_intermediate_size":
        if given.get(name, 0) is None:
            settings[name] = _TINY[name]
    if "kv_lora_rank" in given:  # MLA has no grouped heads, and calls its rotary part head_dim.
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    if given.get("sliding_window", 0) is None:
        settings["sliding_window"] = WINDOW if "layer_types" not in given else None
    if given.get("mamba_d_head"):
        settings["mamba_d_head"] = "auto"
    fixed = {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True, "eos_token_id": 2}
    settings |= {name: value for name, value in fixed.items() if name in given}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = _shrunk(part)
    return type(default)(**settings | _EXCEPTIONS.get(default.model_type, {}))


def _few_layers(given):
    """Keeps the first layer of each kind, in every list that has an entry for each layer."""
    names = [name for name in _DEPTHS if type(given.get(name)) is int]
    if not names:
        return {}
    depth = given[names[0]]
    lists = {k: v for k, v in given.items() if isinstance(v, list) and len(v) == depth > 4}
    kinds = [repr([values[layer] for values in lists.values()]) for layer in range(depth)]
    kept = sorted({0, 1 % depth, *map(kinds.index, kinds)})[:5]
    few = {name: [values[layer] for layer in kept] for name, values in lists.items()}
    return few | dict.fromkeys(names, len(kept))
