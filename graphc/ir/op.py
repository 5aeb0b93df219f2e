"""Defines the base class of ops, with their traits and rules, and the registry of ops by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast, dataclass_transform

import numpy as np

from graphc.ir.dims import Dim, Shape, Sizes, Sym, bind_dim
from graphc.ir.guards import Guard
from graphc.ir.types import Array, Axes, TensorType, meeting_axes
from graphc.support.discovery import enter_once
from graphc.support.errors import GraphcError

OPS: dict[str, type[Op]] = {}
RESULT = -1  # the key of a kernel's result in `Kernel.declared`


@dataclass(frozen=True)
class SizeInput:
    """A size input is an int64 input of a kernel that may hold named dimensions, such as the shape of a reshape.

    It is a vector if `dims` is a tuple, and a scalar if `dims` is a bare dimension.
    """

    dims: Shape | Dim
    may_infer: bool = False  # the kernel reads -1 as "whatever is left"

    @property
    def items(self) -> Shape:
        return self.dims if isinstance(self.dims, tuple) else (self.dims,)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.dims),) if isinstance(self.dims, tuple) else ()

    def evaluate(self, sizes: Sizes) -> Array:
        return np.array([bind_dim(dim, sizes) for dim in self.items], np.int64).reshape(self.shape)


@dataclass(frozen=True)
class Kernel:
    """Describes the one ONNX node that computes an op."""

    op_type: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # Operand numbers, literal inputs, and None for an omitted one. By default, the operands in order.
    inputs: Sequence[int | Array | SizeInput | None] | None = None
    domain: str = ""
    # Shapes to tell onnxruntime where they differ from the physical ones, by operand number or RESULT.
    declared: Mapping[int, Shape] = field(default_factory=dict)
    result: int = 0  # which of the node's outputs is the op's first result


class Split(NamedTuple):
    """Describes one way to run an op in parts, by the axis along which each operand, and the result, is cut."""

    operands: tuple[int | None, ...]  # None for one that every part reads whole
    result: int | None  # None if the parts' results are to be added


class Samples:
    """Draws random arrays from a seed, as operands for an op's examples."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int) -> Array:
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def positive(self, *shape: int) -> Array:
        return np.asarray(self.rng.uniform(0.5, 2, shape), np.float32)

    def integers(self, low: int, high: int, *shape: int) -> Array:
        return np.asarray(self.rng.integers(low, high, shape), np.int64)

    def flags(self, *shape: int) -> Array:
        return np.asarray(self.rng.random(shape) < 0.5)


Examples = Iterable[tuple["Op", *tuple[Array, ...]]]


class InGraph(Protocol):
    """Stands for `Value` in this module, which cannot import it: values are built on ops.

    The rules of ops only pass values on, so the emitter is all that they need to know of one.
    """

    emitter: Any


AnyValue = TypeVar("AnyValue", bound=InGraph)


