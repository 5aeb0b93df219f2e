"""Emits the gradient of a loop, which is a loop in the other direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.ir import Gradients, Value
from graphc.ops.scan import Scan, scan

PullBack = Callable[[Sequence[Value], Gradients, Sequence[Value]], Gradients]


def scan_gradient(op: Scan, dys: Gradients, operands: Sequence[Value], pulled_back: PullBack) -> Gradients:
    """Emit the gradient of each operand of a scan, which is None for an operand that is not a float.

    `dys` holds the gradient of each result, or None if it has none. `pulled_back(ys, dys, xs)` differentiates the body:
    it returns the gradients of `xs`, given those of `ys`. The loop runs again to keep the states before each step. The
    backward loop then carries the states' gradients, and the sums of those of the operands that each step reads whole.
    """
    emitter, end = operands[0].emitter, op.carried + op.sliced
    states, sequences, whole = operands[: op.carried], operands[op.carried : end], operands[end:]

    def keeping_states(*xs: Value) -> list[Value]:
        return [*op.body.inline(*xs)[: op.carried], *xs[: op.carried]]

    earlier = scan(keeping_states, states, sequences, whole, op.reverse)[op.carried :]
    floats = [index for index, x in enumerate(operands) if x.dtype.is_float]
    of_states, of_rows = [i for i in floats if i < op.carried], [i for i in floats if op.carried <= i < end]
    of_whole = [i for i in floats if i >= end]
    given_rows = {index: dy for index, dy in enumerate(dys) if index >= op.carried and dy is not None}
    carried = len(of_states) + len(of_whole)

    def step_back(*values: Value) -> list[Value]:
        dstates, totals = values[: len(of_states)], values[len(of_states) : carried]
        drows, xs = values[carried : carried + len(given_rows)], values[carried + len(given_rows) :]
        ys, known = op.body.inline(*xs), dict(zip([*of_states, *given_rows], [*dstates, *drows], strict=True))
        found = pulled_back(ys, [known.get(index) for index in range(len(ys))], xs)
        dxs = [x.emitter.full(x.type, 0) if dx is None else dx for x, dx in zip(xs, found, strict=True)]
        sums = [total + dxs[index] for total, index in zip(totals, of_whole, strict=True)]
        return [*(dxs[index] for index in of_states), *sums, *(dxs[index] for index in of_rows)]

    lasts = [emitter.full(operands[i].type, 0) if (dy := dys[i]) is None else dy for i in of_states]
    zeros = [emitter.full(operands[index].type, 0) for index in of_whole]
    results = scan(step_back, [*lasts, *zeros], [*given_rows.values(), *earlier, *sequences], whole, not op.reverse)
    dxs = dict(zip([*of_states, *of_whole, *of_rows], results, strict=True))
    return [dxs.get(index) for index in range(len(operands))]
