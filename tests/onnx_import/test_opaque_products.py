"""Integer products that stay opaque are exact too, although onnxruntime's saturate on an x86 CPU without VNNI."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, cli, normal, run_stock

RNG = np.random.default_rng(0)
UNSIGNED, SIGNED = RNG.integers(0, 256, (8, 64), np.uint8), RNG.integers(-128, 128, (8, 64), np.int8)
W, SCALES = RNG.integers(-128, 128, (64, 32), np.int8), abs(normal(32))
STORED = {
    "w": W, "s": SCALES, "wz": np.int8(3), "one": np.float32(1), "z": np.uint8(0), "ys": np.float32(2500),
    "yz": np.uint8(128), "filters": W.T.reshape(32, 64, 1).copy(), "last": np.int64([2]),
    "second": np.int64([1]), "shape": np.int64([8, 32]),
}  # fmt: skip
SUMS = UNSIGNED.astype(float) @ W
OWN_WEIGHT = f"int8[64, 32] v = {{{', '.join(map(str, W.ravel()))}}}"
SAME_RANK = "same = If<then_branch = b () => (uint8[] a) { a = Identity(x) }, else_branch = b () => (uint8[] a) { a = Unsqueeze(x, last) }>(c)"
AS_CONVOLUTION = "p = Unsqueeze(x, last)  q = {}(p, one, z, filters, one, wz, ys, yz)  a = Squeeze(q, last)"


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
    "of an unknown rank": (
        f"{SAME_RANK}  p = MatMulInteger(same, w)  y = Reshape(p, shape)", UNSIGNED, SUMS.astype("i4"),
    ),
    "dequantized, of an unknown rank": (
        f"{SAME_RANK}  p = DequantizeLinear(same, one, z)  q = DequantizeLinear(w, one, wz)  r = MatMul(p, q)  y = Reshape(r, shape)",
        UNSIGNED, UNSIGNED @ (W - 3.0),
    ),
    "of rows that the data chooses": (
        "m = ReduceMax<keepdims = 0>(x, second)  k = Cast<to = 9>(m)  r = Compress<axis = 0>(x, k)  y = com.microsoft.MatMulIntegerToFloat(r, w, one, one, z, wz)",
        UNSIGNED, UNSIGNED @ (W - 3.0),
    ),
    "gemm": (in_a_branch("float", "a = com.microsoft.QGemm(x, one, z, w, one, wz)"), UNSIGNED, UNSIGNED @ (W - 3.0)),
    "convolution": (
        in_a_branch("uint8", AS_CONVOLUTION.format("QLinearConv")),
        UNSIGNED, np.rint(UNSIGNED @ (W - 3.0) / 2500 + 128).astype("u1"),
    ),
    "Microsoft's convolution": (
        in_a_branch("uint8", AS_CONVOLUTION.format("com.microsoft.QLinearConv")),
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


def test_quantized_attention_is_that_of_the_weights_values(quick_compiler):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (uint8[1, 8, 64] x) => (float[1, 8, 10] y) {
            y = com.microsoft.QAttention<num_heads = 1>(x, w, bias, scale, scale, "", z, wz) }""")
    stored = STORED | {"w": W[:, :30], "bias": np.zeros(30, "f"), "scale": np.float32(0.003)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(y), key) for key, y in stored.items())
    query, key, value = np.split(UNSIGNED @ (W[:, :30] - 3.0) * 0.003**2, 3, axis=1)
    weights = np.exp(query @ key.T / np.sqrt(10))
    expected = weights / weights.sum(1, keepdims=True) @ value
    assert_close(gc.compile(gc.load(model), "cpu").run({"x": UNSIGNED[None]})["y"][0], expected)


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_verification_compares_with_exact_products(capsys, folder, quick_compiler, target):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[8, 64] x) => (int32[8, 32] y) { q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    (folder / "source").mkdir()
    onnx.save(model, "source/net.onnx", save_as_external_data=True, size_threshold=0)
    result = cli(capsys, "compile", "source/net.onnx", "--target", target, "-o", "out.onnx", "--verify")
    assert result.status == 0, result.err


@pytest.mark.peers
def test_all_of_these_on_an_emulated_cpu_without_vnni(folder):
    # NumPy's own AVX2 sorting crashes qemu 7.2, and graphc reads the real CPU's features.
    variables = os.environ | {"NPY_DISABLE_CPU_FEATURES": "X86_V3 AVX2 FMA3", "GRAPHC_VECTOR_WIDTH": "8"}
    tests = ["-m", "pytest", "-p", "no:cacheprovider", "--basetemp", "inner", "-k", "not emulated", __file__]
    command = ["qemu-x86_64", "-cpu", "Haswell,check=off", sys.executable, *tests]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
