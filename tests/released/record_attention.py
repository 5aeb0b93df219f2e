"""How commit 59072b0 wrote v2/cudnn-attention*: `python record_attention.py` in that folder, with that commit's graphc."""

import numpy as np

import graphc as gc
from graphc.driver.api import compiler_for


def network(b):
    heads = gc.nn.linear(b.input("x", gc.f32[2, 5, 8]), 24).reshape(2, 5, 3, 8).transpose(0, 2, 1, 3)
    return gc.nn.attention(heads[:, :1], heads[:, 1:2], heads[:, 2:], causal=True)


if __name__ == "__main__":
    rng, results = np.random.default_rng(0), {}
    batch = {"x": rng.standard_normal((2, 5, 8), "f"), "label": rng.standard_normal((2, 1, 5, 8), "f")}
    for name, train in ("cudnn-attention", None), ("cudnn-attention-step", gc.Train(gc.MSE(), gc.SGD(1.0))):
        compiler = compiler_for(gc.load(network), "cuda", train=train, kernels="generated", precision="bf16")
        compiler.write_tuned(f"{name}.onnx")
        program = gc.open(f"{name}.onnx", "cpu")
        results[name] = [
            next(iter(program.run({key: batch[key] for key in program.inputs if key in batch}).values()))
            for _ in range(3)
        ]
    np.savez_compressed("results/cudnn-attention.npz", **batch, **results)
