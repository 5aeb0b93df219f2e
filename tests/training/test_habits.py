"""What people who come from PyTorch write, and what they forget."""

import json
import re
import shutil

import numpy as np
import pytest

import graphc as gc
from graphc import nn
from graphc.cli import parallel_flags
from tests.helpers import assert_close, cli, f32, load_text, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")

NET = "model m[N](x: f32[N, 4]) -> y { return linear(x, 3) }"
TRAIN = ["train", "net.dsl", "-i", "x=d.npz", "-i", "label=d.npz"]


@pytest.fixture
def data(folder):
    load_text(folder, NET)
    np.savez("d.npz", x=normal(32, 4), label=np.arange(32) % 3)


def loss_and_gradient(function, x, device):
    model = gc.load(lambda b: {"loss": function(b.input("x", gc.f32[x.shape])).sum()})
    outputs = gc.compile(model, device, train=gc.Train("loss", None, gradients="x")).run({"x": x})
    return outputs["loss"], outputs["x.grad"]


def test_a_binary_cross_entropy_written_out(device):
    x, t = f32(-18, -18, 30, 0.5, -100), f32(0, 1, 0, 1, 0)
    loss, gradient = loss_and_gradient(
        lambda x: -(nn.log(nn.sigmoid(x)) * t + nn.log(1 - nn.sigmoid(x)) * (1 - t)), x, device
    )
    assert loss == pytest.approx((np.logaddexp(0, x) - x * t).sum())
    assert_close(gradient, 1 / (1 + np.exp(-x.astype(float))) - t)


@pytest.mark.parametrize("clamp", [nn.relu, lambda x: nn.clip(x, min=0), lambda x: nn.maximum(x, 0)])
@pytest.mark.parametrize("root", [nn.sqrt, lambda x: x**0.5, lambda x: nn.sqrt((x * 1.0).reshape(2, 1).sum(1))])
def test_a_clamp_before_a_root(clamp, root, device):
    assert_close(loss_and_gradient(lambda x: root(clamp(x)), f32(-1, 4), device)[1], f32(0, 0.25))


def test_labels_follow_a_size_that_the_model_computes_with(folder):
    model = load_text(folder, "model m[N, T](x: f32[N, 3, T]) -> y { return conv1d(x, 3, 3) }", dims={"N": 2, "T": 8})
    step, x, label = gc.compile(model, "cpu", train=gc.Train(gc.MSE())), normal(2, 3, 5), normal(2, 3, 3)
    for call in step.evaluate, step.run:
        outputs = call({"x": x, "label": label})
        assert outputs["loss"] == pytest.approx(np.mean((outputs["y"] - label) ** 2), rel=1e-5)
    with pytest.raises(gc.GraphcError, match=r"takes f32\[2, 3, 3\]"):
        step.run({"x": x, "label": normal(2, 3, 6)})


def test_resuming_says_which_options_changed(data, capsys):
    flags = ["--optimizer", "adam", "--lr", "0.5", "--batch-size", "8", "--schedule", "cosine"]
    assert cli(capsys, *TRAIN, *flags).status == 0
    same = cli(capsys, *TRAIN, *flags, "--resume", "--epochs", "2")
    assert same.status == 0 and re.findall(r"epoch (\d)", same.out) == ["2"] and "other options" not in same.err
    others = ["--optimizer", "adamw", "--batch-size", "64", "--schedule", "constant", "--seed", "9"]
    result = cli(capsys, *TRAIN, *others, "--resume", "--epochs", "3")
    assert result.status == 0 and "with other options" in result.err
    for part in "size was 8, and is now 64", "lr was cosine with a peak of 0.5", "was Adam, and is now AdamW", "seed 0":
        assert part in result.err


def test_resuming_keeps_how_ranks_join_their_gradients(data, capsys, monkeypatch):
    assert cli(capsys, *TRAIN, "--sync-bn", "--grad-reduce", "sum").status == 0
    modes, mode_of = [], parallel_flags.mode_of
    monkeypatch.setattr(parallel_flags, "mode_of", lambda *flags: modes.append(mode_of(*flags)))
    assert cli(capsys, "train", "net.dsl", "--resume", "--epochs", "2").status == 0
    assert modes == [gc.DataParallel(sync_bn=True, grad_reduce="sum")]


