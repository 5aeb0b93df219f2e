"""Accumulation, groups, averages and losses, beside PyTorch in float64."""

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, normal, run_stock, trained_looking
from tests.recipes.small import batch, everything, net, step_for

pytestmark = pytest.mark.usefixtures("quick_compiler")


def in_pytorch(weights, features, runs):
    import torch
    from torch import nn

    from tools.torch_models import sequence, with_weights

    body = sequence(fc=nn.Linear(5, 6, bias=False), bn=nn.BatchNorm1d(6))
    twin = with_weights(sequence(body=body, tanh=nn.Tanh(), head=nn.Linear(6, 3)), weights).double()
    twin.head.bias.requires_grad_("trainable" not in features)
    options = {"label_smoothing": 0.1, "weight": torch.tensor([1, 2, 0.5]).double()} if "loss" in features else {}
    optimizers, count = [torch.optim.SGD(twin.parameters(), 1e-3)], 3 if "accumulate" in features else 1
    if "optimizer" in features:
        optimizers = [
            torch.optim.SGD(body.parameters(), 0.2, 0.9, 0.1),
            torch.optim.AdamW(twin.head.parameters(), 0.02),
        ]
    averaged = torch.optim.swa_utils.AveragedModel(twin, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    class_weights = options["weight"].numpy() if options else np.ones(3)
    losses, divisors = [], [class_weights[y[y >= 0]].sum() for y in (batch(run)["label"] for run in range(runs))]
    for run in range(runs):
        x, label = map(torch.from_numpy, batch(run).values())
        loss = nn.functional.cross_entropy(twin(x.double()), label, **options)
        (loss * divisors[run] / sum(divisors[run - run % count :][:count])).backward()
        losses.append(loss.item())
        if (run + 1) % count == 0:
            if "optimizer" in features:
                optimizers[0].param_groups[0]["lr"] = 0.2 / (1 + run // count)
                nn.utils.clip_grad_norm_(body.parameters(), 0.3)
            for optimizer in optimizers:
                optimizer.step()
            twin.zero_grad()
            averaged.update_parameters(twin)
    return losses, *({key: each.state_dict()[key].numpy() for key in weights} for each in (twin, averaged.module))


@pytest.mark.peers
@pytest.mark.parametrize("features", [*([name] for name in everything()), list(everything())], ids="+".join)
def test_each_feature_alone_and_all_together(features):
    step = step_for(**{name: everything()[name] for name in features})
    losses, weights, averages = in_pytorch(step.state_dict(), features, 12)
    assert [step.run(batch(run))["loss"] for run in range(12)] == pytest.approx(losses, rel=1e-5)
    if "ema" in features:
        assert_close(step.state_dict(ema=True), averages)
        expected = gc.compile(gc.load(net, weights=averages), "cpu").run({"x": batch(0)["x"]})
        assert_close(step.evaluate({"x": batch(0)["x"]}, ema=True), expected)
        assert_close(step.model(ema=True).state_dict(), averages)
    assert_close(step.state_dict(), weights)


@pytest.mark.peers
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction):
    import torch
    from torch.nn import functional as F

    x, soft, weight = (
        normal(4, 3, 2) * 3,
        np.random.default_rng(0).random((4, 3, 2)),
        torch.tensor([1, 0, 2.5]).double(),
    )
    x[0, 0], classes = (60, -60), np.array([[0, 1], [2, -100], [2, 0], [1, 0]])
    cases = [
        (gc.CrossEntropy(reduction, axis=1, label_smoothing=0.2, weight=weight), classes, F.cross_entropy, {"label_smoothing": 0.2, "weight": weight}),
        (gc.CrossEntropy(reduction, axis=1, dense=True, label_smoothing=0.2, weight=weight), soft, F.cross_entropy, {"label_smoothing": 0.2, "weight": weight}),
        (gc.BinaryCrossEntropy(reduction, pos_weight=weight[1:]), soft, F.binary_cross_entropy_with_logits, {"pos_weight": weight[1:]}),
        (gc.L1(reduction), soft, F.l1_loss, {}),
        (gc.Huber(reduction, delta=2), soft, F.huber_loss, {"delta": 2}),
    ]  # fmt: skip
    model = gc.load(lambda b: b.input("x", gc.f32["N", 3, 2]) * 1, {"N": 4})
    for loss, label, function, options in cases:
        results = gc.compile(model, "cpu", train=gc.Train(loss, None, gradients=["x"])).run({"x": x, "label": label})
        leaf = torch.tensor(x).double().requires_grad_()
        (expected := function(leaf, torch.from_numpy(label), reduction=reduction, **options)).sum().backward()
        assert_close(results["loss"], expected.detach().numpy())
        assert_close(results["x.grad"], leaf.grad.numpy())


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_resuming_inside_an_accumulation(precision, folder):
    step, resumed = (step_for({"p": 0.2}, precision, **everything()) for _ in range(2))
    first = step.state_dict()
    for run in range(19):
        step.run(batch(run))
    step.save_checkpoint("run.safetensors")
    resumed.load_checkpoint("run.safetensors")
    assert_same(gc.load(net, weights="run.safetensors", ema=True).state_dict(), step.state_dict(ema=True))
    for run in range(19, 24):
        assert_same(resumed.run(batch(run)), step.run(batch(run)))
    assert_same(resumed.state_dict(ema=True), step.state_dict(ema=True))
    assert not np.array_equal(first["head.weight"], step.state_dict()["head.weight"])


def test_an_overflow_costs_its_group_and_no_more():
    step, plain = step_for(precision="f16", accumulate=2), step_for(accumulate=2)
    while step.loss_scale > 1024:
        before, scale = step.state_dict(), step.loss_scale
        step.run(batch(0) | {"x": batch(0)["x"] * np.nan})
        assert step.loss_scale == scale
        step.run(batch(1))
        assert step.loss_scale == scale / 2 and np.array_equal(step.state_dict()["head.weight"], before["head.weight"])
    for run in 2, 3:
        step.run(batch(run)), plain.run(batch(run))
    assert_close(*(each.state_dict()["head.weight"] - before["head.weight"] for each in (step, plain)), 1e-2)


def test_the_exported_step_a_tuned_one_and_a_budget(folder):
    recipe, model = everything(), gc.load(net, {"N": 8})
    step, train = step_for(**recipe), gc.Train(**recipe)
    gc.export(model, "step.onnx", train)
    tight = gc.compile(model, "cpu", train=train, memory_budget=step.report.total_bytes)
    step.save("tuned.onnx")
    tuned, state = gc.open("tuned.onnx", "cpu"), {}
    for run in range(7):
        rate = {"lr.0": np.array(0.2 / (1 + run // 3), np.float32)}
        expected, results = step.run(batch(run)), run_stock("step.onnx", batch(run) | state | rate)
        state = {name.removesuffix(".next"): x for name, x in results.items() if name.endswith(".next")}
        assert_close(results["logits"], expected["logits"])
        assert_close(tuned.run(batch(run) | rate), expected)
        assert_same(tight.run(batch(run)), expected)
    assert_close(state["graphc.ema.head.weight"], step.state_dict(ema=True)["head.weight"])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"optimizer": {"hed": gc.SGD(), "*": gc.SGD()}}, "pattern 'hed' matches no key(.|\n)*head"),
        ({"optimizer": {"head": gc.SGD()}}, "no optimizer's pattern matches body"),
        ({"optimizer": {"*": gc.SGD(), "head": gc.Adam()}}, "earlier patterns take all"),
        ({"optimizer": {"*": "sgd"}}, "expected gc.SGD"),
        ({"accumulate": 0}, "cannot accumulate"),
        ({"ema": 1.5}, "from 0 to 1"),
        ({"ema": 0.9, "optimizer": None}, "need an optimizer"),
        ({"loss": gc.CrossEntropy(weight=[1, 2])}, "needs 3 class weights"),
    ],
)
def test_bad_recipes(train, message):
    with pytest.raises(gc.GraphcError, match=message):
        step_for(**train)


