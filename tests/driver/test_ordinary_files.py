"""Sources, arrays and weights as people really have them."""

import pickle
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import graphc as gc
from graphc.frontend.model import definition_of
from graphc.ir.printer import format_graph
from tests.helpers import EXAMPLES, assert_same, cli, load_text, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")

NET = "model m[N](image: f32[N, 3, 4, 5]) -> y { return conv2d(image, 2, 3) as conv |> flatten() |> linear(3) as fc }"
IMAGE = normal(4, 3, 4, 5)
SAVED = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "tabs": lambda text: text.replace("  ", "\t").rstrip().encode(),
    "comments": lambda text: text.replace("\n", " # 模型 «שלום» “😀” \u2028 x\n").encode(),
    "pasted": lambda text: text.replace(" ", "\u00a0").replace("\n", " \u200b\n").encode(),
    "python": lambda text: text.replace("false)", "False,)").replace("3])", "3,],)").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_source_gives_the_same_graph(folder, way):
    place = folder / "my (2) [模型] 100% 'nets'"
    place.mkdir()
    blocks, model = (EXAMPLES / "resnet50.dsl").read_text().split("\nmodel ")
    (place / "blöcks.dsl").write_bytes(SAVED[way](blocks))
    (place / "My Net.DSL").write_bytes(SAVED[way]('import "blöcks.dsl"\n\nmodel ' + model))
    clean, saved = (
        definition_of(gc.load(path)).inference.first for path in (EXAMPLES / "resnet50.dsl", place / "My Net.DSL")
    )
    assert format_graph(saved) == format_graph(clean)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("def f(x):\n    return x", "goes in braces"),
        ("def f(x: f32) { return x }", "no type annotations"),
        ("def f(x) { if x.rank == 2: return x }", "goes in braces"),
        ("// a comment", "starts with #"),
        ('"""A docstring."""', "starts with #"),
        ("import torch", "need no import"),
        ("from torch import nn", "need no import"),
        ("class Net(Module):", "no classes"),
        ("a = torch.relu(1)", "bare names"),
        ("def f(x) { return x.reshape(2) }", "no methods"),
        ("a = [i for i in range(3)]", "no comprehensions"),
        ("a = 1 + \\\n 2", "no backslash"),
        ("a = true && false", "and, or and not"),
        ("a = 1 is None", "== none"),
        ("a = \u2018same\u2019", "straight quotes"),
        ("a = \u20131", "plain minus"),
        ("a = max(1\uff0c2)", "ASCII punctuation"),
    ],
)
def test_a_habit_gets_its_hint(folder, line, hint):
    with pytest.raises(gc.GraphcError, match=r"net\.dsl:1") as caught:
        load_text(folder, f"{line}\n{NET}")
    assert hint in caught.value.notes[-1]


@pytest.mark.parametrize(("encoding", "message"), [("cp1252", "save it as UTF-8"), ("utf-16-le", "UTF-8")])
def test_other_encodings_are_named(folder, encoding, message):
    (folder / "net.dsl").write_bytes(f"{NET}\n# caf{'é' if encoding == 'cp1252' else 'e'}".encode(encoding))
    with pytest.raises(gc.GraphcError, match=message):
        gc.load("net.dsl")


def test_trailing_commas(folder):
    model = load_text(folder, "model m[N,](x: f32[N, 4,],) -> a, b, { return x[:, 1,], max(x, 1,), }")
    assert {name: str(type) for name, type in model.outputs.items()} == {"a": "f32[N]", "b": "f32[N]"}


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8"])
def test_arrays_in_any_order(folder, capsys, dtype):
    program = gc.compile(load_text(folder, NET), "cpu")
    expected, image = program.run({"image": IMAGE}), np.asfortranarray(IMAGE.astype(dtype))
    assert_same(program.run({"image": image}), expected)
    np.save("x.npy", image)
    assert cli(capsys, "run", "net.dsl", "-i", "image=x.npy", "-o", "y.npz", "--device", "cpu").status == 0
    assert_same(dict(np.load("y.npz")), expected)
    steps = [gc.compile(gc.load("net.dsl"), "cpu", train=gc.Train()) for _ in range(2)]
    gc.fit(steps[0], {"image": IMAGE, "label": np.array([0, 1, 2, 1])}, progress=False)
    gc.fit(steps[1], {"image": "x.npy", "label": np.array([0, 1, 2, 1], ">u2")}, progress=False)
    assert_same(steps[1].state_dict(), steps[0].state_dict())


@pytest.mark.parametrize(
    ("image", "hint"),
    [
        (IMAGE.transpose(0, 2, 3, 1), "x.transpose(0, 3, 1, 2)"),
        (IMAGE[0].transpose(1, 2, 0), "x.transpose(2, 0, 1)[None]"),
        (IMAGE.transpose(0, 3, 1, 2), "x.transpose(0, 2, 3, 1)"),
    ],
)
def test_another_layout_gets_the_line_that_mends_it(folder, capsys, image, hint):
    program = gc.compile(load_text(folder, NET), "cpu")
    np.save("x.npy", image)
    assert hint in cli(capsys, "run", "net.dsl", "-i", "image=x.npy").err
    assert program.run({"image": eval(hint, {"x": image})})["y"].shape[1:] == (3,)


