"""Labels that do not count, and indices that are out of range, wherever they come from."""

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, cli, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
CLASSES = 128


def reference(logits, label, ignored=-100):
    """The mean loss in float64, and its gradient."""
    p = np.exp(logits.astype(float))
    p /= p.sum(-1, keepdims=True)
    counts = label != ignored
    target = np.eye(logits.shape[-1])[np.where(counts, label, 0)] * counts[..., None]
    total = max(counts.sum(), 1)
    return -(target * np.log(p)).sum() / total, (p * counts[..., None] - target) / total


# Each way to the labels of the last three positions, with the input's type.
ROUTES = {
    "slice": (gc.i64, lambda label: label[:, 1:]),
    "int32": (gc.i32, lambda label: label.transpose()[1:].transpose()),
    "concat": (gc.i64, lambda label: nn.concat([label[:, 1:2], label[:, 2:]], 1)),
    "gather": (gc.i64, lambda label: nn.gather(label, [1, 2, 3], 1)),
    "arithmetic": (gc.i64, lambda label: ((label + 1) * 1 - 1)[:, 1:]),
    "float": (gc.f32, lambda label: label[:, 1:].astype(gc.i64)),
}


def shifted(route):
    dtype, labels = ROUTES[route]

    def net(b):
        logits = b.input("x", gc.f32["N", 4, CLASSES]) + b.param("bias", gc.f32[CLASSES])
        return {"loss": nn.cross_entropy(logits[:, :-1], labels(b.input("label", dtype["N", 4])))}

    return gc.load(net, {"N": 2})


def feeds_with(value, route="slice"):
    label = np.array([[-7, 5, 127, 0], [999, 3, value, 64]], ROUTES[route][0].numpy)  # column 0 is never a label
    return {"x": normal(2, 4, CLASSES), "label": label}


@pytest.mark.parametrize("route", ROUTES)
def test_computed_labels_are_ignored_or_refused(route, device):
    step = gc.compile(shifted(route), device, train=gc.Train("loss", gc.SGD(0.1, 0.9), gradients=["x"]))
    before = step.state_dict()
    for wrong in -1, -101, CLASSES:
        for call in step.run, step.evaluate:
            with pytest.raises(gc.GraphcError, match=rf"input 'label' .* is {wrong} at .* range 0 to 127$"):
                call(feeds_with(wrong, route))
    assert_same(step.state_dict(), before)
    feeds = feeds_with(-100, route)
    results, (loss, gradient) = step.run(feeds), reference(feeds["x"][:, :-1], feeds["label"][:, 1:].astype(int))
    assert list(results) == ["loss", "x.grad"] and step.steps == 1
    assert_close(results["loss"], loss)
    assert_close(results["x.grad"][:, :-1], gradient)


def test_files_keep_the_check(folder):
    gc.compile(shifted("slice"), "cpu").save("tuned.onnx")
    gc.export(shifted("slice"), "portable.onnx")
    feeds = feeds_with(-100)
    expected = {"loss": reference(feeds["x"][:, :-1], feeds["label"][:, 1:])[0]}
    for path in "tuned.onnx", "portable.onnx":
        assert_close(gc.open(path, "cpu").run(feeds), expected)
        with pytest.raises(gc.GraphcError, match="out of the range"):
            gc.open(path, "cpu").run(feeds_with(-1))
    assert_close(run_stock("portable.onnx", feeds), expected)
    with pytest.raises(Exception, match="Out of range"):
        run_stock("portable.onnx", feeds_with(-1))


def test_a_label_that_the_weights_decide_is_checked_after_the_run(folder, device):
    def net(b):
        logits = nn.linear(b.input("x", gc.f32["N", 3]), 4)
        return {"loss": nn.cross_entropy(logits, nn.argmax(logits) * 0 + b.input("shift", gc.i64[()]))}

    step, unbroken = (gc.compile(gc.load(net), device, train=gc.Train("loss", gc.Adam(0.1))) for _ in range(2))
    feeds = {"x": normal(2, 3), "shift": 3}
    step.run(feeds), unbroken.run(feeds)
    for wrong in -1, 4:
        with pytest.raises(gc.GraphcError, match=f"is {wrong} at .* range 0 to 3"):
            step.evaluate(feeds | {"shift": wrong})
        with pytest.raises(gc.GraphcError, match=f"is {wrong} at .* range 0 to 3"):
            step.run(feeds | {"shift": wrong})
    assert_same(step.run(feeds), unbroken.run(feeds))


