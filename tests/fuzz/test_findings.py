"""What the fuzzers found, one small case for each."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import graphc as gc
from graphc.backend import onnx_files, tuned
from graphc.driver.api import compiler_for
from graphc.driver.stored.checkpoints import RECORD
from graphc.frontend.weight_files import read_safetensors
from graphc.ir.interpreter import interpret
from graphc.ir.parser import parse_graph
from graphc.passes.pipelines import OPTIONAL, Pipeline
from tests.helpers import assert_close, load_text, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

HEAD = "model m[N](x: f32[N, 4]) -> y"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x * log(2, 1)", r"cannot compute log\(2, 1\)"),
        ("x * len(enumerate(f32))", r"cannot compute enumerate\(f32\)"),
        ("lrn(x[:, :, none], 10 ** 30)", "does not fit 64 bits"),
        ("gather(x, [0, -1, []], 1)", "equal lengths"),
    ],
)
def test_the_language(folder, expression, message):
    with pytest.raises(gc.GraphcError, match=rf"{message}.*\n.*net\.dsl:1"):
        load_text(folder, f"{HEAD} {{ return {expression} }}")


def test_partitioning_a_graph_without_inputs():
    graph = parse_graph('graph "g" {\n  %0 = variable(key="s") : f32[4]\n  output "y" = %0\n}')
    with pytest.raises(gc.GraphcError, match="no input with a batch axis"):
        Pipeline().apply(graph, "partition")


def test_a_constant_past_float32():
    with pytest.raises(gc.GraphcError, match="overflow"):
        parse_graph('graph "g" {\n  %0 = constant(value=1e300) : f32[]\n  output "y" = %0\n}')


def test_a_stride_far_longer_than_the_image(folder):
    text = "model m(x: f32[1, 16, 4, 4]) -> y {{ return conv2d(x, 16, 3, stride={}) }}"
    huge, plain = (gc.compile(load_text(folder, text.format(stride)), "cpu") for stride in (2**62, 2))
    assert_close(huge.run({"x": normal(1, 16, 4, 4)}), plain.run({"x": normal(1, 16, 4, 4)}))


INVALID = [("seed", -1), ("seed", "1"), ("offset", None), ("offset", 0.5), ("seconds", []), ("loss", 10**400)]


@pytest.mark.parametrize(
    ("key", "value", "checksum"),
    [*((key, value, False) for key, value in INVALID), ("steps", -1, False), ("steps", 3, True), ("offset", 0, True)],
    ids=lambda value: str(value)[:8],
)
def test_a_checkpoints_record(folder, key, value, checksum):
    step = gc.compile(load_text(folder, f"{HEAD} {{ return linear(x, 2) }}"), "cpu", train=gc.Train())
    rows = {"x": normal(8, 4), "label": np.arange(8) % 2}
    gc.fit(step, rows, batch_size=4, max_steps=1, checkpoint="ck", progress=False)
    record = json.loads(read_safetensors("ck")[1][RECORD])
    if not checksum:
        del record["progress_sha256"]
    next(part for part in (record, record["position"], record["position"]["tally"]) if key in part)[key] = value
    save_file(load_file("ck"), "ck2", {RECORD: json.dumps(record)})
    with pytest.raises(gc.GraphcError, match="ck2 is damaged"):
        gc.fit(step, rows, batch_size=4, checkpoint="ck2", resume=True, progress=False)


def test_a_plan_with_a_huge_buffer(folder):
    gc.compile(load_text(folder, f"{HEAD} {{ return relu(x) }}"), "cpu").save("net.onnx")
    model = onnx.load("net.onnx")
    document = json.loads(onnx_files.properties(model)[tuned.PLAN_PROPERTY])
    document["plan"]["buffers"][0][0] = 10**400
    onnx.helper.set_model_props(model, {tuned.PLAN_PROPERTY: json.dumps(document)})
    model.metadata_props.add(key=tuned.DIGEST_PROPERTY, value=tuned.digest(model, {}))
    onnx.save(model, "net.onnx")
    with pytest.raises(gc.GraphcError, match="invalid number"):
        gc.open("net.onnx")


def test_a_name_and_metadata_that_are_not_utf8(folder):
    gc.export(load_text(folder, f"{HEAD} {{ return relu(x) }}"), "net.onnx")
    model = onnx.load("net.onnx")
    model.graph.name = "cafe"
    model.metadata_props.add(key="note", value="cafe")
    (folder / "net.onnx").write_bytes(model.SerializeToString().replace(b"cafe", b"caf\xe9"))
    gc.export(gc.load("net.onnx"), "again.onnx")
    assert onnx_files.properties(onnx.load("again.onnx")) == {"note": "caf\ufffd"}


def test_the_gradient_of_a_convolution_of_no_images(folder):
    model = load_text(folder, "model m(x: f32[1, 2, 4]) -> y { return conv1d(x[1:], 2, 2) as conv }")
    train, feeds = gc.Train("y", None), {"x": normal(1, 2, 4)}
    for outputs in (
        gc.compile(model, "cpu", train=train).run(feeds),
        interpret(compiler_for(model, "portable", OPTIONAL, train=train).graph, feeds)[0],
    ):
        assert outputs["conv.weight.grad"].tolist() == np.zeros((2, 2, 2)).tolist()


@pytest.mark.filterwarnings("ignore:.*taken unscaled")
def test_a_checkpoint_whose_floats_are_called_integers(folder):
    step = gc.compile(load_text(folder, f"{HEAD} {{ return linear(x, 2) }}"), "cpu", train=gc.Train())
    step.save_checkpoint("ck")
    (folder / "ck2").write_bytes((folder / "ck").read_bytes().replace(b"F32", b"I32", 1))
    with pytest.raises(gc.GraphcError, match=r"ck2, .* has integers for float weights: linear_0\.bias"):
        step.load_checkpoint("ck2")


def test_a_dilated_average_over_named_channels(folder):
    model = load_text(folder, "model m[C](x: f32[2, C, 5]) -> y { return avg_pool(x, 2, stride=1, dilation=2) }")
    gc.export(model, "net.onnx")
    x = normal(2, 3, 5)
    assert_close(run_stock("net.onnx", {"x": x})["y"], (x[..., :-2] + x[..., 2:]) / 2)


def test_partitioning_an_empty_batch():
    graph = parse_graph('graph "g" {\n  %0 = input(key="x") : f32[0]\n  %1 = relu(%0) : f32[0]\n  output "y" = %1\n}')
    assert Pipeline().apply(graph, "partition").outputs["y"].type == gc.f32[0]


@pytest.mark.filterwarnings("error")
def test_an_npy_header_whose_size_overflows(folder):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**62, 4)})
    with pytest.raises(gc.GraphcError, match=r"x\.npy is damaged"):
        gc.read_array("x.npy")


def test_half_a_surrogate_pair_in_a_scope():
    with pytest.raises(gc.GraphcError, match="invalid string"):
        parse_graph('graph "g" {\n  %0 = input(key="x") : f32[1] @ "\\ud800"\n  output "y" = %0\n}')


def test_a_bound_past_float32(folder):
    program = gc.compile(load_text(folder, f"{HEAD} {{ return clip(x, 0, 2 ** 255) }}"), "cpu")
    assert_close(program.run({"x": normal(2, 4)})["y"], np.maximum(normal(2, 4), 0))


@pytest.mark.parametrize(
    ("shape", "axes"), [((1000, 1000, 3), [0, 1]), (("N", 10**6), [1]), (("N", 200_003, 2), [1]), ((10**6,), [0])]
)
def test_a_long_sum_of_nearly_equal_terms(folder, device, shape, axes):
    def net(b):
        x = b.input("x", gc.f32[shape])
        return {"mean": x.mean(axes), "sum": x.sum(axes, keepdims=True)}

    x = np.full([2 if dim == "N" else dim for dim in shape], 0.1, np.float32)
    x.flat[:: x.size // 50] = x.flat[-1] = 300
    expected = {"mean": x.mean(tuple(axes), float), "sum": x.sum(tuple(axes), float, keepdims=True)}
    gc.export(gc.load(net), "net.onnx")
    for outputs in gc.compile(gc.load(net), device).run({"x": x}), run_stock("net.onnx", {"x": x}):
        assert_close(outputs, expected, 3e-5)


def test_a_reshape_whose_sizes_are_equal_only_under_a_guard(folder):
    text = "model m[N, H, W](x: f32[N, 4, H, W]) -> y { return tanh(reshape(max_pool(x, 2), [N, 4, 2, -1])) * 2 }"
    program = gc.compile(load_text(folder, text, dims={"N": 1, "H": 4, "W": 4}), "cpu", kernels="generated")
    x = normal(2, 4, 6, 8)
    assert_close(program.run({"x": x})["y"], 2 * np.tanh(x.reshape(2, 4, 3, 2, 4, 2).max((3, 5))).reshape(2, 4, 2, 6))
