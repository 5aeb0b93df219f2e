"""Random PyTorch modules in float64, by both routes, against eager PyTorch: results, gradients and buffers."""

import copy
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import graphc as gc
from tools.fuzz.oracle import never_refused

TOLERANCE = 1e-6  # in f64, an epsilon and the positions that resizing reads have float32's precision
UNARY = "relu gelu silu mish elu softplus hardswish logsigmoid softsign tanh sigmoid".split()


def _statement(rng, name, x, y, shape):
    """Python that binds `name`, and the layer that it calls. Neither need be valid."""
    rank, flag = len(shape), rng.choice([True, False])
    axis, other = (rng.randrange(1, max(rank, 2)) for _ in range(2))
    channels, last, skipped = shape[min(1, rank - 1)], shape[-1], ":, " * axis
    window = f"{rng.choice([1, 2, 3])}, {rng.choice([1, 1, 2])}, {rng.choice([0, 1])}"
    mode = rng.choice(["zeros", "zeros", "reflect", "circular"])
    layers = [
        f"Conv{rank - 2}d({channels}, 4, {window}, groups={rng.choice([1, 2])}, bias={flag}, padding_mode='{mode}')",
        f"ConvTranspose{rank - 2}d({channels}, 2, {window})",
        f"BatchNorm{max(rank - 2, 1)}d({channels}, momentum={rng.choice([0.1, 0.7])}, affine={flag})",
        f"{rng.choice(['Max', 'Avg'])}Pool{rank - 2}d({window}, ceil_mode={flag})",
        f"AdaptiveAvgPool{rank - 2}d({rng.randint(1, 4)})",
        f"Linear({last}, {rng.choice([3, last])}, {flag})",
        f"{rng.choice(['LayerNorm', 'RMSNorm'])}({last}, 1e-3)",
        f"GroupNorm({rng.choice([1, 2])}, {channels}, 1e-3)",
        f"PReLU({channels})",
    ]
    values = [
        *[f"F.{rng.choice(UNARY)}({x})"] * 2,
        *[f"{x} {rng.choice('+-*')} {rng.choice([y, y, 2, f'{y}.detach()'])}"] * 3,
        f"torch.where({x} > 0.13, {y}, {rng.choice([x, 0.5])})",
        f"{x}.clamp(-0.37, 0.81)",
        f"{x}.{rng.choice(['sum', 'mean', 'amax', 'logsumexp'])}({axis}, keepdim={flag})",
        f"{x}.{rng.choice(['softmax', 'log_softmax', 'cumsum', 'flip', 'flatten', 'unsqueeze'])}({axis})",
        f"{x} @ {y}.mT / 4",
        f"F.scaled_dot_product_attention({x}, {y}, {x}, is_causal={flag})",
        f"{x}.transpose({axis}, {other})",
        f"{x}[{skipped}{rng.choice(['1:', ':-1', '::2', '0', '[1, 0, 1]'])}]",
        f"{x}.chunk(2, {axis})[-1]",
        f"{x}.roll({rng.randint(-2, 2)}, {axis})",
        f"torch.{rng.choice(['cat', 'stack'])}([{x}, {y}], {axis})",
        f"F.pad({x}, (1, {rng.randint(-1, 2)}), '{rng.choice(['constant', 'reflect', 'replicate'])}')",
        f"F.interpolate({x}, scale_factor={rng.choice([0.5, 1.5, 2])}, mode='{rng.choice(['nearest', 'bilinear'])}')",
        *[f"{x}.clone()"] * 2,
        # Writes, which every view of that tensor must see.
        f"{x}.{rng.choice(['add', 'sub', 'mul'])}_({rng.choice([f'{y}.cos()', 0.5])})",
        f"{x}[{skipped}:1].{rng.choice(['relu_()', 'neg_()', 'zero_()', f'copy_({y}[{skipped}-1:].sin())'])}",
        f"{x}.expand(2, *{x}.shape)[1].mul_({y}.cos())",
        f"F.dropout({x}, 0.5, training=False).sub_({y}.sin())",
        f"{x}.masked_fill_({y} > 0.31, 0.7)",
    ]
    if rng.random() < 0.3:
        return f"{name} = self.{name}({x})", f"nn.{rng.choice(layers)}"
    return f"{name} = {rng.choice(values)}", None


