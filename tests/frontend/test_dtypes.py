"""Element types other than float32, from a user's model to its files."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import load_file, save_file

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir.interpreter import interpret
from tests.helpers import assert_close, assert_same, load_text, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
TOLERANCES = {gc.f16: 5e-3, gc.bf16: 4e-2, gc.f64: 1e-6}
FLOATS = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
NET = """model net[N, H, W](image: {0}[N, 2, H, W]) -> logits {{
  x = image |> conv2d(8, 3, pad=1) |> batch_norm() |> gelu() |> max_pool(2) |> resize(scale=2, mode="linear")
  return x |> instance_norm() |> prelu() |> global_avg_pool() |> layer_norm() |> linear(4)
}}"""
FEEDS = {"image": normal(6, 2, 9, 8), "label": np.arange(6) % 4}


@pytest.mark.sweep
@FLOATS
def test_a_network_runs_trains_and_is_stored_in_its_own_type(dtype, folder, device):
    model = load_text(folder, NET.format(dtype))
    weights = model.state_dict()
    assert {x.dtype for x in weights.values()} == {dtype.numpy}
    twin, image = load_text(folder, NET.format("f32"), weights=weights), {"image": FEEDS["image"].astype(dtype.numpy)}
    program = gc.compile(model, device)
    expected, _ = interpret(compiler_for(twin, "portable").graph, image)
    assert program.run(image)["logits"].dtype == dtype.numpy
    assert_close(program.run(image), expected, 4 * TOLERANCES[dtype])
    gc.export(model, "net.onnx")
    onnx.checker.check_model("net.onnx", full_check=True)
    assert_close(gc.open("net.onnx", device).run(image), expected, 4 * TOLERANCES[dtype])

    train = gc.Train(optimizer=gc.Adam(0.01, eps=1e-3))
    step, twin_step = (gc.compile(each, device, train=train) for each in (model, twin))
    for _ in range(3):
        assert_close(step.run(FEEDS | image)["loss"], twin_step.run(FEEDS | image)["loss"], 10 * TOLERANCES[dtype])
    step.save_checkpoint("ck")
    stored = load_file("ck")
    assert stored["linear_0.weight"].dtype == dtype.numpy
    assert stored["graphc.exp_avg_sq.linear_0.weight"].dtype == dtype.accumulator.numpy
    resumed = gc.compile(model, device, train=train)
    resumed.load_checkpoint("ck")
    assert_same(resumed.run(FEEDS | image), step.run(FEEDS | image))


@FLOATS
def test_a_tuned_file_keeps_the_type_and_its_constants(dtype, folder):
    def net(b):
        return nn.linear(b.input("x", dtype[3, 40]) * nn.tensor(normal(40)[:32].tolist() + [1 / 3] * 8, dtype) / 7, 5)

    program, feeds = gc.compile(gc.load(net), "cpu"), {"x": normal(3, 40)}
    program.save("tuned.onnx")
    assert_same(gc.open("tuned.onnx").run(feeds), program.run(feeds))


@pytest.mark.parametrize("dtype", [gc.f16, gc.bf16], ids=str)
def test_sums_and_products_of_16_bits_accumulate_in_float32(dtype, device):
    def net(b):
        x = b.input("x", dtype[1, "T"])
        return x.sum(), x.mean(), (x @ x.transpose())[0, 0], nn.variance(x * 256)

    outputs = gc.compile(gc.load(net), device).run({"x": np.ones((1, 8192))})  # adding 1 stalls at 2048, or at 256
    assert [float(x) for x in outputs.values()] == [8192, 1, 8192, 0]


def test_a_cast_rounds_even_where_it_is_folded():
    def net(b):
        x, constant = b.input("x", gc.f64[()]), nn.tensor(1 / 3, gc.f64)
        return [each.astype(dtype).astype(gc.f64) for dtype in (gc.f16, gc.f32) for each in (x, constant)]

    outputs = gc.compile(gc.load(net), "cpu").run({"x": np.array(1 / 3)})
    assert [float(x) for x in outputs.values()] == [float(np.float16(1 / 3))] * 2 + [float(np.float32(1 / 3))] * 2


def test_a_gradient_passes_through_a_cast(device):
    model = gc.load(lambda b: {"loss": nn.square(b.input("x", gc.f32[3]).astype(gc.f16)).astype(gc.f64).sum()})
    step = gc.compile(model, device, train=gc.Train("loss", None, gradients=["x"]))
    assert_same({"x": step.run({"x": np.array([1.0, 2, 3])})["x.grad"]}, {"x": np.array([2, 4, 6], np.float32)})


def test_stored_weights_are_not_widened(folder):
    quantized = np.random.default_rng(0).integers(-128, 128, (64, 64)).astype(np.int8)
    nodes = [
        helper.make_node("Cast", ["q"], ["w"], to=onnx.TensorProto.FLOAT),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    values = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 64])] for name in "xy"]
    graph = helper.make_graph(nodes, "g", *values, [numpy_helper.from_array(quantized, "q")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), "net.onnx")
    program = gc.compile(gc.load("net.onnx"), "cpu")
    assert program.report.state_bytes == quantized.nbytes
    assert_close(program.run({"x": normal(2, 64)})["y"], normal(2, 64) @ quantized)


def test_a_float16_file_stays_float16(folder):
    model = gc.load(lambda b: nn.relu(nn.linear(b.input("x", gc.f16["N", 64]), 64)))
    gc.export(model, "net.onnx")
    assert [node.op_type for node in onnx.load("net.onnx").graph.node] == ["Gemm", "Relu"]
    feeds = {"x": normal(3, 64).astype(np.float16)}
    assert_close(run_stock("net.onnx", feeds), gc.compile(model, "cpu").run(feeds), 2e-3)


def test_bytes_serve_as_pixels_indices_and_labels(folder, device):
    text = """model net[N](pixels: u8[N, 4], token: u8[N]) -> y {
      return linear(pixels / 255, 200) + embedding(token, 200, 200)
    }"""
    model = load_text(folder, text)
    feeds = {"pixels": np.array([[0, 51, 255, 7]], np.uint8), "token": np.array([199], np.uint8)}
    w = model.state_dict()
    expected = feeds["pixels"] / 255 @ w["linear_0.weight"].T + w["linear_0.bias"] + w["embedding_0.weight"][199]
    program = gc.compile(model, device)
    assert_close(program.run(feeds)["y"], expected)
    with pytest.raises(gc.GraphcError, match=r"'token' holds 200 at \[0\]"):
        program.run(feeds | {"token": np.array([200], np.uint8)})
    with pytest.raises(gc.GraphcError, match="do not fit uint8"):
        program.run(feeds | {"pixels": np.array([[0, 1, 256, -1]])})


def test_float64_data_gives_float32_where_a_model_names_no_type(folder):
    save_file({"w": np.array([1 / 3, 2 / 3])}, "w.safetensors")

    def net(b, dtype):
        return b.param("w", dtype[2]), nn.tensor(np.array([1 / 3])), nn.tensor(np.array([3], np.uint8))

    for dtype in gc.f32, gc.f64:
        outputs = gc.compile(gc.load(net, weights="w.safetensors", options={"dtype": dtype}), "cpu").run({})
        assert [x.dtype for x in outputs.values()] == [dtype.numpy, np.float32, np.int64]
        np.testing.assert_array_equal(outputs["output0"], np.array([1 / 3, 2 / 3], dtype.numpy))


def test_a_model_may_use_a_new_types_name_for_its_own_values(folder):
    model = load_text(folder, "model net(x: f32[2]) -> y { f16 = x + 1\n u8 = 2\n return f16 * u8 }")
    assert gc.compile(model, "cpu").run({"x": np.ones(2)})["y"].tolist() == [4, 4]


def test_mixed_float_types_need_a_cast():
    with pytest.raises(gc.GraphcError, match=r"add takes one element type, not f16\[2\] and f32\[2\]"):
        gc.load(lambda b: b.input("x", gc.f16[2]) + b.input("y", gc.f32[2]))


def test_a_factor_is_not_rounded_to_16_bits():
    def net(b):
        x = b.input("x", gc.f16["N"])
        return 2e-8 * x[0], x[0] / 1e5, x[0] / x.shape[0]

    results = gc.compile(gc.load(net), "cpu", kernels="stock").run({"x": np.full(80000, 4e4, np.float16)})
    np.testing.assert_allclose(list(results.values()), [8e-4, 0.4, 0.5], 1e-3)


def with_gradient(function, x, dtype):
    """The result, and the gradient of its squares' sum, where the model holds `x` in this type."""
    model = gc.load(lambda b: function(b.input("x", gc.f32[x.shape]).astype(dtype)).astype(gc.f32))
    results = gc.compile(model, "cpu", train=gc.Train(lambda y: (y * y).sum(), None, gradients=["x"])).run({"x": x})
    return {key: results[key] for key in ("output", "x.grad")}


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((1, 1, 700), lambda x: gc.nn.resize(x, scale=2, mode="linear")),
        ((1, 1, 2, 700), lambda x: gc.nn.resize(x, scale=2, mode="linear")),
        ((1, 700, 2), lambda x: gc.nn.rotary(x, gc.nn.tensor(3, x.dtype))),
        ((1, 700, 2), lambda x: gc.nn.rotary(x, gc.nn.tensor(3, gc.i8 if x.dtype is gc.bf16 else gc.i64))),
    ],
)
def test_positions_are_not_rounded_to_a_narrow_type(shape, function):
    x = normal(*shape)
    assert_close(with_gradient(function, x, gc.bf16), with_gradient(function, x, gc.f32), 2e-2)
