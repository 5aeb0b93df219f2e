"""Defines the recurrent layers. Their keys, layouts and initializers are PyTorch's, with the batch first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

from graphc import limits
from graphc.frontend.builder import builder_of
from graphc.frontend.library import init
from graphc.frontend.library.dropout import dropped
from graphc.frontend.library.functions import as_indices, concat, split
from graphc.frontend.library.registry import function
from graphc.ir import Dim, Value, i32, static
from graphc.ops.cells import GRU, LSTM, RNN
from graphc.ops.indexing import CheckIndices
from graphc.ops.recurrent import Direction, Recurrent
from graphc.support.errors import require

FEWEST_NODES_A_LAYER = 20  # its four weights, their reordering, its state and its op
GATE_ORDERS = {
    "rnn": (0,),
    "gru": (1, 0, 2),
    "lstm": (0, 3, 1, 2),
}  # where each of ONNX's gates is in PyTorch's weights


@function()
def lstm(
    x: Value,
    hidden: int,
    layers: int = 1,
    bidirectional: bool = False,
    state: Sequence[Value] | None = None,
    lengths: Value | None = None,
    name: str | None = None,
) -> tuple[Value, ...]:
    """Run an LSTM over `[N, T, features]`, and return its outputs `y` and last states `h` and `c`. `state` holds the
    first `h` and `c`, each `[layers * directions, N, hidden]`.
    """
    return _layers(LSTM(_direction(bidirectional)), x, hidden, layers, state, lengths, name)


@function()
def gru(
    x: Value,
    hidden: int,
    layers: int = 1,
    bidirectional: bool = False,
    state: Value | None = None,
    lengths: Value | None = None,
    name: str | None = None,
) -> tuple[Value, ...]:
    """Run a GRU over `[N, T, features]`, and return its outputs `y` and last state `h`, which is
    `[layers * directions, N, hidden]`. Past its entry of `lengths`, a sample keeps its state and gives zeros.
    """
    return _layers(GRU(_direction(bidirectional)), x, hidden, layers, None if state is None else [state], lengths, name)


@function()
def rnn(
    x: Value,
    hidden: int,
    layers: int = 1,
    bidirectional: bool = False,
    state: Value | None = None,
    lengths: Value | None = None,
    activation: Literal["tanh", "relu"] = "tanh",
    name: str | None = None,
) -> tuple[Value, ...]:
    """Run a plain RNN over `[N, T, features]`, and return its outputs `y` and last state `h`."""
    op = RNN(_direction(bidirectional), "Tanh" if activation == "tanh" else "Relu")
    return _layers(op, x, hidden, layers, None if state is None else [state], lengths, name)


def _direction(bidirectional: bool) -> Direction:
    return "bidirectional" if bidirectional else "forward"


def _layers(
    op: Recurrent,
    x: Value,
    hidden: int,
    layers: int,
    states: Sequence[Value] | None,
    lengths: Value | None,
    name: str | None,
) -> tuple[Value, ...]:
    """Declare the weights of a stack of recurrent layers, and return its outputs, batch first, and then its last
    states.
    """
    require(x.rank == 3 and x.dtype.is_float, f"{op.name} takes floats of [N, T, features], not {x.type}")
    require(hidden >= 1 and layers >= 1, f"{op.name} needs at least one layer and one hidden unit")
    limits.check(layers * FEWEST_NODES_A_LAYER, limits.NODES, f"nodes in {layers:,} layers of {op.name}")
    b, ways, (batch, steps, _) = builder_of(x), len(op.reversals), x.shape
    wanted = x.dtype[layers * ways, batch, hidden]
    states = [b.full(wanted, 0)] * op.states if states is None else [b.conformed(each, wanted.shape) for each in states]
    given = [each.type for each in states]
    require(given == [wanted] * op.states, f"the state of this {op.name} is {op.states} of {wanted}, not {given}")
    ends = [] if lengths is None else [checked_lengths(lengths, steps)]
    widths = [*static(x.shape[2:], op.name), *[ways * hidden] * (layers - 1)]
    with b.layer(name, op.name):
        y, *lasts = stacked(
            op, x.transpose(1, 0, 2), layers, lambda i: _parameters(op, x, widths[i], hidden, i), states, ends
        )
    return y.transpose(1, 0, 2), *lasts


def stacked(
    op: Recurrent,
    x: Value,
    layers: int,
    parameters: Callable[[int], list[Value]],
    states: Sequence[Value],
    ends: Sequence[Value],
    dropout: float = 0,
) -> tuple[Value, ...]:
    """Run a stack of recurrent layers over `[T, N, features]`, and return the top layer's outputs, then the last
    states.

    `parameters` gives a layer's W, R and B, in ONNX's layout, by its index. `states` holds the first states, each
    `[layers * directions, N, hidden]` as the last ones are, and the outputs are `[T, N, directions * hidden]`. `ends`
    holds one tensor of sequence lengths, or is empty. Dropout acts between the layers, even outside training.
    """
    ways, lasts = len(op.reversals), []
    for layer in range(layers):
        firsts = (each[layer * ways : (layer + 1) * ways] for each in states)
        y, *last = x.emitter.emit_all(op, dropped(x, dropout) if layer else x, *parameters(layer), *firsts, *ends)
        x = y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], ways * y.shape[3])
        lasts.append(last)
    return x, *(concat(each) for each in zip(*lasts, strict=True))


def in_onnx_order(op: Recurrent, weights: Sequence[Value]) -> Value:
    """Stack one PyTorch weight or bias for each direction into one tensor, with the gates in ONNX's order."""
    gates = (split(weight, op.gates) for weight in weights)
    return concat([concat([each[index] for index in GATE_ORDERS[op.name]])[None] for each in gates])


def checked_lengths(lengths: Value, steps: Dim) -> Value:
    """Return sequence lengths as i32, with a check in each run that they lie from 0 to `steps`."""
    require(lengths.dtype.is_integer, f"lengths must be integers, not {lengths.type}")
    return CheckIndices(0, steps + 1)(as_indices(lengths)).astype(i32)


def _parameters(op: Recurrent, x: Value, width: int, hidden: int, layer: int) -> list[Value]:
    """Declare one layer's params under PyTorch's keys, and return them as ONNX's operands W, R and B.

    `width` is the number of the layer's input features. `x` gives only the builder and the element type.
    """
    b, rows = builder_of(x), op.gates * hidden
    first = init.uniform(-1 / math.sqrt(hidden), 1 / math.sqrt(hidden))

    def parameter(key: str, *shape: int) -> Value:
        keys = (f"{key}_l{layer}{'_reverse' if reverse else ''}" for reverse in op.reversals)
        return in_onnx_order(op, [b.param(each, x.dtype[shape], first) for each in keys])

    w, r = parameter("weight_ih", rows, width), parameter("weight_hh", rows, hidden)
    return [w, r, concat([parameter("bias_ih", rows), parameter("bias_hh", rows)], 1)]
