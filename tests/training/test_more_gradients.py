"""Recurrent layers, sampling, ordering and indexing: their results and gradients beside PyTorch's, in float64."""

import warnings

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, load_text, normal, op_types, run_stock

nn = gc.nn
pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("folder", "quick_compiler")]
TRAIN = gc.Train(lambda outputs: sum((nn.sin(y) * y).sum() for y in outputs.values()), None, gradients=["*"])


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def gradients_in_pytorch(torch, function, feeds, parameters=()):
    tensors = {key: torch.tensor(x.astype(float) if x.dtype.kind == "f" else x) for key, x in feeds.items()}
    floats = {key: x.requires_grad_() for key, x in tensors.items() if x.is_floating_point()} | dict(parameters)
    results = function(**tensors)
    loss = sum((y.sin() * y).sum() for y in (results if isinstance(results, tuple) else [results]))
    gradients = torch.autograd.grad(loss, list(floats.values()), materialize_grads=True)
    return {"loss": loss.item()} | {f"{key}.grad": x.numpy() for key, x in zip(floats, gradients, strict=True)}


def assert_same_gradients(actual, expected):
    for key, x in expected.items():
        assert_close(actual[key], x, 1e-4)


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn"])
def test_a_recurrent_layer_at_any_length(kind, torch, device):
    twin = getattr(torch.nn, kind.upper())(3, 5, 2, batch_first=True, bidirectional=True).double()

    def net(b):
        x, lengths = b.input("x", gc.f32["N", "T", 3]), b.input("lengths", gc.i64["N"])
        return getattr(nn, kind)(x, 5, layers=2, bidirectional=True, lengths=lengths, name="r")

    def packed(x, lengths):
        y, last = twin(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        y = torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.shape[1])[0]
        return y, *(last if kind == "lstm" else [last])

    parameters = {f"r.{key}": x for key, x in twin.named_parameters()}
    model = gc.load(net, weights=parameters)
    step = gc.compile(model, device, train=TRAIN)
    gc.export(model, "step.onnx", TRAIN)
    for lengths in [4, 2], [1], [3, 40, 17]:
        feeds = {"x": normal(len(lengths), max(lengths), 3), "lengths": np.array(lengths)}
        expected = gradients_in_pytorch(torch, packed, feeds, parameters)
        assert_same_gradients(step.run(feeds), expected)
        assert_same_gradients(run_stock("step.onnx", feeds), expected)
    gc.export(model, "net.onnx")
    assert op_types("net.onnx").count(kind.upper()) == 2 and "Scan" not in op_types("net.onnx")
    with pytest.raises(gc.GraphcError, match=r"'lengths'.* is 41 at"):
        step.run(feeds | {"lengths": np.array([1, 41, 2])})


def test_an_lstm_in_the_language_learns_to_remember(folder):
    text = """model net[N, T](x: f32[N, T, 1]) -> logits {
      y, h, c = lstm(x, 8)
      return linear(h[0], 2)
    }"""
    step, rng = (
        gc.compile(load_text(folder, text), "cpu", train=gc.Train(optimizer=gc.Adam(0.03))),
        np.random.default_rng(0),
    )
    for _ in range(150):
        x = rng.choice([-1.0, 1.0], (32, rng.integers(2, 7), 1))
        loss = step.run({"x": x, "label": (x[:, 0, 0] > 0).astype(int)})["loss"]
    assert loss < 0.05


