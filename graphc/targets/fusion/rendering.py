"""Holds what the renderers of C and of CUDA share.

The source knows operands and results by their numbers, never by name. So equal layers share one kernel, and no text
from a model's file becomes code.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Iterable
from functools import cache
from importlib import resources
from typing import ClassVar

import numpy as np

from graphc.ir import Constant, Dim, DType, Graph, Input, Node, Sym, bf16, boolean, f16, f32, f64, i8, i32, i64, u8
from graphc.ir.graph import maker_of
from graphc.ops.quantization import UnpackNibbles
from graphc.ops.random import COUNTER_STEP, INDEX_STEP, ROUND_CONSTANTS, RandomBits
from graphc.ops.reductions import ReduceMax, ReduceMean
from graphc.support.errors import require
from graphc.targets.fusion.attention import AttendingLast, attention_sizes, draw_statements
from graphc.targets.fusion.channels_last import ChannelMoments, ChannelTotals
from graphc.targets.fusion.roles import Role, role_of
from graphc.targets.fusion.views import Run, View, view_of

C_TYPES: dict[DType, str] = {f32: "float", boolean: "unsigned char", i32: "int", i64: "Int", f16: "F16", bf16: "BF16"}
C_TYPES |= {u8: "U8", i8: "I8"}
Given = Callable[[View], str | None]  # names the values that come from elsewhere, and returns None for all others


def literal(value: float) -> str:
    """Return the C expression for the float32 that is nearest to the number, with enough digits to be exact."""
    with np.errstate(over="ignore"):
        value = float(np.float32(value))
    if math.isnan(value):
        return "NOT_A_NUMBER"
    if math.isinf(value):
        return "INFINITE" if value > 0 else "-INFINITE"
    return f"{np.float32(value)!s}f"


def indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["  " * depth + line for line in lines]


@cache
def read_template(package: str, name: str) -> str:
    return (resources.files(package) / "templates" / name).read_text("utf-8")


class CallArguments:
    """Numbers a kernel's arguments: its operands, then its results, then the open sizes that its source uses."""

    def __init__(self, body: Graph) -> None:
        self.operands, self.results = list(body.inputs.values()), body.roots
        self.sizes: list[Dim] = []
        self.count = 0  # of the C variables so far

    def size(self, dim: Dim) -> str:
        """Return the C expression for a dimension. An open dimension becomes an argument of the kernel."""
        if isinstance(dim, int):
            return str(dim) if dim >= 0 else f"({dim})"
        if dim not in self.sizes:
            self.sizes.append(dim)
        return f"call->arguments[{len(self.operands) + len(self.results) + self.sizes.index(dim)}]"

    def operand_number(self, node: Node) -> int:
        """Return the argument number of an operand that a template reads straight from memory, with no prologue.

        Raise a GraphcError unless the node is a whole operand of the kernel, or a view of one that keeps its order.
        """
        view = view_of(node)
        require(view.base in self.operands and view.is_in_order, "a template reads this operand as it is stored")
        return self.operands.index(view.base)

    def operand(self, node: Node) -> str:
        """Return the C expression for an operand's address, as a pointer to its element type."""
        require(node.type.dtype in C_TYPES, f"a generated kernel cannot read {node.type}")
        return f"(const {C_TYPES[node.type.dtype]} *)call->arguments[{self.operands.index(node)}]"

    def result(self, index: int) -> str:
        """Return the C expression for a result's address, as a pointer to its element type."""
        dtype = self.results[index].type.dtype  # only totals are doubles, and no kernel reads them
        return f"({'double' if dtype is f64 else C_TYPES[dtype]} *)call->arguments[{len(self.operands) + index}]"

    def offset(self, runs: list[Run], index: str) -> str:
        """Return the C expression for the offset of element number `index`, in loops of these sizes and strides.

        `runs` go from the outermost loop inwards, and `index` is a C expression.
        """
        size, terms = self.size, []
        inside: Dim = 1
        for number, run in reversed(list(enumerate(runs))):
            if run.size != 1 and run.stride != 0:
                term = index if inside == 1 else f"{index} / {size(inside)}"
                term += f" % {size(run.size)}" if number else ""
                terms.append(term if run.stride == 1 else f"{term} * {size(run.stride)}")
            inside *= run.size
        return " + ".join(terms) or "0"

    def fresh(self, stem: str) -> str:
        """Return a name for a C variable that the kernel has not used yet."""
        self.count += 1
        return f"{stem}{self.count}"

    def fill_in(self, template: str, **values: Dim | str) -> str:
        """Return the template with the values in place of their `$` names. Open sizes among them become arguments."""
        texts = {
            key: self.size(int(value) if isinstance(value, bool) else value) if isinstance(value, int | Sym) else value
            for key, value in values.items()
        }
        return string.Template(template).substitute(texts)


