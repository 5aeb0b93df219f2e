"""Renders elementwise ops and views as loops over vectors in C."""

from __future__ import annotations

from typing import NamedTuple

from graphc.ir import Dim, DType, Graph, Node, bf16, boolean, f16, f32, i8, i32, u8
from graphc.ir.dims import divide
from graphc.ops.elementwise import Cast
from graphc.ops.quantization import BYTES, RoundToByte
from graphc.ops.shapes import Concat, Transpose
from graphc.support.errors import require
from graphc.targets.cpu.filters import PANEL, PackedConv
from graphc.targets.cpu.integer_products import IntegerAnchor
from graphc.targets.cpu.schedules import Schedule
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.channels_last import WeightGradLast
from graphc.targets.fusion.rendering import C_TYPES, CallArguments, Expressions, Given, indented
from graphc.targets.fusion.roles import HALVES, NARROW
from graphc.targets.fusion.views import Run, View, is_view, view_of

WINDOW_COLUMNS = 640  # in a block of a filter's gradient, over all taps
STORES = {f32: "store", boolean: "store_flags", f16: "store_f16", bf16: "store_bf16", i32: "store_words"}
STORES |= dict.fromkeys(BYTES, "store_bytes")


class Stream(NamedTuple):
    """Names an operand or a result that a loop walks in order, and that is therefore worth prefetching."""

    address: str
    dtype: DType


def _as_float(element: str, dtype: DType) -> str:
    return f"load_{dtype}(&{element}, 1)[0]" if dtype in HALVES else element


def _cuts_at_panels(node: Node) -> bool:
    """Say whether the node's template splits rows only at multiples of `PANEL` columns.

    Rows of whole panels then need no code for a partial vector.
    """
    if isinstance(node.op, Concat):
        return all(isinstance(x.type.shape[-1], int) and x.type.shape[-1] % PANEL == 0 for x in node.inputs)
    if isinstance(node.op, AttendingLast):
        return not node.op.causal  # which reads a mask up to any key
    if isinstance(node.op, PackedConv):
        return node.op.packed_groups(int(node.inputs[1].type.shape[2])) == 1
    if isinstance(node.op, IntegerAnchor):  # whose strips may be half a panel, but are whole vectors
        return node.op.groups == 1
    if isinstance(node.op, WeightGradLast):
        has_few_taps = node.op.tap_count <= WINDOW_COLUMNS // PANEL
        return (node.op.groups == 1 and has_few_taps) or node.op.is_depthwise(node.type)
    return not isinstance(node.op, Transpose) or is_view(node)


class Arguments(CallArguments):
    """Holds what all parts of one CPU kernel's source share: its arguments and its schedule."""

    def __init__(self, body: Graph, schedule: Schedule) -> None:
        super().__init__(body)
        self.schedule = schedule
        self.template = ""  # the name of the last template that was filled in, which is the outermost
        self.cuts_at_panels = all(map(_cuts_at_panels, body.nodes))

    @property
    def count_so_far(self) -> int:
        """The number of the kernel's arguments so far: all operands and results, and the open sizes used until now.

        It grows whenever rendering meets a new open size. The source so far reads only arguments below this number, so
        a template can copy just those.
        """
        return len(self.operands) + len(self.results) + len(self.sizes)

    def stored(self, node: Node, dtype: DType = f32) -> str:
        """Return the C address of a value that lies in memory in this type, and so needs no prologue; or else "0".

        For a `dtype` other than float32, the node may also be a cast to float32 of such a value.
        """
        view = view_of(node)
        if dtype is not f32 and view.is_in_order and view.base.op == Cast(f32):
            view = view_of(view.base.inputs[0])
        is_stored = view.base in self.operands and view.is_in_order and view.base.type.dtype is dtype
        return self.operand(view.base) if is_stored else "0"


