"""Accumulation, `loss` and `eval_loss` equal one large batch, however the rows and the labels are spread."""

import numpy as np
import pytest

import graphc as gc
from graphc import nn
from tests.helpers import assert_close, assert_same, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")
ROWS, LENGTH = 11, 3
MASK = np.float32(np.arange(ROWS * LENGTH).reshape(ROWS, LENGTH) % 11 < np.arange(ROWS)[:, None] - 3)  # none in 4 rows
CLASSES = np.where(MASK, np.arange(ROWS * LENGTH).reshape(ROWS, LENGTH) % 4, -100)
TARGET = normal(ROWS, LENGTH, 4, seed=1)


def net(b, rows="N"):
    return nn.linear(b.input("x", gc.f32[rows, "T", 5]), 4, name="fc")


def errors(b, y):
    return ((y - b.input("target", y.type)) ** 2).sum(-1)


def masked(join):
    return lambda b, y: join(errors(b, y), b.input("mask", gc.f32[y.shape[:2]]))


def classes(b, y):
    return b.input("label", gc.i64[y.shape[:2]])


def with_two_heads(b, y):
    label = classes(b, y)
    return nn.cross_entropy(y, label) + 0.3 * nn.cross_entropy(y * y, label)


LOSSES = {
    "ignored labels": (gc.CrossEntropy(), {"label": CLASSES}),
    "class weights": (gc.CrossEntropy(weight=[1, 0, 5, 2], label_smoothing=0.1), {"label": CLASSES}),
    "a sum": (gc.MSE("sum"), {"label": TARGET}),
    "no reduction": (gc.L1("none"), {"label": TARGET}),
    "pixels": (gc.Huber(), {"label": TARGET}),
    "a function of a built-in": (lambda b, y: -2 * -nn.cross_entropy(y, classes(b, y)), {"label": CLASSES}),
    "two heads": (with_two_heads, {"label": CLASSES}),
    "a penalty": (lambda b, y: errors(b, y).mean() + (b.param("w", gc.f32[2], 1.0) ** 2).sum(), {"target": TARGET}),
    "an own sum": (lambda b, y: errors(b, y).mean(1).sum() / 2, {"target": TARGET}),
    "a sum over the size": (lambda b, y: errors(b, y).sum() / y.shape[0], {"target": TARGET}),
    "a mean times the size": (lambda b, y: errors(b, y).mean(1).mean() * y.shape[0], {"target": TARGET}),
    "terms over the size": (lambda b, y: (errors(b, y) / y.shape[0]).sum(), {"target": TARGET}),
    "a mean over the rows, summed": (lambda b, y: errors(b, y).mean(0).sum(), {"target": TARGET}),
    "shares of a mask": (masked(lambda e, m: (e * (m / (m.sum() + 1e-9))).sum()), {"target": TARGET, "mask": MASK}),
    "a mask over its mean": (masked(lambda e, m: (e * m / (m.mean() + 1e-9)).mean()), {"target": TARGET, "mask": MASK}),
    "a dot product": (masked(lambda e, m: e.reshape(-1) @ m.reshape(-1) / (m.sum() + 1e-9)), {"target": TARGET, "mask": MASK}),
    "a mask with a floor": (masked(lambda e, m: (e * m).sum() / nn.maximum(m.sum(), 1)), {"target": TARGET, "mask": MASK}),
    "a mask's reciprocal": (masked(lambda e, m: (e * m).mean() * (1 / (m.mean() + 1e-9))), {"target": TARGET, "mask": MASK}),
}  # fmt: skip


def step_for(loss, rate=0.1, **train):
    return gc.compile(gc.load(net, {"N": 4, "T": LENGTH}), "cpu", train=gc.Train(loss, gc.SGD(rate), **train))


