"""A model and its steps own their weights, whatever happens to the files or arrays that they came from."""

import json
import shutil
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import graphc as gc
from tests.helpers import assert_same, normal

pytestmark = pytest.mark.usefixtures("folder", "quick_compiler")


def net(b):
    return {"y": gc.nn.linear(gc.nn.linear(b.input("x", gc.f32[2, 1024]), 1024, name="a"), 2, name="b")}


def weights_of(seed):
    return gc.load(net, seed=seed).state_dict()


def as_safetensors(weights):
    save_file(weights, "w.safetensors")
    return lambda: gc.load(net, weights="w.safetensors")


def as_npz(weights):
    np.savez("w.npz", **weights)
    return lambda: gc.load(net, weights="w.npz")


def as_shards(weights):
    for key, array in weights.items():
        save_file({key: array}, f"{key}.safetensors")
    Path("w.json").write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in weights}}))
    return lambda: gc.load(net, weights="w.json")


def as_external_data(weights):
    gc.export(gc.load(net, weights=weights), "w.onnx")
    onnx.save(onnx.load("w.onnx"), "w.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    return lambda: gc.load("w.onnx")


@pytest.mark.parametrize("write", [as_safetensors, as_npz, as_shards, as_external_data])
def test_the_files_may_be_overwritten_and_removed(write):
    weights = weights_of(1)
    load = write(weights)
    load()  # so that its imports are not counted
    tracemalloc.start()
    model = load()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1 << 20  # the weights are 4 MiB
    for index, path in enumerate(Path().iterdir()):
        path.write_bytes(bytes(path.stat().st_size // (1 + index % 2)))
    assert_same(model.state_dict(), {key: weights[key] for key in model.state_dict()})
    for path in Path().iterdir():
        path.unlink()
    step = gc.compile(model, "cpu", kernels="stock", train=gc.Train(gc.MSE(), freeze=["a"]))
    step.run({"x": normal(2, 1024), "label": normal(2, 2)})
    step.save_checkpoint("w.safetensors")
    np.testing.assert_array_equal(gc.load(net, weights="w.safetensors").state_dict()["a.weight"], weights["a.weight"])


@pytest.mark.parametrize("has_room", [True, False])
def test_the_arrays_may_change(has_room, monkeypatch):
    if not has_room:
        usage = shutil.disk_usage(".")._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    model = gc.load(net, weights=(weights := weights_of(1)))
    for array in weights.values():
        array[...] = 0
    assert_same(model.state_dict(), weights_of(1))


@pytest.mark.parametrize(("name", "dtype"), [("F8_E4M3", ml_dtypes.float8_e4m3fn), ("F8_E5M2", ml_dtypes.float8_e5m2)])
def test_floats_of_eight_bits(name, dtype):
    def load(**others):
        header = json.dumps({"w": {"dtype": name, "shape": [2, 2], "data_offsets": [0, 4]}} | others).encode()
        data = np.array([[0.5, -3], [28, 0]]).astype(dtype).tobytes() + bytes(4 * len(others))
        Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
        return gc.load(lambda b: b.param("w", gc.f32[2, 2]) * 2, weights="w.safetensors", strict=False)

    assert load().state_dict()["w"].tolist() == [[0.5, -3], [28, 0]]
    with pytest.raises(gc.GraphcError, match="quantized, with its scale in 'w_scale'"):
        load(w_scale={"dtype": "F32", "shape": [], "data_offsets": [4, 8]})
