"""Quantized files compute what ONNX defines, also where onnxruntime would rewrite them or has no kernel."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphc as gc
from tests.helpers import assert_all_generated, assert_close, kernels_of, normal, run_stock

RNG = np.random.default_rng(0)


def whole(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def with_an_outlier(x, value):
    x.flat[0] = value
    return x


FOUR_BITS = onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [64, 16], [0] * 16 + [*RNG.integers(-8, 8, 63 * 16)])
CASES = {
    "weights of four bits": (
        "(float[2, 64] x) => (float[2, 16] y) { d = DequantizeLinear<axis = 0, block_size = 32>(w, s)  y = MatMul(x, d) }",
        with_an_outlier(normal(2, 64), 5e4), {"w": FOUR_BITS, "s": abs(normal(2, 16))},
    ),
    "two quantizations": (
        """(float[9] x) => (float[9] y) { a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)
        c = QuantizeLinear(b, t, z)  y = DequantizeLinear(c, t, z) }""",
        normal(9), {"s": np.float32(0.5), "t": np.float32(0.03125), "z": np.uint8(128)},
    ),
    "a filter of floats between quantizations": (
        """(float[1, 4, 3, 3] x) => (float[1, 2, 3, 3] y) { a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)
        c = Conv(b, w)  d = QuantizeLinear(c, s, z)  y = DequantizeLinear(d, s, z) }""",
        normal(1, 4, 3, 3), {"w": with_an_outlier(normal(2, 4, 1, 1), 900), "s": np.float32(0.0625), "z": np.uint8(128)},
    ),
    "a zero point for each row": (
        "(uint8[2, 3, 5] x) => (int32[2, 3, 4] y) { y = MatMulInteger(x, w, z, wz) }",
        whole(np.uint8, 2, 3, 5), {"w": whole(np.int8, 5, 4), "z": whole(np.uint8, 2, 3, 1), "wz": whole(np.int8, 4)},
    ),
    "a scale for each row": (
        "(uint8[3, 5] x) => (uint8[3, 4] y) { y = QLinearMatMul(x, s, z, w, ws, wz, ys, yz) }",
        whole(np.uint8, 3, 5),
        {"s": abs(normal(3, 1)), "z": whole(np.uint8, 3, 1), "w": whole(np.int8, 5, 4), "ws": np.float32(0.01),
         "wz": np.int8(2), "ys": np.float32(0.7), "yz": np.uint8(100)},
    ),
    "a zero point for each filter": (
        "(uint8[1, 2, 4, 4] x) => (int32[1, 3, 4, 4] y) { y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, z, wz) }",
        whole(np.uint8, 1, 2, 4, 4), {"w": whole(np.uint8, 3, 2, 3, 3), "z": np.uint8(9), "wz": whole(np.uint8, 3)},
    ),
}  # fmt: skip


def model_of(name):
    text, x, weights = CASES[name]
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    for key, data in weights.items():
        model.graph.initializer.append(
            data if data is FOUR_BITS else onnx.numpy_helper.from_array(np.asarray(data), key)
        )
    return model, x


@pytest.mark.parametrize("name", CASES)
def test_a_quantized_file_gives_the_reference_result(name):
    model, x = model_of(name)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert_close(gc.compile(gc.load(model), "cpu", kernels="stock").run({"x": x})["y"], expected)


@pytest.mark.parametrize("name", CASES)
def test_so_do_its_generated_kernels(name, quick_compiler):
    model, x = model_of(name)
    assert_close(gc.compile(gc.load(model), "cpu").run({"x": x})["y"], ReferenceEvaluator(model).run(None, {"x": x})[0])


NETWORK = """g (float[N, 3, 12, 12] x) => (float[N, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(a)  m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    c = Conv(m, v)  l = LeakyRelu(c)  t = Sigmoid(l)  u = Mul(t, c)  s = Add(u, m)  j = Concat<axis = 1>(s, m)
    p = GlobalAveragePool(j)  f = Flatten(p)  h = Gemm<transB = 1>(f, hidden, bias)  y = MatMul(h, head)
}"""


@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_files_of_onnxruntimes_quantizer_take_the_integer_kernels(kind, activations, folder, quick_compiler):
    from onnxruntime import quantization

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {NETWORK}')
    shapes = {"w": (8, 3, 3, 3), "b": (8,), "v": (8, 8, 1, 1), "hidden": (12, 16), "bias": (12,), "head": (12, 5)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(*shape) / 3, key) for key, shape in shapes.items()
    )
    onnx.save(model, "float.onnx")
    feeds, type = {"x": normal(4, 3, 12, 12)}, quantization.QuantType[activations]
    if kind == "dynamic":
        quantization.quantize_dynamic("float.onnx", "net.onnx", weight_type=type)
    else:
        samples = iter([feeds])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        quantization.quantize_static(
            "float.onnx",
            "net.onnx",
            reader,
            quantization.QuantFormat[kind],
            per_channel=kind == "QDQ",
            activation_type=type,
            weight_type=type,
        )
    program = gc.compile(gc.load("net.onnx"), "cpu", disable=["select-algorithms"])
    assert_all_generated(program)
    assert kernels_of(program).count("integer_conv") >= 3  # AVX2 takes the first layer in floats
    if kind == "dynamic":  # without VNNI, onnxruntime's sums would saturate
        (expected,) = ReferenceEvaluator("net.onnx").run(None, feeds)
    else:  # it has ops that only onnxruntime knows
        expected = run_stock("net.onnx", feeds, optimize=False)["y"]
    assert_close(program.run(feeds)["y"], expected, 0.01)  # two steps of a result


@pytest.mark.parametrize(("bits", "depth", "has_zero_points"), [(4, 256, False), (4, 200, True), (8, 96, True)])
def test_matmul_of_few_bits(bits, depth, has_zero_points, quick_compiler):
    filters, blocks = 130, -(-depth // 32)
    integers, zero_points = (
        RNG.integers(0, 1 << bits, (filters, n), np.uint8) for n in (32 * blocks, blocks + blocks % 2)
    )
    zero_points = zero_points if has_zero_points else np.full_like(zero_points, 1 << bits - 1)
    scales, x = normal(filters, blocks), normal(2, 3, depth)
    stored = (
        [y[:, ::2] | y[:, 1::2] << 4 for y in (integers, zero_points)]
        if bits == 4
        else [integers, zero_points[:, :blocks]]
    )
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (float[2, 3, {depth}] x) => (float[2, 3, {filters}] y) {{
        y = com.microsoft.MatMulNBits<K = {depth}, N = {filters}, bits = {bits}, block_size = 32>(x, w, s{", z" * has_zero_points}) }}""")
    tensors = {"w": stored[0].reshape(filters, blocks, -1), "s": scales.ravel(), "z": stored[1].ravel()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(y, key) for key, y in tensors.items())
    w = (integers.reshape(filters, blocks, 32) - zero_points[:, :blocks, None].astype(float)) * scales[..., None]
    program = gc.compile(gc.load(model), "cpu")
    assert_close(program.run({"x": x})["y"], x @ w.reshape(filters, -1)[:, :depth].T)
    assert_all_generated(program)
    assert bits == 8 or program.report.state_bytes < filters * depth
