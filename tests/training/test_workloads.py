"""The reference training programs, against their known answers and against PyTorch."""

import math

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphc as gc
from tests.helpers import EXAMPLES, SWITCHES, assert_close, assert_same, normal, random_feeds

nn = gc.nn


def softmax_cross_entropy(b, logits):
    label = b.input("label", gc.i64["N", 1])
    return -nn.log(nn.gather_elements(nn.softmax(logits), label, 1)).mean()


def test_memory_switches_change_the_arena_and_nothing_else():
    model, train = gc.load(EXAMPLES / "mlp.dsl", dims={"N": 32}), gc.Train(softmax_cross_entropy, gc.Adam(1e-3))
    feeds = {"image": normal(32, 784), "label": np.arange(32)[:, None] % 10}
    steps = [gc.compile(model, "cpu", 2, inplace, reuse, train=train) for inplace, reuse in SWITCHES]
    losses = [[step.run(feeds)["loss"].item() for _ in range(52)] for step in steps]
    assert losses[1:] == losses[:1] * 3 and losses[0][-1] < losses[0][0] / 10
    neither, reuse, inplace, both = (step.report.arena_bytes for step in steps)
    assert both < min(reuse, inplace) and max(reuse, inplace) < neither


def test_softmax_then_cross_entropy_is_stable(device):
    def net(b):
        return {"logits": b.input("x", gc.f32["N", 2]) * b.param("w", gc.f32[()], 1.0)}

    def on_probabilities(b, logits):
        return nn.cross_entropy(nn.softmax(logits), b.input("label", gc.i64["N", 1]), from_logits=False)

    for loss in softmax_cross_entropy, on_probabilities:
        step = gc.compile(gc.load(net), device, train=gc.Train(loss, None))
        results = step.run({"x": [[500.0, 0.0]], "label": [[1]]})
        assert (results["loss"], results["w.grad"]) == (500, 500)


def bn_prelu_step(device, weights=None):
    optimizer = gc.SGD(0.1, momentum=0.9, weight_decay=1e-4, loss_scale=8192)
    model = gc.load(EXAMPLES / "bn_prelu.dsl", dims={"N": 32}, weights=weights)
    return gc.compile(model, device, train=gc.Train(gc.CrossEntropy("sum"), optimizer))


def test_hand_written_batch_norm_on_ones(device):
    step = bn_prelu_step(device)
    for k in 1, 2, 3:
        loss = step.run({"x": np.ones((32, 512), np.float32), "label": np.ones(32, np.int32)})["loss"]
        assert k > 1 or loss / 32 == pytest.approx(6.238325, rel=1e-6)
        state = step.state_dict()
        np.testing.assert_allclose(state["bn.running_mean"], 1 - 0.1**k, rtol=1e-6)
        np.testing.assert_allclose(state["bn.running_var"], 0.1**k, rtol=1e-5)


@pytest.mark.peers
def test_hand_written_batch_norm_on_random_data(device):
    import torch
    from torch.nn import functional as F

    start = gc.load(EXAMPLES / "bn_prelu.dsl").state_dict() | {"prelu.weight": normal(512)}
    step, state = bn_prelu_step(device, start), {key: torch.tensor(w, dtype=torch.float64) for key, w in start.items()}
    parameters = [tensor.requires_grad_() for key, tensor in state.items() if "running" not in key]
    optimizer = torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=1e-4)
    for seed in range(3):
        feeds = random_feeds(step.inputs, 32, 512, seed)
        state["prelu.weight"].data.relu_()
        names = ("running_mean", "running_var", "weight", "bias")
        y = F.batch_norm(torch.tensor(feeds["x"]).double(), *(state[f"bn.{name}"] for name in names), True, 0.9)
        loss = F.cross_entropy(F.prelu(y, state["prelu.weight"]), torch.tensor(feeds["label"]), reduction="sum")
        optimizer.zero_grad()
        (loss / 8192).backward()
        optimizer.step()
        assert_close(step.run(feeds)["loss"], loss.item())
    assert_close(step.state_dict(), {key: tensor.detach().numpy() for key, tensor in state.items()})


