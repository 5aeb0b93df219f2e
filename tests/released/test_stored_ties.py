"""Commit 59072b0 trained the two copies of a tied weight apart. Its checkpoints keep both."""

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close
from tests.released.cases_v2 import V2

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.parametrize("name", ["torchscript", "dynamo"])
def test_a_checkpoint_with_untied_copies_opens_whole(name):
    path, checkpoint = V2 / f"tied-{name}.onnx", V2 / f"tied-{name}.safetensors"
    batch = dict(np.load(V2 / f"results/tied-{name}.npz"))
    expected, train = batch.pop("y"), gc.Train(optimizer=gc.Adam(0.05), trainable=["*"])
    step = gc.compile(gc.load(path, weights=checkpoint), "cpu", kernels="stock", train=train)
    assert_close(step.evaluate(batch)["y"], expected)
    step.load_checkpoint(checkpoint)
    assert step.steps == 3
    assert_close(step.evaluate(batch)["y"], expected)
    with pytest.raises(gc.GraphcError, match="unexpected"):
        gc.compile(gc.load(path), "cpu", kernels="stock", train=train).load_checkpoint(checkpoint)
