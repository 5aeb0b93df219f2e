"""Each converter and its gradient beside PyTorch's, in float64 on the interpreter, at two batch sizes."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir.interpreter import interpret
from tests.bridge.eager import Function
from tests.helpers import assert_close

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]
TOLERANCE = 1e-6  # in f64, the positions that resizing reads have float32's precision
RNG = torch.Generator().manual_seed(0)
W, V = torch.randn(6, 4, 3, 3, generator=RNG).double(), torch.randn(7, generator=RNG).double()
AT, GRID = torch.tensor([[3, 0], [1, 1]]), torch.rand(1, 3, 2, 2, generator=RNG).double() * 2.4 - 1.2


def written(x):
    y = x.clone()
    row = y[:, 1]
    y[:, :2, 1:3] *= 2
    y[..., 0] = 5
    y.transpose(1, 2)[:, 0].mul_(-3)
    y.view(y.shape[0], -1).add_(1)
    y[:, [0, 2], [1, 3]] = x[:, 0, :2]
    y[y > 1.5] = 0
    a, b = y[:, :2], y[:, 2:]
    a.mul_(b.clone())
    return y + row[:, None]


def unrecorded(x):
    y = x * 2
    with torch.no_grad():
        z, same = x.exp().sum(1, keepdim=True), x.clone()
        y.clamp_(-1, 1)
    v = x + 1
    v.data.mul_(3)
    return y * z + same * x + x.detach() * x.data * v


def viewed_in_place(x):
    y = x + 1
    y.unsqueeze_(1)
    return y.transpose_(2, 3) * 2


CASES = {
    "arithmetic": "x + 1, 2 - x, x.add(x.sin(), alpha=2), x / 3, 1 / x, x ** 3, 2 ** x, x.abs() ** x, x % 0.7, x.fmod(0.7), x.detach() // 0.7, x.div(0.7, rounding_mode='trunc'), -x, x.square(), x * x.shape[0], x.maximum(x.cos()), x.min(x.cos()), x.addcmul(x, x, value=2), x.lerp(x.cos(), 0.3)",
    "functions": "x.exp(), x.abs().log(), x.abs().log2(), x.abs().log10(), (x.abs() * 1e-5).log1p(), x.abs().log1p(), (x * 1e-9).expm1(), x.expm1(), x.abs().sqrt(), x.abs().rsqrt(), x.erf(), x.erfc(), x.exp2(), x.hypot(x.cos()), x.tan(), x.sinh(), x.cosh(), x.sign(), x.floor(), x.ceil(), x.trunc(), ((x * 2).floor() / 2).round()",
    "inverses": "(x * 9).atan(), x.tanh().asin(), x.tanh().acos(), x.asinh(), (x.abs() + 1.1).acosh(), x.tanh().atanh(), x.atan2(x.flip(1))",
    "activations": "x.relu(), F.relu6(x * 5), F.gelu(x), F.gelu(x, approximate='tanh'), F.silu(x), F.mish(x), F.elu(x, 0.5), F.selu(x), F.celu(x, 2), F.leaky_relu(x, 0.2), F.hardswish(x * 3), F.hardsigmoid(x * 3), F.hardtanh(x), F.softplus(x, 2, 1), F.logsigmoid(x), F.softsign(x), F.glu(x, 1), F.prelu(x, V[:4]), F.softshrink(x), F.threshold(x, 0.1, 3), x.softmax(1), x.log_softmax(-1), x.sigmoid()",
    "choices": "x.clamp(-0.5, 1), x.clamp(min=x.flip(1)), x.clamp_max(0), torch.where(x > 0, x, 2), x.masked_fill((x > 0) ^ (x < 1), 3), x * ((x > 0) & ~(x >= 1) | (x == 0)), (x > 0) * (x < 1) + x, x.log().nan_to_num(), x * x.isfinite(), x.tril(1), x.triu(), x * (x.long() > 0.5)",
    "integers": "x * 2, (x * 9).long() // 4, (x * 9).int() % 4, (x * 9).long().div(4, rounding_mode='trunc'), (x * 9).long() / 4, (x * 9).long().clamp(-2, 3), (x > 0).sum(1), (x > 0).cumsum(2), ~x.long(), F.one_hot(x.argmax(1), 4), x.argmin(), torch.arange(2, x.shape[0] * 3, 3), torch.arange(0, 1, 0.25), torch.linspace(0, 1, 5), torch.eye(3)",
    "reductions": "x.sum(), x.sum((1, 3), keepdim=True), x.mean(0), x.amax((2, 3)), x.min(), *x.max(1), *x.min(2, keepdim=True), x.var(), x.std(1, unbiased=False), *torch.var_mean(x, 2), x.prod(3), x.logsumexp(1), x.norm(), x.norm(3, 1), F.normalize(x), (x > 1).any(1), (x > -2).all(), x.cumsum(2), x.cumprod(2), torch.cdist(x, x.cos()), *x.topk(2, 1), *x.sort(-1), F.cosine_similarity(x, x.cos())",
    "products": "x @ V, x @ x.mT, F.linear(x, V.outer(V), V), torch.einsum('nchw,ndhw->ncd', x, x), x[:, 0].bmm(x[:, 1].transpose(1, 2)), torch.addmm(V, x[:, 0, 0], V.outer(V), beta=2, alpha=3), x[:, 0, 0].t(), x[0, 0].T, F.bilinear(x[..., :4], x[..., :3], W[..., 0], V[:6])",
    "shapes": "x.flatten(1), x.unflatten(1, (2, 2)), x[:, None, ::2, -3:], x[..., 1], x.permute(0, 2, 3, 1), x.movedim(1, -1), x[:, :1].squeeze(1), x[:, :1].expand(-1, 3, -1, -1), x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 1), *x.split(3, 3), *x.unbind(1), torch.cat([x, x.cos()], 2), torch.stack([x, -x], -1), x.roll(2, 3), x.narrow(1, 1, 2), x.diagonal(1, 2, 3), x.unfold(3, 3, 2), x.as_strided((3, 2), (5, 2), 1), F.pixel_shuffle(x, 2), F.unfold(x, 2), F.fold(F.unfold(x, 2), (6, 7), 2), x.new_ones(x.shape[0], 2), torch.full_like(x, 2), torch.tensor([1.0, 2.0])",
    "padding": "F.pad(x, (1, 2, 0, -1), value=3), F.pad(x, (2, 1, 1, 0), 'reflect'), F.pad(x, (1, 1, 2, 0), 'replicate'), F.pad(x, (1, 2, 1, 0), 'circular')",
    "indexing": "x[:, AT], x[:, AT, AT], x[:, AT, :, AT - 2], x[torch.arange(x.shape[0]), x[:, 0, 0].argmax(1) % 4], x.index_select(2, AT[0]), x.gather(1, x.argsort(1)[:, :2, :3]), x.scatter(1, x.argsort(1)[:, :2], x[:, 2:].cos()), x.scatter(3, x.argmax(3, True), 2.0), x.scatter_add(2, (x[:, :, :3] > 0).long(), x[:, :, 3:]), x.scatter_reduce(1, (x > 0).long(), x, 'mean', include_self=False), x.scatter_reduce(3, (x > 0).long(), x, 'sum'), F.embedding_bag(AT, x[0, 0], padding_idx=0), F.embedding_bag(AT.flatten(), x[0, 0], torch.tensor([0, 1, 1, 4]), mode='sum', per_sample_weights=V[:4], include_last_offset=True), x.index_add(1, AT[1], x[:, :2]), x.masked_scatter(x > 0, x.cos()), F.embedding(AT, x[0, 0], padding_idx=1), x.slice_scatter(x[:, :2] * 3, 1, 1, 3), x.select_scatter(x[:, 0], 1, 2)",
    "convolutions": "F.conv2d(x, W, V[:6], 2, 1), F.conv2d(x, W[:, :2, :2], padding='same', dilation=(1, 2), groups=2), F.conv2d(x[0], W), F.conv1d(x[:, :, 0], W[:, :, 0]), F.conv3d(x[:, None], W[:, None]), F.conv_transpose2d(x, W[:4], V[:4], 2, 1, 1), F.conv_transpose1d(x[:, :, 0], W[:4, :, 0], groups=2, dilation=2)",
    "pooling": "F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), *F.max_pool2d(x, 2, return_indices=True), F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7)), F.max_pool1d(x[:, 0], 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False), F.avg_pool3d(x, 2), F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 7)), F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_avg_pool1d(x[:, 0], 1), F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x, (4, 2)), F.adaptive_max_pool1d(x[:, 0], 1)",
    "resizing": "F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 9)), F.interpolate(x, scale_factor=(2, 1.5), mode='bilinear'), F.interpolate(x, (9, 4), mode='bilinear', align_corners=True), F.interpolate(x, (8, 8), mode='bicubic'), F.interpolate(x[:, 0], 11, mode='linear'), F.interpolate(x, (3, 2), mode='area'), F.interpolate(x, (4, 9), mode='nearest-exact'), F.grid_sample(x, GRID.expand(x.shape[0], -1, -1, -1), align_corners=False)",
    "norms": "F.layer_norm(x, [7], V), F.layer_norm(x, [6, 7]), F.rms_norm(x, [7], V), F.group_norm(x, 2, V[:4], V[1:5]), F.instance_norm(x, weight=V[:4]), F.batch_norm(x, None, None, V[:4], training=True), F.batch_norm(x, V[:4], V[1:5].abs()), F.local_response_norm(x, 2)",
    "attention": "F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True), F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x[:, :1, :, :6] > -1, scale=0.3, enable_gqa=True), F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2], x[:, 3, :, :6]), F.scaled_dot_product_attention(*[x.unflatten(1, (2, 2))] * 3, x[:, None, None, 0, :, :6])",
    "losses": "F.cross_entropy(x, x.argmin(1), V[:4].abs(), ignore_index=2, label_smoothing=0.1), F.cross_entropy(x[:, 0, 0], x[:, 1, 0].argmax(1)), F.mse_loss(x, x.cos()), F.l1_loss(x, x.cos()), F.smooth_l1_loss(x, x.cos()), F.binary_cross_entropy_with_logits(x, (x > 1).double()), F.binary_cross_entropy(x.sigmoid(), (x > 1).double()), F.kl_div(x.log_softmax(1), x.cos().softmax(1), reduction='batchmean')",
    "writes": "written(x), unrecorded(x), viewed_in_place(x)",
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    function = eval(f"lambda _, x: ({CASES[name]},)")
    model = gc.from_torch(Function(function), torch.randn(2, 4, 6, 7).double())

    def loss(outputs, wide):
        return sum((wide(y) * wide(y)).sum() / (index + 2) for index, y in enumerate(outputs))

    train = gc.Train(lambda outputs: loss(outputs.values(), lambda y: y.astype(gc.f64)), None, gradients=["x"])
    compiler = compiler_for(model, "portable", train=train)
    for batch in 2, 3:
        x = torch.randn(batch, 4, 6, 7).double().requires_grad_()
        expected = function(None, x)
        loss(expected, torch.Tensor.double).backward()
        actual, _ = interpret(compiler._graph_at({"N": batch}, compiler._pipeline), {"x": x.detach().numpy()})
        for index, y in enumerate(expected):
            assert model.outputs[f"output{index}"].dtype.numpy == y.detach().numpy().dtype, index
            assert_close({str(index): actual[f"output{index}"]}, {str(index): y.detach().numpy()}, TOLERANCE)
        assert_close(actual["x.grad"], x.grad.numpy(), TOLERANCE)


def test_random_numbers_have_their_distributions():
    def draw(_, x):
        return torch.rand_like(x), torch.randn_like(x), x.new_empty(x.shape).bernoulli_(0.3), F.dropout2d(x, 0.25)

    program = gc.compile(gc.from_torch(Function(draw), torch.ones(50, 400, 1, 2)), "cpu", kernels="stock")
    uniform, normal, flags, dropped = program.run({"x": np.ones((50, 400, 1, 2))}).values()
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), flags.mean(), dropped.mean()]
    assert moments == pytest.approx([0.5, 1 / 12, 0, 1, 0.3, 1], abs=0.025)
    assert (dropped[..., 0] == dropped[..., 1]).all() and len(np.unique(dropped)) == 2
    assert (program.run({"x": np.ones((50, 400, 1, 2))})["output1"] != normal).mean() > 0.99


@pytest.mark.parametrize(
    ("dtype", "values", "text"),
    [
        (torch.float16, [0.5, 100], "x / 1e5, x * 1e5, x * 1e-8 * 1e4"),
        (torch.float32, [1e20, 2, 4, 1.4], "x.asinh(), (-x).asinh(), x.acosh(), x.hypot(x), (1 / x).hypot(1e-9 / x), x.erfc(), (x * -0.0).atan2(-x)"),
    ],
)  # fmt: skip
def test_the_ends_of_a_types_range(dtype, values, text):
    function, x = eval(f"lambda _, x: ({text})"), torch.tensor([values], dtype=dtype)
    results = gc.compile(gc.from_torch(Function(function), x), "cpu", kernels="stock").run({"x": x.numpy()})
    for actual, expected in zip(results.values(), function(None, x), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-5)
