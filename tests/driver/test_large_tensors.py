"""Large initializers stay on disk until they are wanted."""

import tracemalloc

import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, normal, run_stock

X = {"x": normal(2, 512)}


def net(b):
    x = b.input("x", gc.f32["N", 512])
    for _ in range(16):
        x = gc.nn.tanh(gc.nn.linear(x, 512))
    return x


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_writing_and_reading_hold_a_few_tensors_at_most(folder):
    model = gc.load(net)
    gc.export(model, "net.onnx")
    gc.load("net.onnx")
    assert peak_of(lambda: gc.export(model, "net.onnx")) < 6 << 20
    assert peak_of(lambda: gc.export(gc.load("net.onnx"), "again.onnx")) < 6 << 20
    onnx.checker.check_model("again.onnx", full_check=True)
    assert_close(run_stock("again.onnx", X), gc.compile(model, "cpu").run(X))


def test_a_loaded_model_outlives_its_file(folder):
    gc.export(gc.load(net), "net.onnx")
    model = gc.load("net.onnx")
    expected = model.state_dict()
    (folder / "net.onnx").write_bytes(b"something else")
    assert_same(model.state_dict(), expected)


def test_data_that_does_not_fit_its_shape_is_refused(folder):
    gc.export(gc.load(net), "net.onnx")
    file = onnx.load("net.onnx")
    tensor = max(file.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    tensor.raw_data = tensor.raw_data[:-4]
    onnx.save(file, "net.onnx")
    with pytest.raises(gc.GraphcError, match=r"net\.onnx is damaged: the data of .* does not fit"):
        gc.load("net.onnx")
