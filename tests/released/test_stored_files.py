"""Files that a released graphc wrote still open, and give what they gave then."""

from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.backend.tuned import read_if_tuned
from graphc.ir.interpreter import interpret
from graphc.runtime.devices import cpu_block
from tests.helpers import assert_close

V1 = Path(__file__).parent / "v1"
EXPECTED = dict(np.load(V1 / "expected.npz"))
IMAGE = {"image": EXPECTED["image"]}
BATCH = IMAGE | {"label": EXPECTED["label"]}


def run(name, feeds, times=1):
    """A file for blocks of 8 runs in the interpreter on any other CPU."""
    if name.endswith(".cpu.onnx") and cpu_block() != 8:
        graph, state = read_if_tuned(V1 / name).plan.graph, {}
        for _ in range(times):
            outputs, state = interpret(graph, feeds | state)
            yield outputs
    else:
        program = gc.open(V1 / name, "cpu")
        yield from (program.run(feeds) for _ in range(times))


@pytest.mark.parametrize("name", ["net.onnx", "net.cpu.onnx", "net.cuda.onnx"])
def test_compiled_files(name):
    assert_close(next(run(name, IMAGE))["logits"], EXPECTED["logits"])


def test_a_tuned_step_trains_on():
    assert_close(np.array([outputs["loss"] for outputs in run("step.cpu.onnx", BATCH, 3)]), EXPECTED["losses"])


def test_a_checkpoint_resumes():
    step = gc.compile(gc.load(V1 / "net.dsl"), "cpu", train=gc.Train(optimizer=gc.Adam(0.01, amsgrad=True)))
    step.load_checkpoint(V1 / "checkpoint.safetensors")
    assert step.steps == 2
    assert_close(np.array([step.run(BATCH)["loss"] for _ in range(3)]), EXPECTED["losses"])
