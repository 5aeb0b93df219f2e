"""Views, writes in place and assertions by both routes, beside eager PyTorch."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphc as gc
from tests.bridge.eager import Function, nothing_left_to_pytorch
from tests.helpers import assert_close, run_stock

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]


def writes_through_repeated_elements(x, w):
    y = x * 2
    y.expand(3, 2, 4)[0, 1].mul_(w)
    y.unfold(1, 3, 1)[:, 0].add_(w[0])
    return (y,)


def writes_through_ops_that_return_their_operand(x, w):
    y = x * w
    F.dropout(y, 0.0).add_(1)
    F.dropout1d(F.dropout(y, 0.4, training=False), 0.4, training=False).mul_(w)
    with torch.no_grad():
        same = y.float().flatten(1).contiguous()
    return y.sin(), same * 3


def writes_to_what_has_no_gradient(x, w):
    with torch.no_grad():
        frozen = x.exp()
        frozen.mul_(2)
    frozen[0] = w
    y = x + w
    cut = y.detach()
    cut[1].mul_(w)
    y.sub_(x)
    constant = torch.tensor([1.0, 2.0, 3.0, 4.0])
    constant += x[0].detach()
    return frozen, cut * 1, y * constant


def uses_inference_mode(x, w):
    with torch.inference_mode():
        target = (x * w).relu_()
    return (x.sin() * w - target,)


def writes_to_a_narrower_type(x, w):
    small = (x.detach() / 1024).half()
    return small.mul_(torch.full((4,), 2.0**17)).float(), x * w


VALUES = [
    writes_through_repeated_elements,
    writes_through_ops_that_return_their_operand,
    writes_to_what_has_no_gradient,
    uses_inference_mode,
    writes_to_a_narrower_type,
]


def returns_views(x, w):
    y, turned = x * w, x.t() + 1
    views = y.detach()[1], y[:, :3], y[:, 1:], y, y, y.view(torch.int16), *turned.unbind(), turned.expand(2, 4, 2)
    return *views, x, x[1].view_as(w), *torch.broadcast_tensors(w.cos(), x)


def writes_arguments(x, w):
    with torch.no_grad():
        w.clamp_(-0.2, 0.2)
    x[1].mul_(w)
    return x.t(), w.exp()


def overwrites_a_result(x, w):
    return (x * w).fill_(1), torch.add(x.detach(), 1, out=torch.empty(0)), x[:, :0] * 2


def writes_across_a_graph_break(x, w):
    y = x * w
    left, right = y[:, :3], y[:, 2:]
    torch._dynamo.graph_break()
    left.mul_(x[0, 0].detach().clone())
    return right.sum(), left


def observed(function, *arguments):
    """All that a caller can tell of a call: values, strides, who shares memory with whom, and each gradient."""
    torch.manual_seed(0)
    leaves = [torch.randn(2, 4, requires_grad=True), nn.Parameter(torch.randn(4))]
    arguments = arguments or (leaves[0] * 1, leaves[1])
    tensors = [*function(*arguments), *arguments]
    gradients = [
        torch.autograd.grad(y, leaves, torch.randn(y.shape), retain_graph=True, allow_unused=True)
        if y.grad_fn
        else None
        for y in tensors
    ]
    return {
        "values": [y.view(torch.float32) if y.dtype is torch.int16 else y for y in tensors],
        "layouts": [(y.element_size(), y.stride(), y.storage_offset()) for y in tensors if y.numel()],
        "sharing": [[(a is b) + (a.untyped_storage() is b.untyped_storage()) for a in tensors] for b in tensors],
        "changed": [x._version > 0 for x in arguments],
        "gradients": gradients,
    }


def compiled(function):
    return torch.compile(function, backend="graphc", options={"kernels": "stock"})


@pytest.mark.parametrize(
    "function",
    [*VALUES, returns_views, writes_arguments, overwrites_a_result, writes_across_a_graph_break],
)
def test_the_backend_compiles_it_and_matches_eager(function):
    with nothing_left_to_pytorch():
        torch.testing.assert_close(observed(compiled(function)), observed(function))


def overlapping():
    whole = torch.arange(6.0)
    return whole[:4], torch.from_numpy(whole.numpy()[2:])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda a, b: (a.add_(1) * b,), overlapping),
        (lambda a, b: (a.as_strided((2,), (2,), 1) + b[:2],), lambda: (torch.arange(9.0)[5:], torch.ones(4))),
        (lambda a, b: (a[:1].as_strided((3,), (1,)) * 2,), lambda: (torch.arange(4.0), torch.ones(4))),
        (lambda a, b: (a.view(torch.int32).zero_(), b * 2), lambda: (torch.ones(4), torch.ones(4))),
    ],
)
@pytest.mark.filterwarnings("ignore:graphc leaves")
def test_a_call_that_a_plan_would_get_wrong_matches_eager_too(function, arguments):
    ours = compiled(function)
    ours(torch.ones(4), torch.ones(4))
    torch.testing.assert_close(observed(ours, *arguments()), observed(function, *arguments()))


@pytest.mark.parametrize("function", VALUES)
def test_from_torch_matches_eager(function):
    def loss(outputs):
        return sum((y * y).sum() / (index + 1) for index, y in enumerate(outputs.values()))

    net, x = Function(lambda self, x: function(x, self.w), w=nn.Parameter(torch.randn(4))), torch.randn(2, 4)
    train = gc.Train(loss, None, gradients=["*"])
    results = gc.compile(gc.from_torch(net, x, {}), "cpu", train=train, kernels="stock").run({"x": x})
    outputs = {f"output{index}": y for index, y in enumerate(net(x.requires_grad_()))}
    loss(outputs).backward()
    expected = outputs | {"x.grad": x.grad, "w.grad": net.w.grad}
    assert_close({name: results[name] for name in expected}, {name: y.detach().numpy() for name, y in expected.items()})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda y: y.view(torch.int32).add_(1), "view.dtype"),
        (lambda y: y.unfold(1, 2, 1).add_(1), "overlap"),
        (lambda y: torch._foreach_mul_([y], 2), "several tensors"),
    ],
)
def test_from_torch_refuses_a_write_that_it_would_lose(write, cause):
    def forward(_, x):
        write(y := x + 1)
        return y

    with pytest.raises(gc.GraphcError, match=cause):
        gc.from_torch(Function(forward), torch.ones(2, 3))


@pytest.mark.parametrize(
    "check",
    [
        lambda x: torch._assert_async(x.amax() < 4, "too large"),
        lambda x: torch._check_tensor_all(x < 4),
        lambda x: torch._check(x.amax().long().item() + 1 <= x.shape[1]),
    ],
)
def test_from_torch_keeps_an_assertion(check, folder):
    def forward(_, x):
        check(x)
        return x - 1

    model, good = gc.from_torch(Function(forward), torch.ones(2, 4)), torch.full((3, 4), 3.0).numpy()
    program = gc.compile(model, "cpu", kernels="stock")
    gc.export(model, "net.onnx")
    assert (program.run({"x": good})["output"] == 2).all() and (run_stock("net.onnx", {"x": good})["output"] == 2).all()
    with pytest.raises(gc.GraphcError, match=r"an assertion failed at .*test_aliasing"):
        program.run({"x": good + 1})
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        run_stock("net.onnx", {"x": good + 1})