def test_channels_last_bytes_get_the_hint_first(folder, capsys):
    load_text(folder, NET)
    np.savez("data.npz", image=np.zeros((4, 4, 5, 3), np.uint8), label=np.zeros(4, int))
    assert "NHWC" in cli(capsys, "train", "net.dsl", "-i", "image=data.npz", "-i", "label=data.npz").err


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_weights_of_any_float_type(folder, dtype):
    weights = {key: array.astype(dtype) for key, array in load_text(folder, NET, seed=1).state_dict().items()}
    save_file(weights, "w.safetensors")
    for given in "w.safetensors", weights:
        assert_same(gc.load("net.dsl", weights=given).state_dict(), {k: w.astype("f4") for k, w in weights.items()})


def test_weights_in_any_order_and_past_float32(folder):
    weights = load_text(folder, NET, seed=1).state_dict()
    np.savez("w.npz", **{key: np.asfortranarray(array.astype(">f8")) for key, array in weights.items()})
    gc.export(gc.load("net.dsl", weights="w.npz"), "net.onnx")
    expected = gc.compile(gc.load("net.dsl", seed=1), "cpu").run({"image": IMAGE})
    assert_same(gc.open("net.onnx", "cpu").run({"image": IMAGE}), expected)
    with pytest.raises(gc.GraphcError, match=r"'fc\.bias'.*do not fit float32"):
        gc.load("net.dsl", weights=weights | {"fc.bias": np.full(3, 1e300)}).state_dict()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_a_wrappers_prefix_is_removed_and_that_is_said(folder, capsys, prefix):
    weights = load_text(folder, NET, seed=1).state_dict()
    save_file({prefix + key: array for key, array in weights.items()}, "w.safetensors")
    with pytest.warns(UserWarning, match=f"start with '{prefix}'"):
        assert_same(gc.load("net.dsl", weights="w.safetensors").state_dict(), weights)
    result = cli(capsys, "plan", "net.dsl", "--weights", "w.safetensors")
    assert result.status == 0 and f"note: the keys in w.safetensors start with '{prefix}'" in result.err


def test_other_prefixes_stay(folder, recwarn):
    weights = load_text(folder, NET).state_dict()
    with pytest.raises(gc.GraphcError, match=r"with the prefix 'model\.'"):
        gc.load("net.dsl", weights={f"model.{key}": array for key, array in weights.items()})
    own = {f"module.{key}": array + 1 for key, array in weights.items()}
    assert_same(load_text(folder, NET.replace(" as ", " as module."), weights=own).state_dict(), own)
    assert not recwarn


def test_a_pickle_is_known_by_content_wherever_it_is_given(folder):
    load_text(folder, NET)
    (folder / "file").write_bytes(pickle.dumps([1]))
    for action in gc.load, gc.open, gc.read_array, lambda path: gc.load("net.dsl", weights=path):
        with pytest.raises(gc.GraphcError, match="file is a pickle"):
            action("file")


def test_a_checkpoint_may_have_a_pickles_ending(folder):
    step = gc.compile(load_text(folder, NET, seed=1), "cpu", train=gc.Train())
    step.save_checkpoint("model.pt")
    assert_same(gc.load("net.dsl", weights="model.pt").state_dict(), step.state_dict())


@pytest.mark.peers
def test_the_line_for_a_pickle_converts_it(folder):
    import torch

    weights = {key: torch.tensor(x).bfloat16() for key, x in load_text(folder, NET, seed=1).state_dict().items()}
    weights["conv.weight"] = weights["conv.weight"].to(memory_format=torch.channels_last)
    expected = {key: x.float().numpy() for key, x in weights.items()}
    assert_same(gc.load("net.dsl", weights=weights).state_dict(), expected)
    torch.save({"state_dict": weights, "epoch": 3}, "it's $best.ckpt")
    with pytest.raises(gc.GraphcError) as caught:
        gc.load("net.dsl", weights="it's $best.ckpt")
    _, *words = shlex.split(caught.value.notes[0].partition(": ")[2])
    subprocess.run([sys.executable, *words], check=True)
    assert_same(gc.load("net.dsl", weights=words[-1]).state_dict(), expected)


def test_integer_weights_are_refused(folder):
    weights = load_text(folder, NET).state_dict()
    save_file(weights | {"fc.bias": np.int8([127, -3, 0])}, "w.safetensors")
    with pytest.raises(gc.GraphcError, match=r"integers for float weights: fc\.bias"):
        gc.load("net.dsl", weights="w.safetensors")
