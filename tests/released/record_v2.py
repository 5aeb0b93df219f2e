"""How commit 59072b0 wrote v2/: `python -m tests.released.record_v2`, then the same under `mpiexec -n 2`.

It reaches into that commit's internals to write files for CUDA with no GPU, so it runs on no other.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.passes.registry import PASSES
from graphc.runtime.world import world
from tests.released import cases, cases_v2
from tests.released.cases import V1
from tests.released.test_interface import defaults, interface

TARGETS = {"cpu": ("cpu", "generated"), "cpu-stock": ("cpu", "stock"), "cuda": ("cuda", "stock"), "cuda-generated": ("cuda", "generated")}  # fmt: skip
MASKED = """<ir_version: 10, opset_import: ["": 18]> masked (float[N, 3] x) => (float[N, 3] y)
<float[3, 3] weight = {1, -2, 0.5, 0.25, 1, -1, 0.5, 0.5, 2}, float[3] bias = {0.1, 0.2, 0.3}, float[3] mask = {1, 0, 1}>
{ h = Gemm<transB = 1>(x, weight, bias) t = Tanh(h) y = Mul(t, mask) }"""


def keep(name, results):
    np.savez_compressed(Path("results", name + ".npz"), **results)


def write_files(stem, model, train=None, targets=TARGETS, precision="f32"):
    gc.export(model, f"{stem}.onnx", train, precision=precision)
    for name in targets:
        target, kernels = TARGETS[name]
        compiler = compiler_for(model, target, train=train, kernels=kernels, precision=precision)
        compiler.write_tuned(f"{stem}.{name}.onnx")


def names():
    Path("interface.txt").write_text("".join(f"{name} {' '.join(words)}\n" for name, words in interface().items()))
    Path("defaults.json").write_text(json.dumps(defaults(), indent=0) + "\n")
    Path("passes.json").write_text(
        json.dumps({name: each.switch == name for name, each in PASSES.items()}, indent=0) + "\n"
    )


def files():
    for name, dims in ("syntax", {"N": 2}), ("functions", {}), ("wide", {"N": 8}):  # their results are in v1/
        write_files(name, gc.load(V1 / f"{name}.dsl", dims))
    wide = gc.load(V1 / "wide.dsl", {"N": 8})
    write_files("wide-step", wide, gc.Train(optimizer=cases.OPTIMIZERS["nesterov"]()), ["cpu", "cuda-generated"])
    write_files("wide-bf16", wide, targets=["cpu"], precision="bf16")
    keep("wide-bf16", gc.open("wide-bf16.cpu.onnx").run(cases.FEEDS["wide"]))
    sizes = {"vocabulary": 10, "width": 18, "hidden": 8, "layers": 1, "context": 16}
    write_files("llama", gc.load(V1 / "../../../examples/llama.dsl", {"N": 2, "T": 6}, options=sizes), targets=["cpu"])
    keep("llama", cases.twice(gc.open("llama.cpu.onnx"), cases_v2.TOKENS))
    train = gc.Train(gc.MSE(), gc.SGD(0.1, 0.9), accumulate=2, ema=0.5)
    write_files("late-index-step", gc.load(cases_v2.by_decade, {"N": 3}), train, ["cpu"])
    keep("late-index-step", cases.losses(gc.open("late-index-step.cpu.onnx"), cases_v2.AGES))


def pieces():
    """Its mean is added up in pieces of the batch, which the file's kernel says in attributes."""
    write_files("pooled-mean", gc.load(cases_v2.pooled_mean), targets=["cpu"])
    os.remove("pooled-mean.onnx")


def checkpoint(name, step, fresh, feeds=None):
    """The results are those of one process that goes on from the file."""
    for _ in range(cases_v2.RUNS):
        step.run(feeds or cases.batch())
    step.save_checkpoint(f"{name}.safetensors", {"at": 3})
    if step.rank == 0:
        fresh.load_checkpoint(f"{name}.safetensors")
        keep(name, cases_v2.going_on(fresh, feeds))


def checkpoints():
    for name in cases_v2.RECIPES:
        checkpoint(name, cases_v2.step_of(name), cases_v2.step_of(name))
    onnx.save(onnx.parser.parse_model(MASKED), "masked.onnx")
    checkpoint("masked", cases_v2.onnx_step(), cases_v2.onnx_step(), cases_v2.ROWS)
    data, callbacks = cases_v2.pixels(), [gc.EarlyStopping(patience=9)]
    gc.fit(cases_v2.step_of("ema"), data, 3, 4, evaluate=data, callbacks=callbacks, max_steps=4, checkpoint="fit.safetensors")  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        keep("fit", cases_v2.resume_fit(shutil.copy("fit.safetensors", folder)))


def command():
    """A run of `graphc train` that its own flags resume."""
    shutil.copy(V1 / "net.dsl", ".")
    np.savez_compressed("pixels.npz", **cases_v2.pixels())
    train = [sys.executable, "-m", "graphc", "train", "net.dsl", "--checkpoint=command.safetensors"]
    data = ["--input=image=pixels.npz", "--input=label=pixels.npz", "--batch-size=4"]
    subprocess.run([*train, *data, "--optimizer=sgd", "--lr=0.05", "--epochs=1"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in "net.dsl", "pixels.npz", "command.safetensors":
            shutil.copy(name, folder)
        subprocess.run([*train, "--resume", "--epochs=2"], check=True, cwd=folder)
        keep("command", gc.load("net.dsl", weights=Path(folder, "command.safetensors")).state_dict())
    os.remove("net.dsl")


if __name__ == "__main__":
    (cases_v2.V2 / "results").mkdir(parents=True, exist_ok=True)
    os.chdir(cases_v2.V2)  # so that no file holds this folder's name
    V1 = Path("../v1")
    if world().size == 1:
        names(), files(), pieces(), checkpoints(), command()
    else:
        for name, mode in ("data-parallel-accumulate", gc.DataParallel()), ("auto-parallel-ema", gc.Auto(1e15, 0)):
            recipe = name.rpartition("-")[2]
            checkpoint(name, cases_v2.step_of(recipe, parallel=mode), cases_v2.step_of(recipe))
