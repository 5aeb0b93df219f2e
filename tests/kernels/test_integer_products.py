"""Products of quantized operands against exact arithmetic, on each kind of x86 CPU and under guard pages."""

import numpy as np
import pytest

from graphc.ir import Emitter, Input, Lazy, TensorType, bf16, f32, i8, u8
from graphc.ir.interpreter import interpret
from graphc.ops.activations import Relu
from graphc.ops.convolution import Conv
from graphc.ops.matmul import Gemm
from graphc.ops.quantization import Dequantize, Quantize, UnpackNibbles, limits_of, pack_nibbles
from tests.helpers import assert_close
from tests.kernels.harness import SEEDS, lowered, run_guarded
from tests.kernels.other_cpus import CPUS, pretend_to_be

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture(
    params=[pytest.param(name, marks=[] if name in ("avx2", "vnni") else pytest.mark.sweep) for name in CPUS]
)
def cpu(request, monkeypatch, quick_compiler):
    pretend_to_be(request.param, monkeypatch)
    return request.param


class Case:
    """Builds a graph from random integers, of which a third are at the ends of their range."""

    def __init__(self, seed):
        self.rng, self.emitter, self.feeds = np.random.default_rng(seed), Emitter(), {}

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def integers(self, dtype, *shape, limits=None):
        low, high = limits or limits_of(dtype)
        ends = self.rng.choice([low, high], shape)
        return np.where(self.rng.random(shape) < 1 / 3, ends, self.rng.integers(low, high + 1, shape)).astype(
            dtype.numpy
        )

    def scales(self, *shape):
        return np.asarray(2.0 ** self.rng.integers(-2, 2, shape), np.float32)

    def fed(self, array, open_axis=None):
        name, type = f"x{len(self.feeds)}", TensorType.of(array)
        self.feeds[name] = array
        return self.emitter.emit(Input(type if open_axis is None else type.dtype[("N", *type.shape[1:])], name))

    def weight(self, array):
        return self.emitter.weight(f"w{len(self.emitter.weights)}", Lazy.of(np.asarray(array)))

    def run(self, y, kernel, sizes=None):
        graph = self.emitter.finish("test", {"y": y.node})
        fused = lowered(graph)
        names = {inner.op.name for node in fused.nodes if node.op.name == "fused" for inner in node.op.body.graph.nodes}
        assert kernel in names
        return run_guarded(fused, self.feeds, 16, sizes)["y"], interpret(graph, self.feeds)[0]["y"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_convolution_is_exact(cpu, seed, monkeypatch):
    monkeypatch.setattr("graphc.passes.cpu.fuse_quantized.MOST_WINOGRAD_WEIGHTS", 0)
    case = Case(seed + 100 * list(CPUS).index(cpu))
    groups, channels, filters = case.choice(1, 1, 3), case.choice(1, 3, 8, 21, 64), case.choice(4, 17, 48, 80, 130)
    kernel, strides, dilations = (
        (case.choice(*each), case.choice(*each)) for each in ((1, 2, 3, 5), (1, 1, 2), (1, 1, 2))
    )
    conv = Conv(strides, tuple(case.choice(0, 1, 2) for _ in range(4)), dilations, groups)
    x_type, w_type, batch = case.choice(u8, i8), case.choice(i8, u8), case.choice(1, 3)
    x = case.fed(case.integers(x_type, batch, groups * channels, 9, case.choice(9, 23)), case.choice(None, 0))
    w = case.weight(case.integers(w_type, groups * filters, channels, *kernel))
    by_filter = groups * filters, 1, 1, 1
    w_zero = [case.weight(case.integers(w_type, *by_filter))] if seed % 2 else []
    y = conv(
        Dequantize()(x, case.weight(case.scales()), case.fed(case.integers(x_type))),
        Dequantize()(w, case.weight(case.scales(*by_filter)), *w_zero),
    )
    actual, exact = case.run(y, "integer_conv", {"N": batch} if not x.type.is_static else None)
    np.testing.assert_array_equal(actual, exact.astype(np.float32))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_matrix_product_with_a_quantized_result_is_exact(cpu, seed):
    case = Case(seed + 100 * list(CPUS).index(cpu))
    rows, depth, filters = case.choice(1, 2, 7, 49, 200), case.choice(5, 64, 100, 260), case.choice(2, 24, 64, 100)
    trans_b, dtype = seed % 2 == 1, case.choice(u8, i8)
    x = case.fed(case.integers(u8, rows, depth), case.choice(None, 0))
    w = case.weight(case.integers(i8, *(filters, depth)[:: 1 if trans_b else -1], limits=(-8, 8)))
    x, w = (
        Dequantize()(x, case.weight(case.scales()), case.weight(case.integers(u8))),
        Dequantize()(w, case.weight(case.scales())),
    )
    y = Relu()(Gemm(trans_b=trans_b)(x, w, case.weight(case.scales(filters) * 64)))
    y = Quantize(dtype)(y, case.weight(np.float32(64)), case.weight(case.integers(dtype)))
    np.testing.assert_array_equal(*case.run(y, "integer_conv", {"N": rows} if not x.type.is_static else None))


def test_the_largest_sums_do_not_saturate(cpu):
    case, depth = Case(0), 1 << 15
    x = Dequantize()(case.fed(np.full((9, depth), 255, np.uint8)), case.weight(np.float32(1)))
    w = Dequantize()(case.weight(np.repeat(np.int8([[-128], [127]]), depth, 1)), case.weight(np.float32(1)))
    actual, _ = case.run(Gemm(trans_b=True)(x, w), "integer_conv")
    np.testing.assert_array_equal(actual, np.float32([[-128 * 255 * depth, 127 * 255 * depth]] * 9))


def matrix_in_blocks(case, bits, trans_b, filters, blocks, block):
    order, dtype = 1 if trans_b else -1, case.choice(i8, u8)
    middle = 0 if dtype is i8 else 1 << bits - 1
    limits = middle - (1 << bits - 1), middle + (1 << bits - 1) - 1
    integers = case.integers(dtype, *(filters, blocks * block)[::order], limits=limits)
    w = UnpackNibbles()(case.weight(pack_nibbles(integers))) if bits == 4 else case.weight(integers)
    scales = case.weight(case.scales(*(filters, blocks)[::order]).astype(case.choice(f32, bf16).numpy)).astype(f32)
    return Dequantize(axis=int(trans_b), block=block)(
        w, scales, case.weight(np.full(scales.shape, middle, dtype.numpy))
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_in_blocks(cpu, seed):
    case = Case(seed + 100 * list(CPUS).index(cpu))
    rows, blocks, block, filters = (
        case.choice(1, 2, 13, 110),
        case.choice(2, 5),
        case.choice(8, 32),
        case.choice(2, 40, 64, 98),
    )
    trans_b, is_open = case.choice(False, True), case.choice(None, 0)
    x = case.fed(case.integers(i8, rows, blocks * block), is_open)
    x = Dequantize(axis=1, block=block)(x, case.fed(case.scales(rows, blocks), is_open))
    y = Gemm(trans_b=trans_b)(x, matrix_in_blocks(case, 4 if seed % 2 else 8, trans_b, filters, blocks, block))
    assert_close(*case.run(y, "block_product", None if is_open is None else {"N": rows}), 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_floats_times_a_quantized_matrix_that_is_unpacked_as_it_is_read(seed):
    case = Case(seed)
    rows, block, filters, trans_b = case.choice(1, 3, 40), case.choice(10, 32), case.choice(130, 192), seed % 3 > 0
    x = case.fed(case.rng.standard_normal((rows, 16 * block), np.float32))
    y = Gemm(trans_b=trans_b)(x, matrix_in_blocks(case, 4 if seed % 2 else 8, trans_b, filters, 16, block))
    assert_close(*case.run(y, "unpack_nibbles" if seed % 2 else "cast"))
