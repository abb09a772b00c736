"""Every causal model type gives eager attention's results through Quire, or a clear refusal.

A check is skipped where Transformers itself cannot run it on the tiny model.
"""

import contextlib
import copy
import functools
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import quire
import quire.transformers

tiny_config = runpy.run_path(str(Path(__file__).with_name("shrink.py")))["tiny_config"]
hf.logging.set_verbosity(hf.logging.CRITICAL)
pytestmark = pytest.mark.filterwarnings("ignore")

MOST_PARAMETERS = 20_000_000
NEW_TOKENS = 3
TOKENS = torch.randint(3, 100, (2, 14), generator=torch.Generator().manual_seed(0))
DOCUMENTS = [TOKENS[0, :9].tolist(), TOKENS[1, :8].tolist()]
# Neither a refusal nor a skip will do for these.
SERVED = {"llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "gemma2", "gemma3_text", "gpt_oss"}


class Pair:
    """The same weights under eager attention and under Quire, each built when first needed."""

    def __init__(self, model_type):
        self.model_type = model_type

    def _build(self, attention):
        torch.manual_seed(0)
        config = copy.deepcopy(self.config)
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        return model.float().eval().requires_grad_(False)

    @functools.cached_property
    def config(self):
        return tiny_config(self.model_type)

    @functools.cached_property
    def eager(self):
        with torch.device("meta"):
            if (count := self._build("eager").num_parameters()) > MOST_PARAMETERS:
                raise MemoryError(f"the tiny model has {count} parameters")
        return self._build("eager")

    @functools.cached_property
    def ours(self):
        model = self._build("quire")
        model.load_state_dict(self.eager.state_dict())
        return model

    @contextlib.contextmanager
    def needing_eager(self):
        try:
            yield
        except Exception as error:
            if self.model_type in SERVED:
                raise
            pytest.skip(f"{self.model_type} fails without Quire: {error!r:.150}")

    @contextlib.contextmanager
    def allowing_refusal(self):
        calls = quire.call_count()
        try:
            yield
        except NotImplementedError as refusal:
            if self.model_type in SERVED or "Quire" not in str(refusal):
                raise
            pytest.xfail(f"refused: {refusal}")
        has_attention = any("Attention" in type(part).__name__ for part in self.ours.modules())
        assert quire.call_count() > calls or not has_attention


@pytest.fixture(scope="module", params=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def pair(request):
    return Pair(request.param)


def error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


def assert_agrees(pair, compute):
    with pair.needing_eager():
        expected = compute(pair.eager)
        assert expected.isfinite().all()
    with pair.allowing_refusal():
        assert error(compute(pair.ours), expected) < 1e-3


def padded(side):
    mask = torch.arange(TOKENS.shape[1]) < torch.tensor([[14], [9]])
    return {
        "input_ids": TOKENS,
        "attention_mask": (mask.flip(1) if side == "left" else mask).long(),
    }


def test_forward(pair):
    assert_agrees(pair, lambda model: model(input_ids=TOKENS).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_input(pair, side):
    assert_agrees(pair, lambda model: model(**padded(side)).logits)


def test_packed_input(pair):
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    documents = [document[:6] for document in DOCUMENTS]  # Within any window.
    batch = collate([{"input_ids": document} for document in documents])
    del batch["labels"]
    with pair.needing_eager():
        alone = torch.cat([pair.eager(input_ids=torch.tensor([d])).logits for d in documents], 1)
        pair.eager(**batch)
    with pair.allowing_refusal():
        actual = pair.ours(**batch).logits
    if error(actual, alone) < 1e-3:
        return
    # Its positions or its other layers run across documents. Attention still must not.
    own = torch.block_diag(*(torch.ones(len(d), len(d)).tril() for d in documents))
    with pair.needing_eager():
        masked = pair.eager(**batch, attention_mask=own.log()[None, None]).logits
    assert error(actual, masked) < 1e-3


@pytest.mark.parametrize(("side", "cache"), [("left", None), ("right", None), ("left", "static")])
def test_generate(pair, side, cache):
    def logits(model):
        result = model.generate(
            **padded(side),
            **({"cache_implementation": cache} if cache else {}),
            max_new_tokens=NEW_TOKENS,
            eos_token_id=None,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(result.logits)

    assert_agrees(pair, logits)


def assert_batches_as_eager_ranks(pair, model):
    results = model.generate_batch(
        DOCUMENTS,
        hf.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        continuous_batching_config=hf.ContinuousBatchingConfig(
            block_size=16, num_blocks=16, max_batch_tokens=12
        ),
        progress_bar=False,
    )
    assert len(results) == len(DOCUMENTS)
    for result in results.values():
        if result.error:  # The worker thread keeps only the message.
            raise NotImplementedError(result.error)
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens])
        logits = pair.eager(input_ids=tokens).logits[0, len(result.prompt_ids) - 1 : -1]
        chosen = logits[range(NEW_TOKENS), result.generated_tokens]
        assert (logits.amax(1) - chosen).max() <= 1e-4 * logits.abs().max()


def test_generate_batch(pair):
    with pair.needing_eager():
        pair.eager(input_ids=TOKENS)
    try:
        with pair.allowing_refusal():
            assert_batches_as_eager_ranks(pair, pair.ours)
    except Exception:
        with pair.needing_eager():  # Many models fail here whatever their attention.
            assert_batches_as_eager_ranks(pair, copy.deepcopy(pair.eager))
        raise
