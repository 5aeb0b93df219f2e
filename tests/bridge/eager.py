"""Eager PyTorch in float64, as the reference for both routes."""

import copy
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional as F

import graphc as gc
from tests.helpers import assert_close

RATE = 0.05


class Function(torch.nn.Module):
    """A module from a function, which takes the module first."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


@contextmanager
def nothing_left_to_pytorch():
    from graphc.torch import backend

    backend._said.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphc leaves")
        yield


def wide(tensors):
    return {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}


def scores(result):
    return getattr(result, "logits", result)


def train(forward, net, inputs, label, axis=-1, steps=3, rate=RATE):
    optimizer = torch.optim.SGD(net.parameters(), rate, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(scores(forward(**inputs)).movedim(axis, 1), label).backward()
        optimizer.step()


def assert_moved_alike(actual, expected, before):
    """To 1% of each change. One that is lost in float32's rounding, as a bias's before a BN is, may be that."""
    assert list(actual) == list(expected)
    for key, after in expected.items():
        error, change = (np.linalg.norm(x.double() - after.double()) for x in (actual[key], before[key]))
        assert error <= 0.01 * change + 2e-7 * max(1, np.linalg.norm(after.double())), (key, error, change)


def check_both_routes(net, inputs, label, axis=-1, rate=RATE, routes=("from_torch", "backend")):
    """Inference and three steps. The module comes in the mode in which it is to train."""
    before, reference = copy.deepcopy(net.state_dict()), copy.deepcopy(net).double()
    expected = scores(copy.deepcopy(reference).eval()(**wide(inputs))).detach().numpy()
    train(reference, reference, wide(inputs), label, axis, rate=rate)
    if "from_torch" in routes:
        model, ours = gc.from_torch(net, inputs), copy.deepcopy(net)
        assert_close(next(iter(gc.compile(model, "cpu").run(inputs).values())), expected, 1e-4)
        step = gc.compile(model, "cpu", train=gc.Train(gc.CrossEntropy(axis=axis), gc.SGD(rate, momentum=0.9)))
        for _ in range(3):
            step.run(inputs | {"label": label})
        ours.load_state_dict(step.state_dict())
        assert_moved_alike(ours.state_dict(), reference.state_dict(), before)
    if "backend" in routes:
        with nothing_left_to_pytorch():
            with torch.no_grad():
                compiled = torch.compile(copy.deepcopy(net).eval(), backend="graphc")
                assert_close(scores(compiled(**inputs)).numpy(), expected, 1e-4)
            ours = copy.deepcopy(net)
            train(torch.compile(ours, backend="graphc"), ours, inputs, label, axis, rate=rate)
        assert_moved_alike(ours.state_dict(), reference.state_dict(), before)
