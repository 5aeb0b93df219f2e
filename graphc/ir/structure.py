"""Defines the ops that give a graph its structure: leaves, variable writes, ordering edges and copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from graphc.ir.dims import Dim, static
from graphc.ir.op import OPS, Examples, Kernel, Op, Samples, Split, register
from graphc.ir.types import Array, TensorType
from graphc.support.errors import GraphcError, require


@dataclass(frozen=True)
class Leaf(Op):
    """A leaf is a value that has no operands and that no kernel computes: an input, a variable or a constant."""

    operands = ()
    type: TensorType

    def __init_subclass__(cls) -> None:
        OPS[cls.name] = cls

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Input(Leaf):
    """An input is a tensor for which each run is given a feed, under the name `key`."""

    name = "input"
    key: str
    has_default: bool = False  # the default is in the graph's weights, under the same key
    bounds: tuple[Dim, Dim] | None = None  # feeds must lie in [low, high)
    ignored: int | None = None  # or be this, a label that does not count


@dataclass(frozen=True)
class Variable(Leaf):
    """A variable is a tensor that lives from one run to the next. This op gives its value at the start of a run."""

    name = "variable"
    key: str
    trainable: bool = False
    owner: str = ""  # for a state of an optimizer, the key of its parameter


@dataclass(frozen=True)
class Weight(Leaf):
    """A weight is a constant whose data is in the graph's `weights`, under `key`."""

    name = "weight"
    key: str


@dataclass(frozen=True)
class Constant(Leaf):
    """Holds a small constant in the op itself. The data is bytes, so 0.0 and -0.0 differ and NaN equals itself."""

    name = "constant"
    data: bytes

    @classmethod
    def of(cls, array: Array) -> Self:
        type = TensorType.of(array)
        return cls(type, array.astype(type.dtype.numpy).tobytes())

    def evaluate(self) -> Array:
        return np.frombuffer(self.data, self.type.dtype.numpy).reshape(static(self.type.shape))

    def attributes(self) -> dict[str, Any]:
        flat = self.evaluate().ravel()
        # str() of a float is a short text that reads back to it.
        values = tuple(float(str(v)) for v in flat) if self.type.dtype.is_float else tuple(flat.tolist())
        return {"value": values if self.type.rank else values[0]}

    @classmethod
    def from_attributes(cls, attributes: dict[str, Any], results: tuple[TensorType, ...]) -> Self:
        result = results[0]
        require(set(attributes) == {"value"}, "constant takes the one attribute 'value'")
        with np.errstate(over="raise"):
            array = np.array(attributes["value"], result.dtype.numpy).reshape(static(result.shape))
        return cls(result, array.tobytes())


class Identity(Op):
    """This is the base class of ops whose result equals their first operand."""

    moves = slice(1)

    def infer(self, x: TensorType, *rest: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array, *rest: Array) -> Array:
        return x

    def gradient(self, y: Any, dy: Any, x: Any, *rest: Any) -> Sequence[Any]:
        return [dy, *(None for _ in rest)]

    def splits(self, result: TensorType, x: TensorType, *rest: TensorType) -> Iterator[Split]:
        return (Split((axis, *[None] * len(rest)), axis) for axis in range(x.rank))

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Identity", inputs=[0])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3)


@register
class Copy(Identity):
    """Copies its operand into memory of its own."""

    name = "copy"
    has_effects = True


@register
class Depend(Identity):
    """Gives `x` unchanged, and makes its users run after the other operands are computed. Their data is not read."""

    name = "depend"
    operands = ("x", "after*")
    has_effects = True

    def view(self, *types: TensorType) -> int:
        return 0

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3), s.normal(4)


@dataclass(frozen=True)
class Assign(Op):
    """Writes `new` to the variable that `old` is a version of, and gives the variable's next version.

    No gradient passes through a write.
    """

    name = "assign"
    operands = ("old", "new")
    has_effects = True

    def infer(self, old: TensorType, new: TensorType) -> TensorType:
        require(old == new, f"cannot write {new} to a variable of type {old}")
        return old

    def evaluate(self, old: Array, new: Array) -> Array:
        return new

    def gradient(self, y: Any, dy: Any, old: Any, new: Any) -> Sequence[Any]:
        return None, None

    def kernel(self, old: TensorType, new: TensorType) -> Kernel:
        return Kernel("Identity", inputs=[1])


@dataclass(frozen=True)
class Result(Op):
    """Selects result number `index` of a node with several results. The first result is that node itself."""

    name, takes_foreign = "result", True
    index: int
    type: TensorType

    def infer(self, first: TensorType) -> TensorType:
        return self.type

    def evaluate(self, first: Array) -> NoReturn:
        raise GraphcError("a further result cannot be computed from the first")


# Not `register`: these have no examples, as they mean nothing on their own.
OPS.update({Assign.name: Assign, Result.name: Result})
