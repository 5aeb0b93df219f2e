"""Defines the typed intermediate representation (IR): graphs, nodes, ops, tensor types and named dimensions."""

from graphc.ir.dims import Dim, Shape, Sizes, Sym, ceil_div, product, static
from graphc.ir.emitter import Emitter, Gradients, Operand, Value
from graphc.ir.graph import Graph, Node, ancestors
from graphc.ir.guards import Guard
from graphc.ir.lazy import Lazy
from graphc.ir.op import OPS, RESULT, Examples, Kernel, Op, Samples, SeveralResults, SizeInput, Split, register
from graphc.ir.origin import Origin
from graphc.ir.structure import Assign, Constant, Copy, Depend, Input, Leaf, Result, Variable, Weight
from graphc.ir.types import (
    Array,
    DType,
    ForeignType,
    TensorType,
    bf16,
    boolean,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)

__all__ = [
    "OPS", "RESULT", "Array", "Assign", "Constant", "Copy", "DType", "Depend", "Dim", "Emitter", "Examples",
    "ForeignType", "Gradients", "Graph", "Guard", "Input", "Kernel", "Lazy", "Leaf", "Node", "Op", "Operand", "Origin",
    "Result", "Samples", "SeveralResults", "Shape", "SizeInput", "Sizes", "Split", "Sym", "TensorType", "Value",
    "Variable", "Weight", "ancestors", "bf16", "boolean", "ceil_div", "f16", "f32", "f64", "i8", "i16", "i32", "i64",
    "product", "register", "static", "u8", "u16", "u32", "u64",
]  # fmt: skip
