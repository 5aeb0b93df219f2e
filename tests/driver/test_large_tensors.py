"""Large initializers stay on disk until they are wanted."""

import tracemalloc

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import graphc as gc
from graphc.frontend.first_values import first_value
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


def wide(b):
    """One weight of 32 MiB, which a batch norm folds into."""
    return gc.nn.batch_norm(gc.nn.linear(b.input("x", gc.f32["N", 2048]), 4096))


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["seed", "safetensors", "float16", "onnx", "tuned"])
def test_a_large_weight_reaches_its_place_in_pieces(folder, source):
    """NumPy's allocations are traced, so the peak holds the weight's own place."""
    weights, x = gc.load(wide).state_dict(), normal(2, 2048)
    if source == "float16":
        weights = {key: w.astype(np.float16) for key, w in weights.items()}
    save_file(weights, "w.safetensors")
    gc.export(gc.load(wide), "net.onnx")
    gc.compile(gc.load(wide, {"N": 2}), "cpu").save("tuned.onnx")
    programs = []

    def build():
        if source in ("onnx", "tuned"):
            programs.append(gc.open("net.onnx" if source == "onnx" else "tuned.onnx", "cpu"))
        else:
            programs.append(gc.compile(gc.load(wide, weights=None if source == "seed" else "w.safetensors"), "cpu"))

    assert peak_of(build) < 44 << 20
    expected = (x.astype(float) @ weights["linear_0.weight"].T + weights["linear_0.bias"]) / np.sqrt(1 + 1e-5)
    assert_close(programs[0].run({"x": x})["output"], expected)


def test_a_checkpoint_is_written_and_read_in_pieces(folder):
    step = gc.compile(gc.load(wide), "cpu", train=gc.Train())
    assert peak_of(lambda: step.save_checkpoint("ck")) < 6 << 20
    assert peak_of(lambda: step.load_checkpoint("ck")) < 6 << 20


@pytest.mark.parametrize("name", ["uniform", "normal", "xavier_uniform", "kaiming_normal", "ones"])
def test_first_values_do_not_depend_on_the_pieces(name):
    data = first_value(getattr(gc.init, name)(), "w", gc.f32[10, 3, 3], 0)
    np.testing.assert_array_equal(np.concatenate(list(data.pieces(3))), data.load(), strict=True)


def test_a_large_tied_table_and_a_large_output():
    """The table is mapped from a file, the head is packed in parts, and the logits skip the arena."""
    table = normal(70_000, 64)

    def net(b):
        w = b.param("w", gc.f32[table.shape], table)
        return gc.nn.gather(w, b.input("x", gc.i64["N", "T"])) @ w.transpose()

    program, held = gc.compile(gc.load(net), "cpu"), []
    for shape in (4, 5), (1, 2), (4, 5), (3, 7), (300, 1):
        tokens = np.random.default_rng(len(held)).integers(0, len(table), shape)
        held.append((program.run({"x": tokens})["output"], table[tokens] @ table.T))
    for actual, expected in held:  # no later run has written into an earlier result
        assert_close(actual, expected)