@pytest.mark.parametrize("limit", [0.05, 100])
def test_one_clip_norm_for_several_optimizers(limit):
    optimizers = {"body": gc.SGD(0.5, loss_scale=4), "*": gc.SGD(0.1)}
    step = step_for(optimizer=optimizers, clip_norm=limit, gradients=["body", "head"])
    before, results = step.state_dict(), step.run(batch(0))
    gradients = {key: results[f"{key}.grad"].astype(float) for key in before if f"{key}.grad" in results}
    gradients = {key: g / 4 if key.startswith("body") else g for key, g in gradients.items()}
    factor = min(1, limit / np.sqrt(sum((g * g).sum() for g in gradients.values())))
    assert len(gradients) == 5 and (factor < 1) == (limit < 1)
    for key, g in gradients.items():
        assert_close(before[key] - step.state_dict()[key], (0.5 if key.startswith("body") else 0.1) * factor * g, 1e-3)


@pytest.mark.parametrize("source", ["builder", "onnx", pytest.param("torch", marks=pytest.mark.peers)])
def test_a_teacher_runs_as_in_inference_and_stays_as_it_is(source, folder):
    teacher = trained_looking(net, options={"p": 0.5})
    if source == "onnx":
        gc.export(teacher, "teacher.onnx", disable=["fold-bn"])
        teacher = gc.load("teacher.onnx")
    elif source == "torch":
        import torch

        module = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
        teacher = gc.from_torch(module, torch.ones(2, 5))

    def both(b):
        x = b.input("x", gc.f32["N", 5])
        with b.scope("teacher"):
            (soft,) = teacher.apply(x, inference=True).values()
        return {"logits": gc.nn.dropout(gc.nn.linear(x, 3, name="student")), "soft": soft}

    train = gc.Train(lambda logits, soft: gc.nn.mse(logits, soft), gc.AdamW(0.1, weight_decay=0.5))
    step, x = gc.compile(gc.load(both), "cpu", train=train), batch(0)["x"]
    (expected,), before = gc.compile(teacher, "cpu").run({next(iter(teacher.inputs)): x}).values(), step.state_dict()
    for _ in range(2):
        results = step.run({"x": x})
        assert_close(results["soft"], expected)
        assert (results["logits"] == 0).any()  # the student still has its dropout
    changed = {key for key, value in step.state_dict().items() if not np.array_equal(value, before[key])}
    assert changed == {"student.weight", "student.bias"}


@pytest.mark.peers
def test_a_frozen_batch_norm_counts_no_batches():
    import torch

    model = gc.from_torch(torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5)), torch.ones(2, 5))
    step = gc.compile(model, "cpu", train=gc.Train(gc.MSE(), freeze=["0"]))
    step.run({"input": normal(8, 5), "label": normal(8, 5)})
    assert [step.state_dict()[f"{layer}.num_batches_tracked"] for layer in "01"] == [0, 1]
