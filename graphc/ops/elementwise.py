"""Defines arithmetic, comparisons and logic, which work element by element with broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from graphc.ir import (
    Array,
    DType,
    Examples,
    Gradients,
    Kernel,
    Op,
    Samples,
    TensorType,
    Value,
    bf16,
    boolean,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    register,
)
from graphc.ir.types import broadcast_shapes
from graphc.support.errors import GraphcError, require

FLOATS = tuple(dtype for dtype in DType if dtype.is_float)
NUMBERS = tuple(dtype for dtype in DType if dtype is not boolean)
FLAGS = (boolean,)


def check_dtype(name: str, allowed: tuple[DType, ...], *types: TensorType) -> None:
    """Raise a GraphcError for the op `name` unless all operands share one of the allowed element types."""
    dtypes = list(dict.fromkeys(t.dtype for t in types))
    if len(dtypes) > 1 or dtypes[0] not in allowed:
        wanted = "one element type" if len(dtypes) > 1 else {FLOATS: "floats", NUMBERS: "numbers"}.get(allowed, "bool")
        notes = [f"convert with cast(x, {f32 if f32 in allowed else boolean})"]
        raise GraphcError(f"{name} takes {wanted}, not {' and '.join(map(str, types))}", notes=notes)


class Elementwise(Op):
    """This is the base class of elementwise ops, each of which is by default one NumPy `function` and one `onnx` op."""

    public = True
    elementwise = True
    in_place: ClassVar[tuple[int, ...]] = (0, 1)
    onnx: ClassVar[str]
    function: ClassVar[Callable[..., Any]]
    dtypes: ClassVar[tuple[DType, ...]] = FLOATS
    result: ClassVar[DType | None] = None  # where it differs from the operands' type
    verb: ClassVar[str] = "combine"
    positive: ClassVar[bool] = False  # the examples need positive operands

    def infer(self, *types: Any, **_: Any) -> TensorType:
        check_dtype(self.name, self.dtypes, *types)
        return TensorType(self.result or types[0].dtype, broadcast_shapes(self.verb, *types))

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        return type(self).function(*arrays)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel(self.onnx)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        draws: dict[DType, Callable[..., Array]] = {
            f32: s.positive if cls.positive else s.normal,
            i64: lambda *shape: np.asarray(2 * s.integers(-3, 3, *shape) + 1),  # odd, so that none is 0
            boolean: s.flags,
        }
        for draw in (draw for dtype, draw in draws.items() if dtype in cls.dtypes):
            for shapes in [(3, 4), (3, 4)], [(2, 1, 4), (3, 1)], [(), (3,)]:
                yield cls(), *(draw(*shape) for shape in shapes[: len(cls.operands)])


class Unary(Elementwise):
    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [self.backward(y, dy, x)]

    def backward(self, y: Value, dy: Value, x: Value) -> Value | None:
        """Emit the gradient of `x`, given the result `y` and its gradient `dy`. Return None if `x` has none.

        A rule should read `y` in place of `x` where it can, since that lets the op run in place.
        """
        raise NotImplementedError


class Binary(Elementwise):
    operands = ("a", "b")
    dtypes: ClassVar[tuple[DType, ...]] = NUMBERS

    def gradient(self, y: Value, dy: Value, a: Value, b: Value) -> Gradients:
        da, db = self.backward(y, dy, a, b)
        return da.sum_to(a.shape), db.sum_to(b.shape)

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        """Emit the gradients of `a` and `b`, given the result `y` and its gradient `dy`.

        They may keep the broadcast shape, since `gradient` sums them down.
        """
        raise NotImplementedError


@register
class Neg(Unary):
    name, onnx, function, dtypes = "neg", "Neg", np.negative, NUMBERS
    formula = "-{0}"

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return -dy


@register
class Abs(Unary):
    name, onnx, function, dtypes = "abs", "Abs", np.abs, NUMBERS
    formula = "absolute({0})"

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * Sign()(x)


class Steps(Unary):
    """This is the base class of functions that are flat between their jumps, and so pass no gradient."""

    stepwise = True

    def backward(self, y: Value, dy: Value, x: Value) -> None:
        return None


@register
class Sign(Steps):
    name, onnx, function, dtypes = "sign", "Sign", np.sign, NUMBERS
    formula = "at_most(absolute({0}), number(0)) + less(number(0), {0}) - less({0}, number(0))"


@register
class Floor(Steps):
    name, onnx, function = "floor", "Floor", np.floor
    formula = "floor_of({0})"


@register
class Ceil(Steps):
    name, onnx, function = "ceil", "Ceil", np.ceil
    formula = "ceiling_of({0})"


@register
class Exp(Unary):
    name, onnx, function = "exp", "Exp", np.exp
    formula = "exponential({0})"
    is_costly = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * y


@register
class Log(Unary):
    name, onnx, function, positive = "log", "Log", np.log, True
    formula = "logarithm({0})"
    is_costly = True
    has_pole = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy / x


@register
class Sqrt(Unary):
    name, onnx, function, positive = "sqrt", "Sqrt", np.sqrt, True
    formula = "square_root({0})"
    is_costly = True
    has_pole = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy / (y + y)


@register
class Reciprocal(Unary):
    name, onnx, function, positive = "reciprocal", "Reciprocal", np.reciprocal, True
    formula = "number(1) / {0}"
    is_costly = True
    has_pole = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return -(dy * y * y)


@register
class Sin(Unary):
    name, onnx, function = "sin", "Sin", np.sin
    formula = "sine({0})"
    is_costly = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * Cos()(x)


@register
class Cos(Unary):
    name, onnx, function = "cos", "Cos", np.cos
    formula = "cosine({0})"
    is_costly = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return -(dy * Sin()(x))


@register
class Erf(Unary):
    name, onnx, function = "erf", "Erf", np.vectorize(math.erf, otypes=[np.float64])
    formula = "error_function({0})"
    is_costly = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * (Exp()(-(x * x)) * (2 / math.sqrt(math.pi)))


@register
class Add(Binary):
    name, onnx, function, verb, commutative = "add", "Add", np.add, "add", True
    formula = "{0} + {1}"

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy


@register
class Sub(Binary):
    name, onnx, function, verb = "sub", "Sub", np.subtract, "subtract"
    formula = "{0} - {1}"

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, -dy.sum_to(b.shape)


@register
class Mul(Binary):
    name, onnx, function, verb, commutative = "mul", "Mul", np.multiply, "multiply", True
    formula = "{0} * {1}"

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy * b, dy * a


@register
class Div(Binary):
    """Division; integers round toward zero."""

    name, onnx, verb, positive = "div", "Div", "divide", True
    formula = "{0} / {1}"
    is_costly = True

    def evaluate(self, a: Array, b: Array) -> Any:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy / b, -((dy * y).sum_to(b.shape) / b)


@register
class Fmod(Binary):
    """The remainder with the sign of `a`."""

    name, function, verb, stepwise = "fmod", np.fmod, "divide", True

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy * ((y - a) / b)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Mod", {"fmod": 1})


@register
class Mod(Binary):
    """The remainder with the sign of `b`, like Python's `%`."""

    name, onnx, function, verb, stepwise = "mod", "Mod", np.mod, "divide", True

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy * ((y - a) / b)

    def expand(self, a: Value, b: Value) -> Value | None:
        if not a.dtype.is_float:
            return None
        rest = Fmod()(a, b)
        return Where()(rest * Sign()(b) < 0, rest + b, rest)


