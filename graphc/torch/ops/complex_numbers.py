"""Converts ops on complex numbers. The model holds a complex tensor as floats, with a last axis of two."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from graphc.frontend.library import functions, norms
from graphc.ir import Value, boolean, f64
from graphc.ops.elementwise import Cos, Exp, Log, Sin, Where
from graphc.support.errors import require
from graphc.torch.ops import formulas
from graphc.torch.table import TABLE, CallSite, Converter, Function

COMPLEX_TABLE: dict[str, Converter] = {}
# These ops act on the real and the imaginary parts alike. The key gives the arguments that hold the data.
BY_PARTS = {
    (): "zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted new_empty",
    (0,): """alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg _to_copy to.dtype
        to.dtype_layout to.device to.other type_as prims::convert_element_type view view_as _unsafe_view reshape
        reshape_as flatten.using_ints unflatten.int unsqueeze expand expand_as broadcast_to permute transpose.int
        transpose t numpy_T select.int repeat tril triu squeeze squeeze.dim squeeze.dims slice.Tensor split_with_sizes
        cat concat stack flip diagonal as_strided unfold index_select gather index.Tensor masked_select neg sum
        sum.dim_IntList mean mean.dim cumsum scalar_tensor reflection_pad1d reflection_pad2d replication_pad1d""",
    (1,): "full full_like fill.Scalar fill.Tensor",
    (0, 1): "copy add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar slice_scatter select_scatter",
    (0, 2): "constant_pad_nd masked_fill.Scalar masked_fill.Tensor index_put",
    (0, 3): "scatter.src scatter_add index_add index_copy",
    (1, 2): "where.self where.ScalarSelf where.ScalarOther where.Scalar",
}


@dataclass(frozen=True)
class Complex:
    """Holds a complex tensor as its real and its imaginary part."""

    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def product(self, other: Complex, times: Callable[[Value, Value], Value] = Value.__mul__) -> Complex:
        """Return the complex product, in which `times` multiplies two parts: elementwise, or as matrices."""
        real = times(self.real, other.real) - times(self.imag, other.imag)
        return Complex(real, times(self.real, other.imag) + times(self.imag, other.real))

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        require(self.imag.dtype.is_float, "graphc cannot write through a conjugate view")
        return Complex(self.real, -self.imag)

    def pairs(self) -> Value:
        """Return the tensor as the model holds it, with the two parts along a last axis."""
        shape = (self.real + self.imag).shape
        return functions.concat([x.broadcast_to(shape)[..., None] for x in (self.real, self.imag)], -1)


def parts_of(c: CallSite, x: Any) -> Complex:
    """Return any real or complex tensor or number as a `Complex`, in the result's precision.

    If the result is no float, a `Complex` keeps its own precision, and anything else becomes float64.
    """
    dtype = c.dtype if c.dtype.is_float else None
    if isinstance(x, Complex):
        return x.map(lambda part: part.astype(dtype or part.dtype))
    if isinstance(x, complex):
        return Complex(c.cast(x.real, dtype or f64), c.cast(x.imag, dtype or f64))
    real = c.cast(x, dtype or f64)
    return Complex(real, c.b.full(real.type, 0))


def converts_complex(names: str) -> Callable[[Function], Function]:
    """Return a decorator that enters a converter of these ops, which takes and returns complex tensors as `Complex`."""

    def enter(function: Function) -> Function:
        converter = _on_pairs(function, len(inspect.signature(function).parameters) - 1)
        COMPLEX_TABLE.update(dict.fromkeys(names.split(), converter))
        return function

    return enter


def complex_converter(name: str) -> Converter | None:
    """Return the converter for a call of this op that takes or gives complex numbers, or None if there is none."""
    data = next((positions for positions, names in BY_PARTS.items() if name in names.split()), None)
    if data is None:
        return COMPLEX_TABLE.get(name)
    return _on_pairs(functools.partial(_by_parts, TABLE[name].function, data), TABLE[name].arguments)


def _on_pairs(function: Callable[..., Any], arguments: int) -> Converter:
    """Wrap a function of `Complex` operands as a converter, whose complex tensors are floats with a last axis of two.

    `arguments` is the number of the op's arguments that the function takes.
    """

    def split(x: Any, fake: Any) -> Any:
        return Complex(x[..., 0], x[..., 1]) if isinstance(fake, torch.Tensor) and fake.is_complex() else x

    def convert(c: CallSite, *values: Any) -> Any:
        pairs = zip(values, c.fakes, strict=False)
        found = function(c, *([*map(split, x, fake)] if isinstance(x, list) else split(x, fake) for x, fake in pairs))
        return tree_map(lambda y: y.pairs() if isinstance(y, Complex) else y, found)

    return Converter(convert, arguments)


def _by_parts(function: Callable[..., Any], data: tuple[int, ...], c: CallSite, *values: Any) -> Any:
    """Apply a real converter to the real parts and then to the imaginary parts of the arguments at positions `data`."""
    factors = (x for index, x in enumerate(values) if index not in data)
    require(not any(isinstance(x, complex) for x in factors), "graphc takes only a real factor here")

    def part(name: str, x: Any) -> Any:
        if isinstance(x, Complex | complex):
            return getattr(x, name)
        return x if name == "real" else c.b.full(x.type, 0) if isinstance(x, Value) else 0

    real, imag = (
        function(c, *(tree_map(functools.partial(part, name), x) if i in data else x for i, x in enumerate(values)))
        for name in ("real", "imag")
    )
    if not c.result.is_complex():  # a cast
        return real.astype(boolean) | imag.astype(boolean) if c.dtype is boolean else real
    return [*map(Complex, real, imag)] if isinstance(real, list | tuple) else Complex(real, imag)


converts_complex("view_as_real")(lambda c, z: z.pairs())
converts_complex("view_as_complex")(lambda c, x: x)
converts_complex("complex")(lambda c, real, imag: Complex(real, imag))
converts_complex("polar")(lambda c, size, angle: Complex(size * Cos()(angle), size * Sin()(angle)))
converts_complex("real")(lambda c, z: z.real)
converts_complex("imag")(lambda c, z: z.imag)
converts_complex("conj _conj conj_physical _conj_physical")(lambda c, z: z.conjugate())
converts_complex("_neg_view")(lambda c, z: z.map(Value.__neg__))
converts_complex("ones ones_like new_ones")(lambda c: parts_of(c, 1).map(lambda x: x.broadcast_to(c.shape)))
converts_complex("abs")(lambda c, z: norms.norm(z.pairs(), -1))
converts_complex("angle")(lambda c, z: formulas.atan2(z.imag, z.real))
converts_complex("exp")(lambda c, z: Complex(Cos()(z.imag), Sin()(z.imag)).map(Exp()(z.real).__mul__))
converts_complex("log")(lambda c, z: Complex(Log()(formulas.hypot(z.real, z.imag)), formulas.atan2(z.imag, z.real)))
converts_complex("matmul mm bmm mv dot")(lambda c, a, b: a.product(b, Value.__matmul__))
converts_complex("square")(lambda c, z: z.product(z))


@converts_complex("mul.Tensor mul.Scalar")
def multiply(c: CallSite, a: Any, b: Any) -> Complex:
    for z, x in (a, b), (b, a):
        if not isinstance(x, Complex | complex):
            return parts_of(c, z).map(c.cast(x).__mul__)
    return parts_of(c, a).product(parts_of(c, b))


@converts_complex("div.Tensor div.Scalar")
def divide(c: CallSite, a: Any, b: Any) -> Complex:
    if not isinstance(b, Complex | complex):
        return parts_of(c, a).map(lambda part: part / c.cast(b))
    size = formulas.hypot(*vars(divisor := parts_of(c, b)).values())
    return parts_of(c, a).product(divisor.conjugate().map(lambda part: part / size)).map(lambda part: part / size)


converts_complex("reciprocal")(lambda c, z: divide(c, 1, z))


@converts_complex("sgn")
def direction(c: CallSite, z: Complex) -> Complex:
    size = formulas.hypot(z.real, z.imag)
    return z.map(lambda part: Where()(size == 0, 0, part / size))


@converts_complex("pow.Tensor_Scalar")
def power(c: CallSite, z: Complex, exponent: Any) -> Complex:
    require(isinstance(z, Complex) and exponent in range(1, 9), "graphc has it for whole exponents from 1 to 8")
    return functools.reduce(Complex.product, [z] * int(exponent))
