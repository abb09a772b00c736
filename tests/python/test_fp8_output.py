"""`out_scale`, through each way of calling attention."""

import numpy as np
import pytest
import torch
from plain_attention import attend_each, integers, normal, paged_batch

import quire

SCALE = 0.004  # The largest outputs saturate.
CONFIG = quire.Config(query_heads=8, kv_heads=2, key_dim=64, dtype="bfloat16", causal=True)
LIMITS = quire.Limits(max_sequences=4, max_tokens=46, max_query_len=46, max_kv_len=80)


def assert_quantizes(out, expected):
    assert out.dtype == torch.float8_e4m3fn
    assert expected.abs().max() > 448 * SCALE
    saturated = expected.clamp(-448 * SCALE, 448 * SCALE)
    torch.testing.assert_close(out.cpu().double() * SCALE, saturated, rtol=2**-4, atol=2.5e-2)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_planned", [False, True], ids=["one-call", "planned"])
def test_the_output_is_scaled_and_the_lse_is_not(device, is_planned, is_compiled):
    batch = paged_batch(device=device)
    plan, layout = quire.Plan(CONFIG, LIMITS, device), batch.layout()

    def layer(q, k, v, scale):
        options = {"out_scale": scale, "return_lse": True}
        if not is_planned:
            return quire.attention(q, k, v, **layout, causal=True, **options)
        plan.schedule(**layout, num_tokens=46)
        return plan.attend(q, k, v, **options)

    if is_compiled:
        torch.compiler.reset()
        backend = "inductor" if device == "cuda" else "aot_eager"
        layer = torch.compile(layer, fullgraph=True, backend=backend)
    out, lse = layer(*batch.tensors, torch.tensor(SCALE, device=device))
    expected, expected_lse = batch.expected(causal=True)
    assert_quantizes(out, expected)
    torch.testing.assert_close(lse.cpu().double(), expected_lse, rtol=0, atol=2e-2)


def test_a_step_of_the_cache_writes_into_bytes(device):
    q, (k, v) = 2 * normal(9, 8, 64, device=device), normal(2, 9, 2, 64, device=device)
    out = torch.empty_like(q, dtype=torch.uint8)
    cache, prompt = quire.PagedKvCache([CONFIG], num_pages=2, device=device), list(range(9))
    with cache.begin_step({cache.admit(prompt)[0]: prompt}) as step:
        step.attend(0, q, k, v, out=out, out_scale=torch.full((1, 1), SCALE, device=device))
    assert_quantizes(out.view(torch.float8_e4m3fn), attend_each([q], [k], [v], causal=True)[0])


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_other_libraries(library):
    convert = pytest.importorskip(library).asarray
    batch = paged_batch(dtype=torch.float16)
    layout = {name: convert(array.numpy()) for name, array in batch.layout().items()}
    tensors = (convert(tensor.numpy()) for tensor in batch.tensors)
    out = quire.attention(*tensors, **layout, out_scale=convert([SCALE], np.float32))
    assert out.dtype.name == ("uint8" if library == "numpy" else "float8_e4m3fn")
    stored = torch.from_numpy(np.array(out).view(np.uint8))
    assert_quantizes(stored.view(torch.float8_e4m3fn), batch.expected()[0])


def test_what_does_not_fit_is_refused_by_name():
    batch, scale = paged_batch(), torch.tensor([SCALE])
    out = torch.empty_like(batch.q, dtype=torch.float8_e4m3fn)
    for message, options in {
        "out's dtype is float8_e4m3fn, which needs out_scale": {"out": out},
        "out's dtype is bfloat16": {"out": torch.empty_like(batch.q), "out_scale": scale},
        "out_scale's dtype is float64": {"out_scale": scale.double()},
        r"out_scale has shape \(8\), but must have 1 element": {"out_scale": scale.repeat(8)},
        "out .* out_scale": {"out": out, "out_scale": out.view(torch.float32)[0, 0, :1]},
        "out_scale is set with a selection": {
            "out_scale": scale,
            "selection": quire.Selection(integers([[0]] * 46)),
        },
    }.items():
        with pytest.raises(ValueError, match=message):
            quire.attention(*batch.tensors, **batch.layout(), **options)
