"""Defines what all recurrent layers share. They have ONNX's layout and order of gates.

With T steps, a batch of N, D directions, G gates and H hidden units, the operands are `x` [T, N, I], `w` [D, G*H, I],
`r` [D, G*H, H], `bias` [D, 2*G*H], each first state [D, N, H], and maybe `lengths` [N]. The results are `y` [T, D, N,
H] and the last states. Past its length, a sample keeps its states and gives zeros. A sample of
length 0 has zeros as its last states.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from graphc.ir import Array, Examples, Gradients, Guard, Kernel, Samples, SeveralResults, TensorType, Value, i32
from graphc.ir.types import Axes
from graphc.ops.elementwise import FLOATS, Where, check_dtype
from graphc.ops.matmul import Gemm
from graphc.ops.scan import scan
from graphc.ops.shapes import Concat, Iota, narrow, split_axis
from graphc.support.errors import require

Direction = Literal["forward", "reverse", "bidirectional"]


@dataclass(frozen=True)
class OneWay:
    """Holds the operands of one direction of a recurrent layer, with the values for all steps at once."""

    reverse: bool
    from_x: Value  # [T, N, G*H]: the input's share of each gate, with its bias
    r: Value  # [G*H, H]
    r_bias: Value  # [G*H]
    firsts: list[Value]  # the states, each [N, H]
    active: Value  # [T, N, 1] or [T, 1, 1]: 1 within a sample's length, and else 0

    def before_each(self, states: Value, first: Value) -> Value:
        """Return the state before each step, given the state after each step and the `first` state.

        `states` and the result are [T, N, H], in the order of the input even in reverse. `first` is [N, H].
        """
        count = states.shape[0] - 1
        if not self.reverse:
            return Concat(0)(first[None], narrow(states, 0, 0, count))
        states = states * self.active + first * (1 - self.active)  # a short sample starts late
        return Concat(0)(narrow(states, 0, 1, count), first[None])

    def from_state(self, h: Value) -> Value:
        """Emit the state's share of each gate, `h @ r.T + r_bias`, for all steps at once."""
        return projected(h, self.r, self.r_bias)


@dataclass(frozen=True)
class Backward:
    """Holds the gradients that a cell's `backward` computes for one direction of a layer."""

    from_x: Value
    from_state: Value  # the gradient of `state @ r.T + r_bias`
    firsts: Sequence[Value]
    r: Value | None = None  # given only by a cell that multiplies `r` by something other than the state