def forms(torch):
    """By name: a function of `x` [N, 3, H, W] and `grid` [N, H, W, 2] in graphc, and in PyTorch."""
    F, found = torch.nn.functional, {}
    for mode in "linear", "nearest", "cubic":
        for padding in "zeros", "border", "reflection":
            for corners in False, True:
                theirs = "nearest" if mode == "nearest" else f"bi{mode}"
                found[f"{mode} {padding} {corners}"] = (
                    lambda x, grid, a=(mode, padding, corners): nn.grid_sample(x, grid, *a),
                    lambda x, grid, a=(theirs, padding, corners): F.grid_sample(x, grid, *a),
                )
    return found | {
        "cumsum": (lambda x, grid: nn.cumsum(x, 2), lambda x, grid: x.cumsum(2)),
        "top_k": (lambda x, grid: nn.top_k(x, 2, 1)[0], lambda x, grid: x.topk(2, 1)[0]),
        "triangles": (lambda x, grid: nn.tril(x, -1) + nn.triu(x, 2), lambda x, grid: x.tril(-1) + x.triu(2)),
        "norms": (
            lambda x, grid: nn.norm(x, 1) + nn.norm(x, 1, p=1),
            lambda x, grid: torch.linalg.vector_norm(x, 2, 1) + torch.linalg.vector_norm(x, 1, 1),
        ),
        "log_sum_exp": (lambda x, grid: nn.log_sum_exp(x * 50, [2, 3]) / 50, lambda x, grid: (x * 50).logsumexp((2, 3)) / 50),
        "one_hot": (
            lambda x, grid: grid * nn.one_hot(nn.argmax(grid), 2),
            lambda x, grid: grid * F.one_hot(grid.argmax(-1), 2),
        ),
        "gather_nd": (
            lambda x, grid: nn.gather_nd(x, nn.tensor([[0, 2], [0, 1], [0, 2]])),
            lambda x, grid: x[torch.tensor([0, 0, 0]), torch.tensor([2, 1, 2])],
        ),
        "scatter_nd": (
            lambda x, grid: nn.scatter_nd(x, nn.tensor([[0, 2]]), grid[:1, :, :, 0]),
            lambda x, grid: x.index_put((torch.tensor([0]), torch.tensor([2])), grid[:1, :, :, 0]),
        ),
        "linear by 1.1": (
            lambda x, grid: nn.resize(x, scale=1.1, mode="linear"),
            lambda x, grid: F.interpolate(x, scale_factor=1.1, mode="bilinear"),
        ),
        "cubic": (
            lambda x, grid: nn.resize(x, scale=2, mode="cubic"),
            lambda x, grid: F.interpolate(x, scale_factor=2, mode="bicubic"),
        ),
    }  # fmt: skip


def image_feeds():
    return [{"x": normal(n, 3, h, w), "grid": normal(n, h, w, 2, seed=1)} for n, h, w in [(2, 4, 5), (1, 7, 3)]]


def test_library_functions(torch, device, subtests):
    for name, (ours, theirs) in forms(torch).items():
        model = gc.load(
            lambda b, f=ours: f(b.input("x", gc.f32["N", 3, "H", "W"]), b.input("grid", gc.f32["N", "H", "W", 2])),
            {"H": 4, "W": 5} if name == "linear by 1.1" else None,
        )
        step = gc.compile(model, device, train=TRAIN)
        for feeds in image_feeds():
            with subtests.test(name):
                assert_same_gradients(step.run(feeds), gradients_in_pytorch(torch, theirs, feeds))


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_exported_network_of_these_ops_trains_as_in_pytorch(dynamo, torch, device):
    F = torch.nn.functional

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(3, 4, 1), torch.nn.Linear(6, 5)
            self.lstm, self.gru = torch.nn.LSTM(4, 3, bidirectional=True), torch.nn.GRU(6, 6)

        def forward(self, x, grid):
            y = F.interpolate(
                F.grid_sample(self.conv(x).clamp(-1.0, 1.0), grid, align_corners=False), None, 2, "bicubic"
            )
            rows = y.triu(-2).cumsum(2).logsumexp(3).permute(2, 0, 1)
            # The dynamo exporter fails on recurrent layers with an open length.
            rows = F.pad(rows, (0, 2)) if dynamo else self.gru(self.lstm(rows)[0])[0]
            logits = self.head(F.normalize(rows, dim=2).topk(2, 0)[0].sum(0))
            return F.cross_entropy(logits, x[:, :, 0, 0].argmax(1), torch.arange(1.0, 6.0, dtype=logits.dtype))

    net, (example, _) = Net().eval(), image_feeds()
    axes = {"x": {0: "N", 2: "H", 3: "W"}, "grid": {0: "N", 1: "H", 2: "W"}}
    options = (
        {"dynamic_shapes": axes, "optimize": False} if dynamo else {"dynamic_axes": axes, "do_constant_folding": False}
    )
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.tensor, example.values()))
        torch.onnx.export(
            net, tensors, "net.onnx", input_names=list(axes), output_names=["y"], dynamo=dynamo, **options
        )
    step, net = gc.compile(gc.load("net.onnx"), device, train=TRAIN), net.double()
    for feeds in image_feeds():
        used = [(key, x) for key, x in net.named_parameters() if not dynamo or key.startswith(("conv", "head"))]
        assert_same_gradients(step.run(feeds), gradients_in_pytorch(torch, net, feeds, used))


