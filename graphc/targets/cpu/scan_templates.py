"""Renders a packed scan: its step becomes stages of elementwise ops, with a matrix product between each two."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from graphc.ir import Constant, Dim, Input, Node, f32, f64, static
from graphc.ir.dims import round_up
from graphc.ir.hardware import Hardware
from graphc.ir.target import GeneratedKernel
from graphc.ops.shapes import Concat, Slice
from graphc.targets.cpu.filters import PANEL
from graphc.targets.cpu.microkernels import microkernel_for
from graphc.targets.cpu.scans import GateProduct, PackedScan, columns_of, formula_of
from graphc.targets.cpu.template import padded_step, template_text
from graphc.targets.fusion.rendering import CallArguments, indented
from graphc.targets.fusion.scalars import C_TYPES, typed_literal

CACHED_FLOATS = 96 << 10  # of packed matrices that stay in the level 2 cache from step to step


class _Notation(NamedTuple):
    """Holds the C in which a stage computes one element type: float32 in vectors, and float64 an element at a time."""

    arithmetic: str  # the template with its product and its activations
    value: str
    load: str
    store: str
    spread: str  # one number for all lanes


NOTATIONS = {
    f32: _Notation("scan_floats.c", "vec", "load({}, lanes)", "store({}, lanes, {});", "number({})"),
    f64: _Notation("scan_doubles.c", "double", "*({})", "*({}) = {};", "{}"),
}


def scan_kernel(node: Node, hardware: Hardware) -> GeneratedKernel:
    """Return the kernel that runs a `packed_scan` node's whole loop over time. It has no prologue or epilogue."""
    assert isinstance(node.op, PackedScan)
    return _kernel(node.op, node.inputs[node.op.carried].type.shape[0], microkernel_for(hardware).rows)


