"""Builds graphs: an `Emitter` collects nodes, and a `Value` is a tensor whose operators emit them.

Front ends, gradient rules and passes all build their nodes in this way.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import numpy as np

from graphc.ir.dims import Dim, Shape, Sym, as_dim, as_expression, at_most, for_user, may_equal, product, static
from graphc.ir.graph import Graph, Node, make_node
from graphc.ir.guards import Guard
from graphc.ir.lazy import Lazy
from graphc.ir.op import OPS, Op
from graphc.ir.origin import Origin
from graphc.ir.slices import from_front, resolve_slice
from graphc.ir.split_request import SplitRequest
from graphc.ir.structure import Assign, Constant, Result, Variable, Weight
from graphc.ir.types import Array, DType, TensorType, convert, f32, i32, normalize_axes, normalize_axis
from graphc.support.errors import GraphcError, require

INLINE_ELEMENTS = 32  # a larger constant goes to the weights, which keeps the text form readable


class Emitter:
    """Collects the nodes of a graph in program order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, Lazy] = {}
        self.origin = Origin()
        self.request: SplitRequest | None = None  # the split that the next nodes ask for
        self.keys: dict[Node, str] = {}  # the variable's key, for each version of a variable
        self.latest: dict[str, Node] = {}
        self.guards: list[Guard] = []
        self.in_user_code = False  # whether a user's Python is what calls the emitter and its values

    @classmethod
    def extending(cls, graph: Graph) -> Self:
        """Return an emitter that adds to `graph`: it starts with the graph's nodes, weights, variables and guards.

        The graph itself does not change, and its outputs are not carried over.
        """
        emitter = cls()
        emitter.nodes, emitter.weights = list(graph.nodes), dict(graph.weights)
        emitter.keys, emitter.latest = dict(graph.versions), {**graph.variables, **graph.updates}
        emitter.guards = list(graph.guards)
        return emitter

    @contextmanager
    def called_by(self, user_code: bool) -> Iterator[None]:
        """Set `in_user_code` to `user_code` within the block, and restore its old value on exit.

        While it is true, values show their open sizes as `UserSize`s, whose `==` asks about the size in a run.
        """
        outer, self.in_user_code = self.in_user_code, user_code
        try:
            yield
        finally:
            self.in_user_code = outer

    def current_origin(self) -> Origin:
        return self.origin

    def emit(self, op: Op, *operands: Operand) -> Value:
        """Add a node that applies `op` to the operands, and return its first result.

        Numbers and arrays among the operands take the element type of the last operand that is a tensor.
        """
        dtypes = [x.dtype for x in operands if isinstance(x, Value)]
        return Value(self, self.add_node(op, [self.lift(x, dtypes[-1] if dtypes else None).node for x in operands]))

    def emit_all(self, op: Op, *operands: Operand) -> tuple[Value, ...]:
        """Add a node that applies `op` to the operands, and return all of its results."""
        first = self.emit(op, *operands)
        further = list(enumerate(first.node.types))[1:]
        return first, *(self.emit(Result(index, type), first) for index, type in further)

    def add_node(self, op: Op, inputs: Sequence[Node]) -> Node:
        self.nodes.append(make_node(op, inputs, self.current_origin(), self.request))
        return self.nodes[-1]

    def call(self, name: str, *operands: Operand, **attributes: Any) -> Value:
        """Emit the op that is registered under `name`. This layer cannot import the op classes, which lie above it."""
        return self.emit(OPS[name](**attributes), *operands)

    def lift(self, x: Operand, dtype: DType | None = None) -> Value:
        """Return `x` as a value of this graph, emitting a node for a number, an array or an open size.

        Such a node has the element type `dtype`, if that is given. A tensor keeps its own type, and one from another
        emitter raises a GraphcError.
        """
        if isinstance(x, Value):
            require(x.emitter is self, "this tensor belongs to another trace of the model")
            return x
        if isinstance(x, Sym):
            size = self.call("size", dim=as_expression(x))
            return size.astype(dtype) if dtype else size
        return self.constant(x, dtype)

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        """Emit a number or an array as a constant. Without `dtype`, floats become f32, and integers but i32 become i64.

        Floats with a `dtype` that is no float type raise a GraphcError, as do values that do not fit. A constant of
        more than `INLINE_ELEMENTS` elements becomes a weight, whose key is a hash of its data.
        """
        try:
            array = np.array(data)
        except ValueError:
            raise GraphcError("the rows of an array must have equal lengths") from None
        if array.dtype.kind in "OSU":
            raise GraphcError(f"expected a tensor or numbers, got {data!r:.60}")
        if dtype and not dtype.is_float and array.size and DType.of(array).is_float:
            raise GraphcError(f"cannot use a float with {dtype}", notes=["convert with cast(x, f32)"])
        dtype = dtype or DType.default_for(array)
        array = convert(array, dtype) if array.size else array.astype(dtype.numpy)
        if array.size <= INLINE_ELEMENTS:
            return self.emit(Constant.of(array))
        digest = hashlib.sha256(str(TensorType.of(array)).encode() + array.tobytes()).hexdigest()
        return self.weight(f"constant@{digest[:16]}", Lazy.of(array))

    def table(self, recipe: object, shape: Shape, make: Callable[[], Array]) -> Value:
        """Emit a constant table of i32 indices. Unless it is small, `make` is called only when its data is loaded.

        `make` may give the elements in any shape. `recipe` is any object whose `repr` identifies them: the weight's key
        is a hash of that and the shape, so equal recipes must mean equal tables.
        """
        if product(shape) <= INLINE_ELEMENTS:
            return self.constant(make().reshape(static(shape)), i32)
        key = f"table@{hashlib.sha256(repr((recipe, shape)).encode()).hexdigest()[:16]}"
        return self.weight(key, Lazy(i32[shape], lambda: convert(make(), i32).reshape(static(shape))))

    def weight(self, key: str, data: Lazy) -> Value:
        self.weights[key] = data
        return self.emit(Weight(data.type, key))

    def full(self, type: TensorType, fill: float) -> Value:
        """Emit a tensor of this type whose elements all equal `fill`, as a broadcast scalar."""
        return self.constant(np.array(fill).astype(type.dtype.numpy), type.dtype).broadcast_to(type.shape)

    def variable(self, key: str, first: Lazy, trainable: bool = False, owner: str = "") -> Value:
        """Declare a variable whose initial data is `first`, and return its value at the start of a run.

        A `trainable` variable is a param. For a state of an optimizer, `owner` is the key of its param.
        """
        self.weights[key] = first
        return self._version(key, self.emit(Variable(first.type, key, trainable, owner)))

    def assign(self, variable: Value, new: Operand) -> Value:
        """Write a variable and return its next version. Earlier versions keep their values.

        `variable` may be any version of it: the write follows the latest one. A scalar `new` is broadcast.
        """
        if not isinstance(variable, Value) or variable.node not in self.keys:
            raise GraphcError("only a param or a state can be written")
        key, value = self.keys[variable.node], self.lift(new, variable.dtype)
        if not value.rank:
            value = value.broadcast_to(variable.shape)
        return self._version(key, self.emit(Assign(), Value(self, self.latest[key]), value))

    def _version(self, key: str, value: Value) -> Value:
        """Record `value` as the latest version of the variable `key`, and return it."""
        self.keys[value.node], self.latest[key] = key, value.node
        return value

    def finish(self, name: str, outputs: Mapping[str, Node], metadata: Mapping[str, str] | None = None) -> Graph:
        """Return the graph of all nodes emitted so far, with these outputs and an update for each written variable."""
        updates = {key: node for key, node in self.latest.items() if isinstance(node.op, Assign)}
        return Graph(
            name, tuple(self.nodes), dict(outputs), updates, dict(self.weights), metadata or {}, tuple(self.guards)
        )


