"""`gc.fit` and `graphc train`."""

import gzip
import json
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphc as gc
from graphc.backend.array_files import read_array
from tests.helpers import EXAMPLES, FASHION, assert_same, cli, op_types, run_stock, start_cli

pytestmark = pytest.mark.usefixtures("quick_compiler")

NET = """model net[N](image: f32[N, 1, 6, 6]) -> logits {
  return image |> conv2d(4, 3) |> batch_norm() |> relu() |> flatten() |> dropout(0.2) |> linear(3)
}"""
TRAIN = "train net.dsl -i image=images.gz -i label=labels --batch-size 16 --optimizer adam --lr 0.01"
TRAIN += " --device cpu --threads 1 --scale image=1/255"


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


@pytest.fixture(autouse=True)
def data(folder):
    """100 pictures, each with one bright row that tells its class."""
    rng = np.random.default_rng(0)
    label, image = rng.integers(0, 3, 100), rng.integers(0, 100, (100, 6, 6)).astype(np.uint8)
    image[np.arange(100), 2 * label] += 150
    (folder / "net.dsl").write_text(NET)
    (folder / "images.gz").write_bytes(gzip.compress(idx(image)))
    (folder / "labels").write_bytes(idx(label))
    return {"image": image / np.float32(255), "label": label}


def new_step(optimizer=None):
    return gc.compile(gc.load("net.dsl"), "cpu", 1, train=gc.Train(optimizer=optimizer or gc.Adam(0.01)))


