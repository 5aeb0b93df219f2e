"""Renders a kernel that reduces each row: one loop over the row for each round of reductions, and one that stores."""

from __future__ import annotations

from graphc.ir import Dim, Graph, Node
from graphc.ir.dims import divide
from graphc.ops.elementwise import Exp
from graphc.ops.random import RandomBits
from graphc.ops.reductions import ReduceMean, Summing
from graphc.targets.cpu.expressions import Arguments, Loop
from graphc.targets.fusion.rendering import extreme_of, indented
from graphc.targets.fusion.roles import row_reductions
from graphc.targets.fusion.views import View

RUN = "128 * WIDTH"  # terms that are added in floats, as many in a lane at every width; such runs are added in doubles


class RowLoops:
    def __init__(self, arguments: Arguments, body: Graph) -> None:
        self.arguments = arguments
        self.rounds, self.size, self.columns = row_reductions(body)
        self.rows: Dim = divide(self.size, self.columns) or 1
        self.row = Loop(arguments, self.rows, 1)  # the values that a row has one of
        self.kept: dict[Node, str] = {}  # where in the scratch a costly value waits for a later loop

    @property
    def own_floats(self) -> Dim:
        return len(self.kept) * self.columns

    def source(self) -> str:
        lines = self.row.for_row
        for reductions in self.rounds:
            self._reduce(reductions)
        loop = self._loop()
        for index, node in enumerate(self.arguments.results):
            (loop if node.type.size == self.size else self.row).store_result(index)
        lines += [*loop.for_row, "const Int column = 0;", *loop.vector_loop(self.arguments.size(self.columns))]
        lines += self.row.vector_loop("1")
        head = "INLINE void KERNEL_rows(const Call *call, float *own, Int row, Int rows) {"
        return "\n".join(
            [head, "  EACH_ROW(i, rows) {", *indented(["const Int r = row + i;", *lines], 2), "  }", "}", ""]
        )

    def _loop(self) -> Loop:
        kept = dict(self.kept)

        def given(view: View) -> str | None:
            if view.base in kept and view.is_in_order:
                return f"load({kept[view.base]}, lanes)"
            is_of_row = view.base.type.size == self.rows and view.repeats_rows(self.columns)
            return self.row.value(view.base) if is_of_row else None

        return Loop(self.arguments, self.size, self.columns, given)

    def _reduce(self, reductions: list[Node]) -> None:
        loop, columns = self._loop(), self.arguments.size(self.columns)
        before, before_run, after_run, after = [], [], [], []
        for node in reductions:
            value, name = loop.value(node.inputs[0]), self.arguments.fresh("reduced")
            if isinstance(node.op, Summing):
                before.append(f"double {name}_total = 0;")
                before_run.append(f"vec {name}_run = number(0);")
                loop.store(f"{name}_run += blend(first_lanes(lanes), {value}, number(0));")
                after_run += [f"FOLD({name}_run, add)", f"{name}_total += {name}_run[0];"]
                divisor = f" / {columns}" if isinstance(node.op, ReduceMean) else ""
                after.append(f"const vec {name} = number({name}_total{divisor});")
            else:
                function, start = extreme_of(node)
                before.append(f"vec {name} = number({start});")
                loop.store(f"{name} = {function}({name}, blend(first_lanes(lanes), {value}, {name}));")
                after.append(f"FOLD({name}, {function})")
            self.row.names[node] = name
        for node, name in loop.names.items():
            if isinstance(node.op, Exp | RandomBits):
                self.kept[node] = f"own + (Int){len(self.kept)} * {columns} + column + j"
                loop.store(f"store({self.kept[node]}, lanes, {name});")
        run = [*before_run, *loop.vector_loop(f"least({RUN}, {columns} - column)"), *after_run]
        head = f"for (Int column = 0; column < {columns}; column += {RUN}) {{"
        self.row.for_row += [*loop.for_row, *before, head, *indented(run), "}", *after]
