"""Files that a released graphc wrote still open, and give what they gave then."""

import shutil

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, run_stock
from tests.released import cases
from tests.released.cases import V1

EXPECTED = dict(np.load(V1 / "expected.npz"))
IMAGE = {"image": EXPECTED["image"]}
BATCH = IMAGE | {"label": EXPECTED["label"]}
ENDINGS = ["onnx", "cpu8.onnx", "cpu16.onnx", "cuda.onnx"]
pytestmark = pytest.mark.usefixtures("quick_compiler")


def results(name):
    return dict(np.load(V1 / f"results/{name}.npz"))


def opened(name):
    return gc.open(V1 / name, "cpu")


@pytest.mark.parametrize("name", ["net.onnx", "net.cpu.onnx", "net.cuda.onnx"])
def test_compiled_files(name):
    assert_close(opened(name).run(IMAGE)["logits"], EXPECTED["logits"])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("name", cases.FEEDS)
def test_files_of_every_function(name, ending):
    assert_close(cases.twice(opened(f"{name}.{ending}"), cases.FEEDS[name]), results(name))


def test_a_tuned_step_still_checks_its_labels():
    batch = cases.batch(8, 24)
    with pytest.raises(gc.GraphcError, match="-1 at"):
        opened("wide-step.cpu8.onnx").run(batch | {"label": batch["label"] * 0 - 1})


def test_a_tuned_step_trains_on():
    assert_close(cases.losses(opened("step.cpu.onnx"), BATCH)["losses"], EXPECTED["losses"])


@pytest.mark.parametrize("ending", ENDINGS)
def test_steps_for_every_target_train_on(ending):
    assert_close(cases.losses(opened(f"wide-step.{ending}"), cases.batch(8, 24)), results("wide-step"))


def test_an_exported_step_runs_on_onnxruntime_alone():
    assert_close(run_stock(V1 / "wide-step.onnx", cases.batch(8, 24))["loss"], results("wide-step")["losses"][0])


@pytest.mark.usefixtures("released_masks")
def test_a_checkpoint_resumes():
    step = gc.compile(gc.load(V1 / "net.dsl"), "cpu", train=gc.Train(optimizer=gc.Adam(0.01, amsgrad=True)))
    step.load_checkpoint(V1 / "checkpoint.safetensors")
    assert step.steps == 2
    assert_close(cases.losses(step, BATCH)["losses"], EXPECTED["losses"])


@pytest.mark.parametrize("name", [*cases.OPTIMIZERS, "data-parallel-momentum", "auto-parallel-adam"])
@pytest.mark.usefixtures("released_masks")
def test_checkpoints_of_each_optimizer_and_of_ranks(name):
    step, expected = cases.net_step(name.rpartition("-")[2]), results(name)
    assert step.load_checkpoint(V1 / f"{name}.safetensors") == {"at": 3} and step.steps == 3
    losses = expected.pop("losses")
    assert_same(step.state_dict(), expected)
    assert_same(gc.load(V1 / "net.dsl", weights=V1 / f"{name}.safetensors").state_dict(), expected)
    assert_close(cases.losses(step, cases.batch())["losses"], losses)


@pytest.mark.usefixtures("released_masks")
def test_a_run_resumes_inside_its_epoch(folder):
    assert_close(cases.resume_fit(shutil.copy(V1 / "fit.safetensors", folder)), results("fit"))


def test_a_checkpoint_of_an_export_with_merged_gains_and_a_table():
    """The exporter stored two equal gains as one. That release trained them so, and the cosines too."""
    batch = {"x": np.linspace(-2, 2, 24).reshape(4, 6), "label": [0, 1, 2, 0]}
    step = gc.compile(gc.load(V1 / "exported.onnx"), "cpu", train=gc.Train(optimizer=gc.Adam(0.05)))
    step.load_checkpoint(V1 / "exported.safetensors")
    before = step.state_dict()
    assert_same(gc.load(V1 / "exported.onnx", weights=V1 / "exported.safetensors").state_dict(), before)
    assert step.run(batch)["loss"] == pytest.approx(1.0355647)
    after = step.state_dict()
    assert (after["cos"] == before["cos"]).all() and (after["first.weight"] != after["first.weight#2"]).any()
