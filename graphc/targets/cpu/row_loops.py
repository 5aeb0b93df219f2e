"""Renders a kernel that reduces each row: one loop over the row for each round of reductions, and one that stores."""

from __future__ import annotations

from collections.abc import Iterable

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
SHORT_ROW, MOST_LANES = 64, 16


class RowLoops:
    """Renders `KERNEL_rows`, the C function for a body with row reductions.

    Combining the lanes of a short row would take longer than reading the row, so short rows go through each round in
    groups. A group has a row for each lane, and one tree combines the lanes of all its rows, in the same order as it
    would for a single row.
    """

    def __init__(self, arguments: Arguments, body: Graph) -> None:
        self.arguments = arguments
        self.rounds, self.size, self.columns = row_reductions(body)
        self.rows: Dim = divide(self.size, self.columns) or 1
        self.row = Loop(arguments, self.rows, 1)  # for the values of which each row has just one
        self.kept: dict[Node, str] = {}  # where in the scratch a costly value waits for a later loop
        self.is_in_groups = isinstance(self.columns, int) and self.columns <= SHORT_ROW
        self.for_group: list[str] = []  # the rounds that come before the last loop over its rows

    @property
    def own_floats(self) -> Dim:
        return len(self.kept) * self.columns * (MOST_LANES if self.is_in_groups else 1)

    def source(self) -> str:
        lines = self.row.for_row
        for reductions in self.rounds:
            self._reduce(reductions)
        loop = self._loop()
        for index, node in enumerate(self.arguments.results):
            (loop if node.type.size == self.size else self.row).store_result(index)
        lines += [*loop.for_row, "const Int column = 0;", *loop.vector_loop(self.arguments.size(self.columns))]
        lines += self.row.vector_loop("1")
        body = _each_row(lines)
        if self.is_in_groups:
            group = ["const Int rows = least(WIDTH, end - row);", *self.for_group, *body]
            body = ["ROLLED for (const Int end = row + rows; row < end; row += WIDTH) {", *indented(group), "}"]
        head = "INLINE void KERNEL_rows(const Call *call, float *own, Int row, Int rows) {"
        return "\n".join([head, *indented(body), "}", ""])

    def _loop(self) -> Loop:
        """Return a new loop along a row, which reuses the row's own values and those that earlier loops have kept."""
        kept = dict(self.kept)

        def given(view: View) -> str | None:
            if view.base in kept and view.is_in_order:
                return f"load({kept[view.base]}, lanes)"
            is_of_row = view.base.type.size == self.rows and view.repeats_rows(self.columns)
            return self.row.value(view.base) if is_of_row else None

        return Loop(self.arguments, self.size, self.columns, given)

    def _reduce(self, reductions: list[Node]) -> None:
        """Add the loop for one round of reductions. It keeps its exponentials and random numbers for later loops."""
        loop, columns = self._loop(), self.arguments.size(self.columns)
        values = [loop.value(node.inputs[0]) for node in reductions]
        names = [self.arguments.fresh("reduced") for _ in reductions]
        for node, name in loop.names.items():
            if isinstance(node.op, Exp | RandomBits):
                place = f"(Int){len(self.kept)}" if not self.is_in_groups else f"({len(self.kept)} * WIDTH + i)"
                self.kept[node] = f"own + {place} * {columns} + column + j"
                loop.store(f"store({self.kept[node]}, lanes, {name});")
        (self._reduce_groups if self.is_in_groups else self._reduce_runs)(
            loop, zip(reductions, values, names, strict=True)
        )
        self.row.names |= dict(zip(reductions, names, strict=True))

    def _reduce_runs(self, loop: Loop, reductions: Iterable[tuple[Node, str, str]]) -> None:
        """Add a round for long rows. A sum adds each run of terms in floats, and the runs in doubles.

        Each reduction comes with the C for its term and the name for its result.
        """
        columns, before, before_run, after_run, after = self.arguments.size(self.columns), [], [], [], []
        for node, value, name in reductions:
            if isinstance(node.op, Summing):
                before.append(f"double {name}_total = 0;")
                before_run.append(f"vec {name}_run = number(0);")
                loop.store(_taking_in(node, f"{name}_run", value))
                after_run += [f"FOLD({name}_run, add)", f"{name}_total += {name}_run[0];"]
                after.append(f"const vec {name} = number({name}_total{self._divisor(node)});")
            else:
                function, start = extreme_of(node)
                before.append(f"vec {name} = number({start});")
                loop.store(_taking_in(node, name, value))
                after.append(f"FOLD({name}, {function})")
        run = [*before_run, *loop.vector_loop(f"least({RUN}, {columns} - column)"), *after_run]
        head = f"for (Int column = 0; column < {columns}; column += {RUN}) {{"
        self.row.for_row += [*loop.for_row, *before, head, *indented(run), "}", *after]

    def _reduce_groups(self, loop: Loop, reductions: Iterable[tuple[Node, str, str]]) -> None:
        """Add a round for short rows, whose lanes are combined for a whole group of rows at once.

        Each reduction comes with the C for its term and the name for its result.
        """
        before, after, folds, results = ["const Int column = 0;"], [], [], []
        for node, value, name in reductions:
            function, start = ("add", "0") if isinstance(node.op, Summing) else extreme_of(node)
            self.for_group += [
                f"vec {name}_rows[WIDTH];",
                f"for (Int i = rows; i < WIDTH; i++) {name}_rows[i] = number(0);",
            ]
            before.append(f"vec {name} = number({start});")
            loop.store(_taking_in(node, name, value))
            after.append(f"{name}_rows[i] = {name};")
            folds.append(f"FOLD_ROWS({name}_rows, {function})")
            results.append(f"const vec {name} = number((double)((const float *){name}_rows)[i]{self._divisor(node)});")
        lines = [
            *self.row.for_row,
            *loop.for_row,
            *before,
            *loop.vector_loop(self.arguments.size(self.columns)),
            *after,
        ]
        self.for_group += [*_each_row(lines), *folds]
        self.row.for_row += results

    def _divisor(self, reduction: Node) -> str:
        return f" / {self.arguments.size(self.columns)}" if isinstance(reduction.op, ReduceMean) else ""


def _taking_in(reduction: Node, name: str, value: str) -> str:
    """Return the statement that combines a vector of a row with what each lane holds so far."""
    if isinstance(reduction.op, Summing):
        return f"{name} += blend(first_lanes(lanes), {value}, number(0));"
    return f"{name} = {extreme_of(reduction)[0]}({name}, blend(first_lanes(lanes), {value}, {name}));"


def _each_row(lines: list[str]) -> list[str]:
    return ["EACH_ROW(i, rows) {", *indented(["const Int r = row + i;", *lines]), "}"]