class Expressions:
    """Renders elementwise ops and views of `size` elements as `statements`. A subclass says how operands are loaded.

    Values are floats. Only `random_bits` reads and gives words: the 32 bits of an i32, as an unsigned number. `given`
    takes a view, and returns C for a value that comes from elsewhere, such as the anchor's, or else None.
    """

    word: ClassVar[str]  # the type of a word in each lane

    def __init__(self, arguments: CallArguments, size: Dim, given: Given) -> None:
        self.arguments, self.size, self._given = arguments, size, given
        self.statements: list[str] = []
        self.names: dict[Node, str] = {}
        self._words: dict[Node, str] = {}
        self._loads: dict[object, str] = {}

    def _load(self, view: View) -> str:
        raise NotImplementedError

    def _load_words(self, view: View) -> str:
        raise NotImplementedError

    def _load_nibbles(self, packed: Node) -> str:
        """Add the statement that loads 4-bit integers from an operand that holds them in order, and return its name."""
        raise NotImplementedError

    def _from_words(self, words: str) -> str:
        """Return the expression that formulas take for these words, each of which is under 2^31."""
        raise NotImplementedError

    @property
    def _shared_statements(self) -> list[str]:
        """The statements that run before those of the elements, for what several of them share."""
        return self.statements

    def value(self, node: Node, user: Node | None = None) -> str:
        """Return the C expression for the node's value, broadcast to the shape of `user` if that is given.

        The statements that compute the value are added when it is first asked for.
        """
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
        """Add the statement that computes an elementwise node, and return the name of its variable."""
        role = role_of(node)
        if role is Role.VIEW:  # a reshape, which keeps the order
            return self.value(node.inputs[0])
        require(role is Role.ELEMENTWISE, f"no generated kernel has {node.op.name} in this place")
        if isinstance(node.op, RandomBits):
            return self._from_words(self.words(node))
        if isinstance(node.op, UnpackNibbles):
            return self._load_nibbles(self.arguments.operands[self.arguments.operand_number(node.inputs[0])])
        operands, formula = [self.value(x, node) for x in node.inputs], node.op.scalar_expression()
        fields = [name for _, name, _, _ in string.Formatter().parse(formula) if name and not name.isdigit()]
        attributes = {name: f"number({literal(getattr(node.op, name))})" for name in fields}
        return self._define(self.statements, formula.format(*operands, **attributes))

    def words(self, node: Node) -> str:
        """Add the statements of a `random_bits` node's hash, and return the name of the words that it gives.

        The hash needs only a key and an element's index, so any kernel can draw the numbers where it uses them.
        """
        op, operands = node.op, self.arguments.operands
        is_valid = node.type.size == self.size and all(x in operands for x in node.inputs)
        require(isinstance(op, RandomBits) and is_valid, "a kernel's only integers are random bits of its operands")
        assert isinstance(op, RandomBits)
        if node not in self._words:
            counter, site = (f"(unsigned long long)*{self.arguments.operand(x)}" for x in node.inputs[:2])
            key = self._define(self._shared_statements, f"{counter} * {COUNTER_STEP}u + {site}", "unsigned long long")
            index = " + ".join(self._load_words(view_of(x).broadcast_to(node.type.shape)) for x in node.inputs[2:])
            x = self._words[node] = self.arguments.fresh("random")
            self.statements.append(f"{self.word} {x} = ({index}) * {INDEX_STEP}u + (unsigned){key};")
            for number, constant in enumerate(ROUND_CONSTANTS):
                high = "" if number else f" + (unsigned)({key} >> 32)"
                self.statements.append(f"{x} = ({x} << 16 | {x} >> 16){high}, {x} *= {x} + {x} + {constant}u;")
            self.statements.append(f"{x} >>= {32 - op.bits};")
        return self._words[node]

    def _define(self, lines: list[str], expression: str, type: str = "vec") -> str:
        """Append the definition of a new constant to `lines`, and return its name."""
        name = self.arguments.fresh("v")
        lines.append(f"const {type} {name} = {expression};")
        return name


def finished_sum(arguments: CallArguments, index: int, total: str, squares: str) -> str:
    """Return the statement that stores column `j` of the kernel's result number `index`, which reduces all rows.

    By the result's op, it stores the column's sum, its mean, or a statistic for a batch norm. `total` and `squares` are
    C for the column's sum and its sum of squares, and only those statistics read the latter. The C around the statement
    must define `j`, and `count` as the number of rows.
    """
    node, which = maker_of(arguments.results[index])
    if isinstance(node.op, ChannelTotals) and node.op.squares:
        result, columns = arguments.result(index), node.type.shape[1]
        return f"({result})[j] = {total}, ({result})[{columns} + j] = {squares};"
    if isinstance(node.op, ChannelMoments):
        total = f"moments_{('centre', 'offset', 'mean_square')[which]}({total} / count, {squares} / count)"
    elif isinstance(node.op, ReduceMean):
        total += " / count"
    return f"({arguments.result(index)})[j] = {total};"


def attention_values(arguments: CallArguments, node: Node, op: AttendingLast) -> dict[str, Dim | str]:
    """Return all values for attention's templates: `attention_sizes`, the op's constants and the results' addresses.

    A result that nothing needs has the address 0.
    """
    mask, seeds = op.mask_and_seeds(node.inputs[op.swapped :])
    require(all(maker_of(x)[0] is node for x in arguments.results), "attention has no epilogue")
    results = {maker_of(x)[1]: arguments.result(index) for index, x in enumerate(arguments.results)}
    return {
        **attention_sizes(node, op),
        **{f"result{index}": results.get(index, "(float *)0") for index in range(3)},
        "read_mask": f"read{op.swapped if mask else 0}",
        "seeds": f"((const int *)call->arguments[{arguments.operand_number(seeds) if seeds else 0}])",
        "scale": literal(op.scale),
        "fill": literal(op.fill),
        "kept_factor": literal(1 / (1 - op.dropout)),
        "draw": draw_statements(),
    }


def extreme_of(node: Node) -> tuple[str, str]:
    """Return the C function that a maximum or a minimum reduces with, and the value that it starts from."""
    return ("maximum", "-INFINITE") if isinstance(node.op, ReduceMax) else ("minimum", "INFINITE")