@dataclass(frozen=True)
class Op:
    """An op is an operation together with its attributes, which are its dataclass fields.

    Its rules, such as `infer`, `evaluate` and `gradient`, are methods that take one argument for each operand.
    """

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]] = ("x",)  # "b?" is optional and "xs*" is any number

    public: ClassVar[bool] = False  # callable by name from the language and `gc.nn`
    elementwise: ClassVar[bool] = False  # each result element comes from the matching operand elements
    moves: ClassVar[slice] = slice(0)  # the operands whose elements it only copies, if that is all it does
    accumulates: ClassVar[bool] = False  # it adds up many terms, in the `accumulator` of its element type
    commutative: ClassVar[bool] = False
    in_place: ClassVar[tuple[int, ...]] = ()  # operands that the kernel may overwrite, on every device
    has_effects: ClassVar[bool] = False  # never folded or merged
    decompresses: ClassVar[bool] = False  # it reads a weight that is stored small on purpose, so it is not folded
    communicates: ClassVar[bool] = False  # other ranks wait for it, even if it is empty here
    stepwise: ClassVar[bool] = False  # jumps at exact values, so extra precision can change the result
    differentiable: ClassVar[bool] = True
    takes_foreign: ClassVar[bool] = False  # an operand may have a `ForeignType`
    has_pole: ClassVar[bool] = False  # the gradient of its first operand can be infinite where that is 0
    # One float32 element of the result, for generated kernels. `{0}` is an operand and `{alpha}` an attribute.
    # It may use + - * /, `number(...)` and the functions of `vectors.h` and `functions.h`; a bool is 0 or 1.
    formula: ClassVar[str] = ""
    is_costly: ClassVar[bool] = False  # one element takes much longer than an addition, so fusion avoids repeating it
    clamps: ClassVar[bool] = False  # its gradient is a mask, and exactly 0 where it cuts off

    def infer(self, *types: Any, **_: Any) -> TensorType:
        """Return the result's type for operands of these types. Raise a GraphcError if the op does not take them."""
        raise NotImplementedError

    def guards(self, *types: Any, **_: Any) -> Iterable[Guard]:
        """Return the rules about sizes that `infer` takes for granted. A guard that can never hold is an error."""
        return ()

    def equal_axes(self, *types: Any, **_: Any) -> Iterable[Axes]:
        """Return the groups of operand axes whose sizes `infer` needs to be equal as written.

        A group is a list of pairs `(operand number, axis)`. Where their expressions differ, a front end's builder makes
        them equal, under a guard.
        """
        return meeting_axes(*types) if self.elementwise else ()

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """Compute the result in NumPy, at the precision of the operands."""
        raise NotImplementedError

    def gradient(self, *y_dy_and_operands: Any, **_: Any) -> Sequence[Any]:
        """Emit and return the gradient of each operand, given the result `y`, its gradient `dy` and the operands.

        None stands for an operand that gets no gradient.
        """
        raise NotImplementedError

    def expand(self, *values: Any, **_: Any) -> Any:
        """Emit the op as simpler ops where standard ONNX has no node for it, or return None where `kernel` applies."""
        return None

    def kernel(self, *types: Any, **_: Any) -> Kernel:
        """Return the ONNX node that computes the op for operands of these types. Raise a GraphcError if it has none."""
        raise GraphcError(f"{self.name} has no kernel for {', '.join(map(str, types))}")

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        """Yield examples of the op, each an instance and then its operands. The op test checks every rule on them."""
        raise NotImplementedError

    def scalar_expression(self) -> str:
        """Return the op's formula for one element in a generated kernel, or "" if it has none.

        It is a C expression of float32, in which `{0}` stands for an operand and `{alpha}` for an attribute.
        """
        return self.formula

    def overwrites(self, result: int) -> tuple[int, ...]:
        """Return the numbers of the operands that the kernel may overwrite with its result number `result`."""
        return () if result else self.in_place

    def view(self, *types: Any, **_: Any) -> int | None:
        """Return the result's byte offset in the first operand if it is a contiguous run of those bytes, else None."""
        return None

    def joins(self, *types: Any, **_: Any) -> bool:
        """Say whether the result is just the operands' bytes, laid end to end."""
        return False

    def splits(self, result: TensorType, *types: Any, **_: Any) -> Iterator[Split]:
        """Yield each way to run the op in parts, given the types of its result and its operands."""
        for axis in range(result.rank if self.elementwise else 0):
            yield Split(broadcast_axes(axis, result, *types), axis)

    def part(self, result: TensorType) -> Op:
        """Return the op that computes one part of a split, where that part's type is `result`."""
        return self

    def products(self, *types: Any, **_: Any) -> int:
        """Return the number of multiply-adds in the op's convolutions and matrix products, or 0 if it has none.

        The arguments are the type of the result, and then the types of the operands.
        """
        return 0

    def found_dims(self) -> tuple[str, ...]:
        """Return the named dimensions of the op's results whose sizes are known only once it has run."""
        return ()

    def outside_the_plan(self) -> str:
        """Describe in words any memory that the op takes and that no plan can know of. Return "" if there is none."""
        return ""

    def __call__(self, first: AnyValue, *rest: object) -> AnyValue:
        """Emit the op on these operands, into the graph of the first, and return its first result."""
        return cast(AnyValue, first.emitter.emit(self, first, *rest))

    def attributes(self) -> dict[str, Any]:
        """Return the attributes that the text form shows: those not at their defaults, except `type` and `types`."""
        values = ((f, getattr(self, f.name)) for f in dataclasses.fields(self))
        return {f.name: v for f, v in values if f.name not in ("type", "types") and repr(v) != repr(f.default)}

    @classmethod
    def from_attributes(cls, attributes: dict[str, Any], results: tuple[TensorType, ...]) -> Self:
        """Make the op from the attributes and the result types that the text form shows.

        An attribute called `type` or `types` is taken from `results`, since the text does not show it a second time.
        """
        stated, names = {"type": results[0], "types": results}, [f.name for f in dataclasses.fields(cls)]
        return cls(**attributes, **{name: value for name, value in stated.items() if name in names})

    def bind(self, sizes: Sizes) -> Self:
        """Return the op with numbers put in for these named dimensions in its attributes."""
        old = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        new = {name: _bind(value, sizes) for name, value in old.items()}
        return self if new == old else dataclasses.replace(self, **new)

    @property
    def is_open(self) -> bool:
        """Say whether any attribute holds a named dimension."""
        values = (value if isinstance(value, tuple) else (value,) for value in vars(self).values())
        return any(isinstance(item, Sym) or getattr(item, "is_open", False) for items in values for item in items)

    def check_arity(self, count: int) -> None:
        least = sum(name[-1] not in "?*" for name in self.operands)
        unbounded = any(name.endswith("*") for name in self.operands)
        if count < least or (count > len(self.operands) and not unbounded):
            raise GraphcError(f"{self.name} takes the operands ({', '.join(self.operands)}), got {count}")