def two_steps(net, x, device, rows, no_decay=()):
    """The losses, and the state after each step."""
    optimizer = gc.SGD([0.1, 0.1], momentum=0.9, weight_decay=0.01, loss_scale=1024, no_decay=no_decay)
    step = gc.compile(
        gc.load(lambda b: net(b, b.input("x", gc.f32[x.shape]))), device, train=gc.Train(optimizer=optimizer)
    )
    states = [step.state_dict()]
    losses = []
    for _ in range(2):
        losses.append(step.run({"x": x, "label": np.zeros(rows, np.int32)})["loss"].item())
        states.append(step.state_dict())
    return losses, states


def test_small_program_bias(device):
    def net(b, x):
        return x + b.param("bias", gc.f32[3], 1.0).reshape(3, 1, 1)

    losses, states = two_steps(net, np.ones((1, 3, 3, 3), np.float32), device, 9)
    assert losses == pytest.approx([1.098612] * 2)
    np.testing.assert_allclose(
        [state["bias"] for state in states], np.repeat([[1], [0.999], [0.997101]], 3, 1), rtol=1e-6
    )


def test_small_program_convolution(device):
    x = normal(1, 3, 32, 32)
    losses, states = two_steps(lambda b, x: nn.conv2d(x, 6, 3, pad="same", bias=False, name="conv"), x, device, 192)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x[0].astype(float), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    w, velocity = states[0]["conv.weight"].astype(float), 0
    for loss, state in zip(losses, states[1:], strict=True):
        scores = np.exp(np.einsum("chwij,ocij->ohw", windows, w))
        p = scores / scores.sum(-1, keepdims=True)
        assert loss == pytest.approx(-np.log(p[..., 0]).mean(), rel=1e-5)
        gradient = np.einsum("chwij,ohw->ocij", windows, p - np.eye(32)[0]) / 192
        velocity = 0.9 * velocity + gradient / 1024 + 0.01 * w
        w = w - 0.1 * velocity
        assert_close(state["conv.weight"], w, 1e-6)


def test_small_program_stem(device):
    def net(b, x):
        y = nn.conv2d(x, 64, 7, stride=2, pad="same", bias=False)
        assert y.node.op.pads == (2, 2, 3, 3)
        y = nn.relu(nn.batch_norm(y, name="bn"))
        return nn.linear(nn.flatten(y.mean([2, 3], keepdims=True)), 12, name="fc")

    losses, states = two_steps(net, np.full((32, 3, 224, 224), 0.01, np.float32), device, 32, no_decay=["bn.*"])
    assert np.isfinite(losses).all() and all(np.isfinite(array).all() for array in states[2].values())
    # Decay would take 1e-3 off the scale in one step, and the scaled gradient far less.
    assert abs(states[1]["bn.weight"] - 1).max() < 1e-4
    assert_close(states[1]["fc.weight"], states[0]["fc.weight"] * 0.999, 1e-3)


def test_small_program_zero_variance(device):
    def net(b, x):
        return nn.linear(nn.flatten(nn.batch_norm(x, name="bn")), 16, bias_init=0)

    losses, _ = two_steps(net, np.full((32, 2048, 1, 1), 0.01, np.float32), device, 32, no_decay=["bn.*"])
    assert losses[0] == pytest.approx(2.772589, rel=1e-6) and losses[1] < losses[0]


@pytest.mark.sweep
def test_all_zero_dense_labels_give_no_loss_and_no_gradient(device):
    model = gc.load(EXAMPLES / "resnet9.dsl", options={"blocks": 2})
    step = gc.compile(model, device, train=gc.Train(gc.CrossEntropy(dense=True), gc.SGD(0.1, momentum=0.9)))
    assert step.run({"image": normal(1, 3, 224, 224), "label": np.zeros((1, 10), np.float32)})["loss"] == 0
    start, state = model.state_dict(), step.state_dict()
    assert_same(*({key: w for key, w in each.items() if "running" not in key} for each in (state, start)))