def gates_of(x: Value, count: int) -> list[Value]:
    """Split the last axis of `x` into `count` equal parts, one for each gate."""
    return split_axis(x, x.rank - 1, [x.shape[-1] // count] * count)


def projected(x: Value, w: Value, bias: Value) -> Value:
    """Emit `x @ w.T + bias` as one matrix product for all steps and samples. `x` is [T, N, features]."""
    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
    return Gemm(trans_b=True)(rows, w, bias).reshape(*x.shape[:2], w.shape[0])


def _is_within(x: Value, lengths: Value) -> Value:
    """Emit a mask `[T, N, 1]` of the steps of `x` that lie within their sample's length."""
    return (x.emitter.emit(Iota(x.shape[0])).astype(i32)[:, None] < lengths)[..., None]


def summed_products(a: Value, b: Value) -> Value:
    """Emit `a.T @ b` summed over all steps and samples, as the gradient of a weight needs.

    `a` is [T, N, A], `b` is [T, N, B], and the result is [A, B].
    """
    rows = a.shape[0] * a.shape[1]
    return a.reshape(rows, a.shape[2]).transpose() @ b.reshape(rows, b.shape[2])


@dataclass(frozen=True)
class Recurrent(SeveralResults):
    """This is the base class of recurrent layers. A subclass defines its cell: one step, and the backward scan."""

    operands = ("x", "w", "r", "bias", "states*")
    accumulates = True
    onnx: ClassVar[str]
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    direction: Direction = "forward"

    def numpy_step(self, from_x: Array, r: Array, r_bias: Array, *states: Array) -> Sequence[Array]:
        """Compute one step in NumPy, and return the next states. The first state is also the step's output.

        `from_x` [N, G*H] is the input's share of each gate, with its bias. `r` [G*H, H] and `r_bias` [G*H] give the
        state's share.
        """
        raise NotImplementedError

    def step(self, from_x: Value, r: Value, r_bias: Value, *states: Value) -> Sequence[Value]:
        """Emit one step, and return the next states. The first state is also the step's output.

        `from_x` [N, G*H] is the input's share of each gate, with its bias. `r` [G*H, H] and `r_bias` [G*H] give the
        state's share.
        """
        raise NotImplementedError

    def backward(self, way: OneWay, before: Value, y: Value, dy: Value, dlasts: Sequence[Value]) -> Backward:
        """Emit the gradients of one direction, given those of its outputs (`dy`) and of its last states (`dlasts`).

        `y` holds the outputs, [T, N, H], and `before` holds, for each step, the output of the step before it. The gates
        are computed again from that, for all steps at once.
        """
        raise NotImplementedError

    def attributes_of_kernel(self) -> dict[str, Any]:
        return {}

    @property
    def reversals(self) -> tuple[bool, ...]:
        """Return, for each direction of the layer, whether it runs from the last step to the first."""
        return (False, True) if self.direction == "bidirectional" else (self.direction == "reverse",)

    def infer_all(
        self, x: TensorType, w: TensorType, r: TensorType, bias: TensorType, *rest: TensorType
    ) -> tuple[TensorType, ...]:
        check_dtype(self.name, FLOATS, x)
        require(x.rank == 3 and r.rank == 3 and r.is_static, f"{self.name} cannot take {x} and the weights {r}")
        (steps, batch, width), ways, hidden = x.shape, len(self.reversals), r.shape[2]
        rows, state = self.gates * hidden, x.dtype[ways, batch, hidden]
        wanted = [
            x.dtype[ways, rows, width],
            x.dtype[ways, rows, hidden],
            x.dtype[ways, 2 * rows],
            *[state] * self.states,
        ]
        given = [w, r, bias, *rest]
        require(given in (wanted, [*wanted, i32[batch]]), f"{self.name} of {x} takes {wanted}, not {given}")
        return x.dtype[steps, ways, batch, hidden], *[state] * self.states

    def guards(self, x: TensorType, *rest: TensorType) -> Iterator[Guard]:
        yield Guard(1, "<=", x.shape[0] * x.shape[1], f"{self.name} cannot take the empty {x}")

    def equal_axes(self, *types: TensorType) -> list[Axes]:
        batches = [(index, 1 if x.rank == 3 else 0) for index, x in enumerate(types) if index == 0 or index > 3]
        return [batches] if all(x.rank for x in types) else []

    def evaluate_all(self, x: Array, w: Array, r: Array, bias: Array, *rest: Array) -> Sequence[Any]:
        lengths = rest[self.states][:, None] if len(rest) > self.states else np.array(len(x))
        y, lasts = np.zeros((len(x), *rest[0].shape), x.dtype), []
        for way, reverse in enumerate(self.reversals):
            w_bias, r_bias = np.split(bias[way], 2)
            states = [first[way] for first in rest[: self.states]]
            for t in range(len(x))[:: -1 if reverse else 1]:
                new = self.numpy_step(x[t] @ w[way].T + w_bias, r[way], r_bias, *states)
                states = [np.where(t < lengths, a, b) for a, b in zip(new, states, strict=True)]
                y[t, way] = np.where(t < lengths, new[0], 0)
            lasts.append([np.where(lengths > 0, state, 0) for state in states])
        return y, *map(np.stack, zip(*lasts, strict=True))

    def _ways(self, x: Value, w: Value, r: Value, bias: Value, *rest: Value) -> Iterator[OneWay]:
        """Yield the operands of each direction, emitting the product of its weights with the inputs of all steps."""
        if len(rest) > self.states:
            active = _is_within(x, rest[-1]).astype(x.dtype)
        else:
            active = x.emitter.full(x.dtype[x.shape[0], 1, 1], 1)
        for way, reverse in enumerate(self.reversals):
            w_bias, r_bias = gates_of(bias[way], 2)
            firsts = [first[way] for first in rest[: self.states]]
            yield OneWay(reverse, projected(x, w[way], w_bias), r[way], r_bias, firsts, active)

    def as_scans(self, *operands: Value) -> Sequence[Value]:
        """Emit the layer as one product for the inputs of all steps, and a scan for each direction.

        Return all of the op's results: `y`, and then the last states.
        """
        has_lengths = len(operands) > 4 + self.states

        def step(*values: Value) -> list[Value]:
            states, (from_x, *active, r, r_bias) = values[: self.states], values[self.states :]
            new = self.step(from_x, r, r_bias, *states)
            if not active:
                return [*new, new[0]]
            runs = active[0] > 0  # what lies past a sample's length may be anything, even a NaN
            return [*(Where()(runs, a, b) for a, b in zip(new, states, strict=True)), Where()(runs, new[0], 0)]

        ys, lasts = [], []
        for way in self._ways(*operands):
            sequences = [way.from_x, way.active] if has_lengths else [way.from_x]
            *states, y = scan(step, way.firsts, sequences, [way.r, way.r_bias], way.reverse)
            ys.append(y[:, None])
            lasts.append([(Where()(way.active[0] > 0, x, 0) if has_lengths else x)[None] for x in states])
        return Concat(1)(*ys), *(Concat(0)(*each) for each in zip(*lasts, strict=True))

    def gradient_of_all(self, dys: Gradients, *operands: Value) -> Gradients:
        x, w, *_ = operands
        results = x.emitter.emit_all(self, *operands)
        if len(operands) > 4 + self.states:  # what lies past a sample's length may be anything, even a NaN
            x = Where()(_is_within(x, operands[-1]), x, 0)
            operands = x, *operands[1:]
        dy, *dlasts = (x.emitter.full(y.type, 0) if d is None else d for y, d in zip(results, dys, strict=True))
        dxs, others = [], []
        for index, way in enumerate(self._ways(*operands)):
            y = results[0][:, index]
            before = way.before_each(y, way.firsts[0])
            d = self.backward(
                way, before, y, dy[:, index] * way.active, [each[index] * way.active[0] for each in dlasts]
            )
            dr = summed_products(d.from_state, before) if d.r is None else d.r
            dbias = Concat(0)(d.from_x.sum((0, 1)), d.from_state.sum((0, 1)))
            dxs.append(d.from_x @ w[index])
            others.append([each[None] for each in (summed_products(d.from_x, x), dr, dbias, *d.firsts)])
        gradients: list[Value | None] = [
            sum(dxs[1:], dxs[0]),
            *(Concat(0)(*each) for each in zip(*others, strict=True)),
        ]
        return gradients + [None] * (len(operands) - len(gradients))

    def kernel(self, x: TensorType, w: TensorType, r: TensorType, bias: TensorType, *rest: TensorType) -> Kernel:
        lengths = 4 + self.states if len(rest) > self.states else None
        attributes = {"hidden_size": r.shape[2], "direction": self.direction} | self.attributes_of_kernel()
        return Kernel(self.onnx, attributes, [0, 1, 2, 3, lengths, *range(4, 4 + self.states)])

    @classmethod
    def example(cls, s: Samples, direction: Direction, lengths: list[int], **attributes: Any) -> Any:
        ways, rows = 2 if direction == "bidirectional" else 1, 2 * cls.gates
        shapes = [(4, 3, 5), (ways, rows, 5), (ways, rows, 2), (ways, 2 * rows), *[(ways, 3, 2)] * cls.states]
        arrays = [s.normal(*shape) * np.float32(0.5) for shape in shapes]
        return cls(direction, **attributes), *arrays, *([np.array(lengths, np.int32)] if lengths else [])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls.example(s, "forward", [])
        yield cls.example(s, "bidirectional", [4, 1, 2])
