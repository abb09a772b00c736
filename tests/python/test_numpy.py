import ml_dtypes
import numpy as np
import pytest
import torch
from plain_attention import assert_close, paged_batch

import quire


@pytest.mark.parametrize(
    ("dtype", "same"),
    [
        (np.float32, torch.float32),
        (np.float16, torch.float16),
        (ml_dtypes.bfloat16, torch.bfloat16),
    ],
)
def test_each_dtype(dtype, same):
    batch = paged_batch(dtype=same)
    layout = {name: array.numpy() for name, array in batch.layout().items()}
    out = quire.attention(*(x.float().numpy().astype(dtype) for x in batch.tensors), **layout)
    assert out.dtype == dtype
    assert_close(torch.from_numpy(out.astype(np.float32)).to(same), batch.expected()[0])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float8_e4m3fn])
def test_writes_through_views_without_a_copy(dtype):
    pool = np.zeros((2, 1, 4, 16), dtype)  # Heads come before tokens, and K beside V.
    k_cache, v_cache = np.split(pool.swapaxes(1, 2), 2, axis=-1)
    ones = np.ones((1, 1, 8), np.float32)
    quire.write_kv(ones, 2 * ones, k_cache, v_cache, np.array([6]))
    assert pool[1, 0, 2].tolist() == [1] * 8 + [2] * 8
    assert np.count_nonzero(pool) == 16


def test_arrays_that_cannot_be_used_as_they_are():
    q = np.ones((1, 1, 1, 8), np.float32)
    frozen = q.copy()
    frozen.flags.writeable = False
    assert (quire.attention(frozen, frozen, frozen) == 1).all()
    with pytest.raises(ValueError, match="out is read-only"):
        quire.attention(q, q, q, out=frozen)
    with pytest.raises(ValueError, match="v's dtype"):
        quire.attention(q, q, q.astype(">f4"))