def finish(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out


def test_train_compile_deploy(capsys, folder, data):
    np.savez("data.npz", image=read_array("images.gz"), label=data["label"])
    result = cli(
        capsys, *f"{TRAIN} --epochs 4 --eval image=data.npz --eval label=data.npz:label --metrics m.jsonl".split()
    )
    assert result.status == 0 and "samples/s" in result.out
    records = [json.loads(line) for line in (folder / "m.jsonl").read_text().splitlines()]
    assert [(record["epoch"], record["step"]) for record in records] == [(1, 7), (2, 14), (3, 21), (4, 28)]
    assert records[-1]["loss"] < records[0]["loss"] and records[-1]["eval_accuracy"] > 0.9
    assert cli(capsys, "compile", "net.dsl", "--weights", "net.checkpoint.safetensors").err == ""
    assert cli(capsys, *"run net.onnx -i image=images.gz --scale image=1/255 -o out.npz".split()).status == 0
    assert (np.load("out.npz")["logits"].argmax(1) == data["label"]).mean() == records[-1]["eval_accuracy"]


def test_each_row_is_seen_once_an_epoch_in_a_new_order(data, monkeypatch):
    step, seen = new_step(), []
    monkeypatch.setattr(step, "run", lambda feeds, run=step.run: seen.append(feeds["image"][:, 0, 0, 0]) or run(feeds))
    image = np.arange(100, dtype=np.float32)[:, None, None] + np.zeros((6, 6), np.float32)
    gc.fit(step, data | {"image": image}, 2, 16, scale={"image": 2}, progress=False)
    assert [len(rows) for rows in seen] == ([16] * 6 + [4]) * 2
    first, second = np.concatenate(seen).reshape(2, 100)
    assert sorted(first) == sorted(second) == list(range(0, 200, 2)) and list(first) != list(second) != sorted(first)


def test_any_iterable_of_batches_trains_and_resumes(data):
    batches = [(data["image"][i : i + 16], data["label"][i : i + 16]) for i in range(0, 100, 16)]
    arrays, listed, resumed = new_step(), new_step(), new_step()
    gc.fit(arrays, data, 2, 16, shuffle=False, progress=False)
    gc.fit(listed, batches, 2, progress=False)
    gc.fit(new_step(), batches, 2, max_steps=10, checkpoint="ck", progress=False)
    gc.fit(resumed, batches, 2, checkpoint="ck", resume=True, progress=False)
    assert_same(listed.state_dict(), arrays.state_dict())
    assert_same(resumed.state_dict(), arrays.state_dict())
    with pytest.raises(gc.GraphcError, match="an iterator gives one epoch"):
        gc.fit(new_step(), iter(batches), 2)


def test_resuming_in_a_new_process_equals_not_stopping(capsys):
    words = f"{TRAIN} --epochs 3 --schedule one-cycle --checkpoint".split()
    cli(capsys, *words, "straight")
    cli(capsys, *words, "stopped", "--max-steps", 10)
    assert load_file("stopped")["graphc.random"] != load_file("straight")["graphc.random"]
    finish(start_cli(*words, "stopped", "--resume"))
    assert_same(load_file("stopped"), load_file("straight"))


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def test_ctrl_c_saves_and_the_run_goes_on_unchanged(capsys, folder):
    words = f"{TRAIN} --epochs 100000 --checkpoint".split()
    process = start_cli(*words, "stopped")
    wait_for(folder / "stopped", process)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "--resume" in err and "Traceback" not in err
    step = new_step()
    step.load_checkpoint("stopped")
    assert f"holds step {step.steps};" in err
    cli(capsys, *words, "stopped", "--resume", "--max-steps", step.steps + 5)
    cli(capsys, *words, "straight", "--max-steps", step.steps + 5)
    assert_same(load_file("stopped"), load_file("straight"))


def test_a_kill_while_saving_leaves_a_whole_checkpoint(folder):
    process = start_cli(*f"{TRAIN} --epochs 100000 --checkpoint ck --checkpoint-every 1".split())
    wait_for(folder / "ck", process)
    while not list(folder.glob(".ck.*.tmp")):
        assert process.poll() is None
    process.kill()
    process.communicate()
    assert new_step().load_checkpoint("ck")["size"] == 100


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_state(capsys, folder, data):
    image = data["image"] * 255
    image[50] = np.nan
    np.save("nan.npy", image)
    result = cli(
        capsys, *f"{TRAIN} --no-shuffle --checkpoint ck --checkpoint-every 2".replace("images.gz", "nan.npy").split()
    )
    assert result.status == 1 and "not finite at step 4; ck holds step 3, and ck.step2 step 2" in result.err
    for path, steps in ("ck", 3), ("ck.step2", 2):
        cli(capsys, *f"{TRAIN} --no-shuffle --checkpoint straight --max-steps {steps}".split())
        assert_same(load_file(path), load_file("straight"))


def test_a_new_run_keeps_the_checkpoint_it_replaces(capsys, folder):
    cli(capsys, *f"{TRAIN} --epochs 2 --checkpoint ck.safetensors".split())
    first = (folder / "ck.safetensors").read_bytes()
    cli(capsys, *f"{TRAIN} --checkpoint ck.safetensors --checkpoint-every 2".split())
    assert (folder / "ck.previous.safetensors").read_bytes() == first != (folder / "ck.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("labels", lambda data: data[:-1] + b"\x03", "holds 3 at [99], out of the range 0 to 2"),
        ("labels", lambda data: idx(np.zeros(99)), "'image' (images.gz) has 100, 'label' (labels) has 99"),
        ("labels", lambda data: data[:-1], "labels is truncated"),
        ("labels", lambda data: data[:6], "labels is truncated"),
        ("images.gz", lambda data: data[:-20], "images.gz is damaged"),
    ],
)
def test_bad_data_is_refused_before_any_step(capsys, folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    result = cli(capsys, *f"{TRAIN} --checkpoint ck --checkpoint-every 1".split())
    assert result.status == 1 and message in result.err and not (folder / "ck").exists()


def test_too_few_rates_are_refused_before_any_step(data):
    step = new_step(gc.SGD([0.1] * 13))
    with pytest.raises(gc.GraphcError, match="ran out: it has 13"):
        gc.fit(step, data, 2, 16)
    assert step.steps == 0


@pytest.mark.peers
@pytest.mark.optimized
def test_a_short_run_on_fashion_mnist(capsys, folder):
    files = [
        FASHION / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
    ]
    flags = zip(["-i", "-i", "--eval", "--eval"], ["image", "label"] * 2, files, strict=True)
    words = [word for flag, name, file in flags for word in (flag, f"{name}={file}")]
    options = "--optimizer adamw --lr 0.002 --max-steps 600 --metrics m.jsonl --checkpoint w.safetensors"
    options += " --scale image=1/255"
    assert cli(capsys, "train", EXAMPLES / "fashion.dsl", *words, *options.split()).status == 0
    accuracy = json.loads((folder / "m.jsonl").read_text())["eval_accuracy"]
    assert accuracy > 0.83
    cli(capsys, "compile", EXAMPLES / "fashion.dsl", "--weights", "w.safetensors")
    assert "BatchNormalization" not in op_types("fashion.onnx")
    images = (read_array(files[2])[:, None] / 255).astype(np.float32)
    logits = np.concatenate([run_stock("fashion.onnx", {"image": part})["logits"] for part in np.split(images, 10)])
    assert (logits.argmax(1) == read_array(files[3])).mean() == pytest.approx(accuracy, abs=2e-4)


def test_bad_evaluation_data_is_refused_before_any_step(data):
    step = new_step()
    with pytest.raises(gc.GraphcError, match="has shape"):
        gc.fit(step, data, 1, 16, evaluate=data | {"image": data["image"][:, :5]})
    assert step.steps == 0


def test_an_evaluation_loss_is_reported_only_if_there_is_one(data):
    def autoencoder(b):
        return {"y": gc.nn.linear(b.input("x", gc.f32["N", 4]), 4)}

    step = gc.compile(gc.load(autoencoder), train=gc.Train(lambda x, y: gc.nn.mse(y, x), gc.SGD(0)))
    rows = {"x": np.eye(4, dtype=np.float32)}
    (record,) = gc.fit(step, rows, evaluate=rows)
    assert record["eval_loss"] == pytest.approx(record["loss"]) and record["loss"] > 0
    (record,) = gc.fit(new_step(), data, evaluate={"image": data["image"]})
    assert "eval_loss" not in record and record["step"] == 2  # batches of 64


@pytest.mark.parametrize("name", ["image", "label"])
def test_integers_for_floats_are_never_scaled_by_a_guess(name):
    model = gc.load(lambda b: b.input("image", gc.f32["N", 2]) * b.param("gain", gc.f32[2], 1.0))
    step, pixels = gc.compile(model, "cpu", train=gc.Train(gc.MSE(), gc.SGD(0))), np.uint8([[0, 255], [51, 102]])
    data, other = {"image": pixels, "label": pixels}, "label" if name == "image" else "image"
    with pytest.raises(gc.GraphcError, match=f"'{name}' holds uint8(.|\n)*--scale {name}=1/255"):
        gc.fit(step, data, scale={other: 1 / 255})
    assert gc.fit(step, {"image": pixels / 255, "label": pixels // 255})[0]["loss"] == pytest.approx(0.05)
    assert gc.fit(step, data, scale=dict.fromkeys(data, 1 / 255))[0]["loss"] == gc.fit(step, data)[0]["loss"] == 0


def test_one_scale_never_multiplies_both_integers_and_floats():
    model = gc.load(lambda b: b.input("image", gc.f32["N", 2]) * b.param("gain", gc.f32[2], 1.0))
    step, pixels = gc.compile(model, "cpu", train=gc.Train(gc.MSE(), gc.SGD(0))), np.uint8([[0, 255], [51, 102]])
    integers, floats = ({"image": image, "label": pixels / 255} for image in (pixels, pixels / 255))
    for data, held_out in (integers, floats), (floats, integers):
        with pytest.raises(gc.GraphcError, match="the scale of 'image' would multiply both"):
            gc.fit(step, data, evaluate=held_out, scale={"image": 1 / 255})
    assert step.steps == 0
    assert gc.fit(step, integers, scale={"image": 1 / 255})[0]["loss"] == pytest.approx(0)
    assert gc.fit(step, integers, evaluate=floats)[0]["eval_loss"] == pytest.approx(0)  # recorded for uint8 alone


@pytest.mark.parametrize(
    ("trained_on", "run_on", "factor"), [("u1", "u1", 0.25), ("u1", "f4", 1), ("f4", "f8", 0.25), ("u1", "u2", None), ("f4", "u1", None)]
)  # fmt: skip
def test_a_recorded_scale_is_applied_to_data_of_the_same_kind(capsys, folder, trained_on, run_on, factor):
    (folder / "net.dsl").write_text("model net[N](x: f32[N, 2]) -> y { param w: f32[2] = 1\n return x * w }")
    x = np.array([[4, 8]])
    np.savez("train.npz", x=x.astype(trained_on), label=[0])
    np.save("run.npy", x.astype(run_on))
    cli(capsys, *"train net.dsl -i x=train.npz -i label=train.npz --scale x=0.25 --lr 0 --checkpoint ck".split())
    result = cli(capsys, *"run net.dsl --weights ck -i x=run.npy -o y.npy".split())
    assert np.array_equal(np.load("y.npy"), x * factor) if factor else "say how to scale it" in result.err


def test_a_checkpoint_with_no_known_suffix_serves_as_weights_and_metrics_never_replace_it(capsys):
    cli(capsys, *f"{TRAIN} --checkpoint w.ckpt".split())
    assert "would overwrite an input" in cli(capsys, *f"{TRAIN} --weights w.ckpt --metrics w.ckpt".split()).err
    assert "would overwrite a checkpoint" in cli(capsys, *f"{TRAIN} --metrics w.ckpt".split()).err
    assert cli(capsys, "compile", "net.dsl", "--weights", "w.ckpt").status == 0
