import gc
import os
import signal
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from graphc.driver.compiling import program_cache
from graphc.passes.pipelines import Pipeline
from tests.helpers import leave_out_the_trial
from tools.quick_compiler import use_quick_compiler

Pipeline.verify_each = True
# The idle threads of PyTorch and of NumPy would spin on the other workers' cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("GRAPHC_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="also run long sweeps, and what needs PyTorch or a download")
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected part of the golden files")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--peers"):
        left_out = {item for item in items if item.get_closest_marker("peers") or item.get_closest_marker("sweep")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # else each full collection would walk thousands of test items


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from graphc.runtime.devices import cuda_problem

        if problem := cuda_problem():
            pytest.skip(problem)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    """A test that takes this runs on the CPU, and again as a `gpu` test."""
    return request.param


@pytest.fixture
def host_gpu(monkeypatch):
    """Generated CUDA kernels run on the host shim, beside the CPU provider. It needs g++."""
    from graphc.runtime.cuda.gpu import gpu_at
    from tests.cuda import stand_ins

    yield stand_ins.on_the_cpu_provider(monkeypatch)
    gpu_at.cache_clear()


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.peers, id="shim"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def cuda_device(request):
    """Where generated CUDA kernels run: on the host shim, and again as a `gpu` test."""
    if request.param == "cpu":
        request.getfixturevalue("host_gpu")
    return request.param


@pytest.fixture(autouse=True)
def no_cache_of_programs(monkeypatch):
    """Tests change passes and their constants, which no key can know. Their subprocesses do use the cache."""
    monkeypatch.setattr(program_cache, "cache", SimpleNamespace(folder_for=lambda kind: None))


@pytest.fixture(autouse=True)
def no_trial_on_a_gpu(monkeypatch, request):
    """The trial would hide a wrong kernel behind its stock form, and start a process for each small model."""
    if request.node.get_closest_marker("gpu") and not request.node.get_closest_marker("trial"):
        leave_out_the_trial(monkeypatch)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def quick_compiler(monkeypatch, request):
    """For many models with tiny tensors: unoptimized C gives the same bits, and compiles in a fifth of the time."""
    if not request.node.get_closest_marker("optimized"):
        use_quick_compiler(monkeypatch.setattr)