class Loop(Expressions):
    """Renders the statements for one vector of a matrix: that at `column + j` in row `r`.

    The statements in `for_row` run once for the row, and those in `for_vector` for each of its vectors.
    """

    word = "bits"

    def __init__(self, arguments: Arguments, size: Dim, columns: Dim, given: Given = lambda view: None) -> None:
        super().__init__(arguments, size, given)
        self.columns, self.cuts_at_panels = columns, arguments.cuts_at_panels
        self.for_vector = self.statements
        self.for_row: list[str] = self.for_vector if columns == 1 else []
        self.streams: list[Stream] = []
        self.is_flat = True  # it walks all in order, so that a row may run on into the next
        self._stores: list[str] = []

    @property
    def _shared_statements(self) -> list[str]:
        return self.for_row

    def _locate(self, view: View) -> tuple[str, Dim | None, str]:
        """Return C for the address of the view's row, the stride of the row's elements, and C for one lane's element.

        The address is empty if the elements of a row are not evenly spaced. The stride is then None, or 0 if all lanes
        of a vector read the same element. It adds the statement that defines the row's pointer, where there is one, and
        clears `is_flat` unless the view is one element or walks the whole matrix in order.
        """
        size, dtype = self.arguments.size, view.base.type.dtype
        self.is_flat &= view.base.type.size == 1 or (view.is_in_order and view.base.type.size == self.size)
        *outer, inner = view.runs or [Run(1, 0)]
        rows_in_run, start = divide(inner.size, self.columns), self.arguments.operand(view.base)
        start += f" + {size(view.offset)}" if view.offset != 0 else ""
        if rows_in_run is None:
            if inner.stride == 0 and self._has_whole_vectors and divide(inner.size, PANEL) is not None:
                row = self.arguments.fresh("in")  # such as the scale of a block, which all lanes share
                place = self.arguments.offset(view.runs, f"(unsigned long long)(r * {size(self.columns)} + column + j)")
                self.for_vector.append(f"const {C_TYPES[dtype]} *{row} = {start} + {place};")
                return "", 0, f"*{row}"
            place = self.arguments.offset(view.runs, f"(r * {size(self.columns)} + column + j + lane)")
            return "", None, f"({start})[{place}]"
        row, runs = self.arguments.fresh("in"), [*outer, Run(rows_in_run, inner.stride * self.columns)]
        self.for_row.append(f"const {C_TYPES[dtype]} *{row} = {start} + {self.arguments.offset(runs, 'r')};")
        if inner.stride == 0 or self.columns == 1:
            return row, 0, f"*{row}"
        return row, inner.stride, f"{row}[(column + j + lane) * {size(inner.stride)}]"

    def _load(self, view: View) -> str:
        (row, stride, element), dtype = self._locate(view), view.base.type.dtype
        if stride == 0:
            return self._define(self.for_row if row else self.for_vector, f"number({_as_float(element, dtype)})")
        if stride == 1 and dtype is boolean:
            return self._define(self.for_vector, f"load_flags({row} + column + j, lanes)")
        if stride == 1 and dtype in (f32, *NARROW):
            self.streams += [Stream(self.arguments.operand(view.base), dtype)] if view.is_in_order else []
            load = "load" if dtype is f32 else f"load_{dtype}"
            return self._define(self.for_vector, f"{load}({row} + column + j, lanes)")
        return self._define(self.for_vector, f"EACH_LANE({_as_float(element, dtype)})")

    def _load_words(self, view: View) -> str:
        row, stride, element = self._locate(view)
        if stride == 0:
            return self._define(
                self.for_row if row else self.for_vector, f"(bits){{0}} + (unsigned){element}", self.word
            )
        words = f"load_words({row} + column + j, lanes)" if stride == 1 else f"EACH_LANE_OF(bits, {element})"
        return self._define(self.for_vector, words, self.word)

    def _load_nibbles(self, packed: Node) -> str:
        first = f"r * {self.arguments.size(self.columns)}" + (" + column + j" if self.columns != 1 else "")
        self.is_flat, flags = False, f"{int(self._has_whole_vectors)}, {int(packed.type.dtype is i8)}"
        lanes = "lanes" if self.columns != 1 else "1"
        return self._define(
            self.for_vector, f"load_nibbles({self.arguments.operand(packed)}, {first}, {lanes}, {flags})"
        )

    @property
    def _has_whole_vectors(self) -> bool:
        return self.cuts_at_panels and isinstance(self.columns, int) and self.columns % PANEL == 0

    def _from_words(self, words: str) -> str:
        return self._define(self.for_vector, f"__builtin_convertvector((ints){words}, vec)")

    def store_result(self, index: int) -> None:
        """Add the statements that compute and store the kernel's result with this index."""
        node, row = self.arguments.results[index], self.arguments.fresh("out")
        require(node.type.dtype in STORES and node.type.size == self.size, "a result does not fit its kernel")
        start, value = self.arguments.result(index), self.words(node) if node.type.dtype is i32 else self.value(node)
        self.for_row.append(f"{C_TYPES[node.type.dtype]} *{row} = {start} + r * {self.arguments.size(self.columns)};")
        self.streams += [Stream(start, node.type.dtype)] if node.type.dtype in (f32, *NARROW) else []
        place = f"{row}, 1" if self.columns == 1 else f"{row} + column + j, lanes"
        if (
            (rounding := view_of(node).base).op == RoundToByte(u8)
            and view_of(node).is_in_order
            and rounding in self.names
        ):
            value = ", ".join(self.value(x, rounding) for x in rounding.inputs)
            self.store(f"store_rounded_u8({place}, {value});")
            return
        self.store(f"{STORES[node.type.dtype]}({place}, {value});")

    def store(self, statement: str) -> None:
        """Add a statement that stores. Stores follow all loads, so that a result may overwrite an operand."""
        self._stores.append(statement)

    @property
    def is_cheap(self) -> bool:
        """Whether the loop has no costly op, and loads nothing a lane at a time."""
        return not any(x.op.is_costly for x in self.names) and not any("EACH_LANE" in line for line in self.for_vector)

    def vector_statements(self) -> list[str]:
        return [*self.for_vector, *self._stores]

    def vector_loop(self, count: str) -> list[str]:
        """Return the lines of the loop over `count` columns of a row.

        `count` is a C expression. In a matrix of one column, the lines hold only the stores, since `for_row` has the
        rest.
        """
        if self.columns == 1:
            return ["{", "  const Int j = 0, lanes = 1;", *indented(self._stores), "}"]
        return [
            f"{'EACH_WHOLE_VECTOR' if self._has_whole_vectors else 'EACH_VECTOR'}({count},",
            *indented(self.vector_statements()),
            ")",
        ]
