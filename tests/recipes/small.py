"""A small classifier and its data."""

import numpy as np

import graphc as gc
from graphc import nn

SOURCE = """model net[N, width = 6, p = 0](x: f32[N, 5]) -> logits {
  h = x |> linear(width, bias=false) as body.fc |> batch_norm() as body.bn |> tanh() as act |> dropout(p)
  return h |> linear(3) as head
}
"""


def net(b, classes=3, p=0.0):
    with b.scope("body"):
        h = nn.batch_norm(nn.linear(b.input("x", gc.f32["N", 5]), 6, bias=False, name="fc"), name="bn")
    return {"logits": nn.linear(nn.dropout(nn.tanh(h), p), classes, name="head")}


def batch(seed, rows=8):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 5), np.float32)
    return {"x": x, "label": np.where(np.arange(rows) % 7 == 6, -100, x[:, :3].argmax(1))}


def step_for(options=None, precision="f32", **train):
    return gc.compile(gc.load(net, {"N": 8}, options=options), "cpu", train=gc.Train(**train), precision=precision)


def everything():
    """All of the step's features at once."""
    return {
        "loss": gc.CrossEntropy(label_smoothing=0.1, weight=[1, 2, 0.5]),
        "optimizer": {
            "body": gc.SGD(lambda update: 0.2 / (1 + update), momentum=0.9, dampening=0.1, clip_norm=0.3),
            "*": gc.AdamW(0.02),
        },
        "trainable": ["body", "head.weight"],
        "accumulate": 3,
        "ema": 0.7,
    }
