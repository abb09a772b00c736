import dataclasses
import gzip
import io
import os
import signal
import threading

import numpy
import pytest
import torch
from plain_attention import assert_close, attend, normal

import quire

FULL = quire.Config(query_heads=4, kv_heads=2, key_dim=64, dtype="bfloat16", causal=True)
LAYERS = [FULL, dataclasses.replace(FULL, window=(7, 0)), FULL]


class Model:
    """Queries, keys and values depend only on the token and the layer."""

    def __init__(self, device, **options):
        self.cache = quire.PagedKvCache(LAYERS, device=device, max_step_tokens=128, **options)
        self.weights = normal(len(LAYERS), 100, 8, 64, device=device)

    def project(self, layer, tokens):
        return self.weights[layer, tokens].split([4, 2, 2], dim=1)

    def run(self, step, *histories):
        """Checks a step whose sequences each add the last `count` of `tokens`."""
        new = [token for tokens, count in histories for token in tokens[-count:]]
        for layer, config in enumerate(LAYERS):
            out = step.attend(layer, *self.project(layer, new))
            expected = [
                attend(*self.project(layer, tokens), causal=True, window=config.window)[0][-count:]
                for tokens, count in histories
            ]
            assert_close(out, torch.cat(expected))


def test_a_models_chunks_hide_the_keys_before_them(device):
    cache = quire.PagedKvCache(quire.Model.from_config("tiny-chunks"), num_pages=8, device=device)
    q, v = normal(34, 4, 64, device=device) * 0, normal(34, 2, 64, device=device)
    v.copy_(torch.arange(34)[:, None, None])
    with cache.begin_step({cache.admit()[0]: range(34)}) as step:
        means = [step.attend(layer, q, v, v)[31:, 0, 0].tolist() for layer in (0, 1)]
    assert means == [[15.5, 32, 32.5], [15.5, 16, 16.5]]


def test_prefill_sharing_forks_and_rollback(device):
    model = Model(device, num_pages=16, share_prefixes=True)
    cache, prompt = model.cache, list(range(37))
    first, cached = cache.admit(prompt)
    assert cached == 0
    with cache.begin_step({first: torch.tensor(prompt)}) as step:
        model.run(step, (prompt, 37))

    assert cache.admit(prompt, salt="other")[1] == 0
    second, cached = cache.admit(prompt)
    assert cached == 32
    fork = cache.fork(first)
    with cache.begin_step({first: [50, 51, 52], second: prompt[32:], fork: [60]}) as step:
        model.run(step, ([*prompt, 50, 51, 52], 3), (prompt, 5), ([*prompt, 60], 1))
        step.commit([1, 5, 1])
    cache.truncate(fork, 37)
    assert [cache.length(sequence) for sequence in (first, second, fork)] == [38, 37, 37]
    stats = cache.stats()
    assert (stats.total_pages, stats.sequences, stats.cached_tokens) == (32, 4, 32)


def test_a_block_that_fails_or_skips_a_layer_aborts(device):
    cache = Model(device, max_bytes=1 << 20).cache
    sequence, _ = cache.admit()
    with pytest.raises(ValueError, match="layer is 3"), cache.begin_step({sequence: [1]}) as step:
        step.attend(3, None)
    with pytest.raises(RuntimeError, match="layer"), cache.begin_step({sequence: [1]}):
        pass
    assert (cache.length(sequence), cache.stats().pages_in_use) == (0, 0)


