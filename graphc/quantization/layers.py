"""Finds the layers of a trace that can be quantized, and defines the record of how each one is quantized."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from graphc.ir import Graph, Lazy, Node, TensorType, Variable, bf16, f16, f32, static
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Cast
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.shapes import Slice, Transpose

BLOCK = 32  # elements along the depth that share a scale


@dataclass(frozen=True)
class Layer:
    """Describes a weight that a matrix product, a convolution or a table lookup reads."""

    key: str
    name: str
    type: TensorType
    kind: Literal["matrix", "convolution", "transposed convolution", "table"]
    filter_axis: int  # each of its indices gives one channel of the result, or one row of a table
    groups: int = 1
    dilations: tuple[int, ...] = ()
    is_looked_up: bool = False
    scopes: tuple[str, ...] = ()  # of the nodes that read it, as `graphc summary` lists them

    @property
    def names(self) -> tuple[str, ...]:
        """All the names by which a user may mean it."""
        return self.key, self.name, *filter(None, self.scopes)

    @property
    def convolves_images(self) -> bool:
        """Whether it is a convolution of one or two axes. No kernel for integers takes any other."""
        return self.kind == "convolution" and self.type.rank <= 4

    @property
    def filters(self) -> int:
        return static(self.type.shape)[self.filter_axis]

    @property
    def depth(self) -> int:
        """The number of terms in each sum."""
        return int(self.type.size) // self.filters


class FixedScale(NamedTuple):
    """Holds the calibrated scale and zero point of an activation in u8: `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


# An activation stays in floats, has a fixed scale, or gets one at run time for each sample, each row or each block.
Activations = FixedScale | Literal["floats", "samples", "rows", "blocks"]


@dataclass(frozen=True)
class Scheme:
    """Says how one layer is quantized, and holds its integers and their scales."""

    layer: Layer
    bits: int
    block: int  # the weights that share a scale, or 0 if each filter has one
    integers: Lazy
    scales: Lazy
    activations: Activations
    weight_error: float  # relative to the weight
    activation_error: float | None = None  # in the layer's result; None if calibration did not measure it


def is_move_of_a_weight(node: Node) -> bool:
    """Say whether the node is a slice with a step of 1, a matrix transpose, or a cast to f32, f16 or bf16.

    A layer can read a weight through such nodes, and the weight can still be stored as integers. Whether the operand is
    a weight is not checked.
    """
    is_rows = isinstance(node.op, Slice) and node.op.step == 1
    return is_rows or node.op == Transpose((1, 0)) or (isinstance(node.op, Cast) and node.op.dtype in (f32, f16, bf16))


def weight_of(reader: Node) -> tuple[str, bool] | None:
    """Return the key of the weight that a product, convolution or lookup reads, and whether it is read transposed.

    The weight is the second operand, or a lookup's table, and may come through slices, transposes and casts. Only those
    transposes count, and not a product's own `trans_b`. Return None for any other node, and if the operand is no
    variable of f32, f16 or bf16, or for a product or lookup no matrix.
    """
    op = reader.op
    if not isinstance(op, Conv | ConvTranspose | MatMul | Gemm) and not (isinstance(op, Gather) and op.axis == 0):
        return None
    node, is_transposed = reader.inputs[0 if isinstance(op, Gather) else 1], False
    if (node.type.rank != 2 and not isinstance(op, Conv | ConvTranspose)) or (isinstance(op, Gemm) and op.trans_a):
        return None
    while is_move_of_a_weight(node):
        node, is_transposed = node.inputs[0], is_transposed != isinstance(node.op, Transpose)
    is_float = node.type.dtype in (f32, f16, bf16) and node.type.is_static and node.type.size != 0
    return (node.op.key, is_transposed) if isinstance(node.op, Variable) and is_float else None


def layers_of(graph: Graph, names: Mapping[str, str]) -> dict[str, Layer]:
    """Return the layers that can be quantized, by their weights' keys. A weight that the model writes is left out.

    `names` gives, by key, the layer's name for each weight whose key is made up. Any other layer is named by its key
    without `.weight`.
    """
    layers: dict[str, Layer] = {}
    for node in graph.pruned().nodes:
        if not (found := weight_of(node)) or found[0] in graph.updates:
            continue
        (key, is_transposed), op = found, node.op
        layer = Layer(key, names.get(key, key.removesuffix(".weight")), graph.variables[key].type, "matrix", 0)
        if isinstance(op, Conv):
            layer = dataclasses.replace(layer, kind="convolution", groups=op.groups, dilations=op.dilations)
        elif isinstance(op, ConvTranspose):
            layer = dataclasses.replace(layer, kind="transposed convolution", filter_axis=1)
        elif isinstance(op, Gather):
            layer = dataclasses.replace(layer, kind="table", filter_axis=int(is_transposed), is_looked_up=True)
        else:
            layer = dataclasses.replace(layer, filter_axis=int(getattr(op, "trans_b", False) == is_transposed))
        earlier = layers.get(key, layer)  # a table that the last layer multiplies by is a matrix
        is_looked_up = earlier.is_looked_up or layer.is_looked_up
        layer = layer if earlier.kind == "table" else earlier
        scopes = tuple(dict.fromkeys([*earlier.scopes, node.origin.scope]))
        layers[key] = dataclasses.replace(layer, is_looked_up=is_looked_up, scopes=scopes)
    return layers
