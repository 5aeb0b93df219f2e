"""Defines the recurrent cells RNN, LSTM and GRU.

The gradient of each is a scan against the layer's direction. It takes one matrix product a step, or two for a GRU that
resets before its product.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphc.ir import Array, Examples, Samples, Value, register
from graphc.ops.activations import IsPositive, Relu, Sigmoid, Tanh
from graphc.ops.recurrent import Backward, OneWay, Recurrent, gates_of, summed_products
from graphc.ops.scan import scan
from graphc.ops.shapes import Concat


@register
class RNN(Recurrent):
    """Runs a plain (Elman) recurrent layer, with tanh or ReLU as its activation."""

    name, onnx, gates = "rnn", "RNN", 1
    activation: Literal["Tanh", "Relu"] = "Tanh"

    def numpy_step(self, from_x: Array, r: Array, r_bias: Array, *states: Array) -> Sequence[Array]:
        total = from_x + states[0] @ r.T + r_bias
        return [np.tanh(total) if self.activation == "Tanh" else np.maximum(total, 0)]

    def step(self, from_x: Value, r: Value, r_bias: Value, *states: Value) -> Sequence[Value]:
        return [(Tanh if self.activation == "Tanh" else Relu)()(from_x + states[0] @ r.transpose() + r_bias)]

    def backward(self, way: OneWay, before: Value, y: Value, dy: Value, dlasts: Sequence[Value]) -> Backward:
        def step(dh: Value, dy: Value, slope: Value, idle: Value, r: Value) -> list[Value]:
            dtotal = (dh + dy) * slope
            return [dtotal @ r + dh * idle, dtotal]

        slopes = (1 - y * y if self.activation == "Tanh" else IsPositive()(y)) * way.active
        dfirst, dtotal = scan(step, dlasts, [dy, slopes, 1 - way.active], [way.r], not way.reverse)
        return Backward(dtotal, dtotal, [dfirst])

    def attributes_of_kernel(self) -> dict[str, Any]:
        return {"activations": [self.activation] * len(self.reversals)}

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from super().examples(s)
        yield cls.example(s, "reverse", [], activation="Relu")


@register
class LSTM(Recurrent):
    """Runs an LSTM layer. The gates are in the order input, output, forget and cell. The states are `h` and `c`."""

    name, onnx, gates, states = "lstm", "LSTM", 4, 2

    def numpy_step(self, from_x: Array, r: Array, r_bias: Array, *states: Array) -> Sequence[Array]:
        *gates, cell = np.split(from_x + states[0] @ r.T + r_bias, 4, -1)
        i, o, f = map(Sigmoid().evaluate, gates)
        c = f * states[1] + i * np.tanh(cell)
        return o * np.tanh(c), c

    def _gates(self, total: Value) -> list[Value]:
        *gates, cell = gates_of(total, 4)
        return [*map(Sigmoid(), gates), Tanh()(cell)]

    def step(self, from_x: Value, r: Value, r_bias: Value, *states: Value) -> Sequence[Value]:
        i, o, f, g = self._gates(from_x + states[0] @ r.transpose() + r_bias)
        c = f * states[1] + i * g
        return o * Tanh()(c), c

    def backward(self, way: OneWay, before: Value, y: Value, dy: Value, dlasts: Sequence[Value]) -> Backward:
        def step(
            dh: Value, dc: Value, dy: Value, to_c: Value, slopes: Value, f: Value, idle: Value, r: Value
        ) -> list[Value]:
            dout = dh + dy
            dc = dc + dout * to_c
            dtotal = Concat(1)(dc, dout, dc, dc) * slopes
            return [dtotal @ r + dh * idle, dc * f, dtotal]

        i, o, f, g = self._gates(way.from_x + way.from_state(before))
        idle = 1 - way.active
        i, o, f = i * way.active, o * way.active, f * way.active + idle  # an idle step keeps c
        _, c_before = scan(lambda c, f, new: [f * c + new, c], way.firsts[1:], [f, i * g], reverse=way.reverse)
        squashed = Tanh()(f * c_before + i * g)
        slopes = Concat(2)(g * i * (1 - i), squashed * o * (1 - o), c_before * f * (1 - f), i * (1 - g * g))
        sequences = [dy, o * (1 - squashed * squashed), slopes, f, idle]
        *dfirsts, dtotal = scan(step, dlasts, sequences, [way.r], not way.reverse)
        return Backward(dtotal, dtotal, dfirsts)


@register
class GRU(Recurrent):
    """Runs a GRU layer. The gates are in the order update, reset and new.

    With `resets_after`, the reset gate acts after the state's matrix product, as in PyTorch, and else before it.
    """

    name, onnx, gates = "gru", "GRU", 3
    resets_after: bool = True

    def numpy_step(self, from_x: Array, r: Array, r_bias: Array, *states: Array) -> Sequence[Array]:
        (h,), (x_update, x_reset, x_new) = states, np.split(from_x, 3, -1)
        h_update, h_reset, h_new = np.split(h @ r.T + r_bias, 3, -1)
        update, reset = Sigmoid().evaluate(x_update + h_update), Sigmoid().evaluate(x_reset + h_reset)
        recalled = reset * h_new if self.resets_after else np.split((reset * h) @ r.T + r_bias, 3, -1)[2]
        return [(1 - update) * np.tanh(x_new + recalled) + update * h]

    def _gates(self, from_x: Value, r: Value, r_bias: Value, h: Value) -> tuple[Value, Value, Value, Value]:
        """Return the update, reset and new gates, and then the value that the reset gate multiplies."""
        x_update, x_reset, x_new = gates_of(from_x, 3)
        h_update, h_reset, h_new = gates_of(h @ r.transpose() + r_bias, 3)
        update, reset = Sigmoid()(x_update + h_update), Sigmoid()(x_reset + h_reset)
        if self.resets_after:
            return update, reset, Tanh()(x_new + reset * h_new), h_new
        return update, reset, Tanh()(x_new + (reset * h) @ gates_of(r.transpose(), 3)[2] + gates_of(r_bias, 3)[2]), h

    def step(self, from_x: Value, r: Value, r_bias: Value, *states: Value) -> Sequence[Value]:
        update, _, new, _ = self._gates(from_x, r, r_bias, states[0])
        return [(1 - update) * new + update * states[0]]

    def backward(self, way: OneWay, before: Value, y: Value, dy: Value, dlasts: Sequence[Value]) -> Backward:
        update, reset, new, gated = self._gates(way.from_x, way.r, way.r_bias, before)
        kept = update * way.active + (1 - way.active)  # an idle step keeps h
        to_update, to_new = (before - new) * kept * (1 - kept), (1 - kept) * (1 - new * new)
        to_reset = gated * reset * (1 - reset)
        if not self.resets_after:
            return self._backward_resetting_before(way, before, [dy, kept, to_update, to_reset, to_new, reset], dlasts)

        def step(dh: Value, dy: Value, kept: Value, slopes: Value, r: Value) -> list[Value]:
            dh = dh + dy
            return [(Concat(1)(dh, dh, dh) * slopes) @ r + dh * kept, dh]

        gate_slopes = to_update, to_new * to_reset
        slopes = Concat(2)(*gate_slopes, to_new * reset)
        dfirst, dh = scan(step, dlasts, [dy, kept, slopes], [way.r], not way.reverse)
        dh = Concat(2)(dh, dh, dh)
        return Backward(dh * Concat(2)(*gate_slopes, to_new), dh * slopes, [dfirst])

    def _backward_resetting_before(
        self, way: OneWay, before: Value, sequences: list[Value], dlasts: Sequence[Value]
    ) -> Backward:
        """Finish `backward` for a GRU whose reset gate acts before the state's matrix product.

        `sequences` holds, for all steps: `dy`, the share of the state that is kept, the slopes of the update, reset and
        new gates, and the reset gate itself.
        """

        def step(*values: Value) -> list[Value]:
            dh, dy, kept, to_update, to_reset, to_new, reset, r_gates, r_new = values
            dh = dh + dy
            dnew = dh * to_new
            dgated = dnew @ r_new
            dgates = Concat(1)(dh * to_update, dgated * to_reset)
            return [dgates @ r_gates + dgated * reset + dh * kept, dgates, dnew]

        rows = 2 * way.r.shape[1]
        dfirst, dgates, dnew = scan(step, dlasts, sequences, [way.r[:rows], way.r[rows:]], not way.reverse)
        dr = Concat(0)(summed_products(dgates, before), summed_products(dnew, sequences[-1] * before))
        dtotal = Concat(2)(dgates, dnew)
        return Backward(dtotal, dtotal, [dfirst], dr)

    def attributes_of_kernel(self) -> dict[str, Any]:
        return {"linear_before_reset": int(self.resets_after)}

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from super().examples(s)
        yield cls.example(s, "bidirectional", [3, 4, 1], resets_after=False)
