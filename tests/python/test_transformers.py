"""Tiny random-weight models against Transformers' own eager attention."""

from unittest import mock

import pytest
import torch
import transformers as hf
from transformers import masking_utils
from transformers.masking_utils import create_causal_mask

import quire
import quire.transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,  # Large enough for attention to matter.
}
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
MLA = SIZES | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64}
ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**GQA),
    "gemma2": lambda: hf.Gemma2Config(
        **GQA, sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
    ),
    # Every expert is chosen, so that rounding cannot change a token's route.
    "gpt_oss": lambda: hf.GptOssConfig(
        **GQA, sliding_window=8, num_local_experts=2, num_experts_per_tok=2
    ),
    # Its layers learn of their window only from the mask.
    "phimoe": lambda: hf.PhimoeConfig(**GQA, sliding_window=8, num_local_experts=2),
    "llama4": lambda: hf.Llama4TextConfig(
        **GQA, attention_chunk_size=8, intermediate_size_mlp=64, moe_layers=[]
    ),
    "deepseek": lambda: hf.DeepseekV3Config(**MLA),
    # Only a first layer has an indexer, so that rounding cannot change its choice.
    "deepseek_v32": lambda: hf.DeepseekV32Config(
        **MLA | {"num_hidden_layers": 1}, index_topk=6, index_n_heads=16
    ),
    "glm5": lambda: hf.GlmMoeDsaConfig(
        **MLA, index_topk=6, index_n_heads=16, indexer_types=["full", "shared"]
    ),
    "minimax_m3": lambda: hf.MiniMaxM3VLTextConfig(
        **GQA,
        layer_types=["indexed_attention", "full_attention"],
        mlp_layer_types=["dense"] * 2,
        dense_intermediate_size=128,
        index_n_heads=2,
        index_block_size=4,
        index_topk_blocks=3,
    ),
}
SPARSE = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(
            not hasattr(masking_utils, "create_compression_mask"),
            reason="in this release of Transformers an indexer reads the mask itself",
        ),
    )
    for name in ("deepseek_v32", "glm5", "minimax_m3")
]
LENGTHS = (30, 5, 17)


def build(config, device="cpu", kind=hf.AutoModelForCausalLM):
    torch.manual_seed(0)
    # The default way to run experts can wait for the device, which a CUDA graph cannot.
    experts = {"experts_implementation": "batched_mm"} if config.model_type == "gpt_oss" else {}
    model = kind.from_config(config, attn_implementation="quire", **experts).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(0, 3)
        elif name.endswith("q_norm.weight") and config.model_type == "gemma4":
            parameter.data.fill_(0.15)  # Its scores have no other scale.
    return model.to(device, torch.float32 if device == "cpu" else torch.float16)


def is_sparse(model):
    return hasattr(model.config, "index_n_heads")


def padded(device, side="left"):
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(2, 256, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def assert_matches_eager(model, compute, using=None):
    """`using` names an argument that Quire must be given."""
    calls = quire.call_count()
    with torch.no_grad():
        with mock.patch.object(quire, "attention", wraps=quire.attention) as attention:
            actual = compute()
        assert quire.call_count() > calls
        assert not using or any(call.kwargs.get(using) for call in attention.call_args_list)
        model.set_attn_implementation("eager")
        calls = quire.call_count()
        expected = compute()
    assert quire.call_count() == calls
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error < (1e-2 if actual.is_cuda else 1e-4)


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "llama4", "deepseek", *SPARSE])
def test_logits_of_a_left_padded_prefill_and_its_continuation(device, name, cache_kind):
    model, batch = build(CONFIGS[name](), device), padded(device)
    tokens, mask = batch.values()

    def in_pieces():
        cache = hf.DynamicCache(config=model.config)
        if cache_kind == "static":
            cache = hf.StaticCache(config=model.config, max_cache_len=48)
        pieces = [
            model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for start, end in [(0, 6), (6, 26), (26, 29), (29, 30)]
        ]
        return torch.cat(pieces, 1)

    assert_matches_eager(model, in_pieces, "selection" if is_sparse(model) else "key_ranges")


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4", *SPARSE])
def test_every_row_under_any_padding(device, name):
    model, batch = build(CONFIGS[name](), device), padded(device, "right")
    tokens, right = batch.values()
    masks = [right, right.roll(4, 1), (torch.rand(tokens.shape) < 0.6).to(right), None]
    assert_matches_eager(
        model, lambda: torch.cat([model(tokens, attention_mask=mask).logits for mask in masks])
    )


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "marks", ["position_ids", "cu_seq_lens_q cu_seq_lens_k", "seq_idx", "position_ids use_cache"]
)
def test_a_packed_document_sees_only_itself(device, name, marks):
    model = build(CONFIGS[name](), device)
    documents = [torch.randint(2, 256, (1, length), device=device) for length in LENGTHS]
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": document[0].tolist()} for document in documents])
    given = {key: batch[key].to(device) if key in batch else False for key in marks.split()}
    with torch.no_grad():  # Rotary embedding is relative, so a document may start anywhere.
        packed = model(torch.cat(documents, 1), **given).logits
        model.set_attn_implementation("eager")
        alone = torch.cat([model(document).logits for document in documents], 1)
    assert (packed - alone).abs().max() / alone.abs().max() < (2e-2 if packed.is_cuda else 1e-4)


