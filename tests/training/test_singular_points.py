"""Gradients and losses where a plain formula gives 0 * inf, log(0) or the wrong side of a kink."""

import numpy as np
import pytest

import graphc as gc
from graphc.ops.pooling import MaxPoolIndices
from tests.helpers import assert_close, f32, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
INF = np.inf


def summed(function, x, device="cpu", **options):
    """The sum of function(x), and its gradient."""
    x = np.asarray(x, np.float32)
    model = gc.load(lambda b: function(b.input("x", gc.f32[x.shape])))
    step = gc.compile(model, device, train=gc.Train(lambda y: y.sum(), None, gradients=["x"]), **options)
    results = step.run({"x": x})
    return results["loss"], results["x.grad"]


def in_pytorch(function, x):
    import torch

    x = torch.tensor(np.asarray(x), dtype=torch.float64, requires_grad=True)
    (loss := function(x).sum()).backward()
    return loss.item(), x.grad.numpy()


def exported(folder, function, x, dynamo):
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            return function(x)

    torch.onnx.export(Net().eval(), (torch.tensor(x),), folder / "net.onnx", input_names=["x"], dynamo=dynamo)
    model = gc.load(folder / "net.onnx")
    return lambda x: next(iter(model.apply(x).values()))


LEFT_PADDED = np.array([[0, 0, 0], [0, 1, 0], [0, 1, 1]], bool)
exports = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


@pytest.mark.peers
@exports
def test_exported_attention_with_left_padding(folder):
    """The dynamo exporter masks with the lowest float, so its files hold no NaN, and differ from PyTorch in such rows."""
    import torch

    def attention(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x * 0.5, x + 1, torch.tensor(LEFT_PADDED)) ** 2

    x = normal(1, 2, 3, 4)
    for ours, theirs in zip(summed(exported(folder, attention, x, False), x), in_pytorch(attention, x), strict=True):
        assert_close(ours, theirs)


def masked_softmax(x, axis=-1):
    return nn.softmax(x + np.where(LEFT_PADDED, 0, -INF), axis)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: nn.where((y := masked_softmax(x)) != y, 0, y),
        lambda x: nn.where(nn.tensor(LEFT_PADDED), masked_softmax(x), 0),
        lambda x: nn.where(nn.tensor(LEFT_PADDED.T), masked_softmax(x).transpose() * 2, 0).transpose() / 2,
        lambda x: nn.where(nn.tensor(LEFT_PADDED), nn.exp(nn.log_softmax(x + np.where(LEFT_PADDED, 0, -INF))), 0),
    ],
)
def test_a_row_that_is_all_masked_has_no_gradient(form, device):
    x = f32([1, 2, 3], [1, 2, 3], [0, 0, np.log(3)])
    loss, gradient = summed(lambda x: form(x) * f32(0, 1, 2), x, device)
    assert_close(loss, 2.75)
    assert_close(gradient, f32([0, 0, 0], [0, 0, 0], [0, -3 / 16, 3 / 16]))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: nn.where(x > 0, x * nn.log(x), 0), [0, 1], [0, 1]),
        (lambda x: nn.where(x > 0, nn.sqrt(x), x), [-4, 4], [1, 0.25]),
        (lambda x: nn.where(x > 0, x, nn.exp(x) - 1), [0, 200], [1, 1]),
        (lambda x: nn.where(x == 0, 0, 1 / x), [0, 2], [0, -0.25]),
        (lambda x: nn.where(x[:1] > 0, nn.tanh(x[1:] / x[:1]), 0), [0, 0, 2], [0, 0, 0]),
        (lambda x: nn.where(x < 0, nn.sqrt(x), 0), [-4, 4], [np.nan, 0]),  # a NaN that is kept stays one
    ],
)
def test_what_a_where_discards_has_no_gradient(function, x, expected, device):
    assert_close(summed(function, x, device)[1], f32(*expected))


