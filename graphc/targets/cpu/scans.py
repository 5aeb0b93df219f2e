"""Defines the scans that the CPU runs as one generated kernel: those of recurrent cells and of their gradients.

With N samples and H hidden units, a state is `[N, H]`. Any other value of a step is some *gates* of H columns side by
side, or broadcasts against those. A step has elementwise ops, slices and joins of whole gates, and packed products.
"""

from __future__ import annotations

import dataclasses

from graphc.ir import (
    Constant,
    Dim,
    DType,
    Examples,
    Input,
    Node,
    Samples,
    TensorType,
    Value,
    boolean,
    ceil_div,
    f32,
    f64,
    register,
)
from graphc.ir.dims import round_up
from graphc.ops.activations import Sigmoid, Tanh
from graphc.ops.elementwise import And, Or
from graphc.ops.scan import Scan, traced
from graphc.ops.shapes import Concat, Slice, Transpose, pad_axes
from graphc.support.errors import require
from graphc.targets.cpu.filters import PANEL
from graphc.targets.fusion.expansion import DefinedByExpansion
from graphc.targets.fusion.scalars import typed_formula


def packed_gates(matrix: Value, hidden: int) -> Value:
    """Cut a matrix `[depth, gates * hidden]` into `[gates, panels, depth, PANEL]`."""
    depth, gates, padding = matrix.shape[0], matrix.shape[1] // hidden, (0, round_up(hidden, PANEL) - hidden)
    if isinstance(matrix.node.op, Transpose):
        rows = Value(matrix.emitter, matrix.node.inputs[0]).reshape(gates, hidden, depth)
        return pad_axes(rows, {1: padding}).reshape(gates, -1, PANEL, depth).transpose(0, 1, 3, 2)
    columns = pad_axes(matrix.reshape(depth, gates, hidden), {2: padding})
    return columns.reshape(depth, gates, -1, PANEL).transpose(1, 2, 0, 3)


@register
class GateProduct(DefinedByExpansion):
    """Multiplies `x` by a matrix that `packed_gates` has packed."""

    name, operands = "gate_product", ("x", "packed")
    hidden: int

    def expand(self, x: Value, packed: Value) -> Value:
        is_packed = packed.rank == 4 and packed.shape[1::2] == (ceil_div(self.hidden, PANEL), PANEL)
        require(is_packed and packed.type.is_static, f"{packed.type} holds no gates of {self.hidden} units")
        gates, _, depth, _ = packed.shape
        return x @ packed.transpose(2, 0, 1, 3).reshape(depth, gates, -1)[:, :, : self.hidden].reshape(depth, -1)

    def products(self, result: TensorType, *types: TensorType) -> int:
        return int(result.size * types[0].shape[-1])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(18), s.normal(3, 5), s.normal(2, 2, 5, PANEL)


@register
class PackedScan(Scan):
    """This is a scan whose step `fits_the_template`, so that one generated kernel runs the whole loop."""

    name = "packed_scan"

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        results = super().infer_all(*types)
        require(fits_the_template(self), "no template takes this scan")
        return results

    def expand_all(self, *values: Value) -> tuple[Value, ...]:
        plain = Scan(**{field.name: getattr(self, field.name) for field in dataclasses.fields(self)})
        return values[0].emitter.emit_all(plain, *values)

    def products(self, result: TensorType, *types: TensorType) -> int:
        each_step = sum(node.op.products(node.type, *node.input_types) for node in self.body.graph.nodes)
        return int(types[self.carried].shape[0]) * each_step

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        types = [f32[2, 3], f32[2, 3], f32[1, 1, 3, PANEL]]
        body = traced(lambda h, x, r: [Tanh()(x + GateProduct(3)(h, r)), h], types)
        yield cls(body, 1, 1), s.normal(2, 3), s.normal(4, 2, 3), s.normal(1, 1, 3, PANEL)


def columns_of(node: Node) -> Dim:
    return node.type.shape[-1] if node.type.rank else 1


def formula_of(node: Node, dtype: DType) -> str | None:
    """Return the C formula for an elementwise node in a scan of this type, or None if a scan's kernel has none.

    A bool is a number that is 0 or 1. In float32, `tanh` and `sigmoid` are the fitted quotients of scan_floats.c.
    """
    op = node.op
    if not op.elementwise or vars(op) or node.type.dtype not in (dtype, boolean):
        return None
    if isinstance(op, Sigmoid):
        return "KERNEL_sigmoid({0})"
    if dtype is f32:
        return "KERNEL_tanh({0})" if isinstance(op, Tanh) else op.scalar_expression()
    return None if isinstance(op, And | Or) else typed_formula(op, [dtype] * len(node.inputs))


def fits_the_template(op: Scan) -> bool:
    """Say whether scan.c can run this scan: its step must be made of gates, as this module's docstring describes."""
    graph = op.body.graph
    inputs = list(graph.inputs.values())
    state = inputs[0].type
    if not op.carried or state.rank != 2 or not isinstance(state.shape[1], int) or state.size == 0:
        return False
    rows, hidden, dtype = state.shape[0], state.shape[1], state.dtype

    def is_whole(columns: Dim) -> bool:
        return isinstance(columns, int) and columns % hidden == 0

    def has_gates(node: Node) -> bool:
        has_rows = node.type.shape[:-1] in ((), (1,), (rows,)) and node.type.size != 0
        return has_rows and (columns_of(node) == 1 or is_whole(columns_of(node)))

    def is_full(node: Node) -> bool:
        return node.type.dtype is dtype and node.type.shape[:-1] == (rows,) and is_whole(columns_of(node))

    def fits(node: Node) -> bool:
        match node.op:
            case Input():
                return node.type.dtype is dtype
            case GateProduct(units):
                is_shared = node.inputs[1] in inputs[op.carried + op.sliced :]
                return units == hidden and is_shared and is_full(node.inputs[0]) and has_gates(node.inputs[0])
            case Constant():
                return node.type.size == 1 and node.type.dtype is dtype
            case Slice(axis, start, count, 1):
                is_aligned = axis == node.type.rank - 1 and is_whole(start) and is_whole(count)
                return is_aligned and has_gates(node.inputs[0])
            case Concat(axis):
                return axis == node.type.rank - 1 and all(is_whole(columns_of(x)) and has_gates(x) for x in node.inputs)
        return bool(formula_of(node, dtype)) and all(map(has_gates, (node, *node.inputs)))

    are_alike = dtype in (f32, f64) and all(x.type == state for x in inputs[: op.carried])
    return (
        are_alike and all(map(fits, graph.nodes)) and all(is_full(y) and has_gates(y) for y in graph.outputs.values())
    )
