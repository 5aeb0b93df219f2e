import functools

import pytest

from tests.kernels import harness


@pytest.fixture
def check(request):
    """For the CPU's kernels, and for CUDA's on the host shim and on a GPU."""
    if request.param == "shim":
        request.getfixturevalue("host_gpu")
    target, device = {"cpu": ("cpu", "cpu"), "shim": ("cuda", "cpu"), "cuda": ("cuda", "cuda")}[request.param]
    return functools.partial(harness.check, target=target, device=device)