NORMS = {
    "variance": lambda x: nn.sqrt(nn.variance(x, 1, unbiased=True)),
    "moments": lambda x: nn.sqrt((x * x).mean(1) - x.mean(1) ** 2),
    "power": lambda x: ((x - 2) ** 2).sum(1) ** 0.5,
    "three-norm": lambda x: (abs(x - 2) ** 3).sum(1) ** (1 / 3),
    "hypotenuse": lambda x: nn.sqrt((x[:, 0] - 2) * (x[:, 0] - 2) + nn.square(x[:, 1] - x[:, 2])),
    "dot": lambda x: nn.sqrt((x - 2)[:, None] @ (x - 2)[:, :, None]),
    "quadratic form": lambda x: nn.sqrt((((x - 2) @ (np.eye(3) + 0.1)) * (x - 2)).sum(1)),
    "weighted": lambda x: nn.sqrt((f32(1, 2, 3) * (x - 2) * (x - 2)).transpose()[1:].sum(0)),
    "pooled": lambda x: nn.sqrt(nn.avg_pool(nn.square(x - 2)[:, None], 3)),
    "clamped": lambda x: nn.sqrt(nn.clip((x * x).sum(1) + 12 - 4 * x.sum(1), min=0.0)),
    "floored": lambda x: nn.maximum(nn.sqrt(nn.square(x - 2).sum(1)), 1e-12),
}


@pytest.mark.parametrize("disable", [(), ("simplify", "cse", "fold-constants")])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_has_gradient_0_at_zero(name, disable, device):
    x, direction, h = f32([2, 2, 2], [1, 3, 6]), f32([0, 0, 0], [1, -2, 0.5]), 2**-6
    _, gradient = summed(NORMS[name], x, device, disable=disable)
    assert gradient[0].tolist() == [0, 0, 0]
    program = gc.compile(gc.load(lambda b: NORMS[name](b.input("x", gc.f32[2, 3])).sum()), device)
    up, down = (program.run({"x": x + s * direction})["output"] for s in (h, -h))
    assert (gradient * direction).sum() == pytest.approx((up - down) / (2 * h), abs=2e-3)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [(nn.sqrt, 0, INF), (lambda x: nn.sqrt(1 - x * x), 1, -INF), (lambda x: (x * 2) ** 0.5, 0, INF)],
)
def test_a_slope_that_is_infinite_stays_so(function, x, slope):
    assert summed(function, [x])[1] == slope


@pytest.mark.peers
@exports
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_exported_standard_deviation(folder, dynamo):
    x = f32([2, 2, 2], [1, 2, 4])
    gradient = summed(exported(folder, lambda x: x.std(1), x, dynamo), x)[1]
    assert gradient[0].tolist() == [0, 0, 0]
    assert_close(gradient, in_pytorch(lambda x: x.std(1), x)[1])


MOVES = {
    "squeeze": nn.squeeze,
    "transpose": lambda p: p.transpose(),
    "slice": lambda p: nn.tile(p, [1, 2])[::-1, 1],
    "gather": lambda p: nn.gather(p, [1, 0]),
    "concat": lambda p: nn.concat([p[1:], p[:1]]),
    "concat with others": lambda p: nn.concat([p, nn.full([1, 1], 1.0), nn.full([1, 1], 0.0)])[:3],
    "pad": lambda p: nn.pad(p, [1], [1], value=1.0),
    "where": lambda p: nn.where(nn.tensor([True, False]), p, 1),
    "depend": lambda p: gc.depend(p, p + 1).reshape(-1),
    "complement twice": lambda p: 1 - (-p.reshape(-1) + 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_data_does_not_hide_the_logarithm_of_a_sigmoid(name, device):
    loss, gradient = summed(lambda x: -nn.log(MOVES[name](nn.sigmoid(x))), [[-20], [1]], device)
    assert_close(loss, 20.313262)
    assert_close(gradient, f32([-1], [-0.268941]))


def test_the_logarithm_of_a_complement(device):
    loss, gradient = summed(lambda x: -nn.log((1 - nn.squeeze(nn.sigmoid(x)))[::-1]), [[20], [-1]], device)
    assert_close(loss, 20.313262)
    assert_close(gradient, f32([1], [0.268941]))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    "probabilities",
    [
        lambda x: nn.flatten(nn.softmax(x[:, :, None, None], 1)),
        lambda x: nn.softmax(x.transpose(), 0).transpose(),
        lambda x: nn.softmax(x[:, None].broadcast_to([1, 3, 2]))[:, -1],
        lambda x: nn.concat([1 - (p := nn.sigmoid(x[:, 1:] - x[:, :1])), p], 1),
    ],
)
def test_cross_entropy_finds_the_logits_of_probabilities(probabilities, dense, device):
    def loss(x):
        return nn.cross_entropy(probabilities(x), nn.tensor([[1.0, 0.0]] if dense else [0]), from_logits=False)

    value, gradient = summed(loss, [[0, 120]], device)
    assert value == 120
    assert_close(gradient, f32([-1, 1]))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, label: nn.cross_entropy(x, label),
        lambda x, label: nn.cross_entropy(x.transpose(), label.transpose(), "sum", axis=0),
        lambda x, label: nn.cross_entropy(nn.softmax(x), label, from_logits=False),
        lambda x, label: nn.cross_entropy(nn.softmax(x)[:, None], label[:, None], "none", from_logits=False),
    ],
)
def test_a_class_that_both_logits_and_label_rule_out(loss, device):
    value, gradient = summed(lambda x: loss(x, nn.tensor([[0.25, 0.75, 0]])), [[0, 1, -INF]], device)
    assert_close(value, 0.563262)
    assert_close(gradient, f32([0.018941, -0.018941, 0]), 1e-4)
    assert summed(lambda x: loss(x, nn.tensor([[0.25, 0.5, 0.25]])), [[0, 1, -INF]], device)[0] == INF


