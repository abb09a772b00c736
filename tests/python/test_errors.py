"""A wrong dtype, shape, stride, device or value raises an error that names the argument."""

import re

import pytest
import torch
from plain_attention import assert_close, integers, normal, paged_batch

import quire


def spread(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def good_arguments(device):
    batch = paged_batch(device=device)
    arrays = {"q": batch.q, "k": batch.k_cache, "v": batch.v_cache, **batch.layout()}
    return batch, arrays | {
        "out": torch.empty_like(batch.q),
        "lse": torch.empty(batch.q.shape[:2], device=device),
        "sinks": torch.full((8,), -1e4, device=device),
    }


SPOILERS = {
    "dtype": torch.Tensor.double,
    "shape": lambda tensor: tensor[None, None],
    "stride": spread,
    "type": torch.Tensor.tolist,
    "meta": lambda tensor: tensor.to("meta"),
}
NAMES = ["q", "k", "v", "page_table", "kv_lens", "q_offsets", "out", "lse", "sinks"]


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, fault) for name in NAMES for fault in SPOILERS if (name, fault) != ("lse", "stride")],
)
def test_a_spoiled_array_is_named(device, name, fault):
    _, arguments = good_arguments(device)
    arguments[name] = SPOILERS[fault](arguments[name])
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        quire.attention(**arguments)


@pytest.mark.parametrize("name", NAMES[1:])
def test_an_array_on_another_device_is_named(gpu, name):
    _, arguments = good_arguments(gpu)
    arguments[name] = arguments[name].cpu()
    with pytest.raises(ValueError, match=f"{name} is on cpu, but q is on cuda"):
        quire.attention(**arguments)


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_a_misaligned_array_works_or_is_named(device, name):
    batch, arguments = good_arguments(device)
    good = arguments[name]
    shifted = good.new_empty(good.numel() + 1)[1:].view(good.shape).copy_(good)
    try:
        out = quire.attention(**arguments | {name: shifted})
    except ValueError as error:
        assert re.search(rf"\b{name}\b", str(error))
        out = quire.attention(**arguments)
    assert_close(out, batch.expected()[0])


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"kv_lens": integers([33, 5, 7])}, ValueError, "kv_lens has shape"),
        ({"kv_lens": integers([33, 5, 7, 999])}, ValueError, r"kv_lens\[3\].*page_table"),
        ({"kv_lens": integers([33, 17, 7, 70])}, ValueError, "^page_table holds"),
        ({"kv_lens": None}, ValueError, "kv_lens is None"),
        ({"q_offsets": integers([0, 6, 1, 6, 46])}, ValueError, r"q_offsets\[2\]"),
        ({"q_offsets": None}, ValueError, "pass q_offsets"),
        ({"v": None}, ValueError, "v is None"),
        ({"new_v": normal(46, 2, 64)}, ValueError, "new_v is given"),
        ({"k_scale": torch.ones(1)}, ValueError, "k_scale is given"),
        ({"out": normal(1, 8, 64).expand(46, 8, 64)}, ValueError, "out has stride 0"),
        ({"q": normal(46, 8, 64).requires_grad_()}, NotImplementedError, "q requires a gradient"),
        ({"scale": "big"}, TypeError, "scale is 'big'"),
        ({"soft_cap": -1.0}, ValueError, "soft_cap"),
        ({"window": 8}, TypeError, "window is 8"),
        ({"window": (-2, 0)}, ValueError, "window"),
        ({"max_kv_len": -1}, ValueError, "max_kv_len"),
        ({"backend": "cpu"}, TypeError, r"backend is 'cpu'.*quire.Backend"),
        ({"backend": quire.Backend("cuda")}, ValueError, "backend is 'cuda'"),
        ({"backend": quire.Backend("tpu")}, LookupError, "tpu"),
    ],
)
def test_a_bad_value_is_named(change, kind, words):
    with pytest.raises(kind, match=words):
        quire.attention(**good_arguments("cpu")[1] | change)


def test_validate_makes_a_gpu_raise_at_once(gpu):
    _, arguments = good_arguments(gpu)
    arguments["kv_lens"][1] = 17
    with pytest.raises(ValueError, match="page_table holds"):
        quire.attention(**arguments, validate=True)


def test_support_is_known_without_a_device():
    shape = {"query_heads": 8, "kv_heads": 2, "key_dim": 64, "causal": True}
    assert quire.why_unsupported(quire.Config(**shape, dtype=torch.float32), "cpu") is None
    assert "use kv_dtype fp16" in quire.why_unsupported(
        quire.Config(**shape, dtype="float32"), "cuda"
    )
    with pytest.raises(ValueError, match="dtype is float64"):
        quire.why_unsupported(quire.Config(**shape, dtype=torch.float64), "cpu")
