"""Feeds, weights and compiled files, good and bad."""

import json
import shlex

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import graphc as gc
from graphc.backend import onnx_files, tuned
from graphc.driver.stored.tuned_files import load_if_tuned
from tests.helpers import assert_close, assert_same, cli, load_text, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")


def net(b, width=8):
    x = b.input("x", gc.f32["N", 3, 4, 4])
    calls = b.state("calls", gc.f32[1])
    y = gc.nn.relu(gc.nn.batch_norm(gc.nn.conv2d(x, width, 3, name="conv"), name="bn"))
    return {"y": gc.depend(y, b.assign(calls, calls + 1))}


X = normal(2, 3, 4, 4)


@pytest.fixture
def program():
    return gc.compile(gc.load(net, dims={"N": 2}), device="cpu")


def test_feeds_are_converted(program):
    expected = program.run({"x": X})
    wide = np.repeat(X, 2, axis=3)
    for x in X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X), wide[..., ::2], X.tolist():
        assert_same(program.run({"x": x}), expected)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"no value for the input 'x'"),
        ({"X": X}, r"unknown input 'X'[^$]*did you mean 'x'"),
        ({"x": X[:, :2]}, r"'x' has shape \[2, 2, 4, 4\], but the model takes f32\[N, 3, 4, 4\]"),
        ({"x": X[0]}, "add a batch axis"),
        ({"x": X.transpose(0, 2, 3, 1)}, "channels-last"),
        ({"x": X[:0]}, "is empty"),
        ({"x": X.astype(np.uint8)}, "is uint8, but the model takes f32"),
        ({"x": X.astype(str)}, "expected numbers"),
        ({"x": X.astype(float) * 1e300}, "do not fit"),
        ({"x": [[1], [1, 2]]}, "not an array"),
        (X, "feeds are a mapping"),
    ],
)
def test_a_wrong_feed_is_refused_before_state_changes(program, feeds, message):
    with pytest.raises(gc.GraphcError, match=message):
        program.run(feeds)
    assert program.state_dict()["calls"] == 0


def test_an_index_out_of_range_is_refused(device):
    program = gc.compile(gc.load(lambda b: gc.nn.embedding(b.input("ids", gc.i64["N"]), 5, 2)), device=device)
    with pytest.raises(gc.GraphcError, match=r"holds 5 at \[1\]"):
        program.run({"ids": [4, 5]})


def test_weights_load_from_files_and_mappings(folder):
    weights = gc.load(net, seed=5).state_dict()
    extra = {"bn.num_batches_tracked": np.array(7)}
    save_file(weights | extra, "w.safetensors")
    np.savez("w.npz", **{key: array.astype(np.float64) for key, array in weights.items()})
    for source in "w.safetensors", folder / "w.npz", weights | extra:
        assert_same(gc.load(net, weights=source).state_dict(), weights)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights_widen(folder, dtype):
    weights = {key: array.astype(dtype) for key, array in gc.load(net).state_dict().items()}
    save_file(weights, "w.safetensors")
    assert_same(
        gc.load(net, weights="w.safetensors").state_dict(), {k: w.astype(np.float32) for k, w in weights.items()}
    )


def test_a_model_keeps_its_weights_when_their_source_changes(folder):
    weights = gc.load(net).state_dict()
    save_file(weights, "w.safetensors")
    models, expected = (
        [gc.load(net, weights=source) for source in (weights, "w.safetensors")],
        gc.load(net).state_dict(),
    )
    weights["conv.bias"] += 1
    (folder / "w.safetensors").unlink()
    for model in models:
        assert_same(model.state_dict(), expected)


def test_all_misfit_keys_are_listed_together():
    weights = gc.load(net).state_dict()
    weights |= {"conv.wieght": weights.pop("conv.weight"), "bn.bias": np.zeros(3)}
    with pytest.raises(gc.GraphcError) as caught:
        gc.load(net, weights=weights)
    for part in "missing (1): conv.weight", "unexpected (1): conv.wieght", "bn.bias (f64[3] given, f32[8] needed)":
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"), [("w.safetensors", "damaged"), ("w.npz", "damaged"), ("w.pt", "pickle"), (None, "cannot read")]
)
def test_unreadable_weights(folder, name, message):
    if name:
        (folder / name).write_bytes(b"not weights at all")
    with pytest.raises(gc.GraphcError, match=message):
        gc.load(net, weights=name or "absent.safetensors")


def test_options_dims_and_budgets_are_checked():
    assert gc.load(net, options={"width": 5}).outputs["y"] == gc.f32["N", 5, 2, 2]
    for arguments, message in [
        ({"options": {"widht": 5}}, "did you mean 'width'"),
        ({"dims": {"B": 2}}, "unknown dimension 'B'"),
    ]:
        with pytest.raises(gc.GraphcError, match=message):
            gc.load(net, **arguments)
    program = gc.compile(gc.load(net), device="cpu", memory_budget="64KiB")
    report = program.report
    assert report.total_bytes == report.arena_bytes + report.state_bytes + report.scratch_bytes <= 65536
    with pytest.raises(gc.GraphcError, match=r"at N=1000 needs .* over the budget of 64.00 KiB"):
        program.run({"x": normal(1000, 3, 4, 4)})


