from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from plain_attention import assert_close, attend_each, normal, offsets, paged_batch

import quire


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def platform(request):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("needs JAX with a CUDA device")
    with jax.default_device(device):
        yield


def to_jax(tensor):
    if tensor.dtype == torch.bfloat16:
        return jnp.asarray(tensor.float().numpy().astype(jnp.bfloat16))
    return jnp.asarray(tensor.numpy())


def to_torch(array):
    return torch.from_numpy(np.array(array, np.float32)).bfloat16()


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_paged_batch(wrap):
    batch = paged_batch()
    layout = {name: to_jax(array) for name, array in batch.layout().items()}
    call = wrap(partial(quire.attention, causal=True, scale=0.2, return_lse=True))
    out, lse = call(*map(to_jax, batch.tensors), **layout)
    assert (out.dtype, lse.dtype) == (jnp.bfloat16, jnp.float32)
    for actual, expected in zip((out, lse), batch.expected(causal=True, scale=0.2), strict=True):
        assert_close(to_torch(actual), expected)


def test_a_varlen_call_and_a_merge_under_jit():
    q, (k, v) = normal(37, 4, 64), normal(2, 80, 2, 64)

    @jax.jit
    def in_two_parts(q, k, v, q_offsets, kv_offsets):
        call = partial(quire.attention, q_offsets=q_offsets, kv_offsets=kv_offsets, return_lse=True)
        return quire.merge(*call(q, k[::2], v[::2]), *call(q, k[1::2], v[1::2]))[0]

    out = in_two_parts(*map(to_jax, (q, k, v, offsets([7, 30]), offsets([10, 30]))))
    expected = attend_each(q.split([7, 30]), k.split([20, 60]), v.split([20, 60]))[0]
    assert_close(to_torch(out), expected)


def test_dense_batches_under_vmap():
    q, k, v = normal(3, 2, 2, 9, 4, 64)
    out = jax.vmap(quire.attention)(*map(to_jax, (q, k, v)))
    expected = attend_each(*(x.flatten(0, 1) for x in (q, k, v)))[0]
    assert_close(to_torch(out).flatten(0, 2), expected)


def test_a_donated_cache_is_written_in_place_and_another_is_left_alone():
    k, v = jnp.ones((1, 2, 64), jnp.bfloat16), jnp.full((1, 2, 64), 2, jnp.bfloat16)
    caches = [jnp.full((4, 16, 2, 64), fill, jnp.bfloat16) for fill in (0, 0.0)]
    slots = jnp.array([17])
    assert quire.write_kv(k, v, *caches, slots)[0].any()
    assert not caches[0].any()

    address = caches[0].unsafe_buffer_pointer()
    k_cache, v_cache = jax.jit(quire.write_kv, donate_argnums=(2, 3))(k, v, *caches, slots)
    assert k_cache.unsafe_buffer_pointer() == address
    assert (v_cache[1, 1] == 2).all() and jnp.count_nonzero(v_cache) == 128


def test_errors_name_the_argument():
    q = jnp.ones((1, 2, 2, 64), jnp.bfloat16)
    with pytest.raises(Exception, match="v's dtype is float16"):
        jax.jit(quire.attention)(q, q, q.astype(jnp.float16)).block_until_ready()
    with pytest.raises(TypeError, match="scale is traced"):
        jax.jit(quire.attention)(q, q, q, scale=0.5)
    with pytest.raises(TypeError, match="new_k"):
        quire.attention(q, q, q, new_k=q, new_v=q)
