"""Whole networks from elsewhere."""

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import FASHION, assert_all_generated, assert_close, normal, run_stock
from tools import onnx_models

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def check_file(path, feeds, folder, device, **arguments):
    model, expected = gc.load(path, **arguments), run_stock(path, feeds)
    assert_close((program := gc.compile(model, device)).run(feeds), expected, 1e-4)
    assert_all_generated(program)
    gc.export(model, "portable.onnx")
    assert_close(run_stock("portable.onnx", feeds), expected, 1e-4)
    assert (folder / "portable.onnx").stat().st_size <= 1.01 * path.stat().st_size
    return expected


@pytest.mark.parametrize("name", onnx_models.LIGHT)
def test_light_networks(name, folder, device):
    (scores,) = check_file(*onnx_models.light_network(name, folder), folder, device).values()
    # Uniform or saturated probabilities would agree whatever the layers before computed.
    assert scores.std() > 0.05 * abs(scores).mean() and np.sort(scores.ravel())[-2] > 1e-3 * scores.max()
    for path in folder.iterdir():
        path.unlink()


def test_minilm(folder, device):
    check_file(*onnx_models.minilm(), folder, device, dims={"sequence_length": 32})


def torch_network(name):
    """A network in training mode with BN that is not the identity, and the shape of one input."""
    import torch
    from torch import nn

    def block(a, b, kernel=3, stride=1, groups=1, activation=nn.ReLU):
        return nn.Sequential(
            nn.Conv2d(a, b, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(b), activation()
        )

    class Mobile(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = block(3, 12, stride=2, activation=nn.Hardswish)
            self.body = nn.Sequential(
                block(12, 24, 1, activation=nn.ReLU6), block(24, 24, 5, groups=24, activation=nn.SiLU)
            )
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Hardsigmoid())
            self.project, self.head = block(24, 12, 1, activation=nn.Identity), nn.Linear(12, 5)

        def forward(self, x):
            x = self.stem(x)
            y = self.body(x)
            return self.head((x + self.project(y * self.gate(y))).mean((2, 3)))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList([block(3, 8), block(8, 8), block(8, 16, activation=nn.PReLU)])
            self.up, self.mix = nn.ConvTranspose2d(16, 8, 2, 2), block(16, 8)
            self.head = nn.Sequential(nn.InstanceNorm2d(16, affine=True), nn.ReflectionPad2d(1), nn.Conv2d(16, 2, 3))

        def forward(self, x):
            top = self.down[0](x)
            middle = self.down[1](nn.functional.max_pool2d(top, 2))
            y = self.mix(torch.cat([self.up(self.down[2](nn.functional.avg_pool2d(middle, 2))), middle], 1))
            return self.head(torch.cat([nn.functional.interpolate(y, scale_factor=2, mode="bilinear"), top], 1))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.position = nn.Parameter(torch.randn(1, 6, 16))
            layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, 3)

        def forward(self, x):
            return self.head(self.encoder(x + self.position)[:, 0])

    torch.manual_seed(0)
    cls, shape = {"mobile": (Mobile, (3, 16, 16)), "unet": (UNet, (3, 16, 16)), "transformer": (Transformer, (6, 16))}[
        name
    ]
    return cls(), shape


