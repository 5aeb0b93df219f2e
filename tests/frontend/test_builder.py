import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn


def test_an_error_points_at_the_users_expression():
    def net(b):
        x = b.input("x", gc.f32["N", 4])
        return nn.relu(x + nn.linear(x, 3))

    with pytest.raises(gc.GraphcError, match=r"cannot add f32\[N, 4\] and f32\[N, 3\]: axis 1 is 4 and 3") as caught:
        gc.load(net)
    place = caught.value.location
    assert (place.file, place.text[place.column - 1 : place.end_column - 1]) == (__file__, "x + nn.linear(x, 3)")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda b, x: nn.rellu(x), "did you mean 'relu'"),
        (lambda b, x: nn.linear(x, 3, nmae="fc"), "did you mean 'name'"),
        (lambda b, x: x if x.sum() > 0 else -x, "where"),
        (lambda b, x: b.assign(x, x), "only a param or a state"),
        (lambda b, x: b.assign(b.state("s", gc.f32[2]), x), r"cannot write f32\[3, 4\] to a variable of type f32\[2\]"),
        (lambda b, x: b.param("w", gc.f32[2], [1, 2, 3]), "cannot initialize 'w'"),
        (lambda b, x: nn.linear(nn.linear(x, 4, name="fc"), 4, name="fc"), "(?s)declared twice.*first declared here"),
        (lambda b, x: nn.conv1d(x.reshape(1, 3, 4), 4, 1, groups=2), "cannot split 3 input"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(gc.GraphcError, match=message) as caught:
        gc.load(lambda b: use(b, b.input("x", gc.f32[3, 4])))
    assert caught.value.location.file == __file__


def test_new_sizes_need_no_new_trace(capsys):
    def net(b):
        print("training" if b.training else "inference")
        return nn.batch_norm(nn.linear(b.input("x", gc.f32["N", 4]), 2))

    step = gc.compile(gc.load(net), train=gc.Train())
    for batch in 2, 3:
        step.run({"x": normal(batch, 4), "label": np.zeros(batch, int)})
        step.evaluate({"x": normal(batch, 4)})
    # The second trace checks that the function still gives the model that was loaded.
    assert capsys.readouterr().out.split() == ["inference", "inference", "training"]


@pytest.mark.parametrize(
    ("init", "mean", "deviation", "bound"),
    [
        (gc.init.constant(0.5), 0.5, 0, 0.5),
        (gc.init.uniform(-1, 3), 1, 4 / 12**0.5, 3),
        (gc.init.normal(2, 0.5), 2, 0.5, None),
        (gc.init.xavier_uniform(), 0, (2 / (450 + 900)) ** 0.5, (6 / (450 + 900)) ** 0.5),
        (gc.init.xavier_normal(2.0), 0, 2 * (2 / (450 + 900)) ** 0.5, None),
        (gc.init.kaiming_uniform(), 0, (2 / 450) ** 0.5, (6 / 450) ** 0.5),
        (gc.init.kaiming_normal(mode="fan_out"), 0, (2 / 900) ** 0.5, None),
        (None, 0, (1 / 450 / 3) ** 0.5, (1 / 450) ** 0.5),
    ],
)
def test_initializers(init, mean, deviation, bound):
    model = gc.load(lambda b: nn.conv2d(b.input("x", gc.f32[1, 50, 3, 3]), 100, 3, weight_init=init, name="c"))
    w = model.state_dict()["c.weight"]
    assert w.std() == pytest.approx(deviation, rel=0.02) and abs(w.mean() - mean) <= 0.02 * deviation
    assert bound is None or abs(w).max() == pytest.approx(bound, rel=1e-3)


def torch_layers():
    from torch import nn as t

    image = (2, 4, 7, 8)
    return [
        (image, lambda x: nn.conv2d(x, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2), t.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2)),
        (image, lambda x: nn.conv2d(x, 5, 4, pad="same"), t.Conv2d(4, 5, 4, padding="same")),
        ((2, 4, 9), lambda x: nn.conv1d(x, 4, 3, 2, 2, groups=4), t.Conv1d(4, 4, 3, 2, 2, groups=4)),
        ((2, 2, 4, 5, 4), lambda x: nn.conv3d(x, 3, 2, pad=1), t.Conv3d(2, 3, 2, padding=1)),
        (image, lambda x: nn.conv_transpose2d(x, 6, 3, 2, 1, 1, 2, 2), t.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2, dilation=2)),
        ((2, 4, 5), lambda x: nn.conv_transpose1d(x, 3, 4, 3), t.ConvTranspose1d(4, 3, 4, 3)),
        (image, lambda x: nn.linear(x, 3), t.Linear(8, 3)),
        (image, nn.batch_norm, t.BatchNorm2d(4)),
        (image, lambda x: nn.batch_norm(x, affine=False), t.BatchNorm2d(4, affine=False)),
        (image, lambda x: nn.layer_norm(x, axis=-2), t.LayerNorm((7, 8))),
        (image, lambda x: nn.instance_norm(x, affine=True), t.InstanceNorm2d(4, affine=True)),
        (image, lambda x: nn.lrn(x, 3, 0.5, 0.75, 2.0), t.LocalResponseNorm(3, 0.5, 0.75, 2.0)),
        (image, nn.prelu, t.PReLU()),
        (image, lambda x: nn.prelu(x, per_channel=True), t.PReLU(4)),
        (image, lambda x: nn.max_pool(x, 3, 2, 1, ceil_mode=True), t.MaxPool2d(3, 2, 1, ceil_mode=True)),
        (image, lambda x: nn.max_pool(x, 2, 3, dilation=3, ceil_mode=True), t.MaxPool2d(2, 3, dilation=3, ceil_mode=True)),
        (image, lambda x: nn.avg_pool(x, 3, 2, 1, ceil_mode=True), t.AvgPool2d(3, 2, 1, True)),
        (image, lambda x: nn.avg_pool(x, 3, 2, 1, 1, True, False), t.AvgPool2d(3, 2, 1, True, False)),
        (image, lambda x: nn.avg_pool(x, 2, ceil_mode=True), t.AvgPool2d(2, ceil_mode=True)),
        (image, lambda x: nn.resize(x, scale=2), t.Upsample(scale_factor=2)),
        (image, lambda x: nn.resize(x, [10, 5]), t.Upsample((10, 5))),
        (image, lambda x: nn.resize(x, [10, 5], mode="linear"), t.Upsample((10, 5), mode="bilinear")),
        (image, lambda x: nn.resize(x, scale=2, mode="linear", align_corners=True), t.UpsamplingBilinear2d(scale_factor=2)),
        (image, lambda x: nn.pad(x, [1, 2], [3, 0], "edge"), t.ReplicationPad2d((2, 0, 1, 3))),
        *((image, getattr(nn, name), layer()) for name, layer in {
            "gelu": t.GELU, "silu": t.SiLU, "elu": t.ELU, "leaky_relu": t.LeakyReLU, "relu6": t.ReLU6,
            "hard_swish": t.Hardswish, "hard_sigmoid": t.Hardsigmoid, "softplus": t.Softplus, "flatten": t.Flatten,
        }.items()),
    ]  # fmt: skip


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_and_their_gradients_match_pytorch(device):
    import torch

    for shape, ours, theirs in torch_layers():
        theirs.double()
        weights = {key: tensor.numpy() for key, tensor in theirs.state_dict().items() if "num_batches" not in key}

        def net(b, shape=shape, ours=ours):
            return ours(b.input("x", gc.f32[shape]))

        keys = dict(zip(gc.load(net).state_dict(), weights, strict=True))
        assert all(key.endswith("." + name) for key, name in keys.items())
        model = gc.load(net, weights={key: weights[name] for key, name in keys.items()})
        x = torch.from_numpy(normal(*shape) * 3).double().requires_grad_()
        feeds = {"x": x.detach().numpy()}
        assert_close(gc.compile(model, device=device).run(feeds)["output"], theirs.eval()(x).detach().numpy())

        y = theirs.train()(x)
        weigh = normal(*y.shape, seed=1)
        (y * torch.from_numpy(weigh)).sum().backward()
        train = gc.Train(lambda y, weigh=weigh: (y * weigh).sum(), None, gradients=["*"])
        results = gc.compile(model, device=device, train=train).run(feeds)
        expected = {"x": x} | {key: theirs.get_parameter(name) for key, name in keys.items() if "running" not in name}
        for key, tensor in expected.items():
            assert_close(results[f"{key}.grad"], tensor.grad.numpy(), 2e-5)


@pytest.mark.parametrize(
    "is_three", [lambda x: x.shape[0] == 3, lambda x: not any([x.shape[0] != 3]), lambda x: x.shape == (3, 4)]
)
def test_comparing_a_named_size_asks_about_the_real_one(is_three):
    def net(b):
        x = b.input("x", gc.f32["N", 4])
        return x * (1.0 if is_three(x) else 2.0)

    model = gc.load(net, dims={"N": 3})
    program = gc.compile(model)
    assert [program.run({"x": np.ones((n, 4))})["output"].max() for n in (3, 5)] == [1, 2]
    assert model.inputs["x"].shape[0] != 3
