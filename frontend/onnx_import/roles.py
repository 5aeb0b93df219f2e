"""What a file tells about its initializers: which are weights, and which layer a node belongs to."""

from __future__ import annotations

import itertools
import math
import re

import onnx

LAYERS = (
    "Conv",
    "ConvTranspose",
    "Gemm",
    "PRelu",
    "BatchNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "LSTM",
    "GRU",
    "RNN",
)
RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand")
# What PyTorch's dynamo exporter records.
KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
SCOPES = "pkg.torch.onnx.name_scopes"
SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
RULE = "pkg.onnxscript.rewriter.rule_name"
FX_NODE = "pkg.torch.onnx.fx_node"


class Roles:
    def __init__(self, model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
        graph = model.graph
        kinds = {value.name: p.value for value in graph.value_info for p in value.metadata_props if p.key == KIND}
        self.from_pytorch = model.producer_name == "pytorch"
        self.torchscript = self.from_pytorch and not any(node.metadata_props for node in graph.node)
        signature = _property(graph, SIGNATURE)
        self._parameters = set(re.findall(r"PARAMETER target='([^']*)'", signature))
        self._stored = {tensor.name for tensor in graph.initializer}
        folded = {
            value.name: p.value for value in graph.value_info for p in value.metadata_props if p.key == FOLDED_FROM
        }
        # What the exporter computed from no parameter, such as the cosines of rotary embeddings. A number is no table.
        self.tables = {
            name for name, text in folded.items() if signature and self._parameters.isdisjoint(_quoted(text))
        } - {tensor.name for tensor in graph.initializer if math.prod(tensor.dims) == 1}
        self.buffers = {name for name, kind in kinds.items() if kind != "PARAMETER"} | self.tables
        self._weights = (kinds.keys() - self.buffers) | _layer_weights(graph, nodes)

    def is_weight(self, name: str) -> bool:
        """For a tensor of one element, which could also be a literal. TorchScript's literals have generated names."""
        return name in self._weights or (self.torchscript and not name.startswith(("onnx::", "/")))

    def is_own_parameter(self, name: str, node: onnx.NodeProto) -> bool:
        """Whether it is a parameter of the node's module, or stands for an equal one that the exporter dropped."""
        own = f"{module_of(node)}.{name.rpartition('.')[2]}" if name in self._parameters else ""
        return own in self._parameters and (own == name or own not in self._stored)

    def layer_of(self, node: onnx.NodeProto) -> str:
        """Equal for two calls of one layer, which share their weights whatever the values are."""
        if self.torchscript:
            return ""  # it marks merged tensors with Identity, so any other reuse is sharing
        scopes = _property(node, SCOPES)
        return str(scopes.rpartition(",")[0] or node.output[0])


def _quoted(text: str) -> list[str]:
    """The names in a list as Python prints it."""
    return re.findall(r"'([^']*)'", text)


def module_of(node: onnx.NodeProto) -> str:
    """The path of the PyTorch module that the node comes from, such as `layers.0.q_proj`; empty if it is not known."""
    if scopes := _property(node, SCOPES):
        return str(["", "", *_quoted(scopes)][-2])
    names = str(node.name).split("/")[1:-1]  # TorchScript writes /layers/layers.0/q_proj/MatMul
    return ".".join(
        name
        for name, inner in itertools.zip_longest(names, names[1:], fillvalue="")
        if not inner.startswith(f"{name}.")
    )


def has_folded_batch_norms(nodes: list[onnx.NodeProto]) -> bool:
    """The dynamo exporter names the rule that it applied. TorchScript's gives a folded filter and bias new names."""
    return any(
        any(p.key == RULE and "FuseBatchNorm" in p.value for p in node.metadata_props)
        or (node.op_type == "Conv" and sum(name.startswith("onnx::Conv_") for name in node.input[1:]) == 2)
        for node in nodes
    )


def is_activation(clip: onnx.NodeProto, bounds: tuple[float, float]) -> bool:
    """Whether a Clip was a ReLU6 or a hard tanh, and not a clamp: their gradients differ at the bounds."""
    source = _property(clip, FX_NODE)
    if "aten.clamp" in source:
        return False
    return "aten.hardtanh" in source or bounds == (0, 6)


def _layer_weights(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> set[str]:
    """The names that reach a layer as its weight or bias, maybe reshaped."""
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    dense = {node.output[0] for node in nodes if node.op_type == "MatMul" and ranks.keys() & set(node.input)}
    weights: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in LAYERS:
            weights.update(node.input[1:3])
        elif node.op_type == "MatMul" or (node.op_type == "Add" and dense.intersection(node.input)):
            weights.update(name for name in node.input if ranks.get(name))
        elif node.op_type in RESHAPES and weights.intersection(node.output):
            weights.update(node.input[:1])
    return weights


def has_made_up_name(name: str) -> bool:
    """An exporter that transposes a weight ahead of time drops its name."""
    return bool(re.fullmatch(r"(onnx::\w+|val|permute|t|transpose)_\d+|permute|t|\d+", name))


def _property(proto: onnx.GraphProto | onnx.NodeProto, key: str) -> str:
    return next((str(entry.value) for entry in proto.metadata_props if entry.key == key), "")
