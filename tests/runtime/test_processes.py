"""Programs beside forks, pools of workers and Ctrl-C."""

import copy
import pickle
import subprocess
import sys

import pytest

import graphc as gc
from graphc.support.errors import UnknownSizeError
from tests.helpers import EXAMPLES, assert_same, environment

START = f"""
import gc as collector, os, signal, sys, threading
import numpy as np
import graphc as gc
model, feeds = gc.load({str(EXAMPLES / "mlp.dsl")!r}), {{"image": np.ones((256, 784), "f"), "label": np.ones(256, int)}}
"""


def python(code):
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment(), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


FORKS = """
def in_child(action):
    if not (child := os.fork()):
        signal.alarm(20)
        action()
        sys.exit(7)
    print(action.__name__, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

def exits():
    pass

def drops():
    global step
    del step
    collector.collect()

def runs():
    assert step.evaluate(feeds)["loss"] == loss
    step.run(feeds)

def compiles():
    assert gc.compile(model, "cpu", 2, train=gc.Train()).evaluate(feeds)["loss"] == loss

step = gc.compile(model, "cpu", 2, train=gc.Train())
loss = step.evaluate(feeds)["loss"]
for action in exits, drops, runs, compiles:
    in_child(action)
holder = threading.Thread(target=step._executor.lock.acquire)  # as a thread that is inside a call
holder.start()
holder.join()
in_child(runs)
"""


def test_a_forked_child_ends():
    assert python(START + FORKS).split("\n") == ["exits 7", "drops 7", "runs 7", "compiles 7", "runs 7", ""]


def test_pickling_says_what_to_send():
    model = gc.load(EXAMPLES / "mlp.dsl")
    with pytest.raises(gc.GraphcError, match="cannot be pickled or sent to another process: send its source's path"):
        pickle.dumps(model)
    for program in gc.compile(model, "cpu"), gc.compile(model, "cpu", train=gc.Train()):
        for send in pickle.dumps, copy.deepcopy:
            with pytest.raises(gc.GraphcError, match=r"write a file with save\(\)"):
                send(program)
    assert_same(copy.deepcopy(model).state_dict(), model.state_dict())


def test_errors_can_come_back_from_a_worker(folder):
    """`copy` rebuilds an object by the same protocol as a pool does."""
    (folder / "net.dsl").write_text("model net(x: f32[2]) -> y { return rel(x) }")
    with pytest.raises(gc.GraphcError) as caught:
        gc.load("net.dsl")
    for error in caught.value, UnknownSizeError("slicing", ["T"]):
        assert str(copy.copy(error)) == str(error)


INTERRUPTS_AN_IMPORT = """
import os, runpy, signal, sys
def hook(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(hook)
sys.argv = ["graphc", "plan", {model!r}]
runpy.run_module("graphc", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "numpy.exceptions", "onnxruntime.capi._pybind_state"])
def test_ctrl_c_during_the_imports_is_quiet(module):
    code = INTERRUPTS_AN_IMPORT.format(module=module, model=str(EXAMPLES / "mlp.dsl"))
    result = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "")


THREADS = """
def threads():
    return {task: os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")}

def deep(b):
    x = b.input("x", gc.f32["N", 1024])
    for _ in range(24):  # 96 MiB
        x = gc.nn.linear(x, 1024)
    for _ in range(1100):
        x = gc.nn.sin(x)
    return x

import onnxruntime  # it starts a thread of its own
before = threads()
program = gc.compile(gc.load(deep), "cpu", 8)
program.run({"x": np.ones((3, 1024), "f")})
print(len(threads()) - len(before))

os.sched_setaffinity(0, allowed := {min(os.sched_getaffinity(0))})
before = threads()
other = gc.compile(model, "cpu")
print([cpus for task, cpus in threads().items() if task not in before])
"""


@pytest.mark.sweep
def test_threads_stay_on_the_allowed_cores_and_do_not_grow_with_the_model():
    assert python(START + THREADS).split() == ["7", "[]"]
