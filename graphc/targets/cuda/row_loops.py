"""Renders a kernel that reduces each row. A group of threads takes a row: once for each round, and once to store."""

from __future__ import annotations

from graphc.ir import Dim, Graph, Node, ceil_div
from graphc.ir.dims import divide
from graphc.ops.reductions import ReduceMean, Summing
from graphc.targets.cuda.expressions import THREADS, Arguments, Lanes, Scalars, ceil_power_of_two, lanes_for
from graphc.targets.fusion.rendering import extreme_of, indented
from graphc.targets.fusion.roles import row_reductions
from graphc.targets.fusion.views import View

OPEN_ROW_THREADS = 128
STEPS = 4  # that a thread takes along a row, before the row gets more threads


class RowLoops:
    """Renders the CUDA kernel for a body with row reductions. `group` threads share each row."""

    def __init__(self, body: Graph) -> None:
        self.rounds, self.size, self.columns = row_reductions(body)
        self.arguments = Arguments(body, lanes_for(body, self.columns))
        self.rows: Dim = divide(self.size, self.columns) or 1
        self.row = Scalars(self.arguments, self.rows, "r")  # for the values of which each row has just one
        self.group = OPEN_ROW_THREADS
        if isinstance(self.columns, int):
            wanted = ceil_div(self.columns, self.arguments.lanes * STEPS)
            self.group = min(THREADS, ceil_power_of_two(wanted))

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.rows, THREADS // self.group)

    def source(self) -> str:
        arguments = self.arguments
        for reductions in self.rounds:
            self._reduce(reductions)
        loop, stores = self._loop(), []
        for index, node in enumerate(arguments.results):
            if node.type.size == self.size:
                loop.store(node, arguments.stored_result(index, self.size))
            else:
                stores.append(f"from_float({arguments.stored_result(index, self.rows)} + r, {self.row.value(node)});")
        return arguments.filled(
            "rows.cu",
            rows=self.rows,
            columns=self.columns,
            group=self.group,
            statements="\n".join(indented([*self.row.statements, *self._along_row(loop)])),
            row_stores="\n".join(indented(stores, 2)),
        )

    def _loop(self) -> Lanes:
        """Return a new loop along a row, which takes the values that a row has only one of from `self.row`."""

        def given(view: View) -> str | None:
            is_of_row = view.base.type.size == self.rows and view.repeats_rows(self.columns)
            return self.row.value(view.base) if is_of_row else None

        return Lanes(self.arguments, self.size, given)

    def _along_row(self, loop: Lanes) -> list[str]:
        return ["ALONG_ROW {", *indented(loop.lines()), "}"]

    def _reduce(self, reductions: list[Node]) -> None:
        """Add the statements for one round: each thread reduces its share of the row, and the group combines them."""
        loop, before, after = self._loop(), [], []
        for node in reductions:
            value, name = loop.value(node.inputs[0]), self.arguments.fresh("reduced")
            function, start = reducer(node)
            is_long = not isinstance(self.columns, int) or self.columns > THREADS * 256
            before.append(f"{'double' if is_long and function == 'add' else 'float'} {name}_own = {start};")
            loop.statements.append(f"{name}_own = {function}({name}_own, {value});")
            divisor = f" / {self.arguments.size(self.columns)}" if isinstance(node.op, ReduceMean) else ""
            after.append(f"const vec {name} = fold<{self.group}, {function}>({name}_own){divisor};")
            self.row.names[node] = name
        self.row.statements += [*before, *self._along_row(loop), *after]


def reducer(node: Node) -> tuple[str, str]:
    """Return the CUDA function with which a reduction combines two terms, and the value that it starts from."""
    if isinstance(node.op, Summing):
        return "add", "-0.0f"
    return extreme_of(node)
