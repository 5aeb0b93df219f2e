"""Give an ONNX ResNet-18 a new head, and fine-tune its last stage on a slice of Fashion-MNIST.

Usage: python examples/finetune.py resnet18.onnx FASHION_MNIST_FOLDER OUTPUT.onnx [SAMPLES]
docs/onnx.md shows how to make the first file.
"""

import sys
from pathlib import Path

import numpy as np

import graphc as gc

FROZEN = ["conv1", "bn1", "layer1", "layer2", "layer3"]


def finetune(source, folder, output, samples=4000):
    # The name of the pooled features, as PyTorch's TorchScript exporter writes it.
    body = gc.load(source, dims={"N": 32}, until="/Flatten_output_0")

    def net(b):
        grey = gc.nn.resize(b.input("image", gc.f32["N", 1, 28, 28]), [64, 64], mode="linear")
        mean, deviation = (np.reshape(v, (3, 1, 1)) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        (features,) = body.apply((grey - mean) / deviation).values()
        return {"logits": gc.nn.linear(features, 10, name="head")}

    def data(part, count):
        kinds = {"image": "images-idx3", "label": "labels-idx1"}
        return {name: gc.read_array(Path(folder, f"{part}-{kind}-ubyte.gz"))[:count] for name, kind in kinds.items()}

    step = gc.compile(gc.load(net, dims={"N": 32}), train=gc.Train(optimizer=gc.AdamW(1e-3), freeze=FROZEN))
    history = gc.fit(
        step, data("train", samples), epochs=2, evaluate=data("t10k", samples // 4), scale={"image": 1 / 255}
    )
    gc.export(step.model(), output)
    return step, history


if __name__ == "__main__":
    finetune(*sys.argv[1:4], *map(int, sys.argv[4:]))
