"""Renders elementwise ops and views as C. Operands and results are known by their numbers, never by name."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Iterable

import numpy as np

from graphc.errors import require
from graphc.ir import Constant, Dim, DType, Graph, Input, Node, boolean, f32, i32, i64
from graphc.ir.dims import divide
from graphc.ops.shapes import Concat, Transpose
from graphc.targets.cpu.filters import PANEL, PackedConv
from graphc.targets.fusion.channels_last import WeightGradLast
from graphc.targets.fusion.roles import Role, is_costly, role_of
from graphc.targets.fusion.views import Run, View, is_view, view_of

WINDOW_COLUMNS = 640  # in a block of a filter's gradient, over all taps
C_TYPES: dict[DType, str] = {f32: "float", boolean: "unsigned char", i32: "int", i64: "Int"}


def literal(value: float) -> str:
    """The nearest float32, exactly."""
    with np.errstate(over="ignore"):
        value = float(np.float32(value))
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "INFINITE" if value > 0 else "-INFINITE"
    return f"{np.float32(value)!s}f"


def indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["  " * depth + line for line in lines]


def _cuts_at_panels(node: Node) -> bool:
    """Whether its template cuts rows only between panels. Rows of whole panels then need no code for a part of one."""
    if isinstance(node.op, Concat):
        return all(isinstance(x.type.shape[-1], int) and x.type.shape[-1] % PANEL == 0 for x in node.inputs)
    if isinstance(node.op, PackedConv):
        return node.op.packed_groups(int(node.inputs[1].type.shape[2])) == 1
    if isinstance(node.op, WeightGradLast):
        has_few_taps = node.op.tap_count <= WINDOW_COLUMNS // PANEL
        return (node.op.groups == 1 and has_few_taps) or node.op.is_depthwise(node.type)
    return not isinstance(node.op, Transpose) or is_view(node)


class Arguments:
    """What a kernel is called with: its operands, its results and its open sizes."""

    def __init__(self, body: Graph) -> None:
        self.operands, self.results = list(body.inputs.values()), body.roots
        self.sizes: list[Dim] = []
        self.cuts_at_panels = all(map(_cuts_at_panels, body.nodes))
        self.count = 0  # of the C variables so far

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim) if dim >= 0 else f"({dim})"
        if dim not in self.sizes:
            self.sizes.append(dim)
        return f"call->arguments[{len(self.operands) + len(self.results) + self.sizes.index(dim)}]"

    def operand_number(self, node: Node) -> int:
        """For an operand that a template reads by itself."""
        view = view_of(node)
        require(view.base in self.operands and view.is_in_order, "a template reads this operand as it is stored")
        return self.operands.index(view.base)

    def operand(self, node: Node) -> str:
        require(node.type.dtype in C_TYPES, f"a generated kernel cannot read {node.type}")
        return f"(const {C_TYPES[node.type.dtype]} *)call->arguments[{self.operands.index(node)}]"

    def result(self, index: int) -> str:
        return f"({C_TYPES[self.results[index].type.dtype]} *)call->arguments[{len(self.operands) + index}]"

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"


class Loop:
    """The statements for row `r` of a matrix, and for its vector at `column + j`.

    `given` names the values that come from elsewhere, such as the anchor's, and returns None for all others.
    """

    def __init__(
        self, arguments: Arguments, size: Dim, columns: Dim, given: Callable[[View], str | None] = lambda view: None
    ) -> None:
        self.arguments, self.size, self.columns, self._given = arguments, size, columns, given
        self.for_row: list[str] = []
        self.for_vector: list[str] = self.for_row if columns == 1 else []
        self.names: dict[Node, str] = {}
        self.streams: list[str] = []  # the operands and results that it walks in order
        self.is_flat = True  # it walks all in order, so that a row may run on into the next
        self._loads: dict[object, str] = {}
        self._stores: list[str] = []

    def value(self, node: Node, user: Node | None = None) -> str:
        """The node's vector, as `user` broadcasts it."""
        view = view_of(node) if user is None else view_of(node).broadcast_to(user.type.shape)
        base = view.base
        if isinstance(base.op, Constant):
            require(base.type.size == 1, "a generated kernel takes its constants as operands")
            return f"number({literal(base.op.evaluate().item())})"
        if isinstance(base.op, Input):
            key = (base, view.offset, *view.runs)
            if key not in self._loads:
                self._loads[key] = self._load(view)
            return self._loads[key]
        if name := self._given(view):
            return name
        require(view.is_in_order and base.type.size == self.size, "a generated kernel computes each element once")
        if base not in self.names:
            self.names[base] = self._compute(base)
        return self.names[base]

    def _compute(self, node: Node) -> str:
        role = role_of(node)
        if role is Role.VIEW:  # a reshape, which keeps the order
            return self.value(node.inputs[0])
        require(role is Role.ELEMENTWISE, f"no generated kernel has {node.op.name} in this place")
        operands, formula = [self.value(x, node) for x in node.inputs], node.op.scalar_expression()
        fields = [name for _, name, _, _ in string.Formatter().parse(formula) if name and not name.isdigit()]
        attributes = {name: f"number({literal(getattr(node.op, name))})" for name in fields}
        return self._define(self.for_vector, formula.format(*operands, **attributes))

    def _define(self, lines: list[str], expression: str) -> str:
        name = self.arguments.fresh("v")
        lines.append(f"const vec {name} = {expression};")
        return name

    def _load(self, view: View) -> str:
        size, dtype = self.arguments.size, view.base.type.dtype
        self.is_flat &= view.base.type.size == 1 or (view.is_in_order and view.base.type.size == self.size)
        *outer, inner = view.runs or [Run(1, 0)]
        rows_in_run, start = divide(inner.size, self.columns), self.arguments.operand(view.base)
        start += f" + {size(view.offset)}" if view.offset != 0 else ""
        if rows_in_run is None:  # a row's elements are not evenly spaced
            element = f"({start})[{self._offset(view.runs, f'(r * {size(self.columns)} + column + j + lane)')}]"
        else:
            row, runs = self.arguments.fresh("in"), [*outer, Run(rows_in_run, inner.stride * self.columns)]
            self.for_row.append(f"const {C_TYPES[dtype]} *{row} = {start} + {self._offset(runs, 'r')};")
            if inner.stride == 0 or self.columns == 1:
                return self._define(self.for_row, f"number(*{row})")
            if inner.stride == 1 and dtype is f32:
                self.streams += [start] if view.is_in_order else []
                return self._define(self.for_vector, f"load({row} + column + j, lanes)")
            element = f"{row}[(column + j + lane) * {size(inner.stride)}]"
        return self._define(self.for_vector, f"EACH_LANE({element})")

    def _offset(self, runs: list[Run], index: str) -> str:
        size, terms = self.arguments.size, []
        inside: Dim = 1
        for number, run in reversed(list(enumerate(runs))):
            if run.size != 1 and run.stride != 0:
                term = index if inside == 1 else f"{index} / {size(inside)}"
                term += f" % {size(run.size)}" if number else ""
                terms.append(term if run.stride == 1 else f"{term} * {size(run.stride)}")
            inside *= run.size
        return " + ".join(terms) or "0"

    def store_result(self, index: int) -> None:
        node, row = self.arguments.results[index], self.arguments.fresh("out")
        require(node.type.dtype in (f32, boolean) and node.type.size == self.size, "a result does not fit its kernel")
        start, value = self.arguments.result(index), self.value(node)
        self.for_row.append(f"{C_TYPES[node.type.dtype]} *{row} = {start} + r * {self.arguments.size(self.columns)};")
        self.streams += [start] if node.type.dtype is f32 else []
        function = "store" if node.type.dtype is f32 else "store_flags"
        place = f"{row}, 1" if self.columns == 1 else f"{row} + column + j, lanes"
        self.store(f"{function}({place}, {value});")

    def store(self, statement: str) -> None:
        """Stores follow all loads, so that a result may take an operand's place."""
        self._stores.append(statement)

    @property
    def is_cheap(self) -> bool:
        return not any(map(is_costly, self.names)) and not any("EACH_LANE" in line for line in self.for_vector)

    def vector_statements(self) -> list[str]:
        return [*self.for_vector, *self._stores]

    def vector_loop(self, count: str) -> list[str]:
        if self.columns == 1:
            return ["{", "  const Int j = 0, lanes = 1;", *indented(self._stores), "}"]
        is_whole = self.arguments.cuts_at_panels and isinstance(self.columns, int) and self.columns % PANEL == 0
        return [
            f"{'EACH_WHOLE_VECTOR' if is_whole else 'EACH_VECTOR'}({count},",
            *indented(self.vector_statements()),
            ")",
        ]
