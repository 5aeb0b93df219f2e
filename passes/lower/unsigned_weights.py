"""Keeps onnxruntime's integer products exact, by giving opaque nodes unsigned weights.

On an x86 CPU without VNNI, it multiplies unsigned bytes by signed ones with `vpmaddubsw`, whose 16-bit sums saturate.
Its products of two unsigned operands are exact. Adding 128 to a weight and to its zero point changes no value.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphc.backend.fragments import all_nodes, decoded, encoded, given_names, label_of, read_names, subgraphs
from graphc.backend.onnx_types import ranked_value_info
from graphc.ir import Graph, Node, Value, f32, u8
from graphc.ops.opaque import Opaque
from graphc.ops.quantization import UNSIGNED_ZERO, RoundToByte
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


class WeightInputs(NamedTuple):
    """Says which inputs of an ONNX node are a weight's integers and its zero point."""

    integers: int
    zero_point: int


PRODUCTS = {
    "MatMulInteger": [WeightInputs(1, 3)],
    "QLinearMatMul": [WeightInputs(3, 5)],
    "QLinearConv": [WeightInputs(3, 5)],
    "com.microsoft.QLinearConv": [WeightInputs(3, 5)],
    "com.microsoft.QGemm": [WeightInputs(3, 5)],
    "com.microsoft.QAttention": [WeightInputs(1, 7)],
    "com.microsoft.MatMulIntegerToFloat": [WeightInputs(1, 5)],
    "com.microsoft.DynamicQuantizeMatMul": [WeightInputs(1, 3)],
    "com.microsoft.DynamicQuantizeLSTM": [WeightInputs(1, 9), WeightInputs(2, 11)],
}


DEQUANTIZE = "DequantizeLinear"  # in a subgraph, onnxruntime fuses it with a product into one of those


@register_pass()
def unsigned_weights(graph: Graph, log: PassLog) -> Graph:
    """Give the integer products in opaque nodes unsigned weights, with which onnxruntime's sums cannot saturate."""

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if type(node.op) is not Opaque:
            return None
        model = decoded(node.op)
        top = model.graph
        edit = _ModelEdit(model, dict(zip((value.name for value in top.input), r.values(node), strict=True)))
        if not edit.weight_count:
            return None
        log.applied["weight"] += edit.weight_count
        read = {name for each in top.node for name in read_names(each)}
        operands = {name: x for name, x in edit.operands.items() if name in read}
        del top.input[:]
        top.input.extend(ranked_value_info(name, x.type) for name, x in operands.items())
        return r.emit_all(dataclasses.replace(node.op, fragment=encoded(model)), *operands.values())

    return rewrite(graph, rule) if graph.has(Opaque) else graph


def make_weights_unsigned(model: onnx.ModelProto) -> bool:
    """Give the integer products of a whole ONNX model unsigned weights, in place, and say whether any had signed ones.

    New nodes add the 128, so the model's stored tensors are neither read nor changed.
    """
    return _ModelEdit(model, {}).weight_count > 0


class _Visible(NamedTuple):
    """Holds what is known of the names that one graph of a fragment can read."""

    signed: set[str]  # those of type int8
    operands: set[str]  # those that are the opaque node's operands
    stored: set[str]  # the operands, and the initializers of subgraphs


