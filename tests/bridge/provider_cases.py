"""What test_cuda.py runs in a process of its own: the backend on the real CUDA provider, over stand-ins.

Their GPU's memory is the host's. So the backend is told that each tensor with axes is on that GPU.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import graphc as gc
from graphc.torch import captured, devices
from tests.bridge import on_gpu
from tests.bridge.eager import nothing_left_to_pytorch
from tests.bridge.mixed import Convnet, Transformer, assert_within_rounding, compiled
from tests.cuda.provider import Gpu

GENERATED = {"kernels": "generated"}  # the provider's own kernels compute nothing here
SET_BYTES = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        gpu = Gpu(patch, tmp_path_factory.mktemp("libraries"))
        gpu.driver.cuMemsetD8Async = SET_BYTES(lambda to, byte, size, stream: ctypes.memset(to, byte or 0, size) and 0)
        stream = SimpleNamespace(synchronize=lambda: gpu.events.append(("wait for PyTorch", None, 0)))
        patch.setattr(torch.cuda, "current_stream", lambda device: stream)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(torch.Tensor, "is_cpu", property(lambda x: not x.ndim), raising=False)
        patch.setattr(captured, "device_for", lambda *_: torch.device("cuda", 0))
        patch.setattr(devices, "ALIGNMENT", 64)  # that of PyTorch's memory on the host
        yield gpu


def copied(events, *kinds):
    return sum(size for event, _, size in events if event in kinds)


def test_types_strides_and_scalars(gpu):
    _, events = gpu.during(lambda: on_gpu.check_types_strides_and_scalars("cpu", **GENERATED))
    assert any(event == "cublas_product" for event, _, _ in events)


def test_inference_at_several_sizes(gpu):
    on_gpu.check_inference_at_several_sizes("cpu", **GENERATED)


def test_each_pass_waits_for_pytorch_first_and_for_itself_last_and_nothing_crosses_to_the_host(gpu):
    net, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(32, 64, requires_grad=True)
    call = compiled(net, **GENERATED)
    with nothing_left_to_pytorch():
        call(x).sum().backward()
    y, forward = gpu.during(call, x)
    _, backward = gpu.during(y.backward, torch.ones_like(y))
    for events in forward, backward:
        assert events[0][0] == "wait for PyTorch" and events[-1][0] == "wait"
        assert len({stream for _, stream, _ in events[1:]}) == 1
        assert copied(events, "host to device", "device to host") <= 8  # the seed, or which outputs have a gradient
    assert copied(forward, "device to device") == x.nbytes + y.nbytes  # the weights are read in place
    assert copied(backward, "device to device") == sum(each.nbytes for each in (y, x, *net.parameters()))


def test_the_precision_option_keeps_the_callers_types(gpu):
    net, x = nn.Linear(16, 16), torch.randn(8, 16, requires_grad=True)
    with nothing_left_to_pytorch():
        ys = [call(x) for call in (compiled(net, precision="bf16", **GENERATED), net)]
    found = [dict(enumerate([y, *torch.autograd.grad(y.square().sum(), [x, *net.parameters()])])) for y in ys]
    assert_within_rounding(*found, torch.bfloat16)


def test_indices_are_checked_on_the_gpu(gpu, monkeypatch):
    call, tokens = compiled(nn.Embedding(5, 4), **GENERATED), torch.arange(300) % 5
    with nothing_left_to_pytorch():
        call(tokens)
    assert copied(gpu.during(call, tokens)[1], "device to host") == 4
    tokens[7] = 5
    monkeypatch.setattr("graphc.driver.feeds.holds_a_bad_index", lambda *_: True)  # its kernels are the provider's
    with pytest.raises(gc.GraphcError, match="holds 5 at"):
        call(tokens)


def test_a_bad_index_is_not_passed_on_to_pytorch(gpu):
    with pytest.raises(gc.GraphcError, match="out of the range") as caught:
        compiled(lambda x, at: x[at + 1], **GENERATED)(torch.ones(5, 2), torch.tensor([0, 4]))
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(
    ("net", "kernels"), [(Transformer, "stock"), (Convnet, "generated"), (Transformer, "generated")]
)
def test_the_provider_takes_both_passes_under_autocast(gpu, net, kernels, monkeypatch):
    monkeypatch.setattr(gpu, "computes", False)
    net, gpu.events = net(), []
    with nothing_left_to_pytorch(), torch.autocast("cpu"):
        loss = compiled(net, kernels=kernels)(*net.example())[0]
    loss.backward()
    if kernels == "generated":  # only the loss, a counter and the verdicts on indices come to the host
        assert 0 < copied(gpu.events, "device to host") <= 20
    assert all(x.grad is not None for x in net.parameters())
