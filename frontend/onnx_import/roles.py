"""What a file tells about its initializers: which are weights, and which layer a node belongs to."""

from __future__ import annotations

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
FX_NODE = "pkg.torch.onnx.fx_node"


class Roles:
    def __init__(self, model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
        graph = model.graph
        kinds = {value.name: p.value for value in graph.value_info for p in value.metadata_props if p.key == KIND}
        self.from_pytorch = model.producer_name == "pytorch"
        self.torchscript = self.from_pytorch and not any(node.metadata_props for node in graph.node)
        self.buffers = {name for name, kind in kinds.items() if kind != "PARAMETER"}
        self._weights = (kinds.keys() - self.buffers) | _layer_weights(graph, nodes)

    def is_weight(self, name: str) -> bool:
        """For a tensor of one element, which could also be a literal. TorchScript's literals have generated names."""
        return name in self._weights or (self.torchscript and not name.startswith(("onnx::", "/")))

    def layer_of(self, node: onnx.NodeProto) -> str:
        """Equal for two calls of one layer, which share their weights whatever the values are."""
        if self.torchscript:
            return ""  # it marks merged tensors with Identity, so any other reuse is sharing
        scopes = next((p.value for p in node.metadata_props if p.key == SCOPES), "")
        return str(scopes.rpartition(",")[0] or node.output[0])


def is_activation(clip: onnx.NodeProto, bounds: tuple[float, float]) -> bool:
    """Whether a Clip was a ReLU6 or a hard tanh, and not a clamp: their gradients differ at the bounds."""
    source = next((p.value for p in clip.metadata_props if p.key == FX_NODE), "")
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
