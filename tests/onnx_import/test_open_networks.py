"""Whole networks with N, H and W open, against their PyTorch twins."""

import os

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc.frontend.model import definition_of
from graphc.ir.interpreter import interpret
from tests.helpers import assert_close, normal, run_stock

pytestmark = pytest.mark.peers
SIZES = [(2, 67, 45), (3, 33, 71), (1, 101, 99)]
TRAIN = gc.Train(gc.CrossEntropy(axis=1), gc.SGD(0.01))


def twin(name, dynamo=False):
    """The PyTorch network, with batch norms that are not the identity, and its export."""
    import torch

    from tools import torch_models

    torch.manual_seed(0)
    net = getattr(torch_models, name)()
    with torch.no_grad():
        for layer in net.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.5), layer.bias.uniform_(-0.3, 0.3)
                layer.momentum = 1.0
        net(torch.randn(4, 3, 64, 64))  # so that the stored statistics fit the weights
        for layer in net.modules():
            layer.momentum = 0.1
    torch_models.export_with_open_sizes(net, "net.onnx", dynamo)
    return net, gc.load("net.onnx")


def batch_of(model, n, h, w):
    scores = model.outputs["logits"].bind({"N": n, "H": h, "W": w}).shape
    labels = np.random.default_rng(h).integers(0, 10, (n, *scores[2:]))
    return {"image": normal(n, 3, h, w, seed=w), "label": labels}


def pytorch_step(net, batch):
    """In float64: the loss, after one update of `net`."""
    import torch

    net.double().train().zero_grad()
    loss = torch.nn.functional.cross_entropy(net(torch.tensor(batch["image"]).double()), torch.tensor(batch["label"]))
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.01).step()
    return loss.item()


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["unet", "mobilenet_v2"])
def test_one_program_and_one_file_at_odd_sizes(name, dynamo, folder, device):
    import torch

    net, model = twin(name, dynamo)
    assert model.inputs["image"] == gc.f32["N", 3, "H", "W"]
    program = gc.compile(model, device)
    gc.export(model, "portable.onnx")
    onnx.checker.check_model("portable.onnx", full_check=True)
    for n, h, w in SIZES:
        feeds = {"image": normal(n, 3, h, w)}
        expected = net(torch.tensor(feeds["image"])).detach().numpy()
        assert_close(program.run(feeds)["logits"], expected, 1e-4)
        assert_close(run_stock("portable.onnx", feeds)["logits"], expected, 1e-4)


@pytest.mark.parametrize("name", ["unet", "mobilenet_v2"])
def test_one_exported_step_at_odd_sizes(name, folder):
    net, model = twin(name)
    gc.export(model, "step.onnx", TRAIN)
    first = {key: x.clone() for key, x in net.state_dict().items()}
    exported = definition_of(gc.load("step.onnx")).inference.first
    for size in SIZES:
        net.load_state_dict(first)
        batch = batch_of(model, *size)
        results, loss = run_stock("step.onnx", batch), pytorch_step(net, batch)
        assert_close(results["loss"], loss, 1e-4)
        # In float32, rounding flips a few of MobileNet's ReLU6 masks, and PyTorch's own early gradients are then off
        # by 3e-4. So the file is checked in float64, and onnxruntime's updates wherever no such mask follows.
        _, exact = interpret(exported, batch)
        for key, x in exact.items():
            expected = net.state_dict()[key].numpy()
            np.testing.assert_allclose(x, expected, rtol=1e-6, atol=1e-6, err_msg=key)
            if name == "unet" or key.startswith("fc") or "running" in key:
                np.testing.assert_allclose(results[f"{key}.next"], expected, rtol=1e-4, atol=1e-4, err_msg=key)
        assert exact.keys() == {key for key in first if "num_batches" not in key}


@pytest.mark.parametrize("name", ["unet", "mobilenet_v2"] if os.environ.get("GRAPHC_ALL_MODELS") else ["unet"])
def test_fit_on_batches_of_several_sizes(name, folder, device):
    from tools.torch_models import with_weights

    net, model = twin(name)
    batches = [batch_of(model, *size) for size in [(2, 37, 45), (4, 33, 41), (2, 67, 45)]]
    step = gc.compile(model, device, train=TRAIN)
    for batch in batches:  # each from the same weights, since rounding grows from step to step
        with_weights(net, step.state_dict())
        (record,) = gc.fit(step, [batch], progress=False)
        assert_close(record["loss"], pytorch_step(net, batch), 1e-4)
    history = gc.fit(step, batches, epochs=4, progress=False)
    assert history[-1]["loss"] < history[0]["loss"]
