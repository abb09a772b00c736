import os
import signal

import pytest


def pytest_configure():
    """A shell's background job ignores Ctrl-C, which some tests press."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart():
    """With QUIRE_REQUIRE_GPU=1, a run on a GPU cannot pass by not finding it."""
    if os.environ.get("QUIRE_REQUIRE_GPU") != "1":
        return
    import torch

    import quire

    try:
        x = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
        quire.attention(x, x, x)
    except (AssertionError, RuntimeError) as error:  # The first from a torch without CUDA.
        pytest.exit(f"QUIRE_REQUIRE_GPU is 1, but {error}", pytest.ExitCode.TESTS_FAILED)