def test_a_layer_without_a_mask_parts_documents_too():
    attend, layer = hf.AttentionInterface()["quire"], torch.nn.Identity()
    q, k, v = torch.randn(3, 1, 2, 10, 16)
    out, _ = attend(layer, q, k, v, None, is_causal=False, cu_seq_lens_q=torch.tensor([0, 4, 10]))
    alone = torch.nn.functional.scaled_dot_product_attention(q[:, :, 4:], k[:, :, 4:], v[:, :, 4:])
    torch.testing.assert_close(out[:, 4:], alone.transpose(1, 2), atol=1e-5, rtol=0)
    with pytest.raises(NotImplementedError, match="cover all tokens"):
        attend(layer, q, k, v, None, cu_seq_lens_q=torch.tensor([0, 4]))


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_model_parts_packed_documents_or_refuses_them(name):
    model, tokens = build(CONFIGS[name]()), torch.randint(2, 256, (1, 20))
    positions, offsets = torch.arange(20)[None] % 12, torch.tensor([0, 12, 20])
    with pytest.raises(NotImplementedError, match="across packed documents"):
        model(tokens, position_ids=positions, seq_idx=torch.arange(20)[None] // 12)
    if name == "minimax_m3":
        with pytest.raises(NotImplementedError, match="across packed documents"):
            model(tokens, position_ids=positions, cu_seq_lens_q=offsets)
    else:
        packed = model(tokens, position_ids=positions, cu_seq_lens_q=offsets).logits
        torch.testing.assert_close(packed[:, 12:], model(tokens[:, 12:]).logits, atol=1e-4, rtol=0)


def test_a_mask_whose_spans_move_back(device):
    config, embeds = build(CONFIGS["llama"]()).config, torch.zeros(1, 9, 128, device=device)
    seen = lambda b, h, q, k: (q % 2 == 0) | (q == k)  # noqa: E731
    mask = create_causal_mask(config, embeds, None, None, and_mask_function=seen)
    values = torch.arange(9.0, device=device).half().view(1, 1, 9, 1).repeat(1, 1, 1, 64)
    out, _ = hf.AttentionInterface()["quire"](None, values * 0, values, values, mask)
    assert out[0, :, 0, 0].tolist() == pytest.approx([0, 1, 1, 3, 2, 5, 3, 7, 4], abs=0.01)


def gemma_3(images):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.Gemma3Config(
        text_config=GQA | ALTERNATING,
        vision_config=vision | {"num_attention_heads": 2, "image_size": 24, "patch_size": 8},
        mm_tokens_per_image=9,
        image_token_index=1,
    )
    return config, "token_type_ids", {"pixel_values": torch.randn(images, 3, 24, 24)}


def gemma_4(images):
    """Its full layers have heads of 512, and its last two layers borrow their keys."""
    text = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
    text |= {"layer_types": ALTERNATING["layer_types"] * 2, "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
    config = hf.Gemma4Config(
        text_config=GQA | ALTERNATING | text,
        vision_config=vision | {"patch_size": 2, "pooling_kernel_size": 2},
        image_token_id=1,
    )
    grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(images, 1, 1)
    pixels = {"pixel_values": torch.rand(images, 36, 12), "image_position_ids": grid}
    return config, "mm_token_type_ids", pixels


@pytest.mark.parametrize(("family", "images"), [(gemma_3, 0), (gemma_3, 2), (gemma_4, 2)])
def test_images_that_are_longer_than_the_window(device, family, images):
    config, types, pixels = family(images)
    model, tokens = build(config, device), torch.randint(2, 256, (1, 30), device=device)
    for start in (3, 15)[:images]:
        tokens[0, start : start + 9] = 1
    inputs = {name: x.to(device) for name, x in pixels.items() if images}
    inputs[types] = (tokens == 1).long()
    assert_matches_eager(model, lambda: model(tokens, **inputs).logits, images and "key_ranges")


@pytest.mark.parametrize("kept", [1, 20])
def test_layers_that_borrow_keys_may_keep_only_the_last_queries(kept):
    model, batch = build(gemma_4(0)[0]), padded("cpu")
    tokens, positions = batch["input_ids"][:1], torch.arange(30)[None] % 26
    packed = model(tokens, position_ids=positions, logits_to_keep=kept).logits
    torch.testing.assert_close(
        packed[:, -1], model(tokens[:, 26:]).logits[:, -1], atol=1e-4, rtol=0
    )
    assert_matches_eager(model, lambda: model(**batch, logits_to_keep=kept).logits)


def test_a_window_that_no_layer_uses_is_no_obstacle():
    experts = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = build(hf.Qwen2MoeConfig(**GQA, **experts, num_experts=2, num_experts_per_tok=2))
    batch = padded("cpu")
    assert_matches_eager(model, lambda: model(**batch).logits)


@pytest.mark.parametrize(("side", "cache_kind"), [("right", "dynamic"), ("left", "static")])
def test_generate(side, cache_kind):
    model, batch = build(CONFIGS["gemma2"]()), padded("cpu", side)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    assert_matches_eager(
        model,
        lambda: torch.cat(
            model.generate(**batch, **options, cache_implementation=cache_kind).logits
        ),
    )


@pytest.mark.parametrize(
    "config",
    [hf.BertConfig(**SIZES), hf.ModernBertConfig(**SIZES, local_attention=8)],
    ids=["bert", "modernbert"],
)
def test_encoders(config):
    model, batch = build(config, kind=hf.AutoModel), padded("cpu", "right")
    tokens, right = batch.values()
    masks = [right, right.flip(1), (torch.rand(tokens.shape) < 0.6).long(), None]
    assert_matches_eager(
        model, lambda: torch.cat([model(tokens, mask).last_hidden_state for mask in masks])
    )


def test_generate_compiles_its_decode_steps_once():
    model, batch = build(CONFIGS["llama"]()), padded("cpu", "right")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = hf.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    options = {"max_new_tokens": 5, "cache_implementation": "static"}
    tokens = model.generate(**batch, **options, compile_config=config)
    assert len(graphs) == 1
    model.set_attn_implementation("eager")
    assert torch.equal(tokens, model.generate(**batch, **options))


@pytest.mark.parametrize("packed", [False, True])
def test_a_compiled_forward_pass(packed):
    model, batch = build(CONFIGS["gemma2"]()), padded("cpu", "right")
    if packed:
        batch = {"input_ids": batch["input_ids"], "position_ids": torch.arange(30)[None] % 19}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        difference = compiled(**batch, use_cache=False).logits - model(**batch).logits
    assert difference.abs().max() < 1e-4


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "phimoe"])
def test_continuous_batching_chooses_tokens_that_eager_ranks_first(device, name):
    model = build(CONFIGS[name](), device)
    prompts = [torch.randint(2, 256, (length,)).tolist() for length in LENGTHS]
    # PhiMoE's own rotary embedding copies from the host in each pass, which no graph can capture.
    graphs = device == "cuda" and name != "phimoe"
    calls = quire.call_count()
    results = model.generate_batch(
        prompts,
        hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        continuous_batching_config=hf.ContinuousBatchingConfig(
            block_size=16, num_blocks=32, max_batch_tokens=24, use_cuda_graph=graphs
        ),
        progress_bar=False,
    )
    assert quire.call_count() > calls and len(results) == len(prompts)
    assert model.config._attn_implementation == "quire"
    model.set_attn_implementation("eager")
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        with torch.no_grad():
            logits = model(tokens).logits[0, len(result.prompt_ids) - 1 : -1]
        assert len(logits) == 6
        shortfall = logits.max(1).values - logits[range(6), result.generated_tokens]
        assert shortfall.max() <= (0.05 if device == "cuda" else 1e-4)


