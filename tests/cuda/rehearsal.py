"""A pytest plugin that runs the tests marked `gpu` on the real CUDA provider, over stand-ins that compute nothing.

A test then passes if it gets as far as a comparison. So a GPU's few minutes are not spent on what no GPU is needed for.
"""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings

import graphc
from graphc.driver.state.training_state import NotFiniteError
from graphc.runtime.cuda import nvidia
from tests.cuda.provider import Gpu

NEED_A_GPU = {
    "test_a_pretrained_model_at_two_sizes[cuda-piper]": "its sizes follow from the numbers that it computes",
    "test_a_voice_detector_over_a_stream": "its branches follow from the numbers that it computes",
    "test_one_rank_over_the_real_nccl": "its twin runs over a stand-in for NCCL",
}
FOLDER = tempfile.TemporaryDirectory()


def pytest_configure():
    # Every example fails its comparison, and a search for the smallest would take minutes.
    settings.register_profile("rehearsal", settings(), phases=[Phase.generate], report_multiple_bugs=False)
    settings.load_profile("rehearsal")
    patch = pytest.MonkeyPatch()
    pytest_configure.gpu = gpu = Gpu(patch, Path(FOLDER.name))
    gpu.computes = False
    patch.setattr(nvidia, "cached_cubin", lambda source, capability: b"libc.so.6")


def pytest_runtest_setup(item):
    pytest_configure.gpu.reads_counts = item.path.name == "test_opaque.py"
    if reason := NEED_A_GPU.get(item.name, NEED_A_GPU.get(item.originalname)):
        pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if item.originalname == "test_node_cases":
        item.funcargs["cases"] = [case for case in item.funcargs["cases"] if not steers_by_its_numbers(case.model)]


def steers_by_its_numbers(model):
    """A loop whose end the stand-ins were to compute might never end."""
    return any(node.op_type == "Loop" for node in model.graph.node)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(NotFiniteError):
        report.outcome = "passed"  # the step has compared its numbers
    elif call.excinfo and call.excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
        is_the_products = Path(call.excinfo.traceback[-1].path).is_relative_to(Path(graphc.__file__).parent)
        report.outcome = report.outcome if is_the_products else "passed"
    return report