def _module(steps, results):
    """It leaves the source in net.py."""
    lines = ["class Net(nn.Module):", "    def __init__(self):", "        super().__init__()"]
    lines += [f"        self.{line.split()[0]} = {layer}" for line, layer in steps if layer]
    lines += ["    def forward(self, x):", "        v0 = x * 1.5", *(f"        {line}" for line, _ in steps)]
    Path("net.py").write_text(text := "\n".join([*lines, f"        return {', '.join(results)},\n"]))
    exec(compile(text, "net.py", "exec"), names := {"torch": torch, "nn": nn, "F": F, "__name__": __name__})
    net = names["Net"]().double()
    for parameter in net.parameters():  # a norm's bias of 0 would put a constant result on a ReLU's kink
        nn.init.uniform_(parameter, -0.7, 0.7)
    return net


def _loss(outputs):
    return sum((y * y + y * (index + 1)).sum() for index, y in enumerate(outputs))


def _both_passes(net, x, forward):
    outputs = forward(x := x.clone().requires_grad_())
    _loss(outputs).backward()
    results = {f"output{index}": y for index, y in enumerate(outputs)} | dict(net.named_buffers())
    for key, leaf in ("x", x), *net.named_parameters():
        results[f"{key}.grad"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: y.detach().numpy() for name, y in results.items()}


def _random_module(rng, x):
    steps, shapes = [], {"v0": x.shape}
    for _ in range(rng.randint(4, 14)):
        name, first = f"v{len(shapes)}", rng.choice([*shapes, *list(shapes)[-1:] * 4])
        second = rng.choice([other for other in shapes if shapes[other] == shapes[first]])
        step = _statement(rng, name, first, second, shapes[first])
        try:
            results = _both_passes(net := _module([*steps, step], [*shapes, name]), x, net)
        except Exception:  # PyTorch does not take it
            continue
        y = results[f"output{len(shapes)}"]
        if 0 < y.size < 10_000 and y.ndim > 1 and len(y) == len(x) and np.abs(y).max() < 100:
            steps.append(step)
            shapes[name] = y.shape
    return _module(steps, dict.fromkeys([list(shapes)[-1], rng.choice(list(shapes)), "v0"]))


def _from_torch(net, example, x):
    train = gc.Train(lambda outputs: _loss(outputs.values()), None, gradients=["*"])
    step = gc.compile(gc.from_torch(net, {"x": example}), "cpu", 1, train=train, kernels="stock")
    return step.run({"x": x}) | step.state_dict()


def _backend(net, x):
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphc leaves")
        return _both_passes(net, x, torch.compile(net, backend="graphc", options={"kernels": "stock"}))


def fuzz_bridge():
    def case(rng):
        torch.manual_seed(rng.getrandbits(32))
        shape = [rng.choice([2, 4]), *(rng.choice([4, 5, 6]) for _ in range(rng.choice([1, 2, 2])))]
        example, x = (torch.randn(batch, *shape).double() for batch in (3, rng.choice([2, 3, 5])))
        net, route = _random_module(rng, example), rng.choice(["from_torch", "from_torch", "backend"])
        expected = _both_passes(reference := copy.deepcopy(net), x, reference)
        results = _backend(net, x) if route == "backend" else _from_torch(net, example, x)
        for name, wanted in expected.items():
            actual = results.get(name, np.zeros_like(wanted))  # a parameter that no result needs has no gradient
            bound = TOLERANCE * max(1, np.abs(wanted).max())
            np.testing.assert_allclose(actual, wanted, 0, bound, err_msg=f"{name} by {route}", strict=True)
        return "agreed"

    return never_refused(case)
