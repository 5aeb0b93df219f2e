"""What graphc writes goes to a file that suits it, whole or not at all, and no name can forge a line of its output."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.support import files
from tests.helpers import cli, environment

pytestmark = pytest.mark.usefixtures("folder", "quick_compiler")
NET = "model net(x: f32[2, 3]) -> y { return linear(x, 2) }"


@pytest.mark.parametrize(
    "words",
    [
        "compile -o net.SafeTensors",
        "compile --target cpu -o net.pt",
        "plan --html plan.png",
        "profile --trace trace.onnx",
        "opt -o net.onnx",
        "run -o pred.csv",
        "train --input x=x.npy --checkpoint net.onnx",
    ],
)
def test_a_command_refuses_the_suffix_of_another_format(words, capsys):
    Path("net.dsl").write_text(NET)
    command, *flags = words.split()
    done = cli(capsys, command, "net.dsl", *flags)
    assert done.status == 1 and "choose a name that ends in" in done.err
    assert os.listdir() == ["net.dsl"]


def test_a_file_of_another_format_is_kept_whatever_its_name():
    model = gc.load(lambda b: gc.nn.linear(b.input("x", gc.f32[2, 3]), 2))
    gc.compile(model, train=gc.Train()).save_checkpoint("run.ckpt")
    gc.export(model, "net")
    with open("data", "wb") as file:
        np.save(file, np.ones(2))
    held = {"run.ckpt": "a checkpoint", "net": "an ONNX model", "data": "arrays"}
    for name, found in held.items():
        files.check_output(name, contents=found)
        for contents in files.SUFFIXES.keys() - {found}:
            with pytest.raises(gc.GraphcError, match=f"would overwrite {found}"):
                files.check_output(name, contents=contents)


def test_python_refuses_the_suffix_of_another_format():
    model = gc.load(lambda b: gc.nn.linear(b.input("x", gc.f32[2, 3]), 2))
    step = gc.compile(model, "cpu", kernels="stock", train=gc.Train())
    data = {"x": np.ones((2, 3), np.float32), "label": np.zeros(2, int)}
    for write in (
        lambda: gc.export(model, "w.safetensors"),
        lambda: step.save("w.npz"),
        lambda: step.save_checkpoint("w.onnx"),
        lambda: gc.fit(step, data, metrics="m.csv"),
        lambda: gc.fit(step, data, callbacks=[gc.StepLog("log.safetensors")]),
        lambda: gc.fit(step, data, callbacks=[gc.KeepBest("best.onnx", "loss")]),
    ):
        with pytest.raises(gc.GraphcError, match="choose a name that ends in"):
            write()
    assert step.steps == 0 and not os.listdir()


def test_no_open_file_is_renamed(monkeypatch):
    """Windows refuses that."""
    renamed = []

    def replace(source, target):
        renamed.append(target)
        assert not [fd for fd in Path("/proc/self/fd").iterdir() if fd.resolve() in (source, target)]
        os.replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    files.write_text("notes", "new")
    assert len(renamed) == 1 and os.listdir() == ["notes"] and Path("notes").read_text() == "new"


def test_a_write_makes_no_folder():
    with pytest.raises(gc.GraphcError, match="cannot write"):
        files.write_text("missing/notes", "")
    assert not os.listdir()


def test_sigterm_leaves_no_temporary_file():
    script = """if True:
        import os, signal, graphc.__main__
        os.fsync = lambda descriptor: signal.raise_signal(signal.SIGTERM)
        graphc.__main__.main()
    """
    Path("net.dsl").write_text(NET)
    done = subprocess.run([sys.executable, "-c", script, "compile", "net.dsl"], env=environment(), capture_output=True)
    assert done.returncode == -signal.SIGTERM and b"Traceback" not in done.stderr
    assert os.listdir() == ["net.dsl"]


@pytest.mark.parametrize("words", ["summary", "plan", "plan --steps", "opt", "compile --explain", "plan --dim M=1"])
def test_a_name_forges_no_line(words, capsys):
    name = "a\nforged\rforged\u2028forged\n"

    def net(b):
        return {f"y{name}": gc.nn.linear(b.input(f"x{name}", gc.f32[2, 30]), 20, name=name)}

    net.__name__ = name
    gc.export(gc.load(net), path := f"{name}.onnx")
    command, *flags = words.split()
    done = cli(capsys, command, path, *flags)
    assert done.status == (1 if "--dim" in flags else 0)
    assert not [line for line in (done.out + done.err).splitlines() if line.startswith("forged")]


def test_a_name_forges_no_line_of_an_error():
    with pytest.raises(gc.GraphcError) as caught:
        gc.load(lambda b: b.input("x", gc.f32[2]) * b.param("w\n  = forged", gc.f32[2]), weights={"v\nforged": 1.0})
    assert len(str(caught.value).splitlines()) == 1 + len(caught.value.notes)