@lru_cache(256)
def _kernel(op: PackedScan, steps: Dim, tile_rows: int) -> GeneratedKernel:
    """Render the stages of the op's step, and fill in scan.c with them and with the table of its products.

    `steps` is the length of the sequences, and `tile_rows` the rows of the microkernel's tile.
    """
    step = _Step(op)
    operands, stages, notes = [*(x.inputs[0] for x in step.products), None], [], dict[int, str]()
    for number, operand in enumerate(operands):
        stage = _Stage(step)
        stages.append(stage.source(number, stage.results() if operand is None else stage.operand(number, operand)))
        for argument, columns in stage.sequences.items():  # the first stage runs at the end of the step before
            time = "t" if number else "following"
            notes.setdefault(argument, f"KERNEL_note(call, &ahead, {argument}, {columns}, {time}, rows, columns);")
    products = (
        f"{{{step.inputs.index(x.inputs[1])}, {columns_of(x.inputs[0])}, {step.operand_starts[x]}, "
        f"{step.sum_starts[x]}, {len(step.gates[x])}, (const int[]){{{', '.join(map(str, sorted(step.gates[x])))}}}}}"
        for x in step.products
    )
    weights = sum(len(step.gates[x]) * step.hidden * int(columns_of(x.inputs[0])) for x in step.products)
    source = step.arguments.fill_in(
        template_text("scan.c").replace("$arithmetic\n", template_text(step.notation.arithmetic)),
        type=C_TYPES[step.dtype],
        steps=steps,
        tile_rows=tile_rows,
        rows=step.rows,
        hidden=step.hidden,
        reverse=op.reverse,
        states=op.carried,
        first_result=len(step.inputs),
        row_length=step.row_length,
        stages="\n".join(stages),
        stage_names=", ".join(f"KERNEL_stage{number}" for number in range(len(stages))),
        products=", ".join(products) or "{0}",
        product_count=len(step.products),
        notes="\n".join(indented(notes.values(), 2)),
        weights=weights,
        streams=weights > CACHED_FLOATS,
    )
    floats = step.rows * step.row_length * (step.dtype.numpy.itemsize // 4)
    return GeneratedKernel(source, tuple(step.arguments.sizes), floats, skips_results=True)


class _Step:
    """Holds the graph of a scan's step, and lays out its scratch.

    The scratch has a row for each sample, with the states and each product's operand and sums. A row has two places for
    each operand, which steps use in turn, since one task writes the next step's operand while others still read this
    step's.
    """

    def __init__(self, op: PackedScan) -> None:
        graph = op.body.graph.pruned()
        self.op, self.arguments = op, CallArguments(graph)
        self.inputs, self.outputs = list(graph.inputs.values()), list(graph.outputs.values())
        self.arguments.results = self.outputs
        self.rows, self.hidden = self.inputs[0].type.shape[0], int(self.inputs[0].type.shape[1])
        self.dtype = self.inputs[0].type.dtype
        self.notation = NOTATIONS[self.dtype]
        self.gate_length = round_up(self.hidden, PANEL)
        self.products = [node for node in graph.nodes if isinstance(node.op, GateProduct)]
        self.gates: defaultdict[Node, set[int]] = defaultdict(set)  # those of each product that a stage reads
        self.operand_starts, self.sum_starts, end = dict[Node, int](), dict[Node, int](), op.carried * self.gate_length
        for node in self.products:
            gates, _, depth, _ = static(node.inputs[1].type.shape)
            self.operand_starts[node], self.sum_starts[node] = end, end + 2 * round_up(depth, PANEL)
            end = self.sum_starts[node] + gates * self.gate_length
        self.row_length = padded_step(end)


class _Stage:
    """Renders one stage of a step: the statements for the vector at `column` of each gate, in row `r` at time `t`.

    A stage computes what it needs from the step's operands and the sums of earlier products. All loads precede all
    stores.
    """

    def __init__(self, step: _Step) -> None:
        self.step, self.size = step, step.arguments.size
        self.addresses: dict[int, str] = {}  # by the number of an argument, the declaration of its row
        self.sequences: dict[int, Dim] = {}  # likewise, the columns of each sequence that is worth prefetching
        self.statements: list[str] = []
        self.names: dict[tuple[Node, int], str] = {}

    def operand(self, number: int, node: Node) -> list[str]:
        """Return the statements that store the node as the operand of the product with this number."""
        start = f"{self.step.operand_starts[self.step.products[number]]}"
        start += f" + (t & 1) * {round_up(int(columns_of(node)), PANEL)}"
        return self._stores(f"row + {start}", node)

    def results(self) -> list[str]:
        """Return the statements that store the next states, and this step's rows of the sequences that
        something reads.
        """
        step, stores = self.step, []
        for index, node in enumerate(step.outputs):
            if index < step.op.carried:
                stores += self._stores(f"row + {index * step.gate_length}", node)
            else:
                number = len(step.inputs) + index
                row = self._row(number, node, is_sequence=True)
                stores += [f"if (at{number}) {store}" for store in self._stores(row, node)]
        return stores

    def source(self, number: int, stores: list[str]) -> str:
        """Return the C function `KERNEL_stage<number>`, which runs the statements so far and then these stores."""
        loop = "EACH_VECTOR" if self.step.hidden % PANEL else "EACH_WHOLE_VECTOR"
        if self.step.dtype is f64:
            loop = "EACH_ELEMENT"
        vector = ["const Int column = columns.start + j;", *self.statements, *stores]
        row = [
            f"KERNEL_Number *row = scratch + r * {self.step.row_length};",
            f"{loop}(columns.count,",
            *indented(vector),
            ")",
        ]
        lines = [
            "KERNEL_Number *const scratch = (KERNEL_Number *)call->shared;",
            *self.addresses.values(),
            "ROLLED for (Int r = rows.start; r < rows.start + rows.count; r++) {",
            *indented(row),
            "}",
        ]
        head = f"static void KERNEL_stage{number}(const Call *call, Int t, Range rows, Range columns) {{"
        return "\n".join([head, *indented(lines), "}", ""])

    def _stores(self, row: str, node: Node) -> list[str]:
        starts, store = range(0, int(columns_of(node)), self.step.hidden), self.step.notation.store.format
        return [store(f"{row} + {at} + column", self._value(node, gate)) for gate, at in enumerate(starts)]

    def _row(self, number: int, node: Node, is_sequence: bool) -> str:
        """Return the C address of row `r` in the argument with this number, at time `t` if it is a sequence.

        `node` is the step's value for that argument. The stage notes the declaration that the address needs, and a
        sequence that is worth prefetching.
        """
        self.addresses[number] = (
            f"KERNEL_Number *const at{number} = (KERNEL_Number *)call->arguments[{number}];\n"
            f"  const Int start{number} = {f't * {self.size(node.type.size)}' if is_sequence else 0};"
        )
        has_rows = node.type.shape[:-1] not in ((), (1,))
        if is_sequence and has_rows and columns_of(node) != 1:
            self.sequences[number] = columns_of(node)
        return f"at{number} + start{number}" + (f" + r * {columns_of(node)}" if has_rows else "")

    def _value(self, node: Node, gate: int) -> str:
        """Return the C variable that holds gate number `gate` of the node, and add its statement if it is new.

        Slices and joins of gates need no statement.
        """
        hidden, gate = self.step.hidden, 0 if columns_of(node) == 1 else gate
        if isinstance(node.op, Slice):
            return self._value(node.inputs[0], int(node.op.start) // hidden + gate)
        if isinstance(node.op, Concat):
            return self._value(*[(x, own) for x in node.inputs for own in range(int(columns_of(x)) // hidden)][gate])
        if (node, gate) not in self.names:
            expression = self._expression(node, gate)
            self.names[node, gate] = self.step.arguments.fresh("v")
            self.statements.append(f"const {self.step.notation.value} {self.names[node, gate]} = {expression};")
        return self.names[node, gate]

    def _expression(self, node: Node, gate: int) -> str:
        step, load, spread = self.step, self.step.notation.load.format, self.step.notation.spread.format
        if isinstance(node.op, Constant):
            return spread(typed_literal(node.op.evaluate().item(), step.dtype))
        if isinstance(node.op, GateProduct):
            step.gates[node].add(gate)
            return load(f"row + {step.sum_starts[node] + gate * step.gate_length} + column")
        if not isinstance(node.op, Input):
            return str(formula_of(node, step.dtype)).format(*(self._value(x, gate) for x in node.inputs))
        if (number := step.inputs.index(node)) < step.op.carried:
            return load(f"row + {number * step.gate_length} + column")
        row = self._row(number, node, is_sequence=number < step.op.carried + step.op.sliced)
        return spread(f"*({row})") if columns_of(node) == 1 else load(f"{row} + {gate * step.hidden} + column")