@register
class Pow(Binary):
    name, onnx, function, dtypes, positive = "pow", "Pow", np.power, FLOATS, True
    formula = "power({0}, {1})"
    is_costly = True
    has_pole = True

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        # The added flags keep 0 * inf out of the gradients at a = 0.
        lower = b - 1 + (b == 0).astype(b.dtype)
        return dy * (a**lower * b), dy * y * Log()(a + (a == 0).astype(a.dtype))


class Extreme(Binary):
    """This is the base class of the elementwise maximum and minimum."""

    commutative = False  # with NaN or zeros of both signs, kernels differ in which operand wins
    clamps = True

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        # A tie shares the gradient evenly, as in PyTorch.
        from_a, from_b = (a == y).astype(y.dtype), (b == y).astype(y.dtype)
        share = dy / (from_a + from_b)
        return share * from_a, share * from_b


@register
class Maximum(Extreme):
    name, onnx, function = "maximum", "Max", np.maximum
    formula = "maximum({0}, {1})"


@register
class Minimum(Extreme):
    name, onnx, function = "minimum", "Min", np.minimum
    formula = "minimum({0}, {1})"


class Predicate(Elementwise):
    """This is the base class of comparisons and logical ops, whose results are bool."""

    operands: ClassVar[tuple[str, ...]] = ("a", "b")
    dtypes: ClassVar[tuple[DType, ...]] = NUMBERS
    result, verb, stepwise, differentiable, in_place = boolean, "compare", True, False, ()


