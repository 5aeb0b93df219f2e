"""Uses of the interface of commit 59072b0. `record_v2` ran them there; the tests run them on today's code."""

from pathlib import Path

import numpy as np

import graphc as gc
from tests.released.cases import V1, batch, values

V2 = Path(__file__).parent / "v2"
# The arguments of `gc.Train` and of `gc.compile`. The rate falls, so a wrong place in its schedule shows.
RECIPES = {
    "ema": ({"optimizer": gc.Adam(0.01, eps=1e-3), "ema": 0.7}, {}),
    "accumulate": ({"optimizer": gc.SGD(lambda update: 0.1 / (1 + update), 0.9), "accumulate": 3}, {}),
    "lora": ({"optimizer": gc.AdamW(0.01, eps=1e-3), "lora": gc.LoRA(["fc"], rank=2)}, {}),
    "f16": ({"optimizer": gc.SGD(0.05, 0.9)}, {"precision": "f16"}),
    "optimizers": ({"optimizer": {"fc": gc.Adam(0.01, eps=1e-3), "*": gc.SGD(0.05, 0.9, 0.1)}}, {}),
}
RUNS = 5  # before a checkpoint, which is then inside a group of 3
TOKENS = {"tokens": np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])}
AGES = {"age": np.float32([25, 61, 8]), "label": values(3, 2)}
ROWS = {"x": values(4, 3), "label": values(4, 3, seed=1)}


def step_of(recipe, **options):
    train, own = RECIPES[recipe]
    return gc.compile(gc.load(V1 / "net.dsl", {"N": 4}), "cpu", train=gc.Train(**train), **own, **options)


def going_on(step, feeds=None):
    """The weights as they are, the losses of the next runs, and the averages after those."""
    results = step.state_dict()
    results["losses"] = np.array([step.run(feeds or batch())["loss"] for _ in range(RUNS)])
    averages = step.state_dict(ema=True) if step.train.ema else {}
    return results | {f"ema.{key}": x for key, x in averages.items()}


def pixels():
    return batch(12) | {"image": (values(12, 3, 6, 6) * 60 + 128).astype(np.uint8)}


def resume_fit(path):
    """The file stopped inside its second epoch, on pixels whose scale it recorded."""
    options = {"evaluate": pixels(), "callbacks": [gc.EarlyStopping(patience=9)], "progress": False}
    history = gc.fit(step_of("ema"), pixels(), 3, 4, checkpoint=path, resume=True, **options)
    return {name: np.array([record[name] for record in history]) for name in ("step", "loss", "eval_loss")}


def by_decade(b):
    """Its index comes from float arithmetic, so only the run can check it."""
    return gc.nn.embedding((b.input("age", gc.f32["N"]) / 10).astype(gc.i64), 10, 2, name="table")


def onnx_step(**options):
    """The file holds a mask and a literal in no layer's role, which that release trained."""
    return gc.compile(gc.load(V2 / "masked.onnx"), "cpu", train=gc.Train(gc.MSE(), gc.Adam(0.05), **options))


def pooled_mean(b):
    y = gc.nn.max_pool(b.input("x", gc.f32[3, 16, 128, 128]), 2)
    return y - y.mean([0, 2, 3], keepdims=True)
