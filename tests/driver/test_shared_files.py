"""Weights as model hubs serve them, and compiled files as they are passed on."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import graphc as gc
from tests.helpers import EXAMPLES, assert_same, cli, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")

MLP = EXAMPLES / "mlp.dsl"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def weights(folder):
    """In two shards with an index."""
    weights = gc.load(MLP, seed=1).state_dict()
    homes = {key: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, key in enumerate(weights)}
    for home in set(homes.values()):
        save_file({key: w for key, w in weights.items() if homes[key] == home}, home)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": homes}))
    return weights


def test_shards_load_from_any_folder_and_are_never_overwritten(weights, folder, monkeypatch):
    monkeypatch.chdir("/")
    model = gc.load(MLP, weights=folder / INDEX)
    assert_same(model.state_dict(), weights)
    with pytest.raises(gc.GraphcError, match="would overwrite an input"):
        gc.export(model, folder / "model-00002-of-00002.safetensors")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("00002-of", "00003-of", "names the shard model-00003-of-00002.safetensors, which is missing"),
        ("00002-of", "00001-of", "is in model-00001-of-00002.safetensors, which does not hold it"),
        ("model-00002", "../model-00002", "names a shard outside its folder"),
        ("weight_map", "architectures", "has no weight_map"),
        ("}}", "", "is damaged or is not an index"),
    ],
)
def test_a_bad_index_is_named(weights, folder, old, new, message):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(old, new))
    with pytest.raises(gc.GraphcError, match=f"{INDEX} .*{message}"):
        gc.load(MLP, weights=INDEX)


def vector(b):
    return b.input("x", gc.f32[16]) * b.param("w", gc.f32[16])


@pytest.mark.parametrize("header_bytes", [None, 0x4B50, 0x0280])  # the last two start like a zip file and a pickle
def test_the_numbers_in_a_safetensors_file_cannot_disguise_it(folder, header_bytes):
    data = bytes(42) + b"PK\5\6" + bytes(18)  # the end of an empty zip archive
    header = json.dumps({"w": {"dtype": "F32", "shape": [16], "data_offsets": [0, 64]}}).encode()
    header = header.ljust(header_bytes or 0)
    (folder / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert gc.load(vector, weights="w.safetensors").state_dict()["w"].tobytes() == data


def test_the_case_of_a_suffix_and_a_colon_in_a_name(folder, capsys):
    np.savez("v.npz", a=normal(2, 784), b=normal(3, 784))
    np.save("12:30.npy", normal(4, 784))
    for name in "V.NPZ", "v.data", "12:30.npz":
        shutil.copy("v.npz", name)
        assert "[2, 10]" in cli(capsys, "run", MLP, "-i", f"image={name}:a", "-o", "OUT.NPY").out
    assert np.load("OUT.NPY").shape == (2, 10)
    assert "[4, 10]" in cli(capsys, "run", MLP, "-i", "image=12:30.npy").out
    assert "cannot read MISSING.NPZ:" in cli(capsys, "run", MLP, "-i", "image=MISSING.NPZ:a").err


@pytest.mark.parametrize("source", ["language", "builder", "onnx", "step"])
def test_a_compiled_file_names_no_folder_of_its_writer(folder, source):
    (home := folder / "confidential" / "blocks").mkdir(parents=True)
    (home / "parts.dsl").write_text("def block(x) { return relu(linear(x, 4)) }")
    net = home.parent / "net.dsl"
    net.write_text('import "blocks/parts.dsl"\nmodel net[N](x: f32[N, 3]) -> y { return block(x) }')
    save_file(gc.load(net).state_dict(), weights := folder / "w.safetensors")
    model = gc.load(net, weights=weights)
    gc.export(model, portable := home / "net.onnx")
    model = {"builder": gc.load(vector), "onnx": gc.load(portable)}.get(source, model)
    gc.compile(model, "cpu", train=gc.Train() if source == "step" else None).save("tuned.onnx")
    tuned = (folder / "tuned.onnx").read_bytes()
    for text in tuned, portable.read_bytes():
        assert not [name for name in ("confidential", folder.name, "tests/driver") if name.encode() in text]
    assert {"builder": b"test_shared_files.py", "onnx": b"net.onnx"}.get(source, b"blocks/parts.dsl") in tuned
