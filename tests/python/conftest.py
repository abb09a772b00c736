import os

import pytest

# JAX would otherwise take most of a GPU at its first call, and leave none for torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _require(name):
    import torch

    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    return name


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return _require(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    return _require(request.param)
