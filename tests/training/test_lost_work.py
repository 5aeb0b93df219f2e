"""Whatever happens to a run or its files, finished steps are kept, and a half-updated state is never used."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphc as gc
from graphc.backend import array_files as arrays
from graphc.runtime.machine import Machine
from graphc.support import files
from tests.helpers import assert_same, cli, environment, normal, start_cli

pytestmark = pytest.mark.usefixtures("quick_compiler")

TRAIN = "train net.dsl -i x=x.npy -i label=label.npy --batch-size 4 --device cpu --threads 1 --checkpoint ck".split()
X, LABEL = normal(12, 5), np.arange(12) % 3
DATA = {"x": X, "label": LABEL}


@pytest.fixture(autouse=True)
def model_and_data(folder):
    (folder / "net.dsl").write_text("model net[N](x: f32[N, 5]) -> y { return x |> dropout(0.1) |> linear(3) }")
    np.save("x.npy", X)
    np.save("label.npy", LABEL)


def new_step():
    return gc.compile(gc.load("net.dsl"), "cpu", 1, train=gc.Train(optimizer=gc.SGD(0.1, momentum=0.9)))


def fit(step, data=DATA, epochs=1, **options):
    return gc.fit(step, data, epochs, 4, progress=False, **options)


def after_steps(step, count, action):
    """Do something once, when the step has run this often."""
    run = step.run

    def run_and_act(feeds):
        results = run(feeds)
        if step.steps == count:
            action()
        return results

    step.run = run_and_act
    return step


def saved_steps(path="ck"):
    step = new_step()
    step.load_checkpoint(path)
    return step.steps


@pytest.mark.parametrize("between", ["nothing", "evaluate", "checkpoint"])
def test_three_calls_of_fit_are_three_epochs(between):
    straight, step, epochs = new_step(), new_step(), []
    fit(straight, epochs=3)
    for _ in range(3):
        epochs += [record["epoch"] for record in fit(step, checkpoint="ck", metrics="m.jsonl")]
        if between == "evaluate":
            step.evaluate(DATA)
        elif between == "checkpoint":
            step = new_step()
            step.load_checkpoint("ck")
    assert epochs == [1, 2, 3]
    with open("m.jsonl") as lines:
        assert [json.loads(line)["epoch"] for line in lines] == [1, 2, 3]
    assert_same(step.state_dict(), straight.state_dict())


def test_a_call_that_stopped_inside_an_epoch_is_followed_by_a_whole_one():
    step = new_step()
    fit(step, max_steps=2)
    assert [(record["epoch"], record["step"]) for record in fit(step)] == [(2, 5)]


def test_a_later_call_does_not_keep_its_own_checkpoint_as_another_runs(folder):
    step = new_step()
    for _ in range(2):
        fit(step, checkpoint="ck")
    assert not (folder / "ck.previous").exists()


OVERWRITES = {
    "other values": lambda: np.save("x.npy", X + 1),
    "fewer rows": lambda: np.save("x.npy", X[:1]),
    "emptied": lambda: os.truncate("x.npy", 0),
}


@pytest.mark.parametrize("how", OVERWRITES)
def test_a_small_data_file_may_be_overwritten_during_a_run(how):
    step, expected = after_steps(new_step(), 1, OVERWRITES[how]), new_step()
    fit(step, DATA | {"x": "x.npy"})
    fit(expected)
    assert_same(step.state_dict(), expected.state_dict())


@pytest.mark.parametrize("given", ["path", "fortran", "memmap"])
@pytest.mark.parametrize("how", OVERWRITES)
def test_overwriting_a_large_data_file_stops_the_run_and_saves_it(how, given, monkeypatch):
    monkeypatch.setattr(arrays, "LARGEST_READ", 0, raising=False)
    np.save("x.npy", np.asfortranarray(X) if given == "fortran" else X)
    os.utime("x.npy", (1, 1))  # a real one is older than a tick of the file system's clock
    x = np.load("x.npy", mmap_mode="r") if given == "memmap" else "x.npy"
    with pytest.raises(gc.GraphcError, match=r"x\.npy was overwritten while .*; ck holds step 2$"):
        fit(after_steps(new_step(), 2, OVERWRITES[how]), DATA | {"x": x}, checkpoint="ck")
    assert saved_steps() == 2


@pytest.mark.parametrize("order", "CF")
def test_a_large_data_file_may_be_replaced_or_removed(order, monkeypatch):
    def replace():
        np.save("new.npy", X + 1)
        os.replace("new.npy", "x.npy")
        os.remove("label.npy")

    monkeypatch.setattr(arrays, "LARGEST_READ", 0, raising=False)
    np.save("x.npy", np.array(X, ">f8", order=order))
    step, expected = after_steps(new_step(), 1, replace), new_step()
    fit(step, {"x": "x.npy", "label": "label.npy"}, 2)
    fit(expected, epochs=2)
    assert_same(step.state_dict(), expected.state_dict())


def run_with_stdout(words, kind):
    if kind == "full":
        stdout = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, stdout = os.pipe()
        os.close(reader)
    try:
        command = [sys.executable, "-m", "graphc", *words]
        return subprocess.run(command, env=environment(), stdout=stdout, stderr=subprocess.PIPE, text=True)
    finally:
        os.close(stdout)


@pytest.mark.parametrize("kind", ["full", "closed"])
def test_a_broken_stdout_costs_no_work(kind):
    result = run_with_stdout([*TRAIN, "--momentum", "0.9", "--epochs", "5"], kind)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: cannot write to stdout") and line.endswith("holds step 3")
    assert saved_steps() == 3
    result = run_with_stdout("run net.dsl --weights ck -i x=x.npy -o out.npz".split(), kind)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and np.load("out.npz")["y"].shape == (12, 3)


def test_an_epoch_is_saved_before_it_is_evaluated():
    def held_out():
        raise OSError("the share is gone")
        yield

    with pytest.raises(OSError, match="share is gone"):
        fit(new_step(), evaluate=held_out(), checkpoint="ck")
    assert saved_steps() == 3


def test_a_loader_that_fails_costs_no_step():
    def loader():
        yield from [(X, LABEL)] * 2
        raise KeyError("a sample")

    with pytest.raises(KeyError):
        fit(new_step(), loader(), checkpoint="ck")
    assert saved_steps() == 2


@pytest.mark.parametrize("path", ["/proc/self/out", "long" * 70 + "/out"], ids=["read-only", "name too long"])
@pytest.mark.parametrize("option", ["checkpoint", "metrics"])
def test_a_folder_that_cannot_be_written_is_found_before_the_first_step(option, path, capsys):
    step = new_step()  # not even root can write at those paths
    with pytest.raises(gc.GraphcError, match=f"cannot write {path}"):
        fit(step, **{option: path})
    assert step.steps == 0
    result = cli(capsys, *TRAIN, f"--{option}", path)
    assert result.status == 1 and f"cannot write {path}" in result.err and "epoch" not in result.out


@pytest.mark.parametrize(
    "second",
    [
        lambda: fit(new_step(), checkpoint="ck"),
        lambda: fit(new_step(), checkpoint="link", resume=True),
        lambda: fit(new_step(), checkpoint="other", metrics="m.jsonl"),
        lambda: new_step().save_checkpoint("./ck"),
    ],
)
def test_a_second_run_is_kept_from_the_files_of_the_first(second):
    def intrude():
        with pytest.raises(gc.GraphcError, match="another run is writing"):
            second()

    os.symlink("ck", "link")
    fit(after_steps(new_step(), 4, intrude), epochs=2, checkpoint="ck", metrics="m.jsonl")
    assert saved_steps() == 6
    second()


def test_a_killed_run_leaves_nothing_in_the_way_of_the_next(capsys, folder):
    process = start_cli(*TRAIN, "--epochs", 10**6, "--checkpoint-every", 1)
    try:
        while not (folder / "ck").exists():
            assert process.poll() is None
            time.sleep(0.01)
        assert "another run is writing ck" in cli(capsys, *TRAIN).err
    finally:
        process.kill()
        process.communicate()
    others = [".ck.notes.tmp", ".ck2.0123abcd.tmp"]
    for name in ".ck.0123abcd.tmp", ".ck.previous.89abcdef.tmp", *others:
        (folder / name).touch()
    assert cli(capsys, *TRAIN).status == 0
    assert sorted(path.name for path in folder.glob(".*")) == others


def test_the_temporary_file_of_a_live_writer_is_no_leftover(folder):
    with files.replacing("out") as temporary:
        temporary.write_text("slow")
        files.write_text("out", "quick")
    assert (folder / "out").read_text() == "slow"


def test_a_loss_that_is_not_finite_names_only_a_checkpoint_of_this_run():
    bad = DATA | {"x": np.where(np.arange(12)[:, None] == 5, np.nan, X)}
    for _ in range(2):  # the second time, the file is there, from another run
        with pytest.raises(gc.GraphcError, match="not finite at step 1; this run saved no checkpoint"):
            fit(new_step(), [(bad["x"], LABEL)], checkpoint="ck")
        fit(new_step(), checkpoint="ck")
    with pytest.raises(gc.GraphcError, match="not finite at step 5; ck holds step 4"):
        fit(new_step(), [(X, LABEL), (bad["x"], LABEL)], 2, checkpoint="ck", resume=True)


def interrupt_inside_the_step(monkeypatch, times):
    run = Machine.run

    def interrupted(*arguments):
        monkeypatch.setattr(Machine, "run", run)
        results = run(*arguments)
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(Machine, "run", interrupted)


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch, times):
    step, expected = new_step(), new_step()
    interrupt_inside_the_step(monkeypatch, times)
    with pytest.raises(KeyboardInterrupt):
        step.run(DATA)
    expected.run(DATA)
    for each, path in (step, "a"), (expected, "b"):
        each.save_checkpoint(path)
    assert step.steps == 1
    assert_same(load_file("a"), load_file("b"))


@pytest.mark.parametrize("fault", ["kernel", "restoring"])
def test_a_step_that_is_cut_short_refuses_everything_until_it_is_restored(fault, monkeypatch, folder):
    step = new_step()
    step.save_checkpoint("ck")
    first = step.run(DATA)
    with monkeypatch.context() as patch, pytest.raises((gc.GraphcError, ZeroDivisionError)):
        if fault == "restoring":
            patch.setattr("graphc.runtime.device.Slot.fill", lambda slot, data: 1 / 0)
            step.load_checkpoint("ck")
        else:
            patch.setattr("onnxruntime.InferenceSession.run_with_iobinding", lambda *arguments: 1 / 0)
        step.run(DATA)
    calls = [lambda: step.run(DATA), lambda: step.evaluate(DATA), step.state_dict, step.model, lambda: fit(step)]
    for call in *calls, lambda: step.save("out.onnx"), lambda: step.save_checkpoint("out"):
        with pytest.raises(gc.GraphcError, match="half updated: restore them with load_checkpoint"):
            call()
    assert not list(folder.glob("out*"))
    step.load_checkpoint("ck")
    assert_same(step.run(DATA), first)


@pytest.mark.parametrize("wrong", [{"label": LABEL + 1}, {"x": X[:, :4]}, {"lr": np.nan}, {"y": X}])
def test_feeds_that_are_refused_change_nothing(wrong):
    step = new_step()
    with pytest.raises(gc.GraphcError):
        step.run(DATA | wrong)
    assert_same(step.run(DATA), new_step().run(DATA))
