"""Rewrites a trace so that its layers read quantized weights and activations."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from graphc.ir import Emitter, Graph, Input, Node, Value, Variable, boolean, f32, i8, u8
from graphc.ops.activations import Clip, Relu
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Add, Maximum, Where
from graphc.ops.indexing import Gather
from graphc.ops.pooling import AvgPool, MaxPool
from graphc.ops.quantization import UNSIGNED_ZERO, Dequantize, Quantize, UnpackNibbles
from graphc.ops.shapes import Concat
from graphc.quantization.layers import BLOCK, Activations, FixedScale, Scheme, is_move_of_a_weight, weight_of

SCALE = "_scale"  # appended to a weight's key, it gives the key of its scales
SWITCHES = "graphc.quantized_layers"  # the input of a model whose layers can be switched
LEAST_SCALE = float(np.finfo(np.float32).tiny)
# An image that has a fixed scale is read as integers by these too, so that it is never stored in floats.
SHARING_READERS = (Add, MaxPool, AvgPool, Concat)


def quantized_trace(graph: Graph, training: bool, schemes: Mapping[str, Scheme], has_switches: bool = False) -> Graph:
    """Return the trace with these layers quantized. In training, activations stay floats, so that they have gradients.

    `schemes` goes by the weights' keys. With `has_switches`, the further input `SWITCHES` has a bool for each layer, in
    the order of `schemes`, which says whether it is quantized in that run.
    """
    return _Rewriting(graph, schemes, not training, has_switches).result()


class _Rewriting:
    """Copies a trace node by node, with dequantized weights and rounded activations for the quantized layers.

    Unlike a pass, it keeps the nodes that nothing needs, since a trace declares its variables with such nodes.
    """

    def __init__(self, graph: Graph, schemes: Mapping[str, Scheme], has_activations: bool, has_switches: bool) -> None:
        self.graph, self.schemes, self.has_activations = graph, schemes, has_activations
        self.emitter = Emitter()
        self.emitter.weights = dict(graph.weights)
        self.switches = self.emitter.emit(Input(boolean[len(schemes)], SWITCHES)) if has_switches else None
        self.new: dict[Node, Value] = {}
        self.weights: dict[Node, Value] = {}  # each quantized weight, its slices and transposes, in float32
        self.rounded: dict[tuple[Node, Activations], Value] = {}
        self.shared: dict[Node, list[Scheme]] = {}  # the layers for whose sake an image has a fixed scale
        users = graph.users()
        for node in reversed(graph.nodes if has_activations else ()):
            scheme = self._scheme_of(node)
            if scheme and isinstance(node.op, Conv) and isinstance(scheme.activations, FixedScale):
                self.shared.setdefault(node.inputs[0], []).append(scheme)
            elif node in self.shared and isinstance(node.op, MaxPool | Concat):  # rounding earlier changes nothing
                self.shared |= {x: self.shared[node] for x in node.inputs if users[x] == [node]}

    def _scheme_of(self, reader: Node) -> Scheme | None:
        found = weight_of(reader)
        return self.schemes.get(found[0]) if found else None

    def result(self) -> Graph:
        for node in self.graph.nodes:
            self.emitter.origin, self.emitter.request = node.origin, node.request
            self.new[node] = self._rewritten(node)
        mapped = self.graph.mapped(self.emitter.nodes, {old: new.node for old, new in self.new.items()})
        return dataclasses.replace(mapped, weights=self.emitter.weights)

    def _rewritten(self, node: Node) -> Value:
        """Emit the new form of one node, and return its value."""
        op, scheme = node.op, self._scheme_of(node)
        if isinstance(op, Variable) and op.key in self.schemes:
            self.weights[node] = self._weight(self.schemes[op.key], node)
        elif is_move_of_a_weight(node) and node.inputs[0] in self.weights:
            weight = self.weights[node.inputs[0]]
            self.weights[node] = weight if op.elementwise else op(weight)
        if node in self.weights:
            return self.weights[node].astype(node.type.dtype)
        if scheme and isinstance(op, Gather):
            return op(self.weights[node.inputs[0]], self.new[node.inputs[1]]).astype(node.type.dtype)
        if scheme:
            x, w, *bias = node.inputs
            operands = self._activation(x, [scheme]), self.weights[w], *(self.new[each].astype(f32) for each in bias)
            return op(*operands).astype(node.type.dtype)
        operands = tuple(
            self._activation(x, self.shared[x]).astype(x.type.dtype)
            if x in self.shared and isinstance(op, SHARING_READERS)
            else self.new[x]
            for x in node.inputs
        )
        self.emitter.nodes.append(node.with_inputs(x.node for x in operands))
        return Value(self.emitter, self.emitter.nodes[-1])

    def _switched(self, schemes: list[Scheme], quantized: Value, floats: Value) -> Value:
        """Return `quantized`. With switches, select it only in runs that turn one of these layers on, else `floats`."""
        if self.switches is None:
            return quantized
        is_on, *others = (self.switches[list(self.schemes).index(scheme.layer.key)] for scheme in schemes)
        for other in others:
            is_on |= other
        return Where()(is_on, quantized, floats)

    def _weight(self, scheme: Scheme, variable: Node) -> Value:
        """Emit the variables for a weight's integers and scales, and return the float32 weight that they stand for.

        `variable` is the float weight's node in the old trace. With switches it is kept, for the runs that turn the
        layer off.
        """
        key, emitter = scheme.layer.key, self.emitter
        if self.switches is not None:  # the floats keep their key
            emitter.nodes.append(variable)
            key += "_integers"
        integers, scales = emitter.variable(key, scheme.integers), emitter.variable(key + SCALE, scheme.scales)
        op = Dequantize(axis=1 - scheme.layer.filter_axis, block=scheme.block) if scheme.block else Dequantize()
        zero_points = [emitter.full(u8[scales.shape], UNSIGNED_ZERO)] if integers.dtype is u8 else []
        weight = op(UnpackNibbles()(integers) if scheme.bits == 4 else integers, scales.astype(f32), *zero_points)
        return (
            weight if self.switches is None else self._switched([scheme], weight, Value(emitter, variable).astype(f32))
        )

    def _activation(self, node: Node, schemes: list[Scheme]) -> Value:
        """Return an activation in float32, rounded as the first of these layers' schemes says.

        `node` is the activation in the old trace. In training it is not rounded.
        """
        x, form = self.new[node].astype(f32), schemes[0].activations
        if form == "floats" or not self.has_activations or node.has_empty_value:
            return x
        if (node, form) not in self.rounded:
            self.rounded[node, form] = _rounded(x, form, _is_never_negative(node))
        return self._switched(schemes, self.rounded[node, form], x)


def _rounded(x: Value, form: Activations, is_never_negative: bool) -> Value:
    """Quantize an activation to 8 bits in this form, and return it dequantized again.

    A scale that is found at run time has no zero point. It uses u8 if the activation is never negative, and otherwise
    i8.
    """
    if isinstance(form, FixedScale):
        parameters = x.emitter.constant(form.scale, f32), x.emitter.constant(form.zero_point, u8)
        return Dequantize()(Quantize(u8)(x, *parameters), *parameters)
    axis, depth = x.rank - 1, x.shape[-1]
    is_in_blocks = form == "blocks" and isinstance(depth, int) and depth % BLOCK == 0
    sizes = x if is_never_negative else abs(x)
    if form == "samples":
        largest = sizes.reduce("reduce_max", range(2, x.rank), True).reduce("reduce_max", 1, True)
    elif is_in_blocks:
        largest = sizes.reshape(*x.shape[:-1], depth // BLOCK, BLOCK).reduce("reduce_max", -1, False)
    else:
        largest = sizes.reduce("reduce_max", -1, True)
    dtype, blocks = u8 if is_never_negative else i8, {"axis": axis, "block": BLOCK} if is_in_blocks else {}
    scale = Maximum()(largest * (1 / (255 if is_never_negative else 127)), LEAST_SCALE)
    return Dequantize(**blocks)(Quantize(dtype, **blocks)(x, scale), scale)


def _is_never_negative(node: Node) -> bool:
    if isinstance(node.op, MaxPool | AvgPool | Concat):
        return all(map(_is_never_negative, node.inputs))
    return isinstance(node.op, Relu) or (isinstance(node.op, Clip) and 0 <= node.op.min <= node.op.max)
