"""Renders elementwise ops and views as CUDA. A thread takes a few adjacent elements, its lanes."""

from __future__ import annotations

from graphc.ir import Dim, Graph, Node, Sym, boolean, f32, i32
from graphc.ir.dims import divide
from graphc.support.errors import require
from graphc.targets.fusion.rendering import CallArguments, Expressions, Given, indented, read_template
from graphc.targets.fusion.roles import NARROW
from graphc.targets.fusion.views import Run, View

THREADS = 256  # in a block, as in device.cuh
LANES = (8, 4, 1)  # the first that divides the sizes
WIDEST_MOVE = 16  # bytes that one instruction loads or stores
LEAST_WIDE = 1 << 18  # elements; a smaller kernel needs many threads more than wide moves


def lanes_for(body: Graph, *sizes: Dim) -> int:
    """Return how many adjacent elements a thread takes: the largest of `LANES` that divides all the sizes.

    Eight are allowed only if the body has large tensors, and none of those has elements of more than 16 bits.
    """
    stored = [x.type for x in (*body.inputs.values(), *body.roots)]
    large = [x for x in stored if not isinstance(x.size, int) or x.size >= LEAST_WIDE]
    most = WIDEST_MOVE // max(2, max((x.dtype.numpy.itemsize for x in large), default=4))
    return next(n for n in LANES if n <= max(most, 4) and all(divide(size, n) is not None for size in sizes))


def template_text(name: str) -> str:
    return read_template(__package__, name)


class Arguments(CallArguments):
    """Numbers the arguments of a CUDA kernel, and holds how many lanes its threads take.

    No tensor has 2^31 elements, so sizes and offsets are `int`s, which a GPU divides much faster.
    """

    def __init__(self, body: Graph, lanes: int) -> None:
        super().__init__(body)
        self.lanes = lanes

    def size(self, dim: Dim) -> str:
        return f"(int)(Int){super().size(dim)}" if isinstance(dim, Sym) else super().size(dim)

    def filled(self, name: str, **values: Dim | str) -> str:
        return self.fill_in(template_text(name), **values)

    def stored_result(self, index: int, size: Dim) -> str:
        """Return the CUDA expression for the address of the result with this index.

        Raise a GraphcError unless the result has `size` elements of f32, i32, bool, a 16-bit float or a byte.
        """
        type = self.results[index].type
        require(type.dtype in (f32, boolean, i32, *NARROW) and type.size == size, "a result does not fit its kernel")
        return self.result(index)


class Scalars(Expressions):
    """Renders the statements that compute the single element at `index`."""

    word = "unsigned"

    def __init__(self, arguments: Arguments, size: Dim, index: str, given: Given = lambda view: None) -> None:
        super().__init__(arguments, size, given)
        self.index = index

    def _address(self, view: View, index: str) -> str:
        start = f" + {self.arguments.size(view.offset)}" if view.offset != 0 else ""
        return f"{self.arguments.operand(view.base)} + ({self.arguments.offset(view.runs, index)}{start})"

    def _load(self, view: View) -> str:
        return self._define(self.statements, f"to_float(*({self._address(view, self.index)}))")

    def _load_words(self, view: View) -> str:
        return self._define(self.statements, f"*({self._address(view, self.index)})", self.word)

    def _load_nibbles(self, packed: Node) -> str:
        return self._define(self.statements, f"nibble({self.arguments.operand(packed)}, {self.index})")

    def _from_words(self, words: str) -> str:
        """Return the words as an `int`, since a cast's formula converts them and a store takes all of their bits."""
        return self._define(self.statements, words, "int")


class Lanes(Scalars):
    """Renders the statements that compute a thread's lanes: the adjacent elements from `i` on.

    All loads come before all stores, so a result may overwrite an operand.
    """

    def __init__(self, arguments: Arguments, size: Dim, given: Given = lambda view: None) -> None:
        super().__init__(arguments, size, "(i + lane)", given)
        self.lanes = arguments.lanes
        self._before: list[str] = []
        self._after: list[str] = []

    @property
    def _shared_statements(self) -> list[str]:
        return self._before

    def _load(self, view: View) -> str:
        return self._load_together(view, "float", "to_float") or super()._load(view)

    def _load_words(self, view: View) -> str:
        return self._load_together(view, self.word, "") or super()._load_words(view)

    def _load_together(self, view: View, type: str, convert: str) -> str | None:
        """Load all lanes with one instruction and return the expression for a lane, or None if each needs its own.

        `type` is a lane's C type. Where all lanes read one element, the C function `convert` is applied to it; ""
        applies none.
        """
        *outer, inner = view.runs or [Run(1, 0)]
        is_one_run = not view.runs or divide(inner.size, self.lanes) is not None
        if is_one_run and inner.stride == 0:
            return self._define(self._before, f"{convert}(*({self._address(view, 'i')}))", type)
        is_aligned = all(divide(n, self.lanes) is not None for n in (view.offset, *(run.stride for run in outer)))
        if not is_one_run or inner.stride != 1 or not is_aligned:
            return None
        name = self.arguments.fresh("in")
        self._before += [f"{type} {name}[LANES];", f"load({name}, {self._address(view, 'i')});"]
        return f"{name}[lane]"

    def store(self, node: Node, address: str) -> None:
        name, value = self.arguments.fresh("out"), self.value(node)
        self._before.append(f"{'int' if node.type.dtype is i32 else 'float'} {name}[LANES];")
        self.statements.append(f"{name}[lane] = {value};")
        self._after.append(f"store({address} + i, {name});")

    def lines(self) -> list[str]:
        return [*self._before, "EACH_LANE {", *indented(self.statements), "}", *self._after]


def ceil_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