def test_a_dense_label_of_0_still_has_a_gradient():
    assert_close(summed(lambda label: nn.cross_entropy(nn.full([1, 2], 0.0), label), [[0, 1]])[1], np.log([[2, 2]]))


def test_relu6_passes_no_gradient_at_its_bounds_and_a_clip_does(device):
    assert summed(nn.relu6, [-1, 0, 3, 6, 7], device)[1].tolist() == [0, 0, 1, 0, 0]
    assert summed(lambda x: nn.clip(x, 0, 6), [-1, 0, 3, 6, 7], device)[1].tolist() == [0, 1, 1, 1, 0]


KINKS = f32(-7, -3, -1, 0, 1, 3, 6, 7)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "elu", "hard_sigmoid", "hard_swish"])
def test_every_activation_takes_pytorchs_side_of_its_kinks(name):
    from torch.nn import functional

    theirs = getattr(functional, name.replace("hard_", "hard"))
    assert_close(summed(getattr(nn, name), KINKS)[1], in_pytorch(theirs, KINKS)[1])


@pytest.mark.peers
@exports
@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_clips_take_pytorchs_side(folder, dynamo):
    from torch.nn import functional

    def clips(x):
        told_apart = functional.hardtanh(x) * 4 + x.clamp(0.0, 7.0) * 8 if dynamo else 0  # only it records the source
        return functional.relu6(x) + x.clamp(min=-3.0) * 2 + told_apart

    assert_close(summed(exported(folder, clips, KINKS, dynamo), KINKS)[1], in_pytorch(clips, KINKS)[1])


@pytest.mark.parametrize(
    ("function", "optimizer", "options"),
    [
        (nn.sqrt, gc.SGD(0.1), {}),
        (nn.sqrt, gc.Adam(), {"max_steps": 1, "epochs": 5}),
        (nn.sqrt, gc.SGD(0.1, clip_norm=1.0), {"checkpoint": "ck"}),
        (lambda w: w * 1e30, gc.SGD(1e30), {}),
    ],
)
def test_fit_never_returns_weights_that_are_not_finite(folder, function, optimizer, options):
    model = gc.load(lambda b: b.input("x", gc.f32["N"]) * function(b.param("w", gc.f32[()])))
    step = gc.compile(model, "cpu", train=gc.Train(lambda y: y.mean(), optimizer))
    with pytest.raises(gc.GraphcError, match="is not finite after step 1"):
        gc.fit(step, {"x": np.ones(4)}, progress=False, **options)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("layer", [nn.lstm, nn.gru, nn.rnn])
def test_a_nan_past_a_samples_length_reaches_no_gradient(layer):
    model = gc.load(lambda b: layer(b.input("x", gc.f32[2, 4, 3]), 5, lengths=b.input("lengths", gc.i64[2]))[0])
    step = gc.compile(model, "cpu", train=gc.Train(lambda y: (y * y).sum(), None, gradients=["*"]))
    x, lengths = normal(2, 4, 3), np.array([4, 2])
    expected = step.run({"x": x, "lengths": lengths})
    x[1, 2:] = np.nan
    assert_close(step.run({"x": x, "lengths": lengths}), expected)


def test_a_window_of_lowest_values_gives_its_gradient_to_its_own_first_element():
    x = f32(1, 2, 3, -INF, -INF, 4).reshape(1, 2, 3)
    assert MaxPoolIndices((2,), (1, 1), (1,), (3,)).evaluate(x).tolist() == [[[1, 2], [3, 5]]]
