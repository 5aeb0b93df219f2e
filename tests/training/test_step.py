"""Optimizers, losses, freezing, dropout and checkpoints."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import save_file

import graphc as gc
from graphc.frontend.model import definition_of
from tests.helpers import assert_close, assert_same, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn


def net(b):
    x = nn.tanh(nn.batch_norm(nn.linear(b.input("x", gc.f32["N", 4]), 8, bias=False, name="first"), name="bn"))
    b.param("idle", gc.f32[2], 1.0)
    return {"logits": nn.linear(x, 3, name="head")}


def batch(seed=0, rows=6):
    return {"x": normal(rows, 4, seed=seed), "label": (np.arange(rows) + seed) % 3}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "arguments", "ours"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {}),
        ("SGD", {"momentum": 0.5, "dampening": 0.3, "maximize": True}, {}),
        ("SGD", {"weight_decay": 0.1}, {"no_decay": ["bn.*", "*.bias"], "loss_scale": 4, "clip_norm": 0.05}),
        ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}, {"clip_norm": 100.0}),
        ("Adam", {"betas": (0.5, 0.1), "amsgrad": True}, {}),
        ("AdamW", {}, {}),
        ("AdamW", {"weight_decay": 0.5}, {"no_decay": "head"}),
    ],
)
def test_optimizers_match_pytorch(name, arguments, ours, device):
    import torch

    from graphc.ir.keys import matches
    from tools.torch_models import sequence, with_weights

    model, rates = gc.load(net), [0.1, 0.05, 0.2, 0.01]
    optimizer = getattr(gc, name)(rates, **arguments, **ours)
    step = gc.compile(model, device, train=gc.Train(optimizer=optimizer))
    t = torch.nn
    twin = sequence(first=t.Linear(4, 8, bias=False), bn=t.BatchNorm1d(8), tanh=t.Tanh(), head=t.Linear(8, 3))
    twin = with_weights(twin, {key: w for key, w in model.state_dict().items() if key != "idle"}).double()
    groups = [
        {"params": [w]} | ({"weight_decay": 0} if matches(key, optimizer.no_decay) else {})
        for key, w in twin.named_parameters()
    ]
    theirs = getattr(torch.optim, name)(groups, **arguments)
    for index, rate in enumerate(rates):
        feeds = batch(index, 6 + index)
        theirs.zero_grad()
        loss = t.functional.cross_entropy(twin(torch.tensor(feeds["x"]).double()), torch.tensor(feeds["label"]))
        (loss / ours.get("loss_scale", 1)).backward()
        t.utils.clip_grad_norm_(twin.parameters(), ours.get("clip_norm", np.inf))
        for group in theirs.param_groups:
            group["lr"] = rate
        theirs.step()
        assert_close(step.run(feeds)["loss"], loss.item())
    state = step.state_dict()
    assert (state.pop("idle") == 1).all()
    assert_close(state, {key: twin.state_dict()[key].numpy() for key in state}, 2e-5)


def test_rates_come_from_a_number_an_iterable_or_a_function():
    def distance(lr):
        model = gc.load(lambda b: {"loss": b.param("w", gc.f32[()])})
        step = gc.compile(model, train=gc.Train("loss", gc.SGD(lr)))
        for _ in range(3):
            step.run({})
        assert len(step._executor.machine.loaded) == 1
        return -step.state_dict()["w"]

    rates = [2, np.float32(2), [1, 2, 3], np.arange(1, 4), itertools.count(1), lambda step: step + 1]
    assert [distance(lr) for lr in rates] == [6] * 6


def test_bad_input_changes_no_state():
    step = gc.compile(gc.load(net), train=gc.Train(optimizer=gc.SGD([0.1, 0.1])))
    step.run(batch())
    state = step.state_dict()
    for label, message in [
        ([3] * 6, "holds 3 at .* 0 to 2"),
        ([-1] * 6, "holds -1"),
        ([0] * 5, "shape"),
        ([0.5] * 6, "float64"),
    ]:
        with pytest.raises(gc.GraphcError, match=message):
            step.run(batch() | {"label": label})
    assert_same(step.state_dict(), state)
    step.run(batch())
    state = step.state_dict()
    with pytest.raises(gc.GraphcError, match="ran out: it has 2, and this is step 3"):
        step.run(batch())
    assert_same(step.state_dict(), state)
    step.run(batch() | {"lr": 0.0})
    assert_same({"w": step.state_dict()["head.weight"]}, {"w": state["head.weight"]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gc.Train(optimizer=gc.SGD(-1)), "learning rate"),
        (lambda: gc.Train(optimizer=gc.SGD(nesterov=True)), "nesterov needs momentum"),
        (lambda: gc.Train(optimizer=gc.Adam(betas=(0.9, 1.0))), "betas"),
        (lambda: gc.Train(optimizer=gc.SGD(no_decay=["norm.*"])), "matches no key"),
        (lambda: gc.Train(freeze=["frist.*"]), "matches no key"),
        (lambda: gc.Train(freeze=["*"]), "no parameter that can be trained"),
        (lambda: gc.Train("logit"), "did you mean 'logits'"),
        (lambda: gc.Train(lambda y, label: y), "b.input"),
        (lambda: gc.Train(gc.CrossEntropy("average")), "reduction"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(gc.GraphcError, match=message):
        gc.compile(gc.load(net), train=make())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction, device):
    x, label = normal(2, 3, 5), np.array([[0, 4, 2], [1, 1, 3]])
    log_p = x - np.log(np.exp(x.astype(float)).sum(-1, keepdims=True))
    dense = np.abs(normal(2, 3, 5, seed=1))
    picked = -np.take_along_axis(log_p, label[..., None], -1)[..., 0]
    cases = [
        (gc.CrossEntropy(reduction), x, label, picked),
        (gc.CrossEntropy(reduction), x, label[..., None].astype(np.int32), picked),
        (gc.CrossEntropy(reduction, axis=1), x.transpose(0, 2, 1), label, picked),
        (gc.CrossEntropy(reduction, from_logits=False), np.exp(log_p), label, picked),
        (gc.CrossEntropy(reduction, dense=True), x, dense, -(dense * log_p).sum(-1)),
        (gc.MSE(reduction), x, dense, (x - dense) ** 2),
    ]
    for loss, feed, target, losses in cases:
        model = gc.load(lambda b, shape=feed.shape[1:]: b.input("x", gc.f32["N", *shape]))
        results = gc.compile(model, device, train=gc.Train(loss, None, gradients=["x"])).run(
            {"x": feed, "label": target}
        )
        assert_close(results["loss"], {"mean": np.mean, "sum": np.sum, "none": np.array}[reduction](losses))
        assert results["x.grad"].shape == feed.shape


def test_frozen_layers_stay_as_they_are_and_cost_no_work(device):
    model = gc.load(net)
    whole, frozen = (
        gc.compile(model, device, train=gc.Train(freeze=keys)) for keys in ([], ["first.*", "bn.weight", "bn.bias"])
    )
    assert_close(frozen.run(batch())["logits"], gc.compile(model, device).run({"x": batch()["x"]})["logits"])
    changed = [key for key, w in frozen.state_dict().items() if (w != model.state_dict()[key]).any()]
    assert changed == ["head.weight", "head.bias"]
    assert len(frozen._executor.plans.graph.nodes) < len(whole._executor.plans.graph.nodes) / 2


def test_stop_gradient():
    def scaled(b):
        w = b.param("w", gc.f32[()], 3.0)
        return {"loss": w * nn.stop_gradient(w)}

    assert gc.compile(gc.load(scaled), train=gc.Train("loss", None)).run({})["w.grad"] == 3


def test_the_trained_model_is_a_snapshot_and_the_source_never_changes(folder, device):
    model = gc.load(net)
    start, step, feeds = (
        model.state_dict(),
        gc.compile(model, device, train=gc.Train(optimizer=gc.SGD(0.5))),
        {"x": normal(9, 4)},
    )
    step.run(batch())
    trained, live = step.model(), step.evaluate(feeds)
    step.run(batch())
    assert_same(model.state_dict(), start)
    assert_close(gc.compile(trained, device).run(feeds), live)
    gc.export(trained, "net.onnx")
    assert_close(run_stock("net.onnx", feeds), live)
    assert list(step.evaluate(batch())) == ["loss", "logits"]


def test_a_step_goes_on_from_its_tuned_and_portable_files(folder):
    def dropping(b):
        return nn.dropout(net(b)["logits"], 0.25)

    model, train = gc.load(dropping, dims={"N": 6}), gc.Train(optimizer=gc.SGD(0.1, momentum=0.9))
    step = gc.compile(model, "cpu", train=train)
    step.save("tuned.onnx")
    gc.export(model, "portable.onnx", train=train)
    programs = [gc.open(name, "cpu") for name in ("tuned.onnx", "portable.onnx")]
    for seed in range(3):
        expected = step.run(batch(seed))
        for program in programs:
            assert_close(program.run(batch(seed)), expected)


def test_dropout_masks_look_independent(device):
    def masks(b):
        x = b.input("x", gc.f32[100_000]) * b.param("w", gc.f32[()], 1.0)
        return {"a": nn.dropout(x, 0.3), "b": nn.dropout(x, 0.3)}

    draws = []
    for seed in 0, 1:
        step = gc.compile(gc.load(masks, seed=seed), device, train=gc.Train(lambda a: a.sum(), gc.SGD(0)))
        for _ in range(3):
            results = step.run({"x": np.ones(100_000, np.float32)})
            np.testing.assert_allclose(np.unique(results["a"]), [0, 1 / 0.7], rtol=1e-6)
            draws += [results["a"] == 0, results["b"] == 0]
    noise = 5 / np.sqrt(100_000)  # five standard errors
    assert all(abs(draw.mean() - 0.3) < noise * 0.46 for draw in draws)
    shifted = [np.roll(draws[0], lag) for lag in (1, 2, 3, 28, 64, 784, 1024)]
    correlations = np.corrcoef(draws + shifted)
    assert abs(correlations - np.eye(len(correlations))).max() < noise
    triples = draws[0][:-2] & draws[0][1:-1] & draws[0][2:]
    assert triples.mean() == pytest.approx(0.027, abs=0.004)


def test_a_checkpoint_restores_everything_and_serves_as_weights(folder, device):
    train = gc.Train(optimizer=gc.Adam(lambda step: 0.1 / (1 + step)), freeze=["first"])
    step = gc.compile(gc.load(net), device, train=train)
    step.run(batch())
    step.save_checkpoint("ck.safetensors", {"note": 1})
    assert_same(gc.load(net, weights="ck.safetensors").state_dict(), step.state_dict())
    other = gc.compile(gc.load(net, seed=9), device, train=train)
    assert other.load_checkpoint("ck.safetensors") == {"note": 1}
    assert_same(other.run(batch(1)), step.run(batch(1)))
    assert_same(other.state_dict(), step.state_dict())


def test_a_checkpoint_that_does_not_fit_changes_nothing(folder):
    gc.compile(gc.load(lambda b: nn.linear(b.input("x", gc.f32["N", 4]), 3)), train=gc.Train()).save_checkpoint("model")
    gc.compile(gc.load(net, seed=1), train=gc.Train(optimizer=gc.Adam())).save_checkpoint("optimizer")
    gc.compile(gc.load(net, seed=1), train=gc.Train()).save_checkpoint("good")
    data = (folder / "good").read_bytes()
    (folder / "short").write_bytes(data[:-5])
    (folder / "flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    (folder / "newer").write_bytes(data.replace(b'\\"format\\": 1', b'\\"format\\": 2'))
    save_file(gc.load(net).state_dict(), "weights")
    step = gc.compile(gc.load(net), train=gc.Train())
    faults = {
        "model": "does not fit the model",
        "optimizer": "optimizer state",
        "short": "damaged",
        "flipped": "checksum",
    }
    for name, message in (faults | {"newer": "format version 2", "weights": "not a checkpoint"}).items():
        with pytest.raises(gc.GraphcError, match=message):
            step.load_checkpoint(name)
    assert_same(step.state_dict(), gc.load(net).state_dict())


def test_weights_that_overflowed_do_not_replace_a_checkpoint(folder):
    model = gc.load(lambda b: {"loss": b.param("w", gc.f32[()]) * 1e30})
    step = gc.compile(model, train=gc.Train("loss", gc.SGD(1e30)))
    step.save_checkpoint("ck")
    assert step.run({})["loss"] == 0
    with pytest.raises(gc.GraphcError, match="'w' is not finite after step 1"):
        step.save_checkpoint("ck")
    assert gc.load(definition_of(model).source.function, weights="ck").state_dict()["w"] == 0


def test_a_fed_rate_is_checked_and_a_saved_step_keeps_the_last_one(folder):
    step = gc.compile(gc.load(net, dims={"N": 6}), "cpu", train=gc.Train(optimizer=gc.SGD([0.1, 0.0])))
    for mistake in lambda: step.run(batch() | {"lr": np.nan}), lambda: gc.SGD({0: 0.1, 5: 0.01}):
        with pytest.raises(gc.GraphcError, match="learning rate"):
            mistake()
    step.run(batch())
    loss = step.run(batch())["loss"]
    step.save("step.onnx")
    opened = gc.open("step.onnx")
    assert [opened.run(batch())["loss"] for _ in range(2)] == [loss, loss]


@pytest.mark.parametrize("loss", ["extra", lambda extra: extra])
def test_a_loss_that_exists_only_in_training_is_not_evaluated(loss):
    def with_extra(b):
        outputs = net(b)
        return outputs | ({"extra": outputs["logits"].sum()} if b.training else {})

    assert list(gc.compile(gc.load(with_extra), train=gc.Train(loss)).evaluate({"x": normal(2, 4)})) == ["logits"]
