"""A built step trains as Python's does, and each reads the other's checkpoints."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.driver.stored import checkpoints
from tests.helpers import assert_same, load_text, normal
from tools.fuzz.loaded_library import Loaded

pytestmark = pytest.mark.usefixtures("quick_compiler")
NET = """model net[N](x: f32[N, 6]) -> y {
  return x |> linear(8) as größe |> batch_norm() |> relu() |> dropout(0.2) |> linear(3) as head
}"""
POSITION = {"steps": 1, 'a "}\\': [{"sha256": "é"}, None]}


def batch(seed, rows=4):
    return {"x": normal(rows, 6, seed=seed), "label": np.arange(rows) % 3}


def both_step(step, net, feeds, *sizes):
    expected = step.run(feeds)
    assert_same(net.results(expected, *sizes, feeds["x"], feeds["label"]), expected)


def test_checkpoints_go_both_ways(folder):
    model, train = (
        load_text(folder, NET, dims={"N": 4}),
        gc.Train(optimizer=gc.Adam(lambda n: 0.1), freeze="größe.bias"),
    )
    gc.build(model, "out", train=train)
    step, net, ours, theirs = gc.compile(model, "cpu", train=train), Loaded("out"), Path("c"), Path("python")
    net.refuses("BAD_ARGUMENT", "call net_set_lr", "run", *batch(0).values(), None, None)
    for seed, rate in enumerate([0.1, 0.03]):
        assert not net.set_lr(ctypes.c_float(rate))
        net.refuses("BAD_DATA", "'label' holds 3", "run", batch(0)["x"], np.arange(4), None, None)
        both_step(step, net, batch(seed) | {"lr": rate})
    assert not net.save(ours) and net.steps() == 2
    step.save_checkpoint(theirs)
    assert ours.read_bytes() == theirs.read_bytes()
    step.run(batch(5))
    step.save_checkpoint(theirs, POSITION)
    assert not net.restore(theirs) and net.steps() == 3
    both_step(step, net, batch(6) | {"lr": rate})

    whole = theirs.read_bytes()
    damaged = [whole[:-1], whole + b" ", whole[:200], whole[:-1] + b"\1", whole.replace(b'steps\\": 3', b'steps\\": 4')]
    cases = [(x, "is damaged") for x in damaged] + [(b"", "not a checkpoint"), (b"\xff" * 99, "not a checkpoint")]
    for contents, cause in [*cases, (whole.replace(b'format\\": 1', b'format\\": 2'), "a format")]:
        Path("bad").write_bytes(contents)
        net.refuses("BAD_FILE", f"^bad .*{cause}", "restore", Path("bad"))
    for at in range(whole.index(b"progress_sha256"), len(whole), 7):
        Path("bad").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        net.refuses("BAD_FILE", "^bad ", "restore", Path("bad"))
    for other, source, cause in (
        (gc.Train(), model, "does not fit"),
        (train, load_text(folder, NET, seed=1), "another 'größe.bias'"),
    ):
        gc.compile(source, "cpu", train=other).save_checkpoint("other")
        net.refuses("BAD_FILE", cause, "restore", Path("other"))
    net.refuses("BAD_FILE", "cannot read none: No such", "restore", Path("none"))
    net.refuses("BAD_FILE", "cannot write none/c: No such", "save", Path("none/c"))
    net.refuses("BAD_FILE", "another format", "save", Path("out/net.weights"))
    both_step(step, net, batch(7) | {"lr": rate})

    assert not net.run(batch(0)["x"] * np.nan, batch(0)["label"], None, None)
    net.refuses("BAD_STATE", "is not finite after step 6, so c was not written", "save", ours)
    assert step.load_checkpoint(ours) is None and not net.restore(ours) and step.steps == 2
    both_step(step, net, batch(8) | {"lr": rate})
    assert not list(folder.glob("*.tmp"))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("train", "precision"),
    [
        (gc.Train(optimizer={"head": gc.SGD(0.1, 0.9), "*": gc.AdamW(0.01)}, accumulate=2, ema=0.9, outputs=[]), "f32"),
        (gc.Train(optimizer=gc.SGD(0.1, clip_norm=1), lora=gc.LoRA("head", rank=2)), "f16"),
    ],
    ids=["groups", "adapters"],
)
def test_other_trainings_with_an_open_batch(train, precision, folder):
    model = load_text(folder, NET, dims={"N": 9})
    gc.build(model, "out", train=train, precision=precision, bounds={"N": 6})
    step, net = gc.compile(model, "cpu", train=train, precision=precision), Loaded("out")
    for seed, rows in enumerate([6, 2, 5]):
        both_step(step, net, batch(seed, rows), rows)
    assert not net.save(Path("c"))
    step.save_checkpoint("python")
    assert Path("c").read_bytes() == Path("python").read_bytes()
    if precision == "f16":  # a checkpoint with no loss scale leaves that at its start
        gc.compile(model, "cpu", train=train).save_checkpoint("f32")
        assert not net.restore(Path("f32")) and step.load_checkpoint("f32") is None
        assert "graphc.loss_scale" in set(checkpoints.stored_keys("c")) - set(checkpoints.stored_keys("f32"))
    else:
        assert not net.set_ends_group(1)
    for seed in 3, 4, 5:
        both_step(step, net, batch(seed) | ({} if precision == "f16" else {"graphc.ends_group": True}), 4)
