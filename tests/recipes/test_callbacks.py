"""Callbacks and figures of `gc.fit`, and the same from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, cli
from tests.recipes.small import SOURCE, batch, everything, net, step_for

pytestmark = pytest.mark.usefixtures("quick_compiler", "folder")
DATA = batch(0, 24)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_early_stopping_and_the_best_epoch_survive_a_resume():
    figures, states = iter([5, 3, 4, 3, 9, 1]), {}

    def run(**options):
        callbacks = [
            gc.EarlyStopping("eval_own", patience=3, mode="min"),
            gc.KeepBest("best.safetensors", "eval_own", mode="min"),
            gc.StepLog("steps.jsonl"),
        ]
        callbacks.append(lambda step, record: states.update({record["epoch"]: step.state_dict()}))
        measures = {"own": lambda feeds, _: next(figures) if len(feeds["x"]) == 2 else 0}
        return gc.fit(
            step_for(),
            DATA,
            evaluate=[batch(1, 2)],
            callbacks=callbacks,
            measures=measures,
            checkpoint="run.safetensors",
            **options,
        )

    run(epochs=3)
    assert [record["epoch"] for record in run(epochs=9, resume=True)] == [4, 5] and run(epochs=9, resume=True) == []
    assert_same(gc.load(net, weights="best.safetensors").state_dict(), states[2])
    assert [(line["step"], line["lr"]) for line in lines("steps.jsonl")] == [(n, 0.001) for n in range(1, 16)]


@pytest.mark.parametrize(("event", "steps"), [("on_step", 2), ("on_epoch", 3)])
def test_an_exception_in_a_callback_loses_nothing(event, steps):
    def fail(self, step, record):
        if record["step"] == steps:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        gc.fit(
            step_for(**everything()),
            DATA,
            3,
            checkpoint="run.safetensors",
            callbacks=[type("Failing", (gc.Callback,), {event: fail})()],
        )
    resumed, whole = step_for(**everything()), step_for(**everything())
    resumed.load_checkpoint("run.safetensors")
    assert resumed.steps == steps
    gc.fit(resumed, DATA, 3, checkpoint="run.safetensors", resume=True)
    gc.fit(whole, DATA, 3)
    assert_same(resumed.state_dict(ema=True), whole.state_dict(ema=True))


def test_figures_over_unequal_batches_are_those_of_one_batch():
    step, held_out = step_for(**everything()), batch(1, 19)
    measures = {"largest": lambda _, y: y["logits"].max(1), "ratio": lambda x, y: (y["logits"].sum(), len(x["x"]) * 3)}
    (record,) = gc.fit(step, DATA, evaluate=held_out, measures=measures, evaluate_ema=True)
    loss, logits = step.evaluate(held_out, ema=True).values()
    assert_close(
        np.array([record[f"eval_{name}"] for name in ("loss", *measures)]),
        np.array([loss, logits.max(1).mean(), logits.mean()]),
    )


def test_tensorboard_gets_steps_and_epochs():
    from tensorboardX.proto.event_pb2 import Event

    history, found = gc.fit(step_for(), DATA, 2, callbacks=[gc.TensorBoard("events")]), {}
    data = next(Path("events").iterdir()).read_bytes()
    while data:  # a length, its checksum, an event and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert (
        found["loss", 6] == pytest.approx(history[1]["loss"])
        and {("step/loss", n) for n in range(1, 7)} <= found.keys()
    )


def test_the_commands_need_no_repeated_flags(capsys):
    Path("net.dsl").write_text(SOURCE)
    np.savez("data.npz", x=(DATA["x"] * 30 + 128).astype("u1"), label=DATA["label"])
    flags = """-i x=data.npz -i label=data.npz --set width=4 --set p=0.1 --batch-size 4 --epochs 3 --optimizer adamw --schedule cosine
        --group-lr head=0.05 --accumulate 2 --ema 0.9 --label-smoothing 0.1 --class-weights 1,2,1 --patience 5 --scale x=1/255""".split()
    assert cli(capsys, "train", "net.dsl", *flags, "--checkpoint", "whole.safetensors").status == 0
    assert (
        cli(
            capsys, "train", "net.dsl", *flags, "--max-steps", "7", "--step-log", "steps.jsonl", "--metrics", "m.jsonl"
        ).status
        == 0
    )
    result = cli(capsys, "train", "net.dsl", "--resume")
    assert result.status == 0 and "other options" not in result.err, result.err
    whole, resumed = (
        gc.load("net.dsl", weights=f"{name}.safetensors", ema=True) for name in ("whole", "net.checkpoint")
    )
    assert_same(resumed.state_dict(), whole.state_dict())
    assert len(lines("steps.jsonl")) == 18 and lines("m.jsonl")[-1]["epoch"] == 3
    np.savez("other.npz", **DATA)
    notes = cli(
        capsys, *"train net.dsl --resume --accumulate 3 --set p=0.3 -i x=other.npz -i label=other.npz".split()
    ).err
    assert "accumulate was 2, and is now 3" in notes and "('p', 0.3)" in notes and "--input was" in notes
    result = cli(
        capsys, "run", "net.dsl", "--weights", "whole.safetensors", "--use-ema", "-i", "x=data.npz", "-o", "y.npz"
    )
    assert_close(
        np.load("y.npz")["logits"], gc.compile(whole, "cpu").run({"x": np.load("data.npz")["x"] / 255})["logits"]
    )
    assert cli(capsys, "compile", "net.dsl", "--weights", "whole.safetensors", "--use-ema").status == 0


@pytest.mark.parametrize("later", ["the same step", "a resumed one"])
def test_the_best_epoch_survives_later_calls_of_fit(later):
    figures, step = iter([0.5, 0.7, 0.6, 0.65, 0.8]), step_for()

    def run(step, epochs, **options):
        keep = gc.KeepBest("best.safetensors", "iou", mode="max")
        measures = {"iou": lambda *_: next(figures)}
        gc.fit(step, [batch(0)], epochs, measures=measures, callbacks=[keep], checkpoint="run.safetensors", **options)
        (kept := step_for()).load_checkpoint("best.safetensors")
        return kept.steps

    assert (run(step, 2), run(step, 1)) == (2, 2)
    step = step if later == "the same step" else step_for()
    assert [run(step, 1) if step.steps else run(step, 4, resume=True) for _ in range(2)] == [2, 5]
    figures, best = iter([0.1]), Path("best.safetensors").read_bytes()
    assert run(step_for(), 1) == 1 and Path("best.previous.safetensors").read_bytes() == best


@pytest.mark.parametrize("name", ["eval_iou", "f1", "loss_of_accuracy"])
def test_a_figure_whose_direction_is_not_known_needs_a_mode(name):
    for callback in gc.EarlyStopping, lambda name: gc.KeepBest("best.safetensors", name):
        with pytest.raises(gc.GraphcError, match="pass mode='max' or mode='min'"):
            callback(name)