def test_a_tuned_file_runs_again_with_its_state(folder, device):
    program = gc.compile(gc.load(net, dims={"N": 2}), device=device)
    expected = program.run({"x": X})
    program.save("tuned.onnx")
    opened = gc.open("tuned.onnx")
    assert (opened.device, opened.report) == (device, program.report)
    assert_same(opened.run({"x": X}), expected)
    assert opened.state_dict()["calls"] == 2
    assert_close(run_stock("tuned.onnx", {"x": X})["y"], expected["y"])
    with pytest.raises(gc.GraphcError, match="runs at one size"):
        opened.run({"x": X[:1]})


def test_state_in_a_portable_file(folder):
    gc.export(gc.load(net), "net.onnx")
    assert run_stock("net.onnx", {"x": X})["calls.next"] == 1
    assert run_stock("net.onnx", {"x": X, "calls": np.float32([4])})["calls.next"] == 5
    program = gc.open("net.onnx")
    assert [list(program.run({"x": X})) for _ in range(2)] == [["y"], ["y"]]
    assert program.state_dict()["calls"] == 2


def edit_plan(model, change):
    entry = next(entry for entry in model.metadata_props if entry.key == tuned.PLAN_PROPERTY)
    document = json.loads(entry.value)
    change(document)
    entry.value = json.dumps(document)


def overlap_everything(document):
    document["plan"]["buffers"] = [[size, 0, key] for size, _, key in document["plan"]["buffers"]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: edit_plan(model, overlap_everything), "checksum"),
        (lambda model: edit_plan(model, lambda document: document.update(format=3)), "format version 3"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Sub"), "checksum"),
        (
            lambda model: setattr(model.graph.initializer[-1], "raw_data", model.graph.initializer[-1].raw_data[::-1]),
            "checksum",
        ),
        (lambda model: model.metadata_props.pop(), "checksum"),
    ],
)
def test_an_edited_tuned_file_is_refused(folder, program, edit, message):
    program.save("tuned.onnx")
    model = onnx.load("tuned.onnx")
    edit(model)
    onnx.save(model, "tuned.onnx")
    with pytest.raises(gc.GraphcError, match=f"tuned.onnx.*{message}"):
        gc.open("tuned.onnx")


def test_a_wrong_plan_is_refused_even_with_a_matching_checksum(folder, program):
    program.save("tuned.onnx")
    model = onnx.load("tuned.onnx")
    edit_plan(model, overlap_everything)
    tensors = {tensor.name: onnx_files.tensor_data(tensor, "tuned.onnx") for tensor in model.graph.initializer}
    model.metadata_props[-1].value = tuned.digest(model, tensors)
    onnx.save(model, "tuned.onnx")
    with pytest.raises(gc.GraphcError, match="invalid plan"):
        gc.open("tuned.onnx")


def test_a_truncated_file_is_refused(folder, program):
    program.save("tuned.onnx")
    data = (folder / "tuned.onnx").read_bytes()
    for length in 0, 3, len(data) // 2, len(data) - 1:
        (folder / "tuned.onnx").write_bytes(data[:length])
        with pytest.raises(gc.GraphcError, match=r"tuned\.onnx is damaged"):
            gc.open("tuned.onnx")


def test_the_command_in_a_tuned_file_makes_that_file(folder, capsys):
    text = "model m[N, k = 2](x: f32[N, 4]) -> y { return x |> linear(k) |> batch_norm() }"
    model = load_text(folder, text, dims={"N": 3, "k": 5}, seed=1)
    gc.compile(model, "cpu", inplace=False, memory_budget="1MiB", disable=["fold-bn"]).save("first.onnx")
    _, *words = shlex.split(load_if_tuned("first.onnx").rebuild)
    assert cli(capsys, *words, "-o", "second.onnx").status == 0
    first, second = (load_if_tuned(name).plan for name in ("first.onnx", "second.onnx"))
    assert first.format() == second.format()
    assert_same(gc.open("second.onnx").state_dict(), gc.open("first.onnx").state_dict())
    trained = gc.compile(model, "cpu", train=gc.Train())
    for other in (
        trained,
        *(
            gc.compile(m, "cpu")
            for m in (trained.model(), load_text(folder, text, weights=gc.load("net.dsl").state_dict()))
        ),
    ):
        other.save("other.onnx")
        assert load_if_tuned("other.onnx").rebuild.startswith("gc.compile(")


def test_a_failed_write_leaves_the_old_file_whole(folder, monkeypatch):
    (folder / "net.onnx").write_text("precious")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(gc.GraphcError, match=r"cannot write net\.onnx: No space"):
        gc.export(gc.load(net), "net.onnx")
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("net.onnx", "precious")]


def test_weights_too_large_for_one_file_go_beside_it(folder, program, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_LIMIT", 100)
    gc.export(gc.load(net), "net.onnx")
    program.save("tuned.onnx")
    expected = program.run({"x": X})
    assert len(list(folder.glob("*.data"))) == 2
    assert_close(run_stock("net.onnx", {"x": X})["y"], expected["y"])
    for name in "net.onnx", "tuned.onnx":
        assert_close(gc.open(name, "cpu").run({"x": X}), expected)
