"""quire.Model.from_config, in the forms that a config comes in."""

import json
import re
import subprocess

import pytest
from serving import PROGRAM, ROOT

import quire
from quire import _native

FIELDS = {
    "model_type": "gemma3",
    "image_token_index": 7,
    "text_config": {"num_hidden_layers": 6, "sliding_window": 64, "query_pre_attn_scalar": 16},
}
PAGE = (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
def test_a_file_and_its_folder_read_like_the_dict(tmp_path, encoding):
    text = json.dumps(FIELDS | {"note": "café"}, indent=1, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    expected = quire.Model.from_config(FIELDS)
    for source in tmp_path, str(tmp_path / "config.json"):
        model = quire.Model.from_config(source)
        assert (model.layers, model.placeholder_ids) == (expected.layers, (7,))


def test_options_shape_each_layers_config():
    options = {"dtype": "float16", "kv_dtype": "float8_e4m3fn", "page_size": 32}
    model = quire.Model.from_config(FIELDS, tensor_parallel=2, layers=1, **options)
    config = quire.Config(
        query_heads=4, kv_heads=2, key_dim=256, causal=True, window=(63, -1), **options
    )
    assert model.layers == (quire.Layer(config=config, scale=0.25),)


def test_layers_keep_the_models_numbers():
    linear, shared = map(quire.Model.from_config, ["tiny-linear", "tiny-shared"])
    assert [layer is None for layer in linear.layers] == [True, False, True, False]
    assert [layer.keys_from for layer in shared.layers] == [None, None, 0, 1]


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ("llama-9", FileNotFoundError, "llama-3-8b"),
        ({}, ValueError, "num_hidden_layers is missing"),
        ({"model_type": "inkling"}, NotImplementedError, '"inkling".*state the shape'),
        ({"model_type": "glm_moe_dsa", "index_topk": 8}, NotImplementedError, "sparse attention"),
        (5, TypeError, "of type int"),
        (b"[]", ValueError, "one object"),
        (b'{\n"a": 1;}', ValueError, "line 2"),
        (b'{"head_dim": 8, "head_dim": 16}', ValueError, "head_dim is given twice"),
        (b'{"model_type": "llama", "hidden_size": 4.000}', ValueError, 'hidden_size is "4.000"'),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, config, error, message):
    if isinstance(config, bytes):
        (tmp_path / "config.json").write_bytes(config)
        config = tmp_path
    with pytest.raises(error, match=message):
        quire.Model.from_config(config)


def test_the_manuals_shape_prints_as_the_manual_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape, printed = re.search(r"```json\n(.*?)```.*?```\n(.*?)\n```", PAGE, re.S).groups()
    (tmp_path / "shape.json").write_text(shape)
    assert str(quire.Model.from_config("shape.json")) == printed
    command = [PROGRAM, "load", "--cache-only", "--model", "shape.json"]
    output = subprocess.check_output(command, text=True)
    assert [line for line in printed.splitlines() if line not in output] == []


def test_the_manual_lists_every_family():
    assert [kind for kind in _native.model_types().split() if f"`{kind}`" not in PAGE] == []
