"""cuBLAS for convolutions of one tap, and graphc's own float32 kernel, on the host shim or a GPU, against float64."""

import re

import numpy as np
import pytest

from graphc.ir import TensorType, f32, u8
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn_operations import Problem
from graphc.runtime.cuda.engines import CUBLAS, OWN_KERNEL, Engines
from graphc.runtime.cuda.gpu import gpu_at, program_text
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.devices import choose_device
from graphc.runtime.settings import Settings
from graphc.targets.cuda.gemm import gemm_kernel
from graphc.targets.cuda.library_ops import CublasProduct, CudnnBackwardData, CudnnBackwardFilter, CudnnForward
from tests.helpers import assert_close, normal

ROOM = 1 << 20


def convolutions(image, filters, kernel, strides, pads, dilations):
    """A convolution and its two gradients, each with the types of its operands."""
    window, x, w = (strides, pads * 2, dilations), f32[image], f32[filters, *kernel, image[-1]]
    y = (forward := CudnnForward(*window)).infer(x, w)
    backward = CudnnBackwardData(*window, forward.unread(image[1:-1], kernel))
    return [(forward, x, w), (backward, y, w), (CudnnBackwardFilter(*window, kernel), x, y)]


def problem_of(op, first, second, room=ROOM):
    return Problem(op, (first, second, op.infer(first, second)), room)


def computed(problem, engine, device, *operands):
    """Each tensor lies between NaNs, which must stay."""
    stream, device = Stream(gpu_at(0)), choose_device(device)
    types = [*problem.types, u8[problem.workspace_bytes]]
    blocks = [device.allocate(x.nbytes + 512).slot(0, f32[x.nbytes // 4 + 128]) for x in types]
    for block in blocks:
        block.write(np.full(block.type.shape, np.nan, "f"))
    *slots, workspace = (block.block.slot(256, type) for block, type in zip(blocks, types, strict=True))
    for slot, array in zip(slots, operands, strict=False):
        slot.write(array)
    engines = Engines(Settings(device), stream.gpu)
    prepared = engines.prepare(problem, engine, [slot.address for slot in slots], workspace.address)
    for call in prepared.calls:
        stream.launch(call)
    stream.synchronize()
    assert all(np.isnan(part).all() for block in blocks[2:] for x in [block.read()] for part in (x[:64], x[-64:]))
    return slots[2].read()


def check(cases, engine, device, tolerance=1e-6):
    problems = [problem_of(*case) for case in cases]
    if engine == OWN_KERNEL:
        gpu_at(0).load(gemm_kernel(*problem, gpu_at(0).processors) for problem in problems)
    for problem in problems:
        operands = [normal(*x.shape, seed=seed) for seed, x in enumerate(problem.types[:2])]
        expected = problem.op.evaluate(*(x.astype(float) for x in operands))
        assert_close(computed(problem, engine, device, *operands), expected, tolerance)


@pytest.mark.parametrize(
    "sizes",
    [
        ((2, 9, 8, 8), 12, (3, 3), (1, 1), (1, 1), (1, 1)),
        ((3, 11, 10, 3), 70, (4, 3), (2, 3), (3, 0), (1, 1)),
        ((1, 6, 7, 68), 5, (1, 2), (2, 1), (0, 2), (1, 3)),
        ((2, 150, 4), 4, (5,), (2,), (1,), (1,)),
    ],
)
def test_convolutions_and_their_gradients(sizes, cuda_device):
    check(convolutions(*sizes), OWN_KERNEL, cuda_device)


def test_products_in_every_layout(cuda_device):
    cases = [
        (CublasProduct(), f32[1, 130, 20], f32[1, 20, 131]),
        (CublasProduct(False, True), f32[2, 5, 33], f32[1, 7, 33]),
        (CublasProduct(True, False), f32[1, 700, 8], f32[1, 700, 3]),
        (CublasProduct(True, True), f32[1, 12, 66], f32[3, 8, 12]),
    ]
    assert len(gemm_kernel(*problem_of(*cases[2]), 2).launches) == 2  # its sums are split
    check(cases, OWN_KERNEL, cuda_device)


def test_infinities_and_the_largest_floats_give_what_plain_sums_give(cuda_device):
    a, b = normal(1, 140, 24), np.clip(normal(1, 24, 70, seed=1), -0.9, 0.9)
    a[0, 3, 5], a[0, 77, 20], a[0, 139, 0], b[0, 7, 69] = np.inf, np.finfo("f").min, np.nan, -np.inf
    problem = problem_of(CublasProduct(), TensorType.of(a), TensorType.of(b))
    with np.errstate(all="ignore"):
        expected = a.astype(float) @ b
    np.testing.assert_allclose(computed(problem, OWN_KERNEL, cuda_device, a, b), expected, 1e-5, 1e-5)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("capability", "version", "left"), [(90, 92900, [58, 5, 63]), (120, 92900, [5]), (90, 92301, [58, 63])]
)
def test_engines_that_are_known_to_be_faulty_are_never_offered(capability, version, left, host_gpu, monkeypatch):
    host_gpu.capability, cudnn = capability, nvidia.library("cudnn")
    cudnn.ENGINES, cudnn.cudnnGetVersion = (58, 5, 63), lambda: version
    problem = problem_of(*convolutions((1, 4, 4, 4), 4, (3, 3), (1, 1), (1, 1), (1, 1))[0])
    assert [engine.number for engine in Engines(Settings(), gpu_at(0)).of_libraries(problem)] == left


def test_cublas_takes_convolutions_of_one_tap(cuda_device):
    check(convolutions((2, 5, 3, 6), 7, (1, 1), (1, 1), (0, 0), (1, 1)), CUBLAS, cuda_device)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 3])
def test_long_sums_are_as_exact_as_those_of_cublas(offset):
    """With an offset all terms have one sign, which would show a rounding that always goes one way."""
    a, b = normal(1, 2048, 8192) + offset, normal(1, 8192, 1024, seed=1) + offset
    problem, expected = problem_of(CublasProduct(), TensorType.of(a), TensorType.of(b)), a.astype(float) @ b
    own, theirs = (np.linalg.norm(computed(problem, x, "cuda", a, b) - expected) for x in (OWN_KERNEL, CUBLAS))
    assert own <= 1.5 * theirs


@pytest.mark.peers
@pytest.mark.parametrize("capability", [80, 90])
def test_large_convolutions_compile_with_no_spills(capability):
    cases = convolutions((128, 56, 56, 64), 64, (3, 3), (1, 1), (1, 1), (1, 1))
    cases += convolutions((128, 28, 28, 256), 256, (3, 3), (2, 2), (1, 1), (1, 1))
    kernels = [gemm_kernel(*problem_of(*case, 64 << 20), 132) for case in cases]
    _, log = nvidia.compile_cubin(program_text(kernels), capability, ["--ptxas-options=-v"])
    assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}
