"""Quantized files compute what ONNX defines, also where onnxruntime would rewrite them or has no kernel."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphc as gc
from tests.helpers import assert_close, normal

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


@pytest.mark.parametrize("name", CASES)
def test_a_quantized_file_gives_the_reference_result(name):
    text, x, weights = CASES[name]
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    for key, data in weights.items():
        model.graph.initializer.append(
            data if data is FOUR_BITS else onnx.numpy_helper.from_array(np.asarray(data), key)
        )
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert_close(gc.compile(gc.load(model), "cpu", kernels="stock").run({"x": x})["y"], expected)
