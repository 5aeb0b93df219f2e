"""A user's own loop through `torch.compile(backend="graphc")`, beside the same loop in eager mode."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphc as gc
from graphc.torch import backend
from tests.bridge.eager import Function, nothing_left_to_pytorch
from tests.bridge.test_from_torch import Reversed

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]


def convnet():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 3))


def images(count):
    return torch.randn(count, 2, 5, 5)


def check(net, loop, **options):
    """`loop` takes what to call and the module, and returns tensors."""
    results = []
    for wrap in lambda x: x, lambda x: torch.compile(x, backend="graphc", **options):
        own = copy.deepcopy(net)
        torch.manual_seed(1)
        returned = loop(wrap(own), own)
        results.append([returned, dict(own.state_dict()), {key: x.grad for key, x in own.named_parameters()}])
    torch.testing.assert_close(*results[::-1], rtol=1e-4, atol=2e-5)


def test_accumulation_two_forward_calls_modes_and_batch_sizes():
    def loop(call, net):
        optimizer, kept = torch.optim.SGD(net.parameters(), 0.05), []
        for count in 4, 4, 6, 3:
            optimizer.zero_grad()
            kept += [call(images(count)), call(images(count + (count < 4)))]
            call(images(count))  # it never has a backward pass
            (kept[-1].square().mean() + kept[-2].mean()).backward()
            kept.append(net[0].weight.grad.clone())
            call(images(count)).tanh().mean().backward()
            optimizer.step()
            net[4].weight.data = net[4].weight.data * 0.9  # a new address
        with torch.no_grad():
            net.eval()
            return [*kept, call(images(1)), call(images(0))]

    with nothing_left_to_pytorch():
        check(convnet(), loop)


def test_retained_graphs_input_gradients_and_unused_outputs():
    def forward(self, x):
        y = self.body(x).tanh()
        return self.a(y), self.b(y), y.argmax(1), torch.ones(2), x.shape[0]

    def loop(call, net):
        x = torch.randn(5, 3, requires_grad=True)
        a, _, places, ones, count = call(x)
        a.sum().backward(retain_graph=True)
        a.square().sum().backward()
        assert net.b.weight.grad is None and not ones.requires_grad
        with pytest.raises(RuntimeError, match="second time"):
            a.sum().backward()
        return x.grad, places, ones, count

    with nothing_left_to_pytorch():
        check(Function(forward, body=nn.Linear(3, 4), a=nn.Linear(4, 2), b=nn.Linear(4, 2)), loop)


def test_graph_breaks_with_views_and_writes_across_them():
    def forward(self, x):
        y = self.a(x)
        turned, row = y.t(), x[1:]
        torch._dynamo.graph_break()
        y.relu_()
        z = (turned * 2).t()
        if z.sum() > 0:
            z = z + row.sum()
        with torch.no_grad():
            scale = self.a(x).mean()
        return checkpoint(self.b, z.view(-1).view(z.shape), use_reentrant=False) * scale * y.data.mean()

    def loop(call, _):
        ys = [call(torch.randn(count, 3)) for count in (4, 5, 6)]
        sum(y.sum() for y in ys).backward()
        return ys

    with nothing_left_to_pytorch():
        check(Function(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2)), loop)


def test_channels_last_options_and_threads():
    def loop(call, _):
        y = call(images(3).contiguous(memory_format=torch.channels_last))
        y.square().sum().backward()
        return y, y.stride()

    threads, net = torch.get_num_threads(), convnet()[:3].to(memory_format=torch.channels_last)
    try:
        torch.set_num_threads(3)
        with nothing_left_to_pytorch():
            check(net, loop, options={"memory_budget": "64MiB"})
        assert any(3 in each._runners for each in backend._compiled)
    finally:
        torch.set_num_threads(threads)


def test_dropout_follows_pytorchs_seed_and_keeps_its_mask_for_the_gradient():
    compiled, x = torch.compile(nn.Dropout(0.5), backend="graphc"), torch.ones(1000, requires_grad=True)
    torch.manual_seed(3)
    first, second = compiled(x), compiled(x)
    first.sum().backward()
    torch.manual_seed(3)
    assert torch.equal(x.grad, first) and torch.equal(compiled(x), first) and 400 < (first != second).sum() < 600


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: self.fc(x).lgamma(), "lgamma"),
        (lambda self, x: Reversed.apply(self.fc(x)), "autograd_function"),
    ],
)
def test_what_cannot_be_compiled_is_left_to_pytorch_with_one_warning(forward, cause):
    def loop(call, _):
        for count in 2, 3, 3:
            call(torch.randn(count, 3)).sum().backward()

    backend._said.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(Function(forward, fc=nn.Linear(3, 3)), loop)
    assert [cause in str(each.message) for each in caught if "graphc" in str(each.message)] == [True]


def test_what_would_be_wrong_is_an_error():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2))
    compiled, tokens = torch.compile(net, backend="graphc"), torch.tensor([1, 4])
    for bad in 5, -1:
        with pytest.raises(gc.GraphcError, match="out of the range"):
            compiled(torch.tensor([1, bad]))
    with pytest.raises(gc.GraphcError, match="create_graph"):
        torch.autograd.grad(compiled(tokens).sum(), net[0].weight, create_graph=True)
    loss = compiled(tokens).sum()
    nn.init.zeros_(net[1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
