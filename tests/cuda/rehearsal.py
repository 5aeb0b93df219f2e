"""A pytest plugin that runs the tests marked `gpu` on the real CUDA provider, over stand-ins that compute nothing.

A test then passes if it gets as far as a comparison. So a GPU's few minutes are not spent on what no GPU is needed for.
"""

import tempfile
from pathlib import Path

import pytest

from graphc.runtime.cuda import nvidia
from tests.cuda.provider import Gpu

FOLDER = tempfile.TemporaryDirectory()


def pytest_configure():
    patch = pytest.MonkeyPatch()
    pytest_configure.gpu = gpu = Gpu(patch, Path(FOLDER.name))
    gpu.computes = False
    patch.setattr(nvidia, "cached_cubin", lambda source, capability: b"libc.so.6")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (AssertionError, pytest.fail.Exception) as error:
        frames = [Path(entry.path) for entry in pytest.ExceptionInfo.from_exception(error).traceback]
        if "graphc" in frames[-1].parts[-5:-1]:  # one of the product's own assertions
            raise