def export(net, shape, dynamo, **options):
    import torch

    batch = {"dynamic_shapes": ({0: "N"},)} if dynamo else {"dynamic_axes": {"x": {0: "N"}}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(
        net.eval(), (torch.randn(4, *shape),), "net.onnx", dynamo=dynamo, verbose=False, **names, **batch, **options
    )
    return gc.load("net.onnx")


NETWORKS = pytest.mark.parametrize("name", ["mobile", "unet", "transformer"])
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@NETWORKS
@EXPORTERS
def test_default_exports_match_pytorch(name, dynamo, folder, device):
    import torch

    net, shape = torch_network(name)
    net(torch.randn(8, *shape) * 2 + 1)
    program = gc.compile(export(net, shape, dynamo), device)
    for batch in 1, 5:
        x = normal(batch, *shape)
        assert_close(program.run({"x": x})["y"], net(torch.from_numpy(x)).detach().numpy(), 1e-4)


@NETWORKS
@EXPORTERS
@pytest.mark.usefixtures("quick_compiler")
def test_unfolded_exports_train_like_pytorch(name, dynamo, folder, device):
    import torch

    net, shape = torch_network(name)
    model = export(net, shape, dynamo, **({"optimize": False} if dynamo else {"do_constant_folding": False}))
    step = gc.compile(model, device, train=gc.Train(gc.MSE(), gc.SGD(0.1, momentum=0.9)))
    optimizer = torch.optim.SGD(net.train().double().parameters(), 0.1, 0.9)
    for seed in range(3):
        x = normal(6, *shape, seed=seed)
        y = net(torch.from_numpy(x).double())
        label = normal(*y.shape, seed=9)
        loss = torch.nn.functional.mse_loss(y, torch.from_numpy(label).double())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert_close(step.run({"x": x, "label": label})["loss"], loss.item(), 1e-4)
    state = step.state_dict()
    for key, tensor in net.state_dict().items():
        if "num_batches" not in key:
            np.testing.assert_allclose(state[key], tensor.numpy(), rtol=1e-4, atol=1e-5, err_msg=key)


def test_a_new_head_on_a_body_whose_own_head_is_unsupported(folder):
    text = "g (float[N, 4] x) => (float[N, 4] y) { features = MatMul(x, w)  y = Acos(features) }"
    source = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}')
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 4), "w"))
    onnx.save(source, "net.onnx")
    body = gc.load("net.onnx", until="features")
    model = gc.load(
        lambda b: gc.nn.linear(body.apply(b.input("image", gc.f32["N", 4]))["features"], 2, bias=False, name="head")
    )
    expected = normal(3, 4) @ normal(4, 4) @ model.state_dict()["head.weight"].T
    assert_close(gc.compile(model).run({"image": normal(3, 4)})["output"], expected)


def test_fine_tuning_a_pretrained_resnet18(folder):
    from examples.finetune import FROZEN, finetune
    from tools.export_resnet18 import export

    export("resnet18.onnx")
    step, history = finetune("resnet18.onnx", FASHION, "tuned.onnx", 640)
    assert history[-1]["eval_accuracy"] > 0.65
    before, after = gc.load("resnet18.onnx").state_dict(), step.state_dict()
    assert set(before) ^ set(after) == {"fc.weight", "fc.bias", "head.weight", "head.bias"}
    for key in before.keys() & after.keys():
        assert (after[key].tobytes() == before[key].tobytes()) == (key.split(".")[0] in FROZEN), key
    feeds = {"image": abs(normal(3, 1, 28, 28))}
    assert_close(run_stock("tuned.onnx", feeds), step.evaluate(feeds), 1e-4)


@EXPORTERS
def test_shared_layers_scalar_parameters_and_buffers(dynamo, folder):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.once = torch.nn.LayerNorm(3), torch.nn.LayerNorm(3)
            self.gamma_1 = torch.nn.Parameter(torch.full((1,), 2.0))
            self.register_buffer("mean", torch.rand(3))

        def forward(self, x):
            return self.once(self.twice(self.twice(x - self.mean).sin())) * self.gamma_1 * 0.3

    net = Net()
    model = export(net, (3,), dynamo, **({"optimize": False} if dynamo else {"do_constant_folding": False}))
    step = gc.compile(model, train=gc.Train(lambda y: (y**3).sum(), None, freeze=[] if dynamo else ["mean"]))
    results = step.run({"x": normal(4, 3)})
    (net(torch.from_numpy(normal(4, 3))) ** 3).sum().backward()
    expected = {f"{key}.grad": w.grad.numpy() for key, w in net.named_parameters()}
    assert results.keys() - {"loss", "y"} == expected.keys()
    assert_close({key: results[key] for key in expected}, expected, 1e-4)
