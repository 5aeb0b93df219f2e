"""Whether plans are true, and what fits: python -m tools.benchmarks.memory [truth] [capacity] [run]

Each figure comes from a process of its own. Nothing here is timed.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.benchmarks.engines import engine, training
from tools.benchmarks.worker import memory
from tools.benchmarks.workloads import EXAMPLES, Workload, prepare

MIB = 1 << 20
BATCHES = {"mlp": 32, "bn_prelu": 32, "fashion": 64, "wide_mlp": 64, "bn_convnet": 16, "resnet9": 1, "resnet50": 1}
PLAIN_RUN = "import sys, numpy, onnxruntime as o; o.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"
PLAIN_RUN += ".run(None, dict(numpy.load(sys.argv[2])))"
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def _growth(name, case, options, steps, threads):
    """The planned bytes, the growth over three steps, and how much more the other steps add."""
    build = engine(name)(case, dict(np.load(case["feeds"])), "cpu", threads, **options)
    before, run = memory("VmRSS"), build()
    for _ in range(min(steps, 3)):
        run()
    early = memory("VmHWM") - before
    for _ in range(steps - 3):
        run()
    return getattr(run, "planned_bytes", 0), early, memory("VmHWM") - before - early


def growth(name, model, batch, optimizer, steps, threads=2, **options):
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        case = prepare(Workload("memory", model, (), batch, optimizer), Path(folder)) | {"arithmetic": {}}
        return [size / MIB for size in pool.apply(_growth, (name, case, options, steps, threads))]


def truth():
    for model, batch in BATCHES.items():
        for optimizer in "", "momentum":
            planned, grown, later = growth("graphc", model, batch, optimizer, 500, threads=1)
            verdict = "within" if 0.85 * planned - 64 <= grown <= 1.05 * planned + 64 else "OUTSIDE"
            what = f"{model} at {batch}, {'training' if optimizer else 'inference'}"
            print(
                f"{what}: planned {planned:.0f} MiB, grew {grown:.0f} ({verdict}), then {later:.1f} by step 500",
                flush=True,
            )


def capacity(budget=4096):
    import graphc as gc

    for bn, recompute in (False, False), (True, False), (True, True):
        model = gc.load(EXAMPLES / "bn_convnet.dsl", options={"bn": bn})
        batch = gc.max_batch(model, budget * MIB, training("sgd"), recompute=recompute, target="cpu")
        print(f"bn_convnet in {budget} MiB, bn={bn}, recompute={recompute}: batch {batch}", flush=True)
        if bn:
            planned, grown, _ = growth("graphc", "bn_convnet", batch, "sgd", 1, memory_budget=budget * MIB)
            print(f"  one step: planned {planned:.0f} MiB, grew {grown:.0f}", flush=True)
    for name in "pytorch", "pytorch-channels-last":
        batch = 2000 * budget // round(growth(name, "bn_convnet", 2000, "sgd", 1)[1])
        print(f"{name}: batch {batch} grew {growth(name, 'bn_convnet', batch, 'sgd', 1)[1]:.0f} MiB", flush=True)


def _peak(*words):
    """A fresh launcher is in between, since a child's peak starts from its parent's size."""
    return int(subprocess.check_output([sys.executable, "-c", LAUNCHER, sys.executable, *words])) / 1024


def run():
    with tempfile.TemporaryDirectory() as folder:
        case, tuned = prepare(Workload("memory", "resnet50", (), 16), Path(folder)), f"{folder}/tuned.onnx"
        words = ["-m", "graphc", "compile", case["onnx"], "--dim", "N=16", "--target", "cpu", "-o", tuned]
        print(f"graphc compile of ResNet-50 peaks at {_peak(*words):.0f} MiB")
        for what, path in ("its tuned file", tuned), ("its source", case["onnx"]):
            peak = _peak("-m", "graphc", "run", path, "--input", f"image={case['feeds']}", "--device", "cpu")
            print(f"graphc run of {what} at batch 16: {peak:.0f} MiB")
        print(f"plain onnxruntime: {_peak('-c', PLAIN_RUN, case['onnx'], case['feeds']):.0f} MiB")


if __name__ == "__main__":
    parts = {"truth": truth, "capacity": capacity, "run": run}
    for part in sys.argv[1:] or parts:
        parts[part]()