def test_limits_and_stale_handles():
    cache = quire.PagedKvCache([FULL], num_pages=1)
    sequence, _ = cache.admit()
    with pytest.raises(MemoryError, match="pages"):
        cache.begin_step({sequence: range(17)})
    with pytest.raises(TypeError, match="prompt must be"):
        cache.admit([1.5])
    cache.free(sequence)
    with pytest.raises(LookupError):
        cache.length(sequence)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({}, ValueError, "num_pages"),
        ({"num_pages": 1.5}, TypeError, "num_pages is 1.5"),
        ({"num_pages": [2**31]}, ValueError, "num_pages is 2147483648"),
        ({"num_pages": [1, 1]}, ValueError, "num_pages has 2 counts"),
        ({"max_bytes": -1}, ValueError, "max_bytes is -1"),
        ({"max_bytes": 1e9}, TypeError, "max_bytes is 1000000000.0"),
        ({"num_pages": 1, "max_sequences": 0}, ValueError, "max_sequences is 0"),
        ({"num_pages": 1, "layers": FULL}, TypeError, "layers must list"),
        ({"num_pages": 1, "layers": [{}]}, TypeError, "layers must list"),
    ],
)
def test_a_bad_size_is_named(arguments, kind, words):
    with pytest.raises(kind, match=words):
        quire.PagedKvCache(**{"layers": [FULL]} | arguments)


def test_numpy_counts_and_a_prompt_of_bytes():
    cache = quire.PagedKvCache([FULL], num_pages=numpy.int64(2))
    cache.admit(b"four")
    assert (cache.stats().total_pages, cache.stats().admitted_tokens) == (2, 4)


SMALL = quire.Config(query_heads=1, kv_heads=1, key_dim=8, dtype="float32", causal=True)


def mean_of_values(cache, sequence, tokens, value, **settings):
    """Appends tokens whose values are all `value`, and returns the last output."""
    values = numpy.full((len(tokens), 1, 8), value, numpy.float32)
    with cache.begin_step({sequence: tokens}) as step:
        return step.attend(0, 0 * values, 0 * values, values, **settings)[-1, 0, 0]


def serve(cache, prompt, value, content=(), **settings):
    sequence, cached = cache.admit(prompt, content=content)
    output = mean_of_values(cache, sequence, prompt[cached:], value, **settings)
    cache.free(sequence)
    return cached, pytest.approx(output)


def test_a_cache_made_from_shapes_shares_nothing():
    cache = quire.PagedKvCache([SMALL], num_pages=8)
    assert [serve(cache, [7] * 33, value) for value in (1, 2)] == [(0, 1), (0, 2)]


def test_a_model_shares_text_and_images_whose_content_is_given():
    layers = (quire.Layer(config=SMALL, scale=1),)
    cache = quire.PagedKvCache(
        quire.Model(name="vision", layers=layers, placeholder_ids=(9,)), num_pages=16
    )
    prompt = [1] * 16 + [9] * 16 + [2]
    assert [serve(cache, prompt, 1)[0] for _ in range(2)] == [0, 16]
    assert serve(cache, prompt, 1, [(16, 16, "cat")])[0] == 16
    assert cache.lookup(prompt, content=[(16, 16, b"cat")]) == 32
    assert cache.lookup(prompt, content=[(16, 16, b"dog")]) == 16
    with pytest.raises(TypeError, match=r"content\[0\] must be"):
        cache.lookup(prompt, content=[(16, 16)])
    cache.drop_prefixes()
    assert cache.lookup(prompt) == 0


def test_a_prefix_of_other_settings_is_refused_once_and_then_not_found():
    cache = quire.PagedKvCache([SMALL], num_pages=16, share_prefixes=True)
    serve(cache, [7] * 33, 1)
    with pytest.raises(RuntimeError, match="another scale"):
        serve(cache, [7] * 33, 2, scale=3.0)
    assert serve(cache, [7] * 33, 2, scale=3.0) == (0, 2)


def test_a_model_keeps_its_layer_numbers_and_scales(device):
    own = quire.Layer(config=FULL, scale=0.5)
    layers = (None, own, dataclasses.replace(own, scale=0.25, keys_from=1))
    model = quire.Model(name="hybrid", layers=layers)
    cache = quire.PagedKvCache(model, max_bytes=4 * 16 * 2 * 128 * 2, device=device)
    assert cache.stats().total_pages == 4
    q, k, v = normal(5, 8, 64, device=device).split([4, 2, 2], dim=1)
    with cache.begin_step({cache.admit()[0]: range(5)}) as step:
        assert_close(step.attend(1, q, k, v), attend(q, k, v, causal=True, scale=0.5)[0])
        assert_close(step.attend(2, q), attend(q, k, v, causal=True, scale=0.25)[0])
        with pytest.raises(ValueError, match="reads the keys of layer 1"):
            step.attend(2, q, k, v)
        with pytest.raises(ValueError, match="no attention"):
            step.attend(0, q, k, v)