def torch_run(name, start, optimizer, batches, dtype):
    import torch

    from tools import torch_models

    net = torch_models.with_weights(getattr(torch_models, name)(), start).to(dtype)
    update, losses = optimizer(torch.optim, net.parameters()), []
    for feeds in batches:
        update.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            net(torch.tensor(feeds["image"], dtype=dtype)), torch.tensor(feeds["label"])
        )
        loss.backward()
        update.step()
        losses.append(loss.item())
    return {"losses": np.array(losses)} | {key: net.state_dict()[key].numpy() for key in start}


WORKLOADS = {
    "bn_convnet": (16, gc.SGD(0.01), lambda optim, parameters: optim.SGD(parameters, 0.01)),
    "mlp": (32, gc.Adam(1e-3), lambda optim, parameters: optim.Adam(parameters, 1e-3)),
    # At its own rate of 0.1 the run is chaotic: PyTorch's float32 strays so far that 20 times that allows anything.
    "resnet9": (2, gc.SGD(1e-3, momentum=0.9), lambda optim, parameters: optim.SGD(parameters, 1e-3, 0.9)),
}


@pytest.mark.peers
@pytest.mark.parametrize("name", WORKLOADS)
def test_five_steps_are_as_close_to_float64_as_pytorchs_own(name, device, record_property):
    import torch

    batch, ours, theirs = WORKLOADS[name]
    model = gc.load(EXAMPLES / f"{name}.dsl", dims={"N": batch})
    step = gc.compile(model, device, train=gc.Train(optimizer=ours))
    batches = [random_feeds(step.inputs, batch, 10, seed) for seed in range(5)]
    actual = {"losses": np.array([step.run(feeds)["loss"] for feeds in batches])} | step.state_dict()
    exact, single = (
        torch_run(name, model.state_dict(), theirs, batches, dtype) for dtype in (torch.float64, torch.float32)
    )
    groups = {"losses": ["losses"], "statistics": [key for key in exact if "running" in key]}
    groups["weights"] = [key for key in exact if key != "losses" and "running" not in key]
    for group, keys in groups.items():
        error, allowed = (max(abs(run[key] - exact[key]).max() for key in keys) for run in (actual, single))
        record_property(group, (float(error), float(allowed)))
        assert error <= max(20 * allowed, 1e-4), (group, error, allowed)
        if group != "losses":
            start = model.state_dict()
            assert error < max(abs(exact[key] - start[key]).max() for key in keys) / 10  # of how far they moved


@pytest.mark.peers
def test_the_exported_step_trains_on_stock_onnxruntime(folder):
    import torch

    model = gc.load(EXAMPLES / "bn_convnet.dsl", dims={"N": 8})
    gc.export(model, "step.onnx", train=gc.Train(optimizer=gc.SGD(0.01)))
    onnx.checker.check_model("step.onnx", full_check=True)
    session = ort.InferenceSession("step.onnx", providers=["CPUExecutionProvider"])
    names, state, losses = [value.name for value in session.get_outputs()], {}, []
    batches = [random_feeds(model.inputs | {"label": gc.i64["N"]}, 8, 10, seed) for seed in range(3)]
    for feeds in batches:
        results = dict(zip(names, session.run(None, feeds | state), strict=True))
        state = {name.removesuffix(".next"): array for name, array in results.items() if name.endswith(".next")}
        losses.append(results["loss"])
    assert set(state) == set(model.state_dict())
    expected = torch_run("bn_convnet", model.state_dict(), WORKLOADS["bn_convnet"][2], batches, torch.float64)
    assert_close(np.array(losses), expected["losses"], 1e-4)


def test_batch_norm_statistics_survive_a_large_mean(device):
    step = gc.compile(
        gc.load(lambda b: nn.batch_norm(b.input("x", gc.f32[64, 4, 16, 16]), momentum=1.0, name="bn")),
        device,
        train=gc.Train(lambda y: (y**3).mean(), gc.SGD(0)),
    )
    x = normal(64, 4, 16, 16) + 1000
    y = step.run({"x": x})["output"]
    exact = x.astype(float)
    assert_close(step.state_dict()["bn.running_var"], exact.var((0, 2, 3), ddof=1), 1e-4)
    assert_close(y, (exact - exact.mean((0, 2, 3), keepdims=True)) / exact.std((0, 2, 3), keepdims=True), 2e-4)
    assert math.isclose(y.std(), 1, rel_tol=1e-4)