def test_other_indices_are_checked_too(device):
    def net(b):
        position = b.state("position", gc.i64[()])
        b.assign(position, position + 1)
        return nn.embedding(b.input("token", gc.i64[3])[1:] + 1, 5, 2) + nn.gather(nn.tensor([1.0, 2.0]), position)

    program = gc.compile(gc.load(net), device)
    with pytest.raises(gc.GraphcError, match=r"input 'token' for embedding_0 .* is 5 at \[1\]"):
        program.run({"token": [0, 0, 4]})
    for _ in range(2):
        program.run({"token": [9, 0, 3]})
    with pytest.raises(gc.GraphcError, match="is 2 at"):
        program.run({"token": [0, 0, 0]})
    with pytest.raises(gc.GraphcError, match=r"a constant index .* is -1 at"):
        gc.compile(gc.load(lambda b: nn.cross_entropy(b.input("x", gc.f32[2, 3]), nn.tensor([1, -1]))), device)


def classifier(shape=("N", 5)):
    return gc.load(lambda b: b.input("x", gc.f32[shape]) * b.param("w", gc.f32[()], 1.0))


@pytest.mark.parametrize("ignored", [-100, 255, 0])
def test_the_mean_is_over_the_rows_that_count(ignored, device):
    loss = gc.CrossEntropy(**({} if ignored == -100 else {"ignore_index": ignored}))
    step = gc.compile(classifier(), device, train=gc.Train(loss, None, gradients=["x"]))
    for label in np.array([1, ignored, 4, ignored]), np.full(3, ignored):
        x = normal(len(label), 5)
        results, (loss, gradient) = step.run({"x": x, "label": label}), reference(x, label, ignored)
        assert_close(results["loss"], loss)
        assert_close(results["x.grad"], gradient)
    assert results["loss"] == 0 and not results["x.grad"].any()
    with pytest.raises(gc.GraphcError, match=r"'label' holds -1 at \[1\], out of the range 0 to 4"):
        step.run({"x": normal(2, 5), "label": [ignored, -1]})


def test_other_reductions_and_no_ignored_label():
    feeds = {"x": np.array([[0, 0, 0, 0, 0], [-np.inf, 0, 0, 0, 0]]), "label": [2, -100]}
    for reduction, expected in ("sum", np.log(5)), ("none", [np.log(5), 0]):
        step = gc.compile(classifier(), "cpu", train=gc.Train(gc.CrossEntropy(reduction)))
        assert_close(step.evaluate(feeds)["loss"], expected)
    with pytest.raises(gc.GraphcError, match="holds -100"):
        gc.compile(classifier(), "cpu", train=gc.Train(gc.CrossEntropy(ignore_index=None))).run(feeds)


def test_an_ignored_label_is_no_index_for_another_use():
    def net(b):
        token = b.input("token", gc.i64["N"])
        return {"loss": nn.cross_entropy(nn.embedding(token, 5, 5), token)}

    with pytest.raises(gc.GraphcError, match="holds -100"):
        gc.compile(gc.load(net), "cpu").run({"token": [1, -100]})


def test_an_epochs_loss_and_accuracy_leave_out_ignored_labels():
    x, label = normal(9, 5), np.array([-100, -100, -100, 1, -100, -100, 0, 2, 4])
    step = gc.compile(classifier(), "cpu", train=gc.Train(optimizer=gc.SGD(0)))
    data = {"x": x, "label": label}
    (record,) = gc.fit(step, data, 1, 3, shuffle=False, evaluate=data, progress=False)
    assert record["loss"] == record["eval_loss"] == pytest.approx(reference(x, label)[0])
    assert record["accuracy"] == record["eval_accuracy"] == (x.argmax(1) == label).sum() / 4


def test_labels_that_fit_another_axis_suggest_it(folder, capsys):
    data = {"x": normal(2, 9, 4, 5), "label": np.full((2, 4, 5), 8)}
    step = gc.compile(classifier(("N", 9, 4, 5)), "cpu", train=gc.Train())
    calls = [
        lambda: step.run(data),
        lambda: step.evaluate(data | {"label": data["label"][:, None]}),
        lambda: gc.fit(step, data),
        lambda: gc.load(lambda b: nn.cross_entropy(b.input("x", gc.f32[2, 9, 7]), b.input("y", gc.i64[2, 7]))),
    ]
    for call in calls:
        with pytest.raises(gc.GraphcError, match="pass axis=1"):
            call()
    np.savez("data.npz", **data)
    (folder / "net.dsl").write_text("model net[N](x: f32[N, 9, 4, 5]) -> y { return conv2d(x, 9, 1) }")
    words = ["train", "net.dsl", "-i", "x=data.npz", "-i", "label=data.npz"]
    assert "--class-axis 1" in cli(capsys, *words).err
    assert "loss" in cli(capsys, *words, "--class-axis", "1", "--ignore-index", "3").out