def test_what_cannot_be_computed_is_refused():
    model, tokens = build(CONFIGS["gemma2"]()), torch.randint(2, 256, (1, 12))
    with pytest.raises(NotImplementedError, match="backward"):
        model(tokens).logits.sum().backward()
    with pytest.raises(NotImplementedError, match="ready-made mask"):
        model(tokens, attention_mask=torch.zeros(1, 1, 12, 12))
    for name in "block_indices", "indices", "some_new_bias":
        with pytest.raises(NotImplementedError, match=name):
            model(tokens, **{name: torch.zeros(1)})
    with pytest.raises(NotImplementedError, match="cover all tokens"):
        model(tokens, cu_seq_lens_q=torch.tensor([0, 4, 9]))
    embeds = torch.zeros(1, 12, 128)
    with pytest.raises(NotImplementedError, match="hides keys between"):
        create_causal_mask(
            model.config, embeds, None, None, and_mask_function=lambda b, h, q, k: k % 2 == 0
        )


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises(NotImplementedError, match=r"Bloom\w+ computes attention itself"):
        build(hf.BloomConfig(vocab_size=256, hidden_size=64, n_layer=1, n_head=4))
    mask = create_causal_mask(build(CONFIGS["llama"]()).config, torch.zeros(1, 4, 128), None, None)
    for use in lambda: torch.ones(4) + mask, lambda: mask[:, 0], lambda: mask.shape:
        with pytest.raises(NotImplementedError, match="its attention mask itself"):
            use()
