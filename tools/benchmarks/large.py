"""Data and a model that pass 2 GB: python -m tools.benchmarks.large. It needs 8 GB of temporary files. Linux only."""

import resource
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime as ort

CAP = 2 * 10**9  # on the process's own memory; the pages of a mapped file are the system's
ROWS, WIDTH, LAYERS = 47_000, 8192, 9
SMALL = "model net[N](x: f32[N, 1, 128, 128]) -> y { return x |> conv2d(8, 8, 8) |> relu() |> flatten() |> linear(2) }"
LARGE = f"""model net[N](x: f32[N, {WIDTH}]) -> y {{
  for i in range({LAYERS}) {{ x = x + tanh(linear(x, {WIDTH})) }}
  return x
}}"""


def graphc(command, cap=resource.RLIM_INFINITY):
    print(f"$ graphc {command}", flush=True)
    words = [sys.executable, "-m", "graphc", *command.split()]
    subprocess.run(words, check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)))


def large_data():
    rng = np.random.default_rng(0)
    np.save("label.npy", label := rng.integers(0, 2, ROWS))
    x, noise = np.lib.format.open_memmap("x.npy", "w+", "f", (ROWS, 1, 128, 128)), rng.normal(size=(1000, 1, 128, 128))
    for start in range(0, ROWS, 1000):
        x[start : start + 1000] = noise + 0.1 * label[start : start + 1000, None, None, None]
    print(f"{x.nbytes / 1e9:.2f} GB of data, under a cap of {CAP / 1e9:.0f} GB")
    Path("net.dsl").write_text(SMALL)
    graphc("train net.dsl --input x=x.npy --input label=label.npy --optimizer adam --device cpu", CAP)


def large_model():
    Path("net.dsl").write_text(LARGE)
    np.save("x.npy", x := np.random.default_rng(0).standard_normal((2, WIDTH), np.float32))
    graphc("run net.dsl --input x=x.npy -o source.npz --device cpu")
    graphc("compile net.dsl -o net.onnx")
    graphc("run net.onnx --input x=x.npy -o file.npz --device cpu")
    (expected,) = ort.InferenceSession("net.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": x})
    for name in "source.npz", "file.npz":
        np.testing.assert_allclose(np.load(name)["y"], expected, atol=1e-4)
    size = sum(path.stat().st_size for path in Path().glob("net.onnx*"))
    print(f"the file takes {size / 1e9:.2f} GB, and both runs agree with onnxruntime's")


if __name__ == "__main__":
    for part in large_data, large_model:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            part()