class SeveralResults(Op):
    """This is the base class of ops with several results. Its `_all` rules cover all the results at once."""

    def infer_all(self, *types: Any, **_: Any) -> tuple[TensorType, ...]:
        raise NotImplementedError

    def evaluate_all(self, *arrays: Any, **_: Any) -> Sequence[Any]:
        raise NotImplementedError

    def expand_all(self, *values: Any, **_: Any) -> Sequence[Any] | None:
        """Emit the op as simpler ops and return all its results, or return None where `kernel` applies.

        The outputs of that kernel are then the op's results, in order.
        """
        return None

    def gradient_of_all(self, dys: Sequence[Any], *operands: Any, **_: Any) -> Sequence[Any]:
        """Emit and return the gradient of each operand, or None for an operand that gets none.

        `dys` holds the gradient of each result, or None where nothing depends on that result.
        """
        raise NotImplementedError

    def infer(self, *types: Any, **_: Any) -> TensorType:
        return self.infer_all(*types)[0]

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        return self.evaluate_all(*arrays)[0]


def exactly(op: Op) -> Hashable:
    """Return a key that two ops share only if they mean the same. `==` does not tell 0.0 from -0.0, nor 1 from 1.0."""
    return (op, repr(op)) if _holds_floats(cast(Any, type(op))) else op


@cache
def _holds_floats(cls: Any) -> bool:
    return any("float" in str(field.type) for field in dataclasses.fields(cls))


def broadcast_axes(axis: int, result: TensorType, *types: TensorType) -> tuple[int | None, ...]:
    """Return each operand's axis that becomes `axis` of the result, with None for an operand that is broadcast."""
    back = result.rank - axis
    return tuple(x.rank - back if back <= x.rank and x.shape[-back] == result.shape[axis] else None for x in types)


def _bind(value: Any, sizes: Sizes) -> Any:
    if isinstance(value, tuple):
        return tuple(_bind(item, sizes) for item in value)
    if hasattr(value, "bind"):  # a type or a body
        return value.bind(sizes)
    return bind_dim(value, sizes) if isinstance(value, Sym) else value


OpClass = TypeVar("OpClass", bound=type[Op])


@dataclass_transform(frozen_default=True)
def register(cls: OpClass) -> OpClass:
    """Make an op class a frozen dataclass and enter it in `OPS`. A missing rule fails here, at import."""

    def has(rule: str) -> bool:
        return any(rule in vars(base) for base in cls.__mro__ if base not in (Op, SeveralResults))

    several = issubclass(cls, SeveralResults)
    rules = ("infer_all", "evaluate_all") if several else ("infer", "evaluate")
    missing = [rule for rule in ("name", *rules, "examples") if not has(rule)]
    gradient = "gradient_of_all" if several else "gradient"
    if cls.differentiable and not has(gradient):
        missing.append(f"{gradient} (or differentiable = False)")
    if not has("kernel") and not has("expand_all" if several else "expand"):
        missing.append("kernel or expand")
    if missing:
        raise TypeError(f"op {cls.__name__} lacks {', '.join(missing)}")
    enter_once(OPS, cls.name, dataclass(frozen=True)(cls))
    return cls
