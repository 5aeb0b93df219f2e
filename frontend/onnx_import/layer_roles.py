"""Tells the weights of layers from buffers and literals, in a file that marks neither."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx

from graphc.frontend.onnx_import.exporters import has_made_up_name
from graphc.frontend.onnx_import.registry import CONVERTERS
from graphc.ir import Array, Lazy

# The inputs at which each layer takes its weights.
WEIGHT_INPUTS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "PRelu", "RMSNormalization", "GroupNormalization"], (1, 2)),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization", "LayerNormalization"], (1, 2)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2, 3)),
    **dict.fromkeys(["Gemm", "MatMul", "Einsum"], (0, 1, 2)),
}
PRODUCTS = ("MatMul", "Einsum", "Gemm", "Conv", "ConvTranspose")
MOST_READ = 1 << 16  # elements of a weight without a name; reading all larger ones would slow every load
LOOKUPS = ("Gather", "GatherND")
# These only move the elements of their first input.
MOVES = (
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Cast", "CastLike",
    "Slice", "Split", "Pad", "Dropout",
)  # fmt: skip
# The last part of a name that PyTorch's layers, and the common libraries of models, give to a parameter.
PARAMETER_NAME = re.compile(
    r"(in_proj_|[qkv]_proj_)?(weight|bias)(_[gvk]|_orig|_(ih|hh|hr)(_l\d+)?(_reverse)?)?|original\d?"
    r"|(gamma|beta|lambda)_?\d*|layer_scale(_\w+)?|logit_(scale|bias)"
    r"|(cls|class|dist|distillation|mask|reg|register)_(tokens?|embedding)"
    r"|(absolute_)?pos(ition|itional)?_emb(ed|edding|eddings)?|relative_position_bias_table"
)
ROLE_IN_NAME = re.compile(r"pos|place|emb|token|cls|class|quer|latent|scale|gain|gamma|bias")


class LayerRoles:
    """This judges whether a stored float tensor is a parameter, by the nodes that take it, its name and its values."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], tensors: Mapping[str, Lazy], named_by_key: bool) -> None:
        """Index the nodes by their inputs and outputs.

        `named_by_key` says that a tensor's name is its key in a PyTorch module, unless the exporter made the name up.
        """
        self._tensors, self._named_by_key = tensors, named_by_key
        self._makers = {name: node for node in nodes for name in node.output}
        self._takers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._stored = set(tensors)  # it also gets each value that depends on no input's contents
        for node in nodes:
            if node.op_type == "Identity" and node.output[0] in tensors:
                continue  # a copy is a tensor of its own
            for index, name in enumerate(node.input):
                self._takers[name].append((node, index))
            if node.op_type in ("Shape", "Size") or self._stored.issuperset(filter(None, node.input)):
                self._stored.update(node.output)

    def is_parameter(self, name: str) -> bool:
        """Say whether a stored tensor looks like a parameter that training should update."""
        data = self._tensors[name]
        is_key = self._named_by_key and not has_made_up_name(name)
        has_usual_name = bool(PARAMETER_NAME.fullmatch(re.split(r"[./]", name)[-1]))
        uses = list(self._uses(name))
        if any(self._is_in_a_layer(data, node, index) for node, index in uses):
            if is_key:
                is_suspect = data.type.size != 1 and not re.search("weight|bias", name.rpartition(".")[2])
            else:  # the exporter may have computed it from a buffer
                is_suspect = self._named_by_key and not _is_vector(data) and int(data.type.size) <= MOST_READ
            return not (is_suspect and _looks_computed(data.load()))
        if data.type.size == 1:
            return is_key and has_usual_name
        if any(self._is_gain_or_shift(node, index) for node, index in uses) and _is_vector(data):
            return has_usual_name or not is_key or not _looks_computed(data.load())
        # A buffer may well stand beside a layer, so there a key must also hint at that role.
        may_be_beside = not is_key or ROLE_IN_NAME.search(name.rpartition(".")[2])
        is_beside = may_be_beside and any(self._is_beside_a_layer(data, *use) for use in uses)
        return bool(has_usual_name or is_beside) and not _looks_computed(data.load())

    def _uses(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """Yield each node that computes with the tensor, and the index of that input. It looks through the ops in
        `MOVES`, which reshape, slice or cast a value.
        """
        names, seen = [name], {name}
        while names:
            for node, index in self._takers[names.pop()]:
                is_joined = node.op_type == "Concat" and node.output[0] in self._stored
                if is_joined or (node.op_type in MOVES and index == 0):
                    names += set(node.output) - seen
                    seen.update(node.output)
                else:
                    yield node, index

    def _maker(self, name: str, kinds: Collection[str]) -> onnx.NodeProto | None:
        """Return the node that computes a value if its op is one of `kinds`, or else None. It looks through the ops in
        `MOVES`, which reshape, slice or cast a value.
        """
        while (node := self._makers.get(name)) and node.op_type in MOVES and node.input:
            name = node.input[0]
        return node if node and node.op_type in kinds else None

    def _is_in_a_layer(self, data: Lazy, node: onnx.NodeProto, index: int) -> bool:
        """Say whether the input is a layer's weight, an embedding's table, or a bias added to a product that
        has none.
        """
        if index in WEIGHT_INPUTS.get(node.op_type, ()):
            return True
        if node.op_type in LOOKUPS:
            return index == 0 and data.type.rank >= 2 and data.type.size != 1
        if node.op_type == "Add" and data.type.rank and _is_vector(data):
            product = self._maker(_other(node, index), PRODUCTS if data.type.size != 1 else ["MatMul"])
            return bool(product and not any(product.input[2:]) and self._stored.intersection(product.input))
        # A node that graphc does not know has no gradient, and the error for that says more.
        return node.op_type not in CONVERTERS and data.type.size != 1

    def _is_gain_or_shift(self, node: onnx.NodeProto, index: int) -> bool:
        """Say whether the input is the gain or the shift of a norm that is written out in several nodes."""
        if node.op_type == "Mul":
            return self._is_normalized(_other(node, index))
        gain = self._maker(_other(node, index), ["Mul"]) if node.op_type == "Add" else None
        return bool(
            gain and any(x in self._stored and self._is_gain_or_shift(gain, i) for i, x in enumerate(gain.input))
        )

    def _is_normalized(self, name: str) -> bool:
        """Say whether the value comes from a division by a square root, or from the norm that exporters write for a
        group norm.
        """
        if self._maker(name, ["InstanceNormalization"]):
            return self._makers[name].op_type == "Reshape"
        if not (node := self._maker(name, ["Div", "Mul"])):
            return False
        inverses = filter(None, (self._maker(x, ["Div", "Reciprocal"]) for x in node.input))
        divisors = node.input[1:] if node.op_type == "Div" else [inverse.input[-1] for inverse in inverses]
        return any(x not in self._stored and self._maker(x, ["Sqrt"]) for x in divisors)

    def _is_beside_a_layer(self, data: Lazy, node: onnx.NodeProto, index: int) -> bool:
        """Say whether the input is a class token, a table of positions or of attention biases, or a layer scale."""
        if node.op_type == "Concat":
            return data.type.rank >= 2 and _is_vector(data)
        if node.op_type not in ("Add", "Mul"):
            return False
        other = _other(node, index)
        if node.op_type == "Add" and not _is_vector(data):
            return self._named_by_key or bool(self._maker(other, CONVERTERS))  # else not on an input of the model
        if node.op_type == "Add":  # the shift of a scale layer
            scale = self._maker(other, ["Mul"])
            return bool(scale and any(self._maker(x, ["BatchNormalization"]) for x in scale.input))
        sums = [_other(taker, at) for taker, at in self._uses(node.output[0]) if taker.op_type == "Add"]
        if self._maker(other, ["BatchNormalization"]):
            return not self._stored.isdisjoint(sums)
        return _is_vector(data) and not self._stored.issuperset(sums) and bool(self._maker(other, [*PRODUCTS, "Add"]))


def _other(node: onnx.NodeProto, index: int) -> str:
    """Return the name of the node's other operand than `index`, or "" unless the node has exactly two."""
    return str(node.input[1 - index]) if len(node.input) == 2 else ""


def _is_vector(data: Lazy) -> bool:
    return sum(size != 1 for size in data.type.shape) <= 1


def _looks_computed(values: Array) -> bool:
    """Say whether the values look like those of a mask, a fixed filter or a table of sines.

    Training leaves no such numbers. Zeros and vectors of equal values do not count, since training starts from them.
    """
    values = values.astype(np.float64)
    if not np.isfinite(values).all():
        return True
    if values.min() == values.max():
        return bool(values.any()) and values.squeeze().ndim > 1
    is_round = np.mod(values, 1 / 16) == 0
    return bool(is_round.mean() > 0.4 or (values.max() == 1 and values.min() >= -1 and (values == 0).any()))
