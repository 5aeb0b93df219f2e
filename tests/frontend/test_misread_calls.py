"""A call that is written as for PyTorch, and would mean something else here, is refused."""

import pytest

import graphc as gc
from tests.helpers import load_text

nn = gc.nn


def load(function):
    return gc.load(lambda b: function(b.input("x", gc.f32[2, 6, 20, 2])))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[0, 0].transpose(0, 1), "swap_axes"),
        (lambda x: x[0, 0].transpose(-2, -1), "swap_axes"),
        (lambda x: nn.rms_norm(x, affine=False, weight=x[0, 0, 0]), "takes no weight"),
        (lambda x: nn.batch_norm(x, 6), "6 would be its eps"),
        (lambda x: nn.batch_norm(x, 64, 0.001), "64 would be its eps"),
        (lambda x: nn.instance_norm(x, 1), "1 would be its eps"),
        (lambda x: nn.layer_norm(x, 2), "2 would be its axis"),
        (lambda x: nn.rms_norm(x, 2), "2 would be its axis"),
        (lambda x: nn.conv1d(x[..., 0], 6, 16, 3), "16 would be its kernel"),
        (lambda x: nn.gru(x[0], 2, 32)[0], "32 would be its layers"),
        (lambda x: nn.lstm(x[0], 3, layers=10**7)[0], "10,000,000 layers"),
    ],
)
def test_a_misread_call_is_refused(function, message):
    with pytest.raises(gc.GraphcError, match=message):
        load(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0, 0].transpose([0, 1]),
        lambda x: nn.batch_norm(x, 0.001),
        lambda x: nn.batch_norm(x, eps=6),
        lambda x: nn.layer_norm(x, axis=2),
        lambda x: nn.layer_norm(x, 1),
        lambda x: nn.conv1d(x[..., 0], 6, 10, 5),
        lambda x: nn.conv1d(x[..., 0], 6, 7, 1),
        lambda x: nn.gru(x[0], 2, 2)[0],
    ],
)
def test_a_plain_call_is_taken(function):
    assert list(load(function).outputs) == ["output"]


def test_the_language_refuses_it_at_its_place(tmp_path):
    with pytest.raises(gc.GraphcError, match=r"would be its eps\n.*net.dsl:1:"):
        load_text(tmp_path, "model m(x: f32[2, 8, 3]) -> y { return x |> instance_norm(8) }")
