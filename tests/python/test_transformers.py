"""Tiny random-weight models against Transformers' own eager attention."""

import pytest
import torch
import transformers as hf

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
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**GQA),
    "gemma2": lambda: hf.Gemma2Config(
        **GQA, sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
    ),
    # Every expert is chosen, so that rounding cannot change a token's route.
    "gpt_oss": lambda: hf.GptOssConfig(
        **GQA, sliding_window=8, num_local_experts=2, num_experts_per_tok=2
    ),
    "deepseek": lambda: hf.DeepseekV3Config(
        **SIZES, num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64, first_k_dense_replace=2
    ),
}
LENGTHS = (30, 5, 17)


def build(config, device="cpu", kind=hf.AutoModelForCausalLM):
    torch.manual_seed(0)
    # The default way to run experts can wait for the device, which a CUDA graph cannot.
    experts = {"experts_implementation": "batched_mm"} if config.model_type == "gpt_oss" else {}
    model = kind.from_config(config, attn_implementation="quire", **experts).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(0, 3)
    return model.to(device, torch.float32 if device == "cpu" else torch.float16)


def padded(device, side="left"):
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(2, 256, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def assert_matches_eager(model, compute):
    calls = quire.call_count()
    with torch.no_grad():
        actual = compute()
        assert quire.call_count() > calls
        model.set_attn_implementation("eager")
        calls = quire.call_count()
        expected = compute()
    assert quire.call_count() == calls
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error < (1e-2 if actual.is_cuda else 1e-4)


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", CONFIGS)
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
        return torch.cat(pieces, 1)[mask.bool()]

    assert_matches_eager(model, in_pieces)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_right_padding_and_no_padding(device, name):
    model, batch = build(CONFIGS[name](), device), padded(device, "right")
    real = batch["attention_mask"].bool()
    assert_matches_eager(
        model,
        lambda: torch.cat([model(**batch).logits[real], model(batch["input_ids"][:1]).logits[0]]),
    )


@pytest.mark.parametrize(("side", "cache_kind"), [("right", "dynamic"), ("left", "static")])
def test_generate(side, cache_kind):
    model, batch = build(CONFIGS["llama"]()), padded("cpu", side)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    if side == "right":  # The next token follows padding, whose output is unspecified.
        batch["attention_mask"][:, -1] = 1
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
    real = batch["attention_mask"].bool()
    assert_matches_eager(model, lambda: model(**batch).last_hidden_state[real])


def test_a_compiled_forward_pass():
    model, batch = build(CONFIGS["gemma2"]()), padded("cpu")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        difference = compiled(**batch, use_cache=False).logits - model(**batch).logits
    assert difference[batch["attention_mask"].bool()].abs().max() < 1e-4


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_continuous_batching_chooses_tokens_that_eager_ranks_first(device, name):
    model = build(CONFIGS[name](), device)
    prompts = [torch.randint(2, 256, (length,)).tolist() for length in LENGTHS]
    calls = quire.call_count()
    results = model.generate_batch(
        prompts,
        hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        continuous_batching_config=hf.ContinuousBatchingConfig(
            block_size=16, num_blocks=32, max_batch_tokens=24, use_cuda_graph=device == "cuda"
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
    with pytest.raises(NotImplementedError, match="packed sequences"):
        model(tokens, position_ids=torch.arange(12)[None] % 6, use_cache=False)
    with pytest.raises(NotImplementedError, match="padding between tokens"):
        model(tokens, attention_mask=torch.arange(12)[None] != 5)
