"""What graphc makes of its machine and its launcher, with stand-ins for both."""

import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import graphc as gc
from graphc.cli import launching
from graphc.driver.api import compiler_for
from graphc.runtime import devices, host, launchers, world
from tests.helpers import EXAMPLES, assert_close, normal


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        ({"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        ({"sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ({"proc/self/cgroup": "0::/pod/own\n", "sys/fs/cgroup/pod/cpu.max": "50000 100000\n"}, 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_usable_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "allowed_cpus", lambda: list(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == cores


@pytest.fixture
def started_by(monkeypatch):
    """Sets a launcher's variables, beside an MPI that starts each process alone."""

    def start(variables, terminal=False):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        monkeypatch.setattr(launchers, "_has_terminal", lambda: terminal)
        monkeypatch.setattr(world, "load_mpi", lambda: MagicMock(**{"COMM_WORLD.size": 1}))
        monkeypatch.setattr(launching, "_launch", launch := MagicMock())
        return launch

    return start


@pytest.mark.parametrize(
    ("variables", "ranks", "hint"),
    [
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", None, "--mpi=pmi2"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", None, "--mpi=pmi2"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 PMI_SIZE=4", 4, "--mpi=pmi2"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1 SLURM_PTY_PORT=1", None, "--mpi=pmi2"),
        ("OMPI_COMM_WORLD_SIZE=4", None, "mpiexec of the MPI library that mpi4py loads"),
        ("PMI_SIZE=4", 1, "mpiexec of the MPI library that mpi4py loads"),
    ],
)
def test_ranks_that_mpi_has_not_connected_are_refused(started_by, variables, ranks, hint):
    started_by(variables)
    for join in lambda: launching.join_ranks(ranks, []), world.world.__wrapped__:
        with pytest.raises(gc.GraphcError, match=f"4 ranks were started, but MPI sees each alone: .*{hint}"):
            join()


@pytest.mark.parametrize(
    ("variables", "terminal", "ranks"),
    [
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1", True, 2),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1 PMI_SIZE=2", True, 3),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1", True, None),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", False, 1),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", False, 4),  # a batch script
    ],
)
def test_a_shell_under_slurm_starts_the_ranks_that_it_is_asked_for(started_by, variables, terminal, ranks):
    launch = started_by(variables, terminal)
    launching.join_ranks(ranks, ["train"])
    assert [call.args for call in launch.call_args_list] == ([] if ranks in (None, 1) else [(ranks, ["train"])])
    assert not [name for name in launchers.environment_for_local_ranks() if name.startswith(("SLURM", "PMI"))]


@pytest.mark.parametrize(
    ("variables", "is_aware"),
    [
        ("OMPI_MCA_opal_cuda_support=true", False),
        ("MPICH_GPU_SUPPORT_ENABLED=1", False),
        ("GRAPHC_CUDA_AWARE_MPI=1", True),
    ],
)
def test_device_addresses_go_to_mpi_only_on_request(started_by, variables, is_aware):
    started_by(variables)
    assert world.World(MagicMock(**{"COMM_WORLD.Dup.return_value.size": 1})).cuda_aware == is_aware


@pytest.mark.parametrize(("gpus", "local_rank", "expected"), [(8, 5, 5), (2, 3, 1), (2, 2, 0), (1, 3, 0)])
@pytest.mark.parametrize("asked", ["auto", "cuda"])
def test_a_rank_opens_only_its_own_gpu(gpus, local_rank, expected, asked, monkeypatch):
    def count(reference):
        reference._obj.value = gpus
        return 0

    opened = []
    monkeypatch.setattr(
        devices.nvidia, "driver", lambda: SimpleNamespace(cuInit=lambda flags: 0, cuDeviceGetCount=count)
    )
    monkeypatch.setattr(devices, "cuda_problem", lambda index=0: opened.append(index))
    ranks = SimpleNamespace(local_rank=local_rank, exchange=lambda own: [own])
    assert devices.share_of_host(ranks, asked, 1, False) == (f"cuda:{expected}", 1)
    assert opened == [expected]


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_the_largest_batch_on_cuda_has_no_tensor_past_int32(kernels):
    model = gc.load(EXAMPLES / "fashion.dsl")
    batch = gc.max_batch(model, "80GiB", target="cuda", kernels=kernels)
    compiler = compiler_for(model, "cuda", kernels=kernels)
    tensors = [node.type for node in compiler.plan({"N": batch}).kernels if node.op.name != "workspace"]
    assert 2**31 * 0.999 < max(type.size for type in tensors) < 2**31
    with pytest.raises(
        gc.GraphcError, match=r"(conv|cudnn_forward) at .* a CUDA kernel takes fewer than 2\^31 elements"
    ):
        compiler.plan({"N": batch + 1})


@pytest.mark.parametrize(
    "function", [lambda x: x.sum(), lambda x: x[:1] + x[:1, : 2**15].reshape(-1, 1) * x[:2, None, :1], gc.nn.relu]
)
def test_cuda_refuses_a_large_operand_or_result_that_the_cpu_takes(function):
    model = gc.load(lambda b: function(b.input("x", gc.f32[2**16, 2**15])))
    assert compiler_for(model, "cpu").plan().arena_bytes >= 2**33
    with pytest.raises(gc.GraphcError, match=r"fewer than 2\^31 elements"):
        compiler_for(model, "cuda").plan()


@pytest.mark.parametrize("function", [np.add, np.where, np.broadcast_to])
def test_a_broadcast_on_cuda_has_at_most_8_axes(function, device):
    x, y = normal(2, 2, 1, 2, 2, 2, 1, 2, 3), normal(2, 1, 1, 1, 1, 3)
    forms = {
        np.add: (lambda x, y: x + y, x + y),
        np.where: (lambda x, y: gc.nn.where(y > 0, x, y), np.where(y > 0, x, y)),
        np.broadcast_to: (lambda x, y: y.broadcast_to(x.shape), np.broadcast_to(y, x.shape)),
    }
    form, expected = forms[function]
    model = gc.load(lambda b: form(b.input("x", gc.f32[x.shape]), b.input("y", gc.f32[y.shape])))
    program = gc.compile(model, device, target="cuda")
    assert max(node.type.rank for node in program._executor.plans.plan().kernels) <= 8
    assert_close(program.run({"x": x, "y": y})["output"], expected)


def test_a_broadcast_that_needs_9_axes_is_refused_by_stock_cuda_kernels():
    model = gc.load(lambda b: b.input("x", gc.f32[(2, 1) * 4 + (2,)]) + b.input("y", gc.f32[(1, 2) * 4 + (1,)]))
    with pytest.raises(gc.GraphcError, match="CUDA takes at most 8 axes"):
        compiler_for(model, "cuda", kernels="stock").plan()
