"""Defines the scan: a loop over the first axis of sequences, which may have any length."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphc.ir import Array, Emitter, Examples, Guard, Input, Samples, SeveralResults, TensorType, Value, f32, register
from graphc.ir.body import Body
from graphc.support.errors import require


@register
class Scan(SeveralResults):
    """Runs `body` once for each row of its sequences, carrying states from one step to the next.

    The operands are `carried` states, `sliced` sequences, and then values that every step reads whole. The body gives
    the next states and then one row of each other result. The op gives the last states and then those stacked rows. Its
    gradient needs that of the body, so it is not a rule here, but a part of `autodiff`.
    """

    name, operands, differentiable = "scan", ("first", "rest*"), False
    body: Body
    carried: int
    sliced: int
    reverse: bool = False

    def _parts(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """Split the operands into the states, the sequences, and the values that every step reads whole."""
        end = self.carried + self.sliced
        return operands[: self.carried], operands[self.carried : end], operands[end:]

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        states, sequences, whole = self._parts(types)
        require(
            len({x.shape[:1] for x in sequences}) == 1 and sequences[0].rank, "a scan takes sequences of one length"
        )
        results = self.body.result_types(*states, *(x.with_shape(x.shape[1:]) for x in sequences), *whole)
        require(results[: self.carried] == states, "the body of a scan must keep the types of its states")
        return *states, *(row.with_shape(sequences[0].shape[:1] + row.shape) for row in results[self.carried :])

    def guards(self, *types: TensorType) -> Iterator[Guard]:
        yield Guard(1, "<=", types[self.carried].shape[0], "the sequence is empty")

    def evaluate_all(self, *arrays: Array) -> list[Array]:
        states, sequences, whole = self._parts(arrays)
        order, rows = -1 if self.reverse else 1, []
        for slices in zip(*(x[::order] for x in sequences), strict=True):
            results = self.body.evaluate(*states, *slices, *whole)
            states = results[: self.carried]
            rows.append(results[self.carried :])
        return [*states, *(np.stack(each)[::order] for each in zip(*rows, strict=True))]

    def expand_all(self, *values: Value) -> Sequence[Value] | None:
        """Return None, to keep the op for `pack-scans`, or else for `lower-scans`, which writes ONNX's Scan."""
        return None

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        body = traced(lambda total, x, scale: [total * scale + x, total], [f32[3], f32[3], f32[3]])
        yield from ((cls(body, 1, 1, reverse), s.normal(3), s.normal(4, 3), s.normal(3)) for reverse in (False, True))


def traced(step: Callable[..., Sequence[Value]], types: Sequence[TensorType]) -> Body:
    """Return the body that `step` emits for operands of these types.

    `step` is called once, on the inputs of a new graph, so it cannot use the values of any other graph.
    """
    emitter = Emitter()
    results = step(*(emitter.emit(Input(type, f"x{index}")) for index, type in enumerate(types)))
    return Body(emitter.finish("step", {f"y{index}": y.node for index, y in enumerate(results)}))


def scan(
    step: Callable[..., Sequence[Value]],
    states: Sequence[Value],
    sequences: Sequence[Value],
    whole: Sequence[Value] = (),
    reverse: bool = False,
) -> tuple[Value, ...]:
    """Emit a `Scan` of the function `step`, and return the last states and then the stacked results of the steps.

    `step` takes the states, one row of each sequence, and the values in `whole`. It returns the next states and then
    its own results. It is traced into a graph of its own, so any other tensor that it needs must be in `whole`. With
    `reverse`, the steps run from the last row to the first, and each result still lies at its own row.
    """
    rows = (x.type.with_shape(x.shape[1:]) for x in sequences)
    body = traced(step, [*(x.type for x in states), *rows, *(x.type for x in whole)])
    return sequences[0].emitter.emit_all(Scan(body, len(states), len(sequences), reverse), *states, *sequences, *whole)
