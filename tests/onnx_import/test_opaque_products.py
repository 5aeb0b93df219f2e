"""Integer products that stay opaque are exact too, although onnxruntime's saturate on an x86 CPU without VNNI."""

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, normal, run_stock

RNG = np.random.default_rng(0)
UNSIGNED, SIGNED = RNG.integers(0, 256, (8, 64), np.uint8), RNG.integers(-128, 128, (8, 64), np.int8)
W, SCALES = RNG.integers(-128, 128, (64, 32), np.int8), abs(normal(32))
STORED = {
    "w": W, "s": SCALES, "wz": np.int8(3), "one": np.float32(1), "z": np.uint8(0), "ys": np.float32(2500),
    "yz": np.uint8(128),
}  # fmt: skip
SUMS = UNSIGNED.astype(float) @ W
OWN_WEIGHT = f"int8[64, 32] v = {{{', '.join(map(str, W.ravel()))}}}"


def in_a_branch(type, nodes, stored=""):
    branch = f"b () => ({type}[8, 32] a) <{stored}> {{ {nodes} }}"
    return f"y = If<then_branch = {branch}, else_branch = {branch}>(c)"


CASES = {
    "dynamic": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, s)", UNSIGNED.astype("f"), SUMS * SCALES),
    "to floats": (
        'y = com.microsoft.MatMulIntegerToFloat(x, w, one, one, "", wz)', UNSIGNED, UNSIGNED @ (W - 3.0),
    ),
    "both signed": ("y = com.microsoft.MatMulIntegerToFloat(x, w, one, one)", SIGNED, SIGNED.astype(float) @ W),
    "in a branch": (in_a_branch("int32", "a = MatMulInteger(x, w)"), UNSIGNED, SUMS.astype("i4")),
    "a branch's own": (in_a_branch("int32", "a = MatMulInteger(x, v)", OWN_WEIGHT), UNSIGNED, SUMS.astype("i4")),
    "read twice": (
        in_a_branch("int32", "p = MatMulInteger(x, w)  q = Cast<to = 6>(w)  r = ReduceMin(q)  a = Add(p, r)"),
        UNSIGNED, SUMS.astype("i4") + W.min(),
    ),
    "linear": (
        in_a_branch("uint8", "a = QLinearMatMul(x, one, z, w, one, wz, ys, yz)"),
        UNSIGNED, np.rint(UNSIGNED @ (W - 3.0) / 2500 + 128).astype("u1"),
    ),
    "dequantized": (
        in_a_branch("float", "p = DequantizeLinear(x, one, z)  q = DequantizeLinear(w, one, wz)  a = MatMul(p, q)"),
        UNSIGNED, UNSIGNED @ (W - 3.0),
    ),
    "with no zero point": (
        in_a_branch("float", "p = DequantizeLinear(x, one, z)  q = DequantizeLinear(w, s)  a = MatMul(p, q)"),
        UNSIGNED, SUMS * SCALES,
    ),
}  # fmt: skip


@pytest.mark.parametrize("kernels", ["stock", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_a_product_with_a_signed_weight_is_exact(name, kernels, quick_compiler):
    nodes, x, expected = CASES[name]
    first, result = ("float" if y.dtype.kind == "f" else y.dtype.name for y in (x, expected))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g ({first}[8, 64] x, bool c) => ({result}[8, 32] y) {{ {nodes} }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(y), key) for key, y in STORED.items())
    assert_close(gc.compile(gc.load(model), "cpu", kernels=kernels).run({"x": x, "c": True})["y"], expected)


def test_a_quantized_lstm_is_as_near_its_source_as_rounding_allows(folder, quick_compiler):
    from onnxruntime import quantization

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[5, 2, 16] x) => (float[5, 1, 2, 8] y) { y = LSTM<hidden_size = 8>(x, w, r) }""")
    weights = {"w": np.sign(normal(1, 32, 16)) / 8, "r": np.sign(normal(1, 32, 8, seed=1)) / 8}  # all at the limit
    model.graph.initializer.extend(onnx.numpy_helper.from_array(y, key) for key, y in weights.items())
    onnx.save(model, "float.onnx")
    quantization.quantize_dynamic("float.onnx", "net.onnx")
    assert "DynamicQuantizeLSTM" in {node.op_type for node in onnx.load("net.onnx").graph.node}
    feeds = {"x": RNG.random((5, 2, 16), np.float32)}
    assert_close(gc.compile(gc.load("net.onnx"), "cpu").run(feeds), run_stock("float.onnx", feeds), 0.02)