class Value:
    """A value is a tensor in a graph under construction. Its operators and methods emit nodes.

    It has NumPy's basic indexing, and NumPy's operators except `//`. `transpose` takes the order of all axes, and `sum`
    and `mean` take the axes to reduce. Its `dtype` is one of `gc.f16`, `gc.bf16`, `gc.f32`, `gc.f64`, `gc.i8` to
    `gc.i64`, `gc.u8` to `gc.u64` and `gc.boolean`.
    """

    __slots__ = ("emitter", "node")
    __array_ufunc__ = None  # makes `array + value` come to `__radd__`

    def __init__(self, emitter: Emitter, node: Node) -> None:
        self.emitter = emitter
        self.node = node

    def __repr__(self) -> str:
        return f"a tensor {self.type}"

    @property
    def type(self) -> TensorType:
        type = self.node.type
        return type.with_shape(map(for_user, type.shape)) if self.emitter.in_user_code and not type.is_static else type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.node.type.dtype

    @property
    def rank(self) -> int:
        return self.node.type.rank

    def __bool__(self) -> NoReturn:
        note = "choose between tensors with where(condition, a, b)"
        raise GraphcError("cannot branch on a tensor: its value is unknown at compile time", notes=[note])

    def __iter__(self) -> Iterator[Value]:
        require(self.rank, "cannot loop over a scalar")
        return (self[i] for i in range(self.shape[0]))

    def __add__(self, other: Operand) -> Value:
        return self.emitter.call("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.emitter.call("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.emitter.call("sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.emitter.call("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        if self._would_round(other):
            return (self.astype(f32) * other).astype(self.dtype)
        return self.emitter.call("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self * other if self._would_round(other) else self.emitter.call("mul", other, self)

    def _would_round(self, number: object) -> bool:
        """Say whether this tensor has 16-bit floats that may not hold `number` exactly.

        A product or a quotient with such a number is computed in f32. An open size counts as such a number, and a
        tensor or an array does not.
        """
        if not self.dtype.is_float or self.dtype.accumulator is self.dtype:
            return False
        return isinstance(number, int | float | Sym) and not self.dtype.holds(number)

    def __truediv__(self, other: Operand) -> Value:
        """Emit a true division. Integers are first cast to the other operand's float type, or else to f32."""
        if self._would_round(other):
            return (self.astype(f32) / other).astype(self.dtype)
        tensors = [x for x in (self, other) if isinstance(x, Value)]
        dtype = next((x.dtype for x in tensors if x.dtype.is_float), f32)
        return self.emitter.call("div", self._as_floats(dtype), self.emitter.lift(other, dtype)._as_floats(dtype))

    def _as_floats(self, dtype: DType = f32) -> Value:
        return self if self.dtype.is_float else self.astype(dtype)

    def __rtruediv__(self, other: Any) -> Value:
        return self.emitter.lift(other, self.dtype if self.dtype.is_float else f32) / self

    def __mod__(self, other: Operand) -> Value:
        return self.emitter.call("mod", self, other)

    def __rmod__(self, other: Any) -> Value:
        return self.emitter.call("mod", other, self)

    def __pow__(self, other: Operand) -> Value:
        return self.emitter.call("pow", self, other)

    def __rpow__(self, other: Any) -> Value:
        return self.emitter.call("pow", other, self)

    def __matmul__(self, other: Operand) -> Value:
        a, b = self, self.emitter.lift(other, self.dtype)
        if b.rank == 1:
            y = a @ b.reshape(b.shape[0], 1)
            return y.reshape(y.shape[:-1])
        if a.rank == 1:
            y = a.reshape(1, a.shape[0]) @ b
            return y.reshape(y.shape[:-2] + y.shape[-1:])
        return self.emitter.call("matmul", a, b)

    def __rmatmul__(self, other: Operand) -> Value:
        return self.emitter.lift(other, self.dtype) @ self

    def __neg__(self) -> Value:
        return self.emitter.call("neg", self)

    def __abs__(self) -> Value:
        return self.emitter.call("abs", self)

    def __lt__(self, other: Any) -> Value:
        return self.emitter.call("less", self, other)

    def __le__(self, other: Any) -> Value:
        return self.emitter.call("less_equal", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.emitter.call("less", other, self)

    def __ge__(self, other: Any) -> Value:
        return self.emitter.call("less_equal", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self.emitter.call("equal", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __and__(self, other: Operand) -> Value:
        return self.emitter.call("logical_and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.emitter.call("logical_or", self, other)

    def __invert__(self) -> Value:
        return self.emitter.call("logical_not", self)

    def astype(self, dtype: DType) -> Value:
        require(isinstance(dtype, DType), f"expected an element type such as f32, got {dtype!r}")
        return self if dtype is self.dtype else self.emitter.call("cast", self, dtype=dtype)

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Value:
        """Return the same elements in another shape. One size may be -1, which stands for whatever is left."""
        given = _flatten(shape)
        dims = [as_dim(dim) for dim in given if isinstance(dim, Sym) or dim != -1]
        if len(dims) < len(given):
            size, others = self.node.type.size, product(dims)
            fits = others != 0 and may_equal(size % others, 0) and len(given) - len(dims) == 1
            require(fits, f"cannot reshape {self.type} to {given}")
            dims.insert([isinstance(dim, Sym) or dim != -1 for dim in given].index(False), size // others)
        return self if tuple(dims) == self.node.type.shape else self.emitter.call("reshape", self, shape=tuple(dims))

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        """Return the tensor with its axes in the given order, as in NumPy. With no axes, reverse their order.

        In a user's code, `transpose(0, 1)` is an error, since it would change nothing. `swap_axes` swaps two axes.
        """
        perm = tuple(normalize_axis(a, self.rank) for a in _flatten(axes) or reversed(range(self.rank)))
        if len(axes) == 2 and perm == (0, 1) and self.emitter.in_user_code:
            note = "to swap two axes, write x.swap_axes(0, 1)"
            raise GraphcError("transpose takes the new order of all axes, so this would change nothing", notes=[note])
        return self if perm == tuple(range(self.rank)) else self.emitter.call("transpose", self, perm=perm)

    def swap_axes(self, a: int, b: int) -> Value:
        perm = list(range(self.rank))
        a, b = normalize_axis(a, self.rank), normalize_axis(b, self.rank)
        perm[a], perm[b] = b, a
        return self.transpose(perm)

    def broadcast_to(self, shape: Iterable[Dim]) -> Value:
        dims = tuple(as_dim(dim) for dim in shape)
        return self if dims == self.node.type.shape else self.emitter.call("broadcast", self, shape=dims)

    def reduce(self, name: str, axes: int | Iterable[int] | None, keepdims: bool) -> Value:
        """Emit the reduction op called `name` over these axes, or over all for None. Empty axes change nothing."""
        chosen = normalize_axes(axes, self.rank)
        return self.emitter.call(name, self, axes=chosen, keepdims=keepdims) if chosen else self

    def sum(self, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Value:
        """Return the sum over these axes, or over all of them for None.

        Bools and integers of under 32 bits are summed as i64, as in NumPy and PyTorch.
        """
        is_small = not self.dtype.is_float and self.dtype.numpy.itemsize < 4
        return (self.astype(DType.i64) if is_small else self).reduce("reduce_sum", axes, keepdims)

    def mean(self, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Value:
        return self._as_floats().reduce("reduce_mean", axes, keepdims)

    def sum_to(self, shape: Shape) -> Value:
        """Sum over the axes that a broadcast from `shape` would add or stretch, and return a tensor of that shape."""
        padded = (1,) * (self.rank - len(shape)) + tuple(map(as_dim, shape))
        axes = [axis for axis, dim in enumerate(padded) if dim != self.node.type.shape[axis]]
        return self.sum(axes, keepdims=True).reshape(shape)

    def along(self, axis: int, rank: int) -> Value:
        """Reshape the elements into a vector that broadcasts along `axis` of a tensor of this rank.

        `axis` must be counted from the front.
        """
        return self.reshape(self.type.size, *(1,) * (rank - 1 - axis))

    def slice(self, axis: int, start: Dim | None, stop: Dim | None, step: int | None = None) -> Value:
        """Return the slice `start:stop:step` of one axis, by Python's rules. `axis` must be counted from the front.

        On an axis of open size, `i:i + 1` is not clamped: a guard requires that element to exist.
        """
        size = self.node.type.shape[axis]
        first, count, stride = resolve_slice(size, start, stop, step)
        if (first, count, stride) == (0, size, 1):
            return self
        return self.emitter.call("slice", self, axis=axis, start=first, count=count, step=stride)

    def __getitem__(self, index: Any) -> Value:
        """Index the tensor as NumPy's basic indexing does, with numbers, slices, None and an ellipsis."""
        items = list(index) if isinstance(index, tuple) else [index]
        spare = self.rank - sum(item is not None and item is not Ellipsis for item in items)
        require(spare >= 0, f"too many indices for {self.type}")
        at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
        items[at : at + 1] = [slice(None)] * spare
        result, axis = self, 0
        shape: list[Dim] = []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            if isinstance(item, slice):
                result = result.slice(axis, item.start, item.stop, item.step)
                shape.append(result.shape[axis])
            elif isinstance(item, int | np.integer | Sym) and not isinstance(item, bool):
                size = self.node.type.shape[axis]
                start = from_front(as_expression(item), size)
                outside = at_most(start, -1) or at_most(size, start)
                require(not outside, f"index {item} is out of range for axis {axis} of {self.type}")
                result = result if size == 1 else self.emitter.call("slice", result, axis=axis, start=start, count=1)
            else:
                raise GraphcError(f"cannot index a tensor with {item!r}", notes=["use gather(x, indices, axis)"])
            axis += 1
        return result.reshape(shape)


Operand = Value | Sym | float | Array


def _flatten(arguments: tuple[Any, ...]) -> list[Any]:
    """Return a call's arguments as a list, whether it was written as `f(1, 2)` or as `f([1, 2])`."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments)


Gradients = Sequence[Value | None]
