"""Holds every family that Quire reads to the attention modules that Transformers builds."""

import contextlib
import copy
import json

import pytest

import quire
from quire import _native

transformers = pytest.importorskip("transformers")
from built_attention import built_layers  # noqa: E402

TYPES = _native.model_types().split()
MULTIMODAL = [t for t in TYPES if "text_config" in transformers.CONFIG_MAPPING[t].sub_configs]
FAMILIES = [t for t in TYPES if t not in MULTIMODAL]

LATENT = {"kv_lora_rank": 96, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16}
# What a file cannot leave out. Everything else is then the family's default.
SIZES = {"num_hidden_layers": 9, "num_attention_heads": 32, "hidden_size": 3072}
# What some families need besides, to have attention at all or to be built.
NEEDS = {
    "bamba": {"attn_layer_indices": [2, 7]},
    "gemma3n_text": {"num_hidden_layers": 20},
    "glm4v_moe_text": {"hidden_size": 4096},
    "glm4v_text": {"hidden_size": 2048},
    "hunyuan_v1_dense": {"head_dim": 96},
    "hunyuan_v1_moe": {"head_dim": 96},
    "ministral": {"head_dim": 96},
    "nemotron": {"num_key_value_heads": 4},
    "qwen2_5_vl_text": {"hidden_size": 4096},
    "qwen2_vl_text": {"hidden_size": 4096},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"] * 3},
    "nemotron_h": {"hybrid_override_pattern": "M-*EM*M-E"},
}
# Every family gets every field that any follows, so that it must also ignore the right ones.
CHANGES = {
    "num_key_value_heads": 2,
    "head_dim": 160,
    "sliding_window": 7,
    "use_sliding_window": True,
    "max_window_layers": 5,
    "sliding_window_pattern": 3,
    "full_attention_interval": 3,
    "attention_multiplier": 0.3,
    "query_pre_attn_scalar": 100,
    "attn_logit_softcapping": 20.0,
    "num_kv_shared_layers": 3,
    "global_head_dim": 320,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window_size": 11,
    "attn_layer_period": 3,
    "attn_layer_offset": 1,
    "full_attn_idxs": [1, 4],
    "no_rope_layer_interval": 3,
    "multi_query": False,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
}
# Transformers cannot run these with a head_dim of their own.
FIXED_HEAD_DIM = "falcon glm4v_moe_text glm4v_text olmoe qwen2_5_vl_text qwen2_vl_text stablelm"
YARN = {"type": "yarn", "factor": 8.0, "mscale_all_dim": 0.7, "mscale": 1.0}
LATENT_CHANGES = {
    "rope_scaling": YARN | {"original_max_position_embeddings": 4096},
    "linear_attn_config": {"full_attn_layers": [2, 9], "kda_layers": [1, 3, 4, 5, 6, 7, 8]},
}


def is_latent(family):
    return hasattr(transformers.CONFIG_MAPPING[family], "kv_lora_rank")


def smallest_file(family):
    latent = LATENT | {"num_key_value_heads": 32} if is_latent(family) else {}
    return {"model_type": family} | SIZES | latent | NEEDS.get(family, {})


def loaded(fields):
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


def assert_reads_as_built(fields):
    """Both as the file was written, and as Transformers would save it again."""
    config = loaded(fields)
    expected = built_layers(config)
    assert quire.Model.from_config(fields).layers == expected
    assert quire.Model.from_config(json.loads(config.to_json_string())).layers == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_that_is_left_out_has_the_familys_default(family):
    assert_reads_as_built(smallest_file(family))
    with contextlib.suppress(ValueError):  # Most families have no default sizes.
        bare = quire.Model.from_config({"model_type": family})
        assert bare == quire.Model.from_config(loaded({"model_type": family}))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_counts_only_if_the_familys_modules_read_it(family):
    changes = copy.deepcopy(LATENT_CHANGES if is_latent(family) else CHANGES)
    if family in FIXED_HEAD_DIM.split():
        del changes["head_dim"]
    if family == "mistral4":
        changes["rope_scaling"] |= {"llama_4_scaling_beta": 0.1, "partial_rotary_factor": 0.25}
    assert_reads_as_built(smallest_file(family) | changes)


def test_falcons_later_architecture_groups_its_heads():
    later = {"new_decoder_architecture": True, "num_kv_heads": 4}
    assert_reads_as_built(smallest_file("falcon") | later)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_model_is_its_text_model_and_its_placeholders(kind):
    for fields in {}, {"text_config": SIZES | LATENT | {"num_hidden_layers": 20}}:
        fields = {"model_type": kind, **fields}
        config = loaded(fields)
        model = quire.Model.from_config(fields if "text_config" in fields else config)
        assert config.text_config.model_type in FAMILIES
        assert model.layers == quire.Model.from_config(config.text_config).layers
        ids = {
            getattr(config, f"{medium}_token_id", None) for medium in ("image", "video", "audio")
        }
        assert set(model.placeholder_ids) == ids - {None}


def test_every_other_type_is_refused_by_name():
    for kind in set(transformers.CONFIG_MAPPING.keys()) - set(TYPES):
        with pytest.raises(NotImplementedError, match=f'(?i)model_type is "{kind[:40]}'):
            quire.Model.from_config({"model_type": kind} | SIZES)