@pytest.mark.parametrize("dynamo", [False, True])
def test_distilbert_trains_as_in_pytorch_by_either_recipe(dynamo, torch, device):
    import transformers

    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32, initializer_range=0.3
    )
    net = transformers.DistilBertForSequenceClassification(config).eval()

    def batch(rows, length):
        mask = (np.arange(length) < np.linspace(length, 2, rows)[:, None]).astype(int)
        return {"input_ids": np.random.default_rng(0).integers(1, 50, mask.shape), "attention_mask": mask}

    axes = {name: {0: "N", 1: "T"} for name in batch(2, 5)}
    options = (
        {"dynamic_shapes": axes, "optimize": False} if dynamo else {"dynamic_axes": axes, "do_constant_folding": False}
    )
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.tensor, batch(2, 5).values()))
        torch.onnx.export(
            net, tensors, "net.onnx", input_names=list(axes), output_names=["y"], dynamo=dynamo, **options
        )
    step, net = gc.compile(gc.load("net.onnx"), device, train=TRAIN), net.double()
    # A key's bias has the gradient 0, and so only rounding noise.
    parameters = [(key, x) for key, x in net.named_parameters() if not key.endswith("k_lin.bias")]
    for feeds in batch(3, 7), batch(2, 12):
        expected = gradients_in_pytorch(torch, lambda **tensors: net(**tensors).logits, feeds, parameters)
        assert_same_gradients(step.run(feeds), expected)


def test_a_network_of_volumes(torch, device):
    """At two sizes and from a tuned file. Its activation is smooth, so no rounding moves a mask."""
    layers = torch.nn

    class UNet(layers.Module):
        def __init__(self):
            super().__init__()
            self.first = layers.Sequential(layers.Conv3d(2, 8, 3, padding=1), layers.Tanh())
            self.down = layers.Sequential(layers.Conv3d(8, 8, 3, 2, 1, groups=8), layers.AvgPool3d(3, 1, 1))
            self.up, self.last = layers.ConvTranspose3d(8, 5, 2, 2), layers.Conv3d(21, 3, (3, 1, 1))

        def forward(self, x):
            x = self.first(x)
            smooth = layers.functional.interpolate(layers.functional.max_pool3d(x, 2), scale_factor=2, mode="trilinear")
            return self.last(torch.cat([x, smooth, self.up(self.down(x))], 1))

    module = UNet()
    model = gc.from_torch(module, (torch.zeros(2, 2, 8, 6, 10),), dynamic={"x": {0: "N"}})
    step, twin = gc.compile(model, device, train=TRAIN), module.double()
    for batch in 3, 2:  # a tuned file is for the first sizes
        feeds = {"x": normal(batch, 2, 8, 6, 10)}
        expected = gradients_in_pytorch(torch, twin, feeds, twin.named_parameters())
        assert_same_gradients(step.run(feeds), expected)
    if device == "cpu":
        step.save("step.onnx")
        assert_same_gradients(run_stock("step.onnx", feeds), expected)
        assert_same_gradients(gc.open("step.onnx").run(feeds), expected)
