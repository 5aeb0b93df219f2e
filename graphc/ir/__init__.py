"""The typed intermediate representation."""

from graphc.ir.emitter import Emitter, Operand, Value
from graphc.ir.graph import Graph, Node, Origin, ancestors
from graphc.ir.lazy import Lazy
from graphc.ir.op import OPS, RESULT, Examples, Gradients, Kernel, Op, Samples, Sizes, Split, register
from graphc.ir.structure import Assign, Constant, Copy, Depend, Input, Leaf, Variable, Weight
from graphc.ir.types import Array, Dim, DType, Shape, Sym, TensorType, boolean, f32, i32, i64, product, static

__all__ = [
    "OPS", "RESULT", "Array", "Assign", "Constant", "Copy", "DType", "Depend", "Dim", "Emitter", "Examples",
    "Gradients", "Graph", "Input", "Kernel", "Lazy", "Leaf", "Node", "Op", "Operand", "Origin", "Samples",
    "Shape", "Sizes", "Split", "Sym", "TensorType", "Value", "Variable", "Weight", "ancestors", "boolean", "f32", "i32",
    "i64", "product", "register", "static",
]  # fmt: skip
