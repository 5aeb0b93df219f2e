"""Reads what PyTorch's two exporters record in a file about the module that it comes from."""

from __future__ import annotations

import itertools
import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc import limits
from graphc.frontend.weights import ZERO

# What PyTorch's dynamo exporter records.
KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
SCOPES = "pkg.torch.onnx.name_scopes"
SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
RULE = "pkg.onnxscript.rewriter.rule_name"
BIAS_REMOVED = "RemoveOptionalBiasFrom"  # the start of the rules that drop a bias of zeros
FX_NODE = "pkg.torch.onnx.fx_node"


class Signature:
    """This lists the parameters and buffers of the module that PyTorch's dynamo exporter wrote.

    For a file from any other exporter, it is empty.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        text = _property(graph, SIGNATURE)
        entries = re.findall(r"(\w+): (\w+) target='([^']*)'", text)
        kinds = {value.name: kind for value in graph.value_info if (kind := _property(value, KIND))}
        kinds |= {target: kind for _, kind, target in entries}
        self._by_argument = {argument: target for argument, _, target in entries}
        self.targets = kinds.keys()  # the keys of all of the module's tensors
        self.parameters = {target for target, kind in kinds.items() if kind == "PARAMETER"}
        # For each tensor that the exporter computed, the names of the tensors and of the steps that it came from.
        folded = ((value.name, _property(value, FOLDED_FROM)) for value in graph.value_info)
        self.folded_from = {name: _quoted(names) for name, names in folded if names and entries}
        stored = {tensor.name for tensor in graph.initializer}
        self.dropped = self.targets - stored.union(*self.folded_from.values())  # each of these equals a stored one
        self.computed = {name for node in graph.node for name in node.output}
        self.computed.update(re.findall(r"(\w+): USER_INPUT", text))

    def origins_of(self, name: str) -> list[str]:
        """Return the module's tensors that a stored tensor is, or was computed from."""
        return [each for each in (name, *self.folded_from.get(name, ())) if each in self.targets]

    def parameters_in(self, name: str) -> list[str]:
        """Return the module's parameters that a stored tensor is, or was computed from."""
        return [each for each in self.origins_of(name) if each in self.parameters]

    def has_dropped_parameter(self, module: str) -> bool:
        """Say whether the exporter dropped this submodule's weight or bias for being equal to another stored tensor."""
        return any(f"{module}.{name}" in self.dropped for name in ("weight", "bias"))

    def arguments_of(self, node: onnx.NodeProto) -> list[str] | None:
        """Return the module's tensors that the node's op took in PyTorch, or None if that is not known."""
        is_rewritten = _property(node, RULE) and not _property(node, RULE).startswith(BIAS_REMOVED)
        if not self._by_argument or not _property(node, FX_NODE) or is_rewritten:
            return None
        return [self._by_argument[name] for name in _arguments(node) if name in self._by_argument]

    def takes_nothing_stored(self, node: onnx.NodeProto) -> bool:
        """Say whether the node's op in PyTorch took no tensor that the exporter could have computed ahead of time."""
        arguments = _arguments(node)
        return self.computed.issuperset(arguments) or (node.op_type.endswith("Normalization") and len(arguments) == 1)


def restore_biases(graph: onnx.GraphProto) -> None:
    """Give back to each layer the bias that the dynamo exporter removed for being zeros, so that it can be trained.

    The graph is changed in place: the node gets a third input, an initializer of zeros named `<the bias's key>#zero`.
    """
    nodes = [node for node in graph.node if _property(node, RULE).startswith(BIAS_REMOVED) and len(node.input) == 2]
    if not nodes:
        return
    signature, tensors = Signature(graph), {tensor.name: tensor for tensor in graph.initializer}
    for node in nodes:
        biases = [key for key in signature.arguments_of(node) or () if key in signature.parameters and "bias" in key]
        weight = tensors.get(node.input[1])
        if len(biases) != 1 or weight is None or len(weight.dims) < 2:
            continue
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        is_by_rows = node.op_type == "Conv" or numbers.get("transB")
        count = weight.dims[0] if is_by_rows else weight.dims[1] * numbers.get("group", 1)
        node.input.append(name := biases[0] + ZERO)
        if name not in tensors:
            limits.check_table(count)
            zeros = np.zeros(count, helper.tensor_dtype_to_np_dtype(weight.data_type))
            graph.initializer.append(tensors.setdefault(name, numpy_helper.from_array(zeros, name)))


def _arguments(node: onnx.NodeProto) -> list[str]:
    """Return the names of the FX values that the node's op took in PyTorch, as the dynamo exporter recorded them."""
    op, _, arguments = _property(node, FX_NODE).partition("(args")
    is_part_of_group_norm = node.op_type == "InstanceNormalization" and "group_norm" in op  # it takes only literals
    return [] if is_part_of_group_norm else re.findall(r"%(\w+)", arguments)


def layer_of(node: onnx.NodeProto) -> str:
    """Return a string that identifies the node's layer. It is equal for two calls of one layer, if the file records
    that.

    If the file records no layer, the string is the name of the node's first output.
    """
    return str(_property(node, SCOPES).rpartition(",")[0] or node.output[0])


def _quoted(text: str) -> list[str]:
    """Return the names in a list of strings as Python prints it."""
    return re.findall(r"'([^']*)'", text)


def module_of(node: onnx.NodeProto) -> str:
    """Return the path of the PyTorch module that the node comes from, such as `layers.0.q_proj`, or "" if it is not
    known.
    """
    if scopes := _property(node, SCOPES):
        return str(["", "", *_quoted(scopes)][-2])
    names = str(node.name).split("/")[1:-1]  # TorchScript writes /layers/layers.0/q_proj/MatMul
    return ".".join(
        name
        for name, inner in itertools.zip_longest(names, names[1:], fillvalue="")
        if not inner.startswith(f"{name}.")
    )


def has_folded_batch_norms(nodes: list[onnx.NodeProto]) -> bool:
    """Say whether the exporter seems to have folded a batch norm into the layer before it.

    The dynamo exporter names the rule that it applied. The TorchScript exporter gives a folded filter and bias new
    names.
    """
    return any(
        any(p.key == RULE and "FuseBatchNorm" in p.value for p in node.metadata_props)
        or (node.op_type == "Conv" and sum(name.startswith("onnx::Conv_") for name in node.input[1:]) == 2)
        for node in nodes
    )


def is_activation(clip: onnx.NodeProto, bounds: tuple[float, float]) -> bool:
    """Say whether a Clip was a ReLU6 or a hard tanh, and not a clamp. Their gradients differ at the bounds.

    The dynamo exporter's record of the node decides. Where that names neither, only `bounds` of (0, 6) count as one.
    """
    source = _property(clip, FX_NODE)
    if "aten.clamp" in source:
        return False
    return "aten.hardtanh" in source or bounds == (0, 6)


def has_made_up_name(name: str) -> bool:
    """Say whether an exporter made up this tensor name, as it does for a weight that it transposes ahead of time."""
    return bool(re.fullmatch(r"(onnx::\w+|val|permute|t|transpose)_\d+|permute|t|\d+", name))


def _property(proto: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto, key: str) -> str:
    return next((str(entry.value) for entry in proto.metadata_props if entry.key == key), "")