def test_an_evicted_prefix_comes_back_from_the_host():
    cache = quire.PagedKvCache([SMALL], num_pages=3, host_bytes=1 << 20, share_prefixes=True)
    serve(cache, [1] * 33, 1)
    serve(cache, [2] * 33, 2)
    assert serve(cache, [1] * 33, 34) == (32, 2)
    assert (cache.stats().host_tokens, cache.stats().loaded_pages) == (32, 2)


def test_a_tree_keeps_its_accepted_path(device):
    model = Model(device, num_pages=8)
    cache, prompt = model.cache, list(range(14))
    tree, plain = cache.admit()[0], cache.admit()[0]
    with cache.begin_step({tree: prompt}) as step:
        model.run(step, (prompt, 14))
    drafts = [20, 21, 22, 23]
    masks = {tree: torch.tensor([0b1, 0b11, 0b101, 0b1101])}
    step = cache.begin_step({tree: drafts, plain: [5]}, tree_masks=masks)
    for layer in range(len(LAYERS)):
        step.attend(layer, *model.project(layer, [*drafts, 5]))
    with pytest.raises(ValueError, match="branches"):
        step.commit()
    step.commit(paths=[[0, 2, 3], [0]])
    with cache.begin_step({tree: [30], plain: [6]}) as step:
        model.run(step, ([*prompt, 20, 22, 23, 30], 1), ([5, 6], 1))


def exported(length=40):
    cache = quire.PagedKvCache([SMALL], num_pages=8)
    sequence, _ = cache.admit()
    mean_of_values(cache, sequence, [1] * length, 1)
    chunks = cache.export_sequence(sequence)
    cache.free(sequence)
    data = b"".join(chunks)
    assert (len(data), cache.stats().pages_in_use) == (chunks.total_bytes, 0)
    return data


@pytest.mark.parametrize("form", [bytes, io.BytesIO, lambda data: [data[:5], b"", data[5:]]])
def test_an_export_continues_at_another_page_size(form):
    cache = quire.PagedKvCache([dataclasses.replace(SMALL, page_size=7)], num_pages=8)
    sequence, length = cache.import_sequence(form(exported()))
    assert length == 40
    assert mean_of_values(cache, sequence, [1], 42) == pytest.approx(2)


def failing_source(data):
    yield data[:-1]
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("form", "kind", "words"),
    [
        (lambda data: data[:-1], ValueError, "cut short"),
        (gzip.compress, ValueError, "compressed"),
        (lambda data: "prompt.kv", TypeError, "'rb'"),
        (failing_source, OSError, "disk"),
    ],
)
def test_a_failed_import_changes_nothing(form, kind, words):
    cache = quire.PagedKvCache([SMALL], num_pages=8)
    before = cache.stats()
    with pytest.raises(kind, match=words):
        cache.import_sequence(form(exported()))
    assert cache.stats() == before


def test_a_dropped_step_or_export_returns_its_pages():
    cache = quire.PagedKvCache([SMALL], num_pages=4)
    sequence, _ = cache.admit()
    cache.begin_step({sequence: [1] * 64})
    mean_of_values(cache, sequence, [1] * 64, 1)
    cache.export_sequence(sequence)
    cache.free(sequence)
    assert (cache.stats().pages_in_use, cache.stats().open_steps) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_an_attend_can_use_the_cache():
    cache = quire.PagedKvCache([SMALL], num_pages=300, backend=quire.Backend("reference"))
    busy, other = cache.admit()[0], cache.admit()[0]
    worker = threading.Thread(target=mean_of_values, args=(cache, busy, [1] * 2000, 1))
    worker.start()
    worker.join(0.01)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(0 if mean_of_values(cache, other, [1], 5) == 5 else 1)
        finally:
            os._exit(2)
    worker.join()
    assert os.waitpid(child, 0)[1] == 0
