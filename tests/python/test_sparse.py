"""Selections, key ranges, packed caches and top_keys."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from plain_attention import assert_close, attend, integers, normal, offsets, paged_batch
from plain_sparse import (
    FORMATS,
    FP8,
    attend_listed,
    best_keys,
    latent_cache,
    listed,
    pack,
    random_entries,
)

import quire

SCALE = 0.07
Q_LENS, KV_LENS, TABLE, PAGE = (1, 3), (40, 21), [[4, 0, 2], [3, 1, -1]], 16
LIMITS = quire.Limits(max_sequences=2, max_tokens=4, max_query_len=3, max_kv_len=48)


def layout(device):
    table, lengths = integers(TABLE, device), integers(KV_LENS, device)
    return {"page_table": table, "kv_lens": lengths, "q_offsets": offsets(Q_LENS, device)}


def causal_keys(by_slot):
    """For each token of layout(), the keys up to its own."""
    pages = by_slot.unflatten(0, (-1, PAGE))
    return [
        pages[row].flatten(0, 1)[: kv_len - q_len + query + 1]
        for row, q_len, kv_len in zip(TABLE, Q_LENS, KV_LENS, strict=True)
        for query in range(q_len)
    ]


@dataclass
class Indexer:
    q: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor
    keys: list[torch.Tensor]

    @property
    def tensors(self):
        return self.q, self.weights, self.cache

    def expected(self, k, ranges=None):
        ranges = ranges or [slice(0, len(keys)) for keys in self.keys]
        rows = zip(self.q, self.weights, self.keys, ranges, strict=True)
        return torch.stack([best_keys(*row, k) for row in rows])


def indexer(device="cpu"):
    """Small integers make every score exact, so only one result is right, ties included."""
    cache, keys = pack(torch.randint(-2, 3, (5, PAGE, 128)), "index132")
    q, weights = torch.randint(-1, 2, (4, 32, 128)).to(FP8), torch.randint(-1, 3, (4, 32)).float()
    return Indexer(*(x.to(device) for x in (q, weights, cache)), causal_keys(keys.flatten(0, 1)))


@pytest.mark.parametrize("kv_format", [None, "latent656", "latent584"])
def test_positions_are_found_through_the_table_and_masked(device, kv_format):
    cache, keys = latent_cache(kv_format, 5, PAGE, device)
    q, entries = normal(4, 8, keys.shape[1], device=device), random_entries(4, 24, keys=45)
    counts = [24, 0, 7, 99]
    selection = quire.Selection(entries.to(device), integers(counts, device))
    options = {"kv_format": kv_format, "selection": selection, "scale": SCALE, "value_dim": 512}
    out, lse = quire.attention(q, cache, **layout(device), causal=True, return_lse=True, **options)
    expected = attend_listed(q, list(map(listed, causal_keys(keys), entries, counts)), SCALE)
    assert_close(out, expected[0])
    assert_close(lse, expected[1])


def test_each_kv_head_has_its_own_blocks(device):
    batch = paged_batch((1, 1), (70, 33), device=device)
    blocks = integers([[[4, 0], [2, -1]], [[1, 2], [0, 0]]])
    selection = quire.Selection(blocks.to(device), span=16)
    out = quire.attention(*batch.tensors, **batch.layout(), selection=selection)
    for token, head in torch.cartesian_prod(torch.arange(2), torch.arange(2)).tolist():
        positions = (blocks[token, head, :, None] * 16 + torch.arange(16)).flatten()
        k, v = (
            listed(x[token][:, head].cpu().double(), positions) for x in (batch.keys, batch.values)
        )
        rows = token, slice(4 * head, 4 * head + 4)
        assert_close(out[rows], attend_listed(batch.q[rows][None], [k], 1 / 8, values=[v])[0][0])


def test_slots_of_two_caches_under_a_plan(device):
    cache, keys = latent_cache("latent584", 2, PAGE, device)
    second, more = latent_cache("latent584", 9, 2, device)
    q, sinks = normal(2, 2, 8, 512, device=device), torch.randn(8, device=device)
    entries, extra = random_entries(2, 2, 12, keys=40), random_entries(2, 2, 5, keys=20)
    config = quire.Config(
        query_heads=8,
        kv_heads=1,
        key_dim=512,
        dtype=q.dtype,
        causal=False,
        kv_format="latent584",
        max_entries=12,
        slots=True,
        max_extra_entries=5,
    )
    plan = quire.Plan(config, LIMITS, device)
    plan.schedule(num_sequences=2, num_tokens=4)
    largest = torch.empty(2, 2, 8, device=device)
    out, lse = plan.attend(
        q,
        cache.view(FP8),
        scale=SCALE,
        sinks=sinks,
        selection=quire.Selection(entries.to(device), slots=True),
        extra=quire.ExtraKeys(second, extra.to(device)),
        max_scores=largest,
        lse_omits_sinks=True,
        return_lse=True,
    )
    lists = zip(entries.flatten(0, 1), extra.flatten(0, 1), strict=True)
    seen = [torch.cat([listed(keys, first), listed(more, rest)]) for first, rest in lists]
    expected = attend_listed(q.flatten(0, 1), seen, SCALE, sinks)
    for actual, exact in zip((out, lse, largest), expected, strict=True):
        assert_close(actual.flatten(0, 1), exact)


@pytest.mark.parametrize("kv_format", list(FORMATS))
def test_a_write_and_a_copy_of_packed_pages(device, kv_format):
    keys = normal(2, PAGE, FORMATS[kv_format][0])
    expected = pack(keys, kv_format)[0]
    cache = expected.new_zeros(3, *expected.shape[1:], device=device)
    slots = torch.randperm(2 * PAGE)
    tokens = keys.flatten(0, 1)[slots, None].to(device)
    quire.write_kv(tokens, None, cache, None, slots.to(device), kv_format=kv_format)
    pairs = integers([0, -1], device), integers([2, 1], device)
    quire.copy_pages(cache.view(FP8), None, *pairs, kv_format=kv_format)
    assert torch.equal(cache.cpu(), expected[[0, 1, 0]])


def test_a_copy_of_plain_pages(device):
    pool = normal(2, 3, PAGE, 2, 64, device=device)
    expected = pool[:, [2, 1, 2]]
    quire.copy_pages(*pool, integers([2], device), integers([0], device))
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("planned", [False, True], ids=["one call", "planned"])
def test_key_ranges_replace_the_causal_mask(device, planned):
    batch = paged_batch((2, 40), (33, 70), device=device)
    first = [0, 20, *(position - position % 16 for position in range(30, 70))]
    last = [5, 99, *(max(position, 50) for position in range(30, 70))]
    ranges = integers(first, device), integers(last, device).long()
    if planned:
        config = quire.Config(query_heads=8, kv_heads=2, key_dim=64, dtype="bfloat16", causal=True)
        plan = quire.Plan(config, replace(LIMITS, max_tokens=42, max_query_len=40), device)
        plan.schedule(**batch.layout(), num_tokens=42, key_ranges=ranges)
        out = plan.attend(*batch.tensors)
    else:
        out = quire.attention(*batch.tensors, **batch.layout(), key_ranges=ranges)
    for token, seen in enumerate(slice(a, b + 1) for a, b in zip(first, last, strict=True)):
        k, v = (x[token >= 2][seen] for x in (batch.keys, batch.values))
        assert_close(out[token], attend(batch.q[token, None], k, v)[0][0])


@pytest.mark.parametrize("k", [8, 32])
def test_top_keys_is_exact(device, k):
    problem = indexer(device)
    found = quire.top_keys(*problem.tensors, k=k, **layout(device))
    assert torch.equal(found.cpu(), problem.expected(k))


def test_a_plan_finds_top_keys_within_ranges(device):
    problem = indexer(device)
    shape = {"query_heads": 32, "kv_heads": 1, "key_dim": 128, "dtype": "bfloat16", "causal": True}
    plan = quire.Plan(quire.Config(**shape, kv_format="index132", max_entries=8), LIMITS, device)
    first, last = [3, 0, 2, 2], [30, -1, 6, 20]
    ranges = integers(first, device), integers(last, device)
    plan.schedule(**layout(device), num_tokens=4, key_ranges=ranges)
    found = plan.top_keys(problem.q.view(torch.uint8), problem.weights, problem.cache.view(FP8))
    visible = [slice(a, b + 1) for a, b in zip(first, last, strict=True)]
    assert torch.equal(found.cpu(), problem.expected(8, visible))
    with pytest.raises(ValueError, match="call top_keys"):
        plan.attend(normal(4, 32, 128, device=device), problem.cache, scale=1)


def sparse_layer(index_q, weights, index_cache, q, cache, batch):
    entries = quire.top_keys(index_q, weights, index_cache, k=8, **batch)
    selection = quire.Selection(entries)
    return quire.attention(
        q, cache, **batch, kv_format="latent656", selection=selection, scale=SCALE
    )


def layer_problem(device="cpu"):
    """The arguments of sparse_layer but the batch, and its result."""
    problem, (cache, keys) = indexer(device), latent_cache("latent656", 5, PAGE, device)
    q = normal(4, 8, 576, device=device)
    seen = list(map(listed, causal_keys(keys), problem.expected(8)))
    return (*problem.tensors, q, cache), attend_listed(q, seen, SCALE)[0]


@pytest.mark.parametrize("planned", [False, True], ids=["one call", "planned"])
def test_a_compiled_layer(device, planned):
    config = partial(quire.Config, kv_heads=1, dtype="bfloat16", causal=True, max_entries=8)
    finder = quire.Plan(config(query_heads=32, key_dim=128, kv_format="index132"), LIMITS, device)
    reader = quire.Plan(config(query_heads=8, key_dim=576, kv_format="latent656"), LIMITS, device)

    def planned_layer(index_q, weights, index_cache, q, cache, batch):
        finder.schedule(**batch, num_tokens=4)
        reader.schedule(**batch, num_tokens=4)
        entries = finder.top_keys(index_q, weights, index_cache)
        return reader.attend(q, cache, selection=quire.Selection(entries), scale=SCALE)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    layer = torch.compile(
        planned_layer if planned else sparse_layer, fullgraph=True, backend=backend
    )
    tensors, expected = layer_problem(device)
    assert_close(layer(*tensors, layout(device)), expected)


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_a_layer_in_another_library(library):
    import ml_dtypes

    def convert(tensor):
        same = {torch.bfloat16: ml_dtypes.bfloat16, FP8: ml_dtypes.float8_e4m3fn}.get(tensor.dtype)
        return tensor.float().numpy().astype(same) if same else tensor.numpy()

    tensors, expected = layer_problem()
    batch = {name: convert(array) for name, array in layout("cpu").items()}
    layer = pytest.importorskip("jax").jit(sparse_layer) if library == "jax" else sparse_layer
    out = layer(*map(convert, tensors), batch)
    assert_close(torch.tensor(out.astype("float32").tolist()).bfloat16(), expected)


ENTRIES = torch.zeros(4, 8, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selection": quire.Selection(ENTRIES.long())}, "selection.entries's dtype is int64"),
        ({"selection": quire.Selection(ENTRIES[:3])}, "selection.entries has shape .* 4 tokens"),
        ({"selection": quire.Selection(ENTRIES[:, :0])}, "needs an entry"),
        ({"selection": quire.Selection(ENTRIES, ENTRIES)}, "selection.counts has shape"),
        ({"selection": quire.Selection(ENTRIES, span=0)}, "selection.span is 0"),
        ({"selection": quire.Selection(ENTRIES, slots=True)}, "page_table is given, but .* slots"),
        ({"selection": ENTRIES}, "must be a quire.Selection"),
        ({"selection": None, "lse_omits_sinks": True}, "lse_omits_sinks .* needs a selection"),
        ({"kv_format": "fp8"}, "kv_format is 'fp8'; use 'latent656'"),
        ({"kv_format": "latent584"}, r"must be \(5, 16, 1, 584\) in this kv_format"),
        ({"k_scale": torch.ones(1)}, "holds its own scales"),
        (
            {"extra": quire.ExtraKeys(torch.zeros(1, 2, 1, 584).byte(), ENTRIES)},
            "extra.k has shape",
        ),
        ({"key_ranges": ENTRIES[:, 0]}, r"key_ranges must be \(first, last\)"),
        ({"key_ranges": (integers([0] * 3),) * 2}, "a key for each of 4 tokens"),
        ({"key_ranges": (integers([0, 2, 1, 1]), integers([9] * 4))}, "must not decrease"),
    ],
)
def test_a_mistake_is_named(changes, message):
    options = {"kv_format": "latent656", "selection": quire.Selection(ENTRIES), **changes}
    cache = torch.zeros(5, PAGE, 1, 656, dtype=torch.uint8)
    with pytest.raises((ValueError, TypeError), match=message):
        quire.attention(normal(4, 8, 576), cache, **layout("cpu"), scale=SCALE, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "has no max_entries"),
        ({"max_entries": 9}, r"must be \[tokens, 9\]"),
        ({"max_entries": 8, "span": 2}, "selection.span is 1, but the plan's config has 2"),
        ({"max_entries": 8, "max_extra_entries": 4}, "extra.k is None"),
    ],
)
def test_a_selection_must_be_the_plans(fields, message):
    shape = {"query_heads": 8, "kv_heads": 1, "key_dim": 576, "dtype": "bfloat16", "causal": True}
    plan = quire.Plan(quire.Config(**shape, kv_format="latent656", **fields), LIMITS)
    plan.schedule(**layout("cpu"), num_tokens=4)
    cache = torch.zeros(5, PAGE, 1, 656, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        plan.attend(normal(4, 8, 576), cache, scale=SCALE, selection=quire.Selection(ENTRIES))


def test_mistakes_of_top_keys_are_named():
    q, weights, cache = indexer().tensors
    find = partial(quire.top_keys, **layout("cpu"))
    with pytest.raises(ValueError, match="k is 0"):
        find(q, weights, cache, k=0)
    with pytest.raises(ValueError, match="q's dtype is bfloat16"):
        find(q.bfloat16(), weights, cache, k=8)
    with pytest.raises(ValueError, match="weights has shape"):
        find(q, weights[:, :8], cache, k=8)
    with pytest.raises(ValueError, match="index_cache has shape"):
        find(q, weights, cache[..., :128], k=8)
