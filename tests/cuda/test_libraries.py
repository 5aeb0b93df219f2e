"""The real NVRTC and cuDNN, which need no GPU to compile and to plan."""

import random
import re
import sys

import numpy as np
import onnxruntime as ort
import pytest

import graphc as gc
from graphc.ir import bf16, f16, f32
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.arrays import holds_a_bad_index
from graphc.runtime.cuda.cudnn_descriptors import Attribute, Kind, Note, Type
from graphc.runtime.cuda.cudnn_operations import Problem
from graphc.runtime.cuda.gpu import program_text
from graphc.runtime.devices import choose_device
from graphc.targets.cuda.library_ops import Cudnn, CudnnBackwardData, CudnnBackwardFilter, CudnnForward
from tests.cuda.described_gpus import planner_for
from tests.cuda.networks import ALL, NAMES, PRECISIONS, cuda_plan, precisions_for
from tests.helpers import EXAMPLES

CAPABILITIES = [80, 90]


def plans_of(name):
    plans = [cuda_plan(name, precision, trains) for precision in precisions_for(name) for trains in (False, True)]
    return plans + [cuda_plan(name, precision, True, recomputes=True) for precision in PRECISIONS if ALL]


def problem_of(op, first, second, result):
    return Problem(op, (first, second, result), op.workspace_bytes(result, first, second))


def first_plan(planner, problem):
    return next(plan for engine in planner.engines(problem) if (plan := planner.plan(problem, engine)))


def notes_of(plan):
    _, (config,) = plan.attributes[Attribute.PLAN_CONFIG]
    return config.descriptors(Attribute.ENGINE, Kind.ENGINE, 1)[0].numbers(Attribute.ENGINE_NOTES, Type.NOTE, 32)


@pytest.mark.peers
def test_the_networks_kernels_compile_with_no_spills_and_cudnn_plans_their_convolutions():
    plans = [plan for name in NAMES for plan in plans_of(name)]
    kernels = {kernel.source: kernel for plan in plans for kernel in plan.generated.values() if kernel.launches}
    if not ALL:  # one of those that differ only in their numbers
        kernels = {re.sub(r"(?<!LANES = )\b[\d.e+-]+f?\b", "", source): kernel for source, kernel in kernels.items()}
    for capability in CAPABILITIES:
        _, log = nvidia.compile_cubin(program_text(kernels.values()), capability, ["--ptxas-options=-v"])
        in_memory = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
        assert in_memory == [("0", "0")] * sum(len(kernel.launches) for kernel in kernels.values())

    convolutions = (node for plan in plans for node in plan.kernels if isinstance(node.op, Cudnn))
    problems = {
        problem_of(node.op, *(dtype[x.type.shape] for x in (*node.inputs[:2], node)))
        for node in convolutions
        for dtype in (f32, bf16, f16)
    }
    assert len(problems) > 500
    for capability in CAPABILITIES:
        planner = planner_for(capability)
        for problem in problems:
            plan = first_plan(planner, problem)
            assert problem.types[0].dtype is not f32 or Note.TENSOR_CORE not in notes_of(plan)
            assert plan.numbers(Attribute.PLAN_WORKSPACE, Type.INT64)[0] <= problem.workspace_bytes


@pytest.mark.peers
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_cudnn_has_a_deterministic_engine_for_odd_convolutions(capability):
    draw, planner = random.Random(capability), planner_for(capability, deterministic=True)
    for _ in range(60):
        rank, groups, dtype = draw.randint(1, 3), draw.choice([1, 1, 2, 5]), draw.choice([f32, bf16, f16])
        kernel, strides, pads, dilations, sizes = (
            tuple(draw.randint(low, high) for _ in range(rank))
            for low, high in [(1, 4), (1, 4), (0, 4), (1, 3), (10, 14)]
        )
        window, (inner, filters) = (strides, pads * 2, dilations), draw.choices([1, 3, 8, 17], k=2)
        x, w = dtype[draw.randint(1, 3), *sizes, inner * groups], dtype[filters * groups, *kernel, inner]
        y = (forward := CudnnForward(*window, groups=groups)).infer(x, w)
        for problem in (
            problem_of(forward, x, w, y),
            problem_of(CudnnBackwardData(*window, forward.unread(sizes, kernel), groups=groups), y, w, x),
            problem_of(CudnnBackwardFilter(*window, kernel, groups=groups), x, y, w),
        ):
            assert Note.NONDETERMINISTIC not in notes_of(first_plan(planner, problem))


@pytest.mark.peers
def test_the_workspace_has_room_for_channels_that_cudnn_pads():
    x, w = bf16[64, 128, 128, 21], bf16[21, 3, 3, 21]
    problem = problem_of(CudnnForward((1, 1), (1, 1, 1, 1), (1, 1)), x, w, x)
    assert Note.TENSOR_CORE in notes_of(first_plan(planner_for(90), problem))


@pytest.mark.peers
def test_tensor_cores_take_float32_only_with_tf32_and_a_wrong_size_is_refused():
    op = CudnnForward((1, 1), (1, 1, 1, 1), (1, 1))
    x, w = f32[64, 56, 56, 64], f32[64, 3, 3, 64]
    for tf32 in False, True:
        assert (Note.TENSOR_CORE in notes_of(first_plan(planner_for(90, tf32), problem_of(op, x, w, x)))) == tf32
    with pytest.raises(gc.GraphcError, match=r"cudnnBackendFinalize failed"):
        first_plan(planner_for(90), problem_of(op, x, w, f32[64, 56, 54, 64]))


def test_missing_libraries_get_one_line_that_says_what_to_install(monkeypatch):
    for name in "cuda", "cuda.bindings", "cuda.pathfinder":
        monkeypatch.setitem(sys.modules, name, None)
    for load in lambda: nvidia.library.__wrapped__("cudnn"), lambda: nvidia.compile_cubin("", 90):
        with pytest.raises(gc.GraphcError, match=r"^(cudnn|NVRTC) does not load; install graphc's `cuda` extra[^\n]*$"):
            load()


def test_generated_cuda_kernels_are_planned_with_no_gpu_and_never_run_on_the_cpu():
    model = gc.load(EXAMPLES / "fashion.dsl")
    with pytest.raises(gc.GraphcError, match="generated CUDA kernels do not run on cpu"):
        gc.compile(model, "cpu", target="cuda", kernels="generated")
    plan = cuda_plan("fashion", "f32", False)
    assert plan.arena_bytes > max(node.inputs[2].type.nbytes for node in plan.kernels if isinstance(node.op, Cudnn))
    sizes = [
        gc.max_batch(model, "2GiB", gc.Train(), target="cuda", kernels="generated", precision=p)
        for p in ("f32", "bf16")
    ]
    assert sizes[1] > 1.2 * sizes[0] > 1000


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_the_check_of_indices_on_a_device(dtype, device):
    def is_bad(*indices, ignored=None):
        value = ort.OrtValue.ortvalue_from_numpy(np.array(indices, dtype), device)
        return holds_a_bad_index(value, choose_device(device), 1, 5, ignored)

    assert is_bad(1, 0) and is_bad(5, 4) and is_bad(100) and is_bad(100, 7, ignored=100)
    assert not is_bad(1, 4) and not is_bad(100, 2, ignored=100)
