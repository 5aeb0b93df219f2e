"""Cases of autocast that run on both devices, and eager PyTorch's results to compare them with."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from graphc.torch.backend import compile_graph
from tests.bridge.eager import nothing_left_to_pytorch


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=compile_graph, dynamic=dynamic, options=options)


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding="same", bias=False), nn.BatchNorm2d(8)
        self.second, self.head = nn.Conv2d(8, 8, 3, 2), nn.Linear(8, 5)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)

    def example(self):
        return torch.randn(6, 3, 8, 8), torch.randint(5, (6,))

    def forward(self, x, label):
        features = F.silu(self.norm(self.first(x)))
        scores = self.head(F.adaptive_avg_pool2d(self.second(features), 1).flatten(1))
        return F.cross_entropy(scores, label), scores, features


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.before, self.after = nn.Embedding(20, 32), nn.LayerNorm(32), nn.LayerNorm(32)
        self.heads, self.inner = nn.Linear(32, 96, bias=False), nn.Linear(32, 32)

    def example(self):
        return torch.randint(20, (3, 8)), torch.randint(20, (3, 8))

    def forward(self, tokens, label):
        x = self.words(tokens) * 0.2 + torch.arange(8, device=tokens.device)[:, None] / 8
        q, k, v = self.heads(self.before(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        hidden = self.after(F.gelu(self.inner(x)))
        scores = torch.einsum("ntc,vc->ntv", hidden * 0.2, self.words.weight)
        return F.cross_entropy(scores.flatten(0, 1), label.flatten()), scores, hidden, scores.softmax(2)


def assert_within_rounding(actual, expected, dtype, roundings=3):
    """Both are mappings of tensors. Their types are equal, and their values differ by a few roundings to `dtype`."""
    assert {key: (x.dtype, x.device) for key, x in actual.items()} == {
        key: (x.dtype, x.device) for key, x in expected.items()
    }
    for key, x in expected.items():
        error, size = ((each.double().norm().item()) for each in (actual[key].double() - x.double(), x))
        assert error <= roundings * torch.finfo(dtype).eps * size, (key, error / size)


def check_training(net, dtype, device, **options):
    """Compare outputs, gradients and statistics in steps with a `GradScaler`. In f16, the first step overflows."""
    batch, found = [x.to(device) for x in net.example()], []
    for wrap in lambda x: compiled(x, **options), lambda x: x:
        own, tensors = copy.deepcopy(net).to(device), {}
        call, optimizer = wrap(own), torch.optim.SGD(own.parameters(), 0.05)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**30, backoff_factor=2.0**-20)
        for _ in range(3):
            optimizer.zero_grad()
            with nothing_left_to_pytorch(), torch.autocast(device, dtype):
                outputs = call(*batch)
            scaler.scale(outputs[0]).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == (2.0**10 if dtype is torch.float16 else 2.0**30)
        tensors |= dict(enumerate(outputs)) | dict(own.named_buffers())
        found.append(tensors | {key: x.grad for key, x in own.named_parameters()})
    assert_within_rounding(*found, dtype)


def check_regions(device, outsides, **options):
    """Compare regions inside a function, under each of the `outsides`. Each type gives its own result, exactly."""

    def regions(x, w):
        outer = x @ w
        with torch.autocast(device, torch.float16):
            half = F.linear(x, w)
            with torch.autocast(device, enabled=False):
                single = x @ w
            again = torch.einsum("ij,jk->ik", x, w)
        return outer, half, single, again, x.mm(w), x.clone().addmm_(x, w)

    def run(call, **outside):
        x = torch.full((8, 8), 1 + 2**-9 + 2**-13, device=device, requires_grad=True)
        w = torch.eye(8, device=device, requires_grad=True)
        with nothing_left_to_pytorch(), torch.autocast(device, **outside):
            ys = call(x * 1, w * 1)  # eager's cache would give a leaf's first cast to a region of another type too
        return ys, torch.autograd.grad(ys[1].sum() + ys[2].sum(), w)

    call = compiled(regions, **options)
    for outside in outsides:
        torch.testing.assert_close(run(call, **outside), run(regions, **outside), rtol=0, atol=0)
