"""How commit 0ece24a wrote most of v1/: `python -m tests.released.record`, then the same under `mpiexec -n 2`.

It reaches into that commit's internals to write files for both channel blocks, so it runs on no other.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.runtime.world import world
from tests.released import cases
from tests.released.test_interface import defaults

ALL_TARGETS = {"cpu8": ("cpu", 8), "cpu16": ("cpu", 16), "cuda": ("cuda", 0)}


def keep(name, results):
    np.savez_compressed(Path("results", name + ".npz"), **results)


def write_tuned(stem, model, train=None):
    for name, (target, block) in ALL_TARGETS.items():
        with mock.patch("graphc.driver.api.cpu_block", return_value=block):
            compiler_for(model, target, train=train).write_tuned(f"{stem}.{name}.onnx")


def alone():
    Path("results").mkdir(exist_ok=True)
    Path("defaults.json").write_text(json.dumps(defaults(), indent=0) + "\n")
    for name, program in cases.PROGRAMS.items():
        keep(name, program())
    for name, dims in ("syntax", {"N": 2}), ("functions", {}), ("wide", {"N": 8}):
        gc.export(model := gc.load(f"{name}.dsl", dims), f"{name}.onnx")
        write_tuned(name, model)
    train = gc.Train(optimizer=cases.OPTIMIZERS["nesterov"]())
    write_tuned("wide-step", model, train)
    gc.export(model, "wide-step.onnx", train)
    keep("wide-step", cases.losses(gc.compile(model, "cpu", train=train), cases.batch(8, 24)))
    for name in cases.OPTIMIZERS:
        checkpoint(name, cases.net_step(name))
    gc.fit(cases.net_step("adamw"), cases.batch(12), 3, 4, seed=5, max_steps=4, checkpoint="fit.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        keep("fit", cases.resume_fit(shutil.copy("fit.safetensors", folder)))


def checkpoint(name, step):
    """The results are those of one process that goes on from the file."""
    cases.losses(step, cases.batch())
    step.save_checkpoint(f"{name}.safetensors", {"at": 3})
    if step.rank == 0:
        resumed = cases.net_step(name.rpartition("-")[2])
        resumed.load_checkpoint(f"{name}.safetensors")
        keep(name, resumed.state_dict() | cases.losses(resumed, cases.batch()))


if __name__ == "__main__":
    os.chdir(cases.V1)  # so that no file holds this folder's name
    if world().size == 1:
        alone()
    else:
        checkpoint("data-parallel-momentum", cases.net_step("momentum", parallel=gc.DataParallel()))
        checkpoint("auto-parallel-adam", cases.net_step("adam", parallel=gc.Auto(1e15, 0)))