@pytest.mark.parametrize("flags", [["--ignore-index", "0"], ["--class-axis", "1"], ["--label-smoothing", "0.1"]])
def test_a_flag_that_the_loss_would_ignore_is_refused(flags, data, capsys):
    result = cli(capsys, *TRAIN, "--loss", "mse", *flags)
    assert result.status == 2 and "only to cross-entropy" in result.err


def test_the_command_clips_all_groups_by_one_norm(data, capsys):
    flags = ["--group-lr", "*.bias=1", "--lr", "1", "--clip-norm", "0.01", "--checkpoint", "c.safetensors"]
    assert cli(capsys, *TRAIN, *flags).status == 0
    before, after = (gc.load("net.dsl", weights=weights).state_dict() for weights in (None, "c.safetensors"))
    assert np.sqrt(sum(((after[key] - x) ** 2).sum() for key, x in before.items())) == pytest.approx(0.01, rel=1e-3)


def test_the_command_says_why_it_stopped_early(data, capsys):
    flags = ["--lr", "0", "--epochs", "9", "--patience", "2", "--batch-size", "32", "--eval", "x=d.npz"]
    result = cli(capsys, *TRAIN, *flags, "--eval", "label=d.npz")
    assert re.findall(r"epoch (\d)/", result.out) == ["1", "2", "3"] and "2 epochs had no new best" in result.out


def test_going_back_to_the_kept_checkpoint_keeps_it(data, folder, capsys):
    for seed in 0, 1:
        cli(capsys, *TRAIN, "--checkpoint", "c.safetensors", "--seed", seed)
    good, bad = ((folder / name).read_bytes() for name in ("c.previous.safetensors", "c.safetensors"))
    assert cli(capsys, *TRAIN, "--checkpoint", "c.safetensors", "--weights", "c.previous.safetensors").status == 0
    assert [(folder / f"c.previous{number}.safetensors").read_bytes() for number in ("", 2)] == [good, bad]


@pytest.mark.parametrize(
    "words",
    [
        ["compile", "net.dsl", "-o", "other.dsl"],
        [*TRAIN, "--metrics", "other.safetensors"],
        [*TRAIN, "--metrics", "a", "--checkpoint", "a"],
    ],
)
def test_an_output_replaces_no_file_of_another_kind(data, folder, capsys, words):
    others = [shutil.copy("net.dsl", folder / name) for name in ("other.dsl", "other.safetensors")]
    assert "would overwrite" in cli(capsys, *words).err
    assert [path.read_text() for path in others] == [NET, NET]


@pytest.mark.peers
def test_pytorchs_own_objects(folder):
    import torch

    model = load_text(folder, NET)
    assert gc.compile(model, torch.device("cpu")).device == "cpu"
    with pytest.raises(gc.GraphcError, match=r"gc\.from_torch"):
        gc.load(torch.nn.Linear(4, 3))
    with pytest.raises(gc.GraphcError, match="a mapping under 'state_dict'"):
        gc.load("net.dsl", weights={"state_dict": model.state_dict(), "epoch": 3})


def test_resuming_without_the_checkpoint_s_name_says_which_file_is_missing(capsys, data):
    cli(capsys, *TRAIN, "--checkpoint", "mine.safetensors")
    assert "no checkpoint net.checkpoint.safetensors" in cli(capsys, "train", "net.dsl", "--resume").err


@pytest.mark.parametrize("name", ["mse", "l1"])
def test_an_output_with_the_name_of_a_built_in_loss_is_the_loss(capsys, folder, name):
    load_text(folder, f"model m[N](x: f32[N, 4]) -> {name} {{ param w: f32[4] = 2\n return mean(x * w) }}")
    np.savez("d.npz", x=np.full((4, 4), 3, "f"))
    cli(capsys, "train", "net.dsl", "-i", "x=d.npz", "--loss", name, "--metrics", "m.jsonl")
    assert json.loads((folder / "m.jsonl").read_text())["loss"] == 6