@pytest.mark.parametrize("name", LOSSES)
def test_batches_of_4_4_and_3_rows_count_as_one(name):
    loss, data = LOSSES[name]
    data = data | {"x": normal(ROWS, LENGTH, 5)}
    whole, parts = step_for(loss), step_for(loss, accumulate=4)
    (record,) = gc.fit(parts, data, batch_size=4, shuffle=False, evaluate=data, progress=False)
    assert record["loss"] == pytest.approx(whole.run(data)["loss"].mean(), rel=1e-5)
    assert_close(parts.state_dict(), whole.state_dict())
    assert record["eval_loss"] == pytest.approx(whole.evaluate(data)["loss"].mean(), rel=1e-5)


@pytest.mark.peers
def test_a_pytorch_modules_own_loss():
    import torch

    class Scoring(torch.nn.Linear):
        def forward(self, x, labels):
            scores = super().forward(x).transpose(1, 2)
            return {"loss": torch.nn.functional.cross_entropy(scores, labels, label_smoothing=0.2)}

    module, data = Scoring(5, 4), {"x": torch.tensor(normal(7, LENGTH, 5)), "labels": torch.tensor(CLASSES[4:])}
    step = gc.compile(gc.from_torch(module, data), "cpu", train=gc.Train("loss", gc.SGD(0.1), accumulate=2))
    (record,) = gc.fit(step, data, batch_size=4, shuffle=False, progress=False)
    (loss := module(**data)["loss"]).backward()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_close(step.state_dict()["weight"], (module.weight - 0.1 * module.weight.grad).detach().numpy())


def test_the_update_is_that_of_float64():
    x, step = normal(ROWS, LENGTH, 5), step_for(gc.CrossEntropy(), accumulate=2)
    weight, bias = (w.astype(float) for w in step.state_dict().values())
    step.run({"x": x[:6, :2], "label": CLASSES[:6, :2]})
    step.run({"x": x[6:], "label": CLASSES[6:]})
    counts = MASK.astype(bool) & ((np.arange(ROWS)[:, None] >= 6) | (np.arange(LENGTH) < 2))
    scores = np.exp(x[counts] @ weight.T + bias)
    slopes = scores / scores.sum(1, keepdims=True) - np.eye(4)[CLASSES[counts]]
    assert_close(step.state_dict()["fc.weight"], weight - 0.1 * slopes.T @ x[counts] / counts.sum())


@pytest.mark.parametrize(
    "loss", [lambda y: (y * y).sum() / y.shape[0], lambda y: (y * y).sum() * (1 / 4), lambda y: (y * y).sum(1).mean(0).sum()]
)  # fmt: skip
def test_a_sum_over_a_fixed_size_is_a_mean(loss):
    model, x = gc.load(net, {"T": LENGTH}, options={"rows": 4}), normal(8, LENGTH, 5)
    step = gc.compile(model, "cpu", train=gc.Train(loss, gc.SGD(0.1), accumulate=2))
    gc.fit(step, {"x": x}, progress=False)
    (whole := step_for(lambda y: (y * y).sum() / 8)).run({"x": x})
    assert_close(step.state_dict(), whole.state_dict())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batch_name", ["N", "graphs"])
def test_a_batch_axis_that_is_not_the_first(reduction, batch_name):
    model = gc.load(lambda b: nn.linear(b.input("x", gc.f32["T", batch_name, 5]).mean(0), 4))
    whole, parts = (gc.compile(model, "cpu", train=gc.Train(gc.CrossEntropy(reduction), accumulate=k)) for k in (1, 2))
    x, label = normal(3, 7, 5) * np.arange(7)[:, None], np.arange(7) % 4
    (record,) = gc.fit(parts, [{"x": x[:, rows], "label": label[rows]} for rows in (slice(6), slice(6, 7))])
    assert record["loss"] == pytest.approx(whole.run({"x": x, "label": label})["loss"], rel=1e-5)
    assert_close(parts.state_dict(), whole.state_dict(), 1e-6)