@register
class Less(Predicate):
    name, onnx, function = "less", "Less", np.less
    formula = "less({0}, {1})"


@register
class LessEqual(Predicate):
    name, onnx, function = "less_equal", "LessOrEqual", np.less_equal
    formula = "less_equal({0}, {1})"


@register
class Equal(Predicate):
    name, onnx, function, dtypes, commutative = "equal", "Equal", np.equal, NUMBERS + FLAGS, True
    formula = "equal({0}, {1})"


@register
class And(Predicate):
    name, onnx, function, dtypes, commutative = "logical_and", "And", np.logical_and, FLAGS, True
    formula = "{0} * {1}"


@register
class Or(Predicate):
    name, onnx, function, dtypes, commutative = "logical_or", "Or", np.logical_or, FLAGS, True
    formula = "at_least({0}, {1})"


@register
class Not(Predicate):
    name, onnx, function, dtypes, operands = "logical_not", "Not", np.logical_not, FLAGS, ("x",)
    formula = "number(1) - {0}"


@register
class Where(Elementwise):
    name, onnx, function, operands, in_place = "where", "Where", np.where, ("condition", "a", "b"), (1, 2)
    formula = "where({0}, {1}, {2})"
    moves = slice(1, 3)
    public = False  # the library's `where` types its number operands

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype is boolean, f"the condition of where must be bool, not {condition}")
        check_dtype(self.name, NUMBERS + FLAGS, a, b)
        return a.with_shape(broadcast_shapes("choose with", condition, a, b))

    def gradient(self, y: Value, dy: Value, condition: Value, a: Value, b: Value) -> Gradients:
        return None, self(condition, dy, 0).sum_to(a.shape), self(condition, 0, dy).sum_to(b.shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.flags(3, 4), s.normal(3, 4), s.normal(3, 4)
        yield cls(), s.flags(2, 1, 4), s.normal(3, 1), s.normal()
        yield cls(), s.flags(4), s.integers(-5, 5, 4), s.integers(-5, 5, 4)
        yield cls(), s.flags(8), s.flags(8), s.flags(8)


@register
class Cast(Op):
    """The operand in another element type; floats round toward zero."""

    name, public, elementwise, stepwise = "cast", True, True, True
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        keeps_precision = self.dtype in (f32, f64) and DType.of(x).is_float  # as every other op does
        return x if keeps_precision else x.astype(self.dtype.numpy)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.astype(x.dtype) if x.dtype.is_float else None]

    def scalar_expression(self) -> str:
        rounded = {f32: "{0}", f16: "round_to_f16({0})", bf16: "round_to_bf16({0})"}
        return {**rounded, boolean: "number(1) - equal({0}, number(0))"}.get(self.dtype, "")

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("Cast", {"to": self.dtype})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for dtype in f32, f64, i8, i32, i64, boolean:
            yield from ((cls(dtype), x) for x in (s.normal(5) * 3, s.integers(-2, 3, 5), s.flags(5)))
