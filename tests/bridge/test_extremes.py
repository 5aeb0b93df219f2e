"""Converters beside eager PyTorch at NaNs, infinities, the ends of each type and the singular points of gradients."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import graphc as gc
from tests.bridge.eager import Function

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]
NAN, INF = math.nan, math.inf
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.25, -7.5, 1e-30, 3e38, INF, -INF, NAN]
ROWS = [[2, NAN, 7, 1], [NAN, 3, NAN, 0], [-INF] * 4, [4, 4, -INF, NAN], [INF, 1, 2, 3], [0, 5, 5, 1]]
GRID = torch.tensor([[[[-4.0, 0.0], [0.2, 3.0]]]]).expand(len(ROWS), -1, -1, -1)


def pairs(values, others=None, dtype=torch.float32):
    """Returns two rows, which hold each of the values beside each of the others."""
    return torch.cartesian_prod(
        *(torch.tensor(each, dtype=dtype) for each in (values, others or values))
    ).T.contiguous()


def compiled(function, x, kernels="auto", **options):
    model = gc.from_torch(Function(lambda _, x: function(x)), x, dynamic={})
    return gc.compile(model, "cpu", kernels=kernels, **options).run({"x": x})


def assert_each_alike(actual, expected, text, tolerance):
    if expected.is_floating_point():
        np.testing.assert_allclose(actual.astype(float), expected.double().numpy(), tolerance, 1e-38, err_msg=text)
    else:
        np.testing.assert_array_equal(actual, expected.numpy(), text)


def assert_as_eager(texts, x, kernels="auto", tolerance=1e-5):
    """Each text is an expression of `x`, and of its first and last rows `a` and `b`."""
    texts = texts.split("; ")
    function = eval(f"lambda x: (lambda a, b: ({', '.join(texts)},))(x[0], x[-1])")
    for text, actual, expected in zip(texts, compiled(function, x, kernels).values(), function(x), strict=True):
        assert_each_alike(actual, expected, text, tolerance)


@pytest.mark.parametrize("kernels", ["stock", "generated"])
def test_functions_of_special_floats(kernels):
    texts = "a // b; a.atan2(b); a.hypot(b); a.clamp(min=b); a.clamp(-b, b); a.clamp(max=NAN); a.fmax(b); a.xlogy(b); a.sign(); a.asinh(); a.acosh(); a ** 0.5; a ** -0.5"
    assert_as_eager(texts, pairs(FLOATS), kernels)


@pytest.mark.parametrize("kernels", ["stock", "generated"])
def test_a_nan_reaches_the_results_that_depend_on_it_and_no_others(kernels):
    texts = (
        "x.max(1)[0]; x.min(1)[1]; x.argmax(0); x.argmin(); F.max_pool1d(x, 2); F.max_pool1d(x, 3, 1, 1, return_indices=True)[1]; "
        "F.max_pool3d(x.view(1, 6, 2, 2), (1, 2, 2)); F.adaptive_max_pool1d(x, 3); F.adaptive_avg_pool1d(x, 3); "
        "F.grid_sample(x.view(6, 1, 2, 2), GRID, align_corners=True); F.embedding_bag(torch.tensor([[5, 1]]), x, padding_idx=1)"
    )
    assert_as_eager(texts, torch.tensor(ROWS), kernels)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_floor_division_at_the_ends_of_the_integers(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    assert_as_eager("a // b; a // 7; a // -5; 3 % b", pairs([least, least + 2, -9, 0, 9, most], [least, -4, 3, most], dtype), "stock")  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_scalar_factor_is_not_rounded_to_16_bits(dtype):
    texts = "x * 0.7209; x / 90001; x // 0.1; x * torch.tensor(2e-9); x / torch.tensor(123456); x.div(0.1, rounding_mode='trunc'); x.acos()"
    assert_as_eager(texts, torch.tensor([-1, 0.3, 1, 2, 6, 777, 41000], dtype=dtype), "stock", tolerance=0)


@pytest.mark.parametrize("order", [0.0, 1.0, 2.0, 3.0, INF, -INF])
def test_an_embedding_limits_its_rows_in_any_norm(order):
    text = f"F.embedding(torch.tensor([0, 2]), x.clone(), max_norm=1.5, norm_type=float('{order}'))"
    assert_as_eager(text, torch.tensor([[3.0, -4], [9, 9], [0.5, 0]]), "stock")


def test_scattering_a_number_that_is_read_from_a_tensor():
    assert_as_eager("x.scatter(1, torch.tensor([[1], [0]]), a.sum().item())", torch.arange(6.0).view(2, 3), "stock")


def test_doubles_keep_their_range_and_their_nans():
    x = torch.tensor([[1e250, -1e20, 3], [2, NAN, 1], [3e250, 1e-250, 4]], dtype=torch.float64)
    assert_as_eager("x.log_softmax(1); a.hypot(b); F.gelu(a)", x, "stock", 1e-12)


def test_results_that_a_plain_formula_would_lose():
    x = torch.tensor([89.2, -89.0, 1e-6, 0.9])
    actual = compiled(lambda x: (x.cosh(), x.sinh()), x, "stock").values()
    np.testing.assert_allclose(list(actual), [np.cosh(x.double().numpy()), np.sinh(x.double().numpy())], 1e-5)
    assert_as_eager(
        "x.exp2(); (2 ** x).log2(); x.abs().ceil().clamp(max=2).cumprod(0)", torch.arange(-30.0, 31), "stock", 0
    )


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("F.binary_cross_entropy(a, b, reduction='none')", pairs([0.0, 1e-20, 0.4, 1.0])),
        ("F.binary_cross_entropy((a * 40).sigmoid(), b.detach(), torch.arange(6.0))", pairs([-3.0, 0.01, 3.0], [0.0, 1.0])),
        ("a.xlogy(b) + torch.special.xlog1py(a, b)", pairs([0.0, 2.0], [0.5, 3.0])),
        ("a.asin() + b.acos()", pairs([-1.0, 0.0, 0.3, 1.0])),
        ("a.logit() + torch.special.entr(b)", pairs([0.0, 0.3, 1.0])),
        ("a.atan2(b)", pairs([0.0, -2.0, 1.0])),
        ("a.clamp(b, b * 0 + 1)", pairs([-1.0, 1.0, 2.0])),
        ("(1 - a.clamp(-1, 1) ** 2).sqrt() + b.clamp(-1, 1).acos()", pairs([-3.0, 0.5, 2.0])),
        ("(a * b).view(-1, 1, 1).det()", pairs([0.0, 2.0])),
        ("(a / b.relu()).clamp(max=9)", pairs([1.0, 2.0], [-1.0, 0.5])),
    ],
)  # fmt: skip
def test_gradients_at_singular_points(text, x):
    function, x = eval(f"lambda x: (lambda a, b: {text})(*x)"), x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(function(x).sum(), x)
    actual = compiled(function, x.detach(), "stock", train=gc.Train(lambda y: y.sum(), None, gradients=["x"]))
    np.testing.assert_allclose(actual["x.grad"], expected, 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_uniform_numbers_never_reach_their_upper_end(dtype):
    results = compiled(
        lambda x: (torch.rand_like(x), x.clone().uniform_(5, 6)), torch.zeros(40000, dtype=dtype), "stock"
    )
    for low, drawn in zip((0, 5), (x.astype(float) for x in results.values()), strict=True):
        assert low <= drawn.min() and drawn.max() < low + 1 and drawn.mean() == pytest.approx(low + 0.5, abs=0.03)


@pytest.mark.parametrize(
    ("shape", "scale", "layout"),
    [
        ((1, 2, 7, 30), 1.125, torch.contiguous_format),
        ((1, 2, 6, 6), (2.15, 1.15), torch.contiguous_format),
        ((1, 2, 7, 200), 1.125, torch.contiguous_format),
        ((1, 4, 7, 200), 1.125, torch.channels_last),
        ((1, 2, 7), 1.125, torch.contiguous_format),
    ],
)
def test_nearest_resizing_of_an_axis_that_keeps_or_doubles_its_length(shape, scale, layout):
    x = torch.arange(float(math.prod(shape))).view(shape)
    assert_as_eager(f"F.interpolate(x.contiguous(memory_format={layout}), scale_factor={scale})", x, "stock", 0)


@pytest.mark.parametrize("scores", ["(s + bias).masked_fill(hidden, -INF)", "s.masked_fill(hidden, -INF) + bias"])
def test_attention_with_a_bias_discards_a_hidden_score(scores):
    x = torch.randn(3, 2, 6, 4, generator=torch.Generator().manual_seed(0))
    x[1, :, 2, 0], x[1, :, 4, 1] = INF, NAN
    hide = f"(lambda s, bias, hidden: {scores})(a @ x[1].mT, torch.arange(6.0), torch.arange(6) % 2 == 0)"
    assert_as_eager(f"{hide}.softmax(-1) @ b", x, tolerance=1e-4)


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, F.nll_loss, lambda x, label: F.cross_entropy(x.T[None, :, None], label[None, None])]
)
def test_a_float16_loss_averages_over_more_rows_than_float16_can_count(loss):
    x = torch.randn(70000, 3, generator=torch.Generator().manual_seed(0)).half() - 2
    (actual,) = compiled(lambda x: loss(x, (x[:, 0] > -2).long()), x, "stock").values()
    assert actual.dtype == np.float16
    assert actual == pytest.approx(loss(x.double(), (x[:, 0] > -2).long()).item(), 1e-3)