def test_a_minor_term_counts_by_the_divisor_of_the_major_one():
    def loss(b, y):
        return nn.cross_entropy(y, classes(b, y)) + 1e-4 * (y * y).mean()

    whole, parts, data = step_for(loss), step_for(loss, accumulate=3), {"x": normal(ROWS, LENGTH, 5), "label": CLASSES}
    whole.run(data), gc.fit(parts, data, batch_size=4, shuffle=False)
    assert_close(parts.state_dict(), whole.state_dict(), 1e-4)


def test_a_loss_with_no_divisor_is_weighed_by_rows():
    def root(y):
        return nn.sqrt((y * y).mean())

    parts, step = [{"x": normal(rows, LENGTH, 5, seed=rows)} for rows in (1, 3)], step_for(root, accumulate=2)
    alone = gc.compile(gc.load(net), "cpu", train=gc.Train(root, None))
    first, second = map(alone.run, parts)
    (record,) = gc.fit(step, parts, progress=False)
    assert record["loss"] == pytest.approx((first["loss"] + 3 * second["loss"]) / 4)
    gradient = (first["fc.bias.grad"] + 3 * second["fc.bias.grad"]) / 4
    assert_close(step.state_dict()["fc.bias"], gc.load(net).state_dict()["fc.bias"] - 0.1 * gradient)


class Refilling:
    """A loader of unknown length that fills the same arrays again."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        batch = {name: x[:2].copy() for name, x in self.data.items()}
        for first in range(0, 10, 2):
            for name, x in batch.items():
                x[:] = self.data[name][first : first + 2]
            yield batch


@pytest.mark.parametrize("source", [dict, Refilling])
def test_each_epoch_ends_its_group_and_the_schedule_counts_updates(source, folder):
    data, rates = {"x": normal(10, LENGTH, 5), "label": TARGET[:10]}, [0.3, 0.2, 0.1, 0.05]
    whole, parts, resumed = step_for(gc.MSE(), rates), *(step_for(gc.MSE(), rates, accumulate=3) for _ in range(2))
    options = {"shuffle": False, "progress": False}
    gc.fit(whole, data, 2, 6, **options)
    gc.fit(parts, source(data), 2, 2, max_steps=7, checkpoint="ck", **options)
    gc.fit(resumed, source(data), 2, 2, checkpoint="ck", resume=True, **options)
    assert_close(resumed.state_dict(), whole.state_dict())
    before = resumed.state_dict()
    with pytest.raises(gc.GraphcError, match="ran out: it has 4"):
        gc.fit(resumed, data, 1, 2)
    assert_same(resumed.state_dict(), before)


def convolved(b, channels):
    return nn.conv2d(b.input("x", gc.f32["N", 2, 4, 4]), channels, 1) * 2


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (lambda b: convolved(b, 3), gc.CrossEntropy(dense=True), "on which axis(.|\n)*axis=1"),
        (lambda b: nn.conv1d(b.input("x", gc.f32["N", 2, 7]), 3, 1), gc.CrossEntropy(dense=True), "on which axis"),
        (lambda b: convolved(b, 1), gc.CrossEntropy(axis=1), "over one class"),
        (
            lambda b: b.input("x", gc.f32[4, 4]) * 2,
            lambda x, y: nn.cross_entropy(y[:, :1], x[:, 1:2]),
            "over one class",
        ),
    ],
)
def test_classes_that_cannot_be_meant_are_refused(model, loss, message):
    with pytest.raises(gc.GraphcError, match=message):
        gc.compile(gc.load(model), "cpu", train=gc.Train(loss))


@pytest.mark.parametrize(("last", "axis"), [(lambda x: x, 3), (lambda x: nn.linear(x, 4), -1)])
def test_dense_labels_on_the_last_of_four_axes(last, axis):
    step = gc.compile(
        gc.load(lambda b: last(convolved(b, 3))), "cpu", train=gc.Train(gc.CrossEntropy(dense=True, axis=axis))
    )
    loss, y = step.run({"x": normal(2, 2, 4, 4), "label": np.full((2, 3, 4, 4), 0.25)}).values()
    assert loss == pytest.approx((np.log(np.exp(y).sum(3)) - y.mean(3)).mean(), rel=1e-5)
