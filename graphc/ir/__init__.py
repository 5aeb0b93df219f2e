"""The typed intermediate representation."""

from graphc.ir.dims import Dim, Shape, Sizes, Sym, ceil_div, product, static
from graphc.ir.emitter import Emitter, Operand, Value
from graphc.ir.graph import Graph, Node, ancestors
from graphc.ir.guards import Guard
from graphc.ir.lazy import Lazy
from graphc.ir.op import (
    OPS,
    RESULT,
    Examples,
    Gradients,
    Kernel,
    Op,
    Samples,
    SeveralResults,
    SizeInput,
    Split,
    register,
)
from graphc.ir.origin import Origin
from graphc.ir.structure import Assign, Constant, Copy, Depend, Input, Leaf, Result, Variable, Weight
from graphc.ir.types import Array, DType, TensorType, boolean, f32, i32, i64

__all__ = [
    "OPS", "RESULT", "Array", "Assign", "Constant", "Copy", "DType", "Depend", "Dim", "Emitter", "Examples",
    "Gradients", "Graph", "Guard", "Input", "Kernel", "Lazy", "Leaf", "Node", "Op", "Operand", "Origin", "Result",
    "Samples", "SeveralResults", "Shape", "SizeInput", "Sizes", "Split", "Sym", "TensorType", "Value", "Variable",
    "Weight", "ancestors", "boolean", "ceil_div", "f32", "i32", "i64", "product", "register", "static",
]  # fmt: skip
