"""Files that commit 59072b0 wrote still open, and give what they gave then."""

import shutil

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, cli, leave_out_the_trial, run_stock
from tests.released import cases, cases_v2
from tests.released.cases import V1
from tests.released.cases_v2 import V2

ENDINGS = ["onnx", "cpu.onnx", "cpu-stock.onnx", "cuda.onnx", "cuda-generated.onnx"]
pytestmark = pytest.mark.usefixtures("quick_compiler")


def results(name, release=V2):
    return dict(np.load(release / f"results/{name}.npz"))


def opened(name):
    return gc.open(V2 / name, "cpu")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("name", cases.FEEDS)
def test_files_of_every_function(name, ending):
    assert_close(cases.twice(opened(f"{name}.{ending}"), cases.FEEDS[name]), results(name, V1))


@pytest.mark.parametrize("ending", ["onnx", "cpu.onnx", "cuda-generated.onnx"])
def test_steps_train_on(ending):
    assert_close(cases.losses(opened(f"wide-step.{ending}"), cases.batch(8, 24)), results("wide-step", V1))


@pytest.mark.parametrize("ending", ["onnx", "cpu.onnx"])
def test_files_with_a_cache_16_bits_or_a_late_check(ending):
    assert_close(cases.twice(opened(f"llama.{ending}"), cases_v2.TOKENS), results("llama"))
    assert_close(opened(f"wide-bf16.{ending}").run(cases.FEEDS["wide"]), results("wide-bf16"), 2**-8)
    assert_close(cases.losses(opened(f"late-index-step.{ending}"), cases_v2.AGES), results("late-index-step"))


@pytest.mark.parametrize("name", ["cudnn-attention", "cudnn-attention-step"])
@pytest.mark.parametrize("generates", [False, pytest.param(True, marks=pytest.mark.peers)])
def test_files_with_cudnns_attention(name, generates, request, monkeypatch):
    if generates:
        request.getfixturevalue("host_gpu")
        leave_out_the_trial(monkeypatch)
    program, recorded = opened(f"{name}.onnx"), results("cudnn-attention")
    assert ("flash_attention" in program._executor.plans.plan().format()) == generates
    feeds = {key: recorded[key] for key in program.inputs if key in recorded}
    assert_close(np.array([next(iter(program.run(feeds).values())) for _ in range(3)]), recorded[name], 2**-7)


def test_an_exported_step_runs_on_onnxruntime_alone():
    loss = run_stock(V2 / "late-index-step.onnx", cases_v2.AGES)["loss"]
    assert_close(loss, results("late-index-step")["losses"][0])


@pytest.mark.parametrize("name", [*cases_v2.RECIPES, "data-parallel-accumulate", "auto-parallel-ema"])
@pytest.mark.usefixtures("released_masks")
def test_checkpoints_of_each_recipe_and_of_ranks(name):
    step, expected = cases_v2.step_of(name.rpartition("-")[2]), results(name)
    assert step.load_checkpoint(V2 / f"{name}.safetensors") == {"at": 3} and step.steps == cases_v2.RUNS
    assert_same(step.state_dict(), {key: expected[key] for key in step.state_dict()})
    assert_close(cases_v2.going_on(step), expected, 2**-10 if name == "f16" else 1e-5)


def test_a_checkpoint_of_an_onnx_file_whose_mask_was_trained():
    step = cases_v2.onnx_step(trainable=["*"])
    step.load_checkpoint(V2 / "masked.safetensors")
    assert_close(cases_v2.going_on(step, cases_v2.ROWS), results("masked"))


@pytest.mark.usefixtures("released_masks")
def test_a_run_resumes_with_the_scale_of_its_pixels(folder):
    assert_close(cases_v2.resume_fit(shutil.copy(V2 / "fit.safetensors", folder)), results("fit"))


@pytest.mark.usefixtures("released_masks")
def test_a_command_resumes_by_its_own_flags(folder, capsys):
    for path in V1 / "net.dsl", V2 / "pixels.npz", V2 / "command.safetensors":
        shutil.copy(path, folder)
    done = cli(capsys, "train", "net.dsl", "--checkpoint=command.safetensors", "--resume", "--epochs=2")
    assert done.status == 0, done.err
    assert_close(gc.load("net.dsl", weights="command.safetensors").state_dict(), results("command"))


def test_a_tuned_file_that_adds_up_its_batch_in_pieces():
    path = cases_v2.V2 / "pooled-mean.cpu.onnx"
    assert b"own_pieces" in path.read_bytes()
    x = np.random.default_rng(0).standard_normal((3, 16, 128, 128), np.float32)
    y = x.reshape(3, 16, 64, 2, 64, 2).max((3, 5)).astype(float)
    assert_close(gc.open(path).run({"x": x})["output"], y - y.mean((0, 2, 3), keepdims=True))