class _ModelEdit:
    """Makes the weights of an ONNX model unsigned, in the given model itself.

    For an opaque node's fragment, `operands` maps the fragment's inputs to the node's operands, and gains the new ones.
    """

    def __init__(self, model: onnx.ModelProto, operands: dict[str, Value]) -> None:
        self.operands = operands
        self.weight_count = 0
        self._names = (f"graphc:unsigned_{number}" for number in itertools.count())
        self._new_operands: dict[str, str] = {}
        if not {DEQUANTIZE, *PRODUCTS}.isdisjoint(map(label_of, all_nodes(model.graph.node))):
            self._edit(model.graph, onnx.shape_inference.infer_shapes(model).graph, None)

    def _edit(self, graph: onnx.GraphProto, typed: onnx.GraphProto, outer: _Visible | None) -> None:
        """Edit a graph and its subgraphs. `typed` is its copy with inferred types, and `outer` is None at the top."""
        values = (*typed.input, *typed.value_info, *typed.output)
        signed = {x.name for x in values if x.type.tensor_type.elem_type == TensorProto.INT8}
        signed |= {x.name for x in graph.initializer if x.data_type == TensorProto.INT8}
        if outer:
            own = given_names(graph)
            stored = (outer.stored - own) | {x.name for x in graph.initializer}
            visible = _Visible((outer.signed - own) | signed, outer.operands - own, stored)
        else:
            visible = _Visible(signed, set(self.operands), set(self.operands))
        inserted = 0
        for place, (node, typed_node) in enumerate(zip(list(graph.node), typed.node, strict=True)):
            for inner, typed_inner in zip(subgraphs(node), subgraphs(typed_node), strict=True):
                self._edit(inner, typed_inner, visible)
            for weight in _signed_weights(node, visible, is_in_subgraph=outer is not None):
                self.weight_count += 1
                for new in self._shift(graph, node, weight, visible):
                    graph.node.insert(place + inserted, new)
                    inserted += 1

    def _shift(
        self, graph: onnx.GraphProto, node: onnx.NodeProto, weight: WeightInputs, visible: _Visible
    ) -> list[onnx.NodeProto]:
        """Make a node read a weight and its zero point with 128 added, and return the nodes that compute those.

        The caller must insert those nodes before `node`. Their constants are added to `graph`'s initializers.
        """
        before: list[onnx.NodeProto] = []

        def add(op_type: str, *inputs: str, **attributes: Any) -> str:
            before.append(helper.make_node(op_type, inputs, [next(self._names)], **attributes))
            return str(before[-1].output[0])

        def shift_as(dtype: type[np.integer[Any]]) -> str:
            graph.initializer.append(numpy_helper.from_array(np.array(UNSIGNED_ZERO, dtype), next(self._names)))
            return str(graph.initializer[-1].name)

        node.input.extend([""] * (weight.zero_point + 1 - len(node.input)))
        for index in weight:
            if (name := node.input[index]) in visible.operands:
                node.input[index] = self._unsigned_operand(name)
            elif name:
                shifted = add("Add", add("Cast", name, to=TensorProto.INT32), shift_as(np.int32))
                node.input[index] = add("Cast", shifted, to=TensorProto.UINT8)
            elif node.op_type == DEQUANTIZE:  # its zero point must have the shape of its scale
                value = numpy_helper.from_array(np.array([UNSIGNED_ZERO], np.uint8))
                node.input[index] = add("ConstantOfShape", add("Shape", node.input[1]), value=value)
            else:
                node.input[index] = shift_as(np.uint8)
        return before

    def _unsigned_operand(self, name: str) -> str:
        """Return the name of a further operand that is this one with 128 added, and enter it in `operands`.

        The sum is emitted outside the fragment, where constant folding computes it for a weight.
        """
        if name not in self._new_operands:
            self._new_operands[name] = next(self._names)
            self.operands[self._new_operands[name]] = RoundToByte(u8)(self.operands[name].astype(f32), UNSIGNED_ZERO)
        return self._new_operands[name]


def _signed_weights(node: onnx.NodeProto, visible: _Visible, is_in_subgraph: bool) -> list[WeightInputs]:
    """Return the node's signed weights, unless its activation is signed too. Such a product is exact as it is.

    A `DequantizeLinear` has a weight only if it is in a subgraph and reads stored integers. A node that is neither that
    nor in `PRODUCTS` has none.
    """
    if label_of(node) == DEQUANTIZE:
        is_weight = is_in_subgraph and node.input[0] in visible.stored
        return [WeightInputs(0, 2)] if is_weight and node.input[0] in visible.signed else []
    weights = PRODUCTS.get(label_of(node), [])
    signed = {index for index, name in enumerate(node.input) if name in visible.signed}
    return [] if signed.difference(*weights) else [weight for weight in weights if weight.integers in signed]
