"""A user's own loop through `torch.compile(backend="graphc")`, beside the same loop in eager mode."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphc as gc
from graphc.torch import backend
from tests.bridge.eager import Function, nothing_left_to_pytorch
from tests.bridge.test_from_torch import Reversed

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]
STOCK = {"kernels": "stock"}  # these need no C compiler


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


def check_function(run):
    """`run` takes a function that compiles another, or leaves it as it is, and returns tensors."""
    results = []
    for wrap in lambda x: x, lambda x: torch.compile(x, backend="graphc", options=STOCK):
        torch.manual_seed(1)
        results.append(run(wrap))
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


@pytest.mark.parametrize(("least_work", "wanted"), [(100, 3), (10**9, 1)], ids=["large", "small"])
def test_channels_last_options_and_threads(least_work, wanted, monkeypatch):
    monkeypatch.setattr("graphc.torch.passes.LEAST_SHARED_WORK", least_work)
    earlier = set(backend._compiled)

    def loop(call, _):
        y = call(images(3).contiguous(memory_format=torch.channels_last))
        y.square().sum().backward()
        return y, y.stride()

    threads, net = torch.get_num_threads(), convnet()[:3].to(memory_format=torch.channels_last)
    try:
        torch.set_num_threads(3)
        with nothing_left_to_pytorch():
            check(net, loop, options={"memory_budget": "64MiB"})
        runners = (runner for each in set(backend._compiled) - earlier for runner in each._passes._runners.values())
        assert {runner._settings.threads for runner in runners} == {wanted}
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
        (lambda self, x: self.fc(torch.special.bessel_j0(self.fc(x).detach()) + x.sin()), "bessel_j0"),
        (lambda self, x: self.fc(Reversed.apply(self.fc(x))), "autograd_function"),
    ],
)
def test_only_what_cannot_be_compiled_is_left_to_pytorch_with_one_warning(forward, cause):
    def loop(call, _):
        for count in 2, 3, 3:
            call(torch.randn(count, 3)).sum().backward()

    backend._said.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(Function(forward, fc=nn.Linear(3, 3)), loop)
    assert [cause in str(each.message) for each in caught if "graphc" in str(each.message)] == [True]
    compiled = torch.compile(Function(forward, fc=nn.Linear(3, 3)), backend="graphc")
    with warnings.catch_warnings(action="ignore"):
        compiled(torch.randn(2, 3))
    with torch.profiler.profile() as profile:
        compiled(torch.randn(2, 3)).sum().backward()
    assert not {"aten::addmm", "aten::mm", "aten::sin"} & {event.name for event in profile.events()}


def test_what_would_be_wrong_is_an_error():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2))
    compiled, tokens = torch.compile(net, backend="graphc"), torch.tensor([1, 4])
    for bad in 5, -1:
        with pytest.raises(gc.GraphcError, match="out of the range"):
            compiled(torch.tensor([1, bad]))
    loss = compiled(tokens).sum()
    nn.init.zeros_(net[1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = compiled(tokens).sum()
    net[1].weight.untyped_storage().resize_(0)
    with pytest.raises(gc.GraphcError, match="storage was freed"):
        loss.backward()


def test_a_budget_that_is_too_small_is_no_reason_to_fall_back():
    with pytest.raises(gc.GraphcError, match="over the budget"):
        torch.compile(nn.Linear(64, 64), backend="graphc", options={"memory_budget": 1000})(torch.ones(64, 64))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.8, weight_decay=0.1),
        lambda weights: torch.optim.Adamax(weights, 0.1),
        lambda weights: torch.optim.AdamW(weights, 0.1, foreach=True),
    ],
)
@pytest.mark.filterwarnings("ignore:graphc leaves")
def test_a_compiled_optimizer_takes_each_step_once(optimizer):
    def run(wrap):
        weight = nn.Parameter(torch.randn(3))
        own = optimizer([weight])
        step = wrap(lambda: own.step())
        for _ in range(3):
            weight.grad = torch.randn(3)
            step()
        return weight, own.state[weight], torch.is_grad_enabled()

    check_function(run)


@pytest.mark.parametrize("kernels", ["stock", "auto"])
def test_outputs_that_the_loss_does_not_use_spoil_no_gradient(kernels):
    def forward(self, x):
        first, second = self.fc(x).chunk(2, 1)
        return first.tanh(), (second - second.detach()).sqrt(), self.fc(x / 0)

    def loop(call, _):
        x = torch.randn(3, 2, requires_grad=True)
        call(x)[0].square().sum().backward()
        assert x.grad.isfinite().all()
        return x.grad

    with nothing_left_to_pytorch():
        check(Function(forward, fc=nn.Linear(2, 4)), loop, options={"kernels": kernels})


def test_parameters_may_move_or_change_between_the_passes_where_eager_allows_it():
    def loop(call, net):
        x = torch.randn(2, 200)
        y = call(x)
        net.share_memory()
        net[1].weight.data = net[1].weight.data.clone()
        with torch.no_grad():
            net[0].weight += 1  # no gradient needs it
        litter = [torch.full((200, 200), torch.nan) for _ in range(6)]
        y.square().mean().backward()
        return y, len(litter)

    with nothing_left_to_pytorch():
        check(nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)), loop, options=STOCK)


def test_the_callers_own_autograd_settings_hold():
    def run(wrap):
        weight, x = nn.Parameter(torch.randn(3, 3)), torch.randn(2, 3, requires_grad=True)
        layer = wrap(lambda x: (x @ weight).sin())
        with nothing_left_to_pytorch():
            checkpoint(layer, x, use_reentrant=False).sum().backward()  # it counts the tensors that are saved
            layer(x).sgn().sum().backward()  # that gradient is zeros with no memory
            with forward_ad.dual_level():
                tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent
            with torch.no_grad():
                y = wrap(torch.enable_grad()(lambda: weight.exp()))()
            y.sum().backward()
            with torch.inference_mode():
                total = torch.ones(3)
                wrap(lambda: total.add_(weight[0]))()
        return tangent, total, x.grad, weight.grad

    check_function(run)


def test_a_sparse_table_gets_a_sparse_gradient():
    table = nn.EmbeddingBag(6, 2, sparse=True)
    with pytest.warns(UserWarning, match="sparse"):
        torch.compile(table, backend="graphc")(torch.tensor([[0, 4, 4]])).sum().backward()
    assert table.weight.grad.is_sparse


def test_an_assertion_fails_in_the_forward_pass_though_no_output_needs_it():
    def scaled(x, weights):
        torch._assert_async(weights.sum() < 3, "the weights are too large")  # what Dynamo makes of an `assert`
        return x * 2

    compiled, x = torch.compile(scaled, backend="graphc", options=STOCK), torch.ones(2, requires_grad=True)
    with nothing_left_to_pytorch():
        assert compiled(x, torch.ones(2)).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="the weights are too large"):
            compiled(x, torch.full((2,), 2.0))


def test_an_empty_batch_leaves_the_statistics_and_gives_zero_gradients():
    def loop(call, _):
        (y := call(images(0))).sum().backward()
        return y

    with nothing_left_to_pytorch():
        check(convnet(), loop)


def test_all_tensors_stay_resizable_and_large_results_are_whole():
    def run(wrap):
        x, large = torch.randn(3, requires_grad=True), torch.randn(1024, 1025)
        (y := wrap(torch.sin)(x)).backward(dy := torch.ones(3))
        results = [x, y, dy, x.grad, large, *wrap(lambda x: (x + 1, x.t() * 2))(large)]
        for each in results:
            each.untyped_storage().resize_(each.nbytes + 64)
        return results

    with nothing_left_to_pytorch():
        check_function(run)


def test_a_float_that_changes_between_calls_is_followed():
    def run(wrap):
        leaky, x = wrap(lambda x, slope: F.leaky_relu(x, slope)), torch.randn(5)
        return [leaky(x, slope) for slope in (0.1, 0.2, 0.3, 0.2)]

    with nothing_left_to_pytorch():
        check_function(run)


def test_a_float_that_only_scales_tensors_is_not_compiled_in():
    def run(wrap):
        cooled, x = wrap(lambda x, heat: (x / (1 + heat)).softmax(0) - heat), torch.randn(5)
        results = [cooled(x, 0.5), cooled(x, 0.25)]
        with torch.compiler.set_stance("fail_on_recompile"):
            return [*results, cooled(x, 0.1), cooled(x, -3.0)]

    with nothing_left_to_pytorch():
        check_function(run)
