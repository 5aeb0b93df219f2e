"""Uses of the released interface. `record` ran them on the release; the tests run them on today's code.

They may use only what the release offered.
"""

import json
from pathlib import Path

import numpy as np

import graphc as gc

V1 = Path(__file__).parent / "v1"
OPTIMIZERS = {
    "sgd": lambda: gc.SGD(0.05),
    "momentum": lambda: gc.SGD(0.05, 0.9, 0.1, 1e-3),
    "nesterov": lambda: gc.SGD(0.05, momentum=0.9, nesterov=True, clip_norm=1.0),
    "adam": lambda: gc.Adam(0.01, (0.8, 0.9), 1e-3),
    "adamw": lambda: gc.AdamW(0.01, eps=1e-3, no_decay=["*.bias"]),
}


def values(*shape, seed=0):
    """From a formula, since NumPy may change its generators."""
    return (2 * np.sin(np.arange(np.prod(shape)) ** 2 * 0.37 + seed)).astype(np.float32).reshape(shape)


def batch(rows=4, side=6):
    return {"image": values(rows, 3, side, side), "label": np.arange(rows) % 3}


FEEDS = {
    "syntax": {"x": values(2, 4), "index": np.array([3, 1], np.int32), "flag": np.array(True), "count": np.array(2)},
    "functions": {"x": values(2, 4, 6, 6), "label": np.array([2, 1])},
    "wide": {"image": batch(8, 24)["image"]},
}


def twice(program, feeds):
    """Two runs, so that what the first one wrote shows."""
    return {f"{name}.{run}": x for run in (1, 2) for name, x in program.run(feeds).items()}


def losses(step, feeds):
    return {"losses": np.array([step.run(feeds)["loss"] for _ in range(3)])}


def net_step(optimizer, **options):
    return gc.compile(
        gc.load(V1 / "net.dsl", {"N": 4}), "cpu", train=gc.Train(optimizer=OPTIMIZERS[optimizer]()), **options
    )


def resume_fit(path):
    """The file stopped inside its second epoch."""
    history = gc.fit(net_step("adamw"), batch(12), 3, 4, seed=5, checkpoint=path, resume=True, progress=False)
    return {name: np.array([record[name] for record in history]) for name in ("epoch", "step", "loss", "accuracy")}


def builder_program():
    def net(b, width=3):
        x = b.input("x", gc.f32["N", 4])
        gain = b.input("gain", gc.f32[()], default=2.0)
        calls = b.state("calls", gc.i64[()], init=1)
        with b.scope("body"):
            w = b.param("w", gc.f32[4, width], gc.init.Initializer(lambda rng, shape: np.full(shape, 0.25)))
            h = gc.nn.linear(abs(x) ** 2 @ w, width, name="fc", weight_init=gc.init.xavier_uniform())
        h = gc.depend(h * gain - 1 / (2 + h * h) + (-h) % 3 + 2**h, b.assign(calls, calls + 1))
        mask = ((h > 1) & (h <= 9)) | ~(h >= 0) | (h < -5) | (h == 7) & (h != 8)
        rows = sum(row for row in x.transpose(1, 0)).reshape(b.dim("N"), 1)
        h = h + mask.astype(gc.f32) + rows * calls.astype(gc.f32) + x[..., None, 1:3].swap_axes(1, 2).mean([1])
        return {"y": h * (0.5 if b.training else 1), "total": h.sum(0).broadcast_to([2, 4])}

    def outer(b):
        return gc.nn.tanh(model.apply(b.input("z", gc.f32["N", 4]))["y"] / 20)

    model, x = gc.load(net, {"N": 2}, None, {"width": 4}, 1), values(2, 4)
    program = gc.compile(model, "cpu", 1, True, True, "1MiB", disable=["cse"])
    results = twice(program, {"x": x}) | {"calls": program.state_dict()["calls"]}
    results["applied"] = gc.compile(gc.load(outer), "cpu").run({"z": x})["output"]
    train = gc.Train(gc.MSE("sum", "y"), gc.SGD(lambda step: 1e-4), ["body.w"], ["x"])
    step = gc.compile(model, "cpu", train=train)
    results |= {f"step.{name}": y for name, y in twice(step, {"x": x, "label": x}).items()}
    results["evaluated"] = step.evaluate({"x": x, "label": x})["loss"]
    results["trained"] = step.model().state_dict()["body.fc.weight"]
    facts = [model.name, model.dims, repr(model.inputs), repr(model.outputs), program.device, repr(step.inputs)]
    facts += [step.steps, step.rank, step.ranks, step.train is train, list(program.report.as_dict())]
    return results | {"facts": np.array(json.dumps(facts))}


PROGRAMS = {
    "builder": builder_program,
    **{name: lambda name=name: twice(gc.compile(gc.load(V1 / f"{name}.dsl"), "cpu"), FEEDS[name]) for name in FEEDS},
}
