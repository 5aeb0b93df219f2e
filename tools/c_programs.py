"""Compares a built library with a C program on onnxruntime, on ResNet-50: python -m tools.c_programs [rounds]

Each round starts each program anew, in turn, on 2 threads. The files are in the system's cache.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import graphc as gc
from tools import real_models
from tools.benchmarks.quantized import quantize_with_onnxruntime

SOURCE = Path(__file__).parent / "benchmarks/c_program.c"
THREADS, RUNS = 2, 20


def one_start(command, folder):
    """Return the seconds from the start to the first result, the median run's, and the peak of memory."""
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, str(THREADS), str(RUNS)], cwd=folder, stdout=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        first = time.perf_counter() - start
        *seconds, kib = map(float, process.stdout.read().split())
    return first, statistics.median(seconds), kib * 1024


def compare(label, model, peers_file, folder, rounds, tolerance):
    gc.build(model, folder)
    peer = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
    subprocess.run(["gcc", "-O2", "-I.", SOURCE, "libnet.a", "-pthread", "-o", "ours"], cwd=folder, check=True)
    subprocess.run(["gcc", "-O2", f'-DPEER="{peer}"', SOURCE, "-ldl", "-o", "peer"], cwd=folder, check=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(peers_file, options, ["CPUExecutionProvider"])
    commands = {
        "graphc": ["./ours", "net.weights"],
        "onnxruntime": ["./peer", peers_file],
        "onnxruntime, optimized beforehand": ["./peer", "optimized.onnx"],
    }
    figures, logits = {name: [] for name in commands}, {}
    os.sync()
    for round_ in range(rounds):
        for name in list(commands)[:: -1 if round_ % 2 else 1]:
            figures[name].append(one_start(commands[name], folder))
            logits[name] = np.fromfile(folder / "logits", np.float32)
    error = np.linalg.norm(logits["graphc"] - logits["onnxruntime"]) / np.linalg.norm(logits["onnxruntime"])
    assert error < tolerance, error
    for name, found in figures.items():
        (first, run, peak), ratios = np.median(found, 0), np.array(found)[:, :2] / np.array(figures["graphc"])[:, :2]
        sooner, faster = (f"{np.median(x):.2f}x ({x.min():.2f}-{x.max():.2f})" for x in ratios.T)
        versus = f"; graphc is {sooner} sooner and {faster} as fast" * (name != "graphc")
        print(
            f"{label} {name}: first result {first * 1e3:.0f} ms, run {run * 1e3:.1f} ms, {peak / 2**20:.1f} MiB{versus}"
        )
    fixed, each, constants = map(int, re.findall(r"INT64_C\((\d+)\)", (folder / "net.h").read_text())[1:])
    total, code = fixed + THREADS * each + constants, (folder / "libnet.so").stat().st_size
    print(
        f"{label} graphc: the header states {total / 2**20:.1f} MiB, and libnet.so has {code / 1e6:.2f} MB", flush=True
    )


def main(rounds):
    from skimage import data, transform

    source, image = str(real_models.path_of("resnet50")), transform.resize(data.chelsea(), (224, 224))
    feeds = {"pixel_values": np.float32((image - 0.45) / 0.225).transpose(2, 0, 1)[None].copy()}
    model = gc.load(source, {"batch": 1, "height": 224, "width": 224})
    with tempfile.TemporaryDirectory() as temporary:
        feeds["pixel_values"].tofile((folder := Path(temporary)) / "image")
        compare("float32", model, source, folder, rounds, 1e-4)
        static = quantize_with_onnxruntime(source, folder, [feeds], is_transformer=False)["static"]
        compare("int8", gc.quantize(model, [feeds]), static, folder, rounds, 0.2)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
