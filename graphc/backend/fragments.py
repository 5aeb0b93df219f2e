"""Builds, inspects and renames fragments, which are the small ONNX models that opaque ops hold in base64."""

from __future__ import annotations

import base64
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import helper

from graphc.ops.opaque import Opaque
from graphc.support.errors import require
from graphc.support.files import reading

Opsets = Mapping[str, int]  # versions by domain; the standard one is ""


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def label_of(node: onnx.NodeProto) -> str:
    """Return the node's op type, with its domain in front unless that is the standard domain."""
    return f"{node.domain}.{node.op_type}" if domain_of(node) else str(node.op_type)


def opsets_of(model: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and the nodes of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in all_nodes(graph.node):
        yield from subgraphs(node)


def all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for each in all_graphs(graph):
        yield from each.initializer
        sparse = list(each.sparse_initializer)
        for attribute in (attribute for node in each.node for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors)
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def given_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the graph's inputs and initializers, which are the values that no node computes."""
    tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return {value.name for value in graph.input} | {tensor.name for tensor in tensors}


def read_names(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node reads, each once: its inputs, and then the values that its subgraphs capture."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = given_names(graph).union(*(inner.output for inner in graph.node))
        wanted = [*(name for inner in graph.node for name in read_names(inner)), *(y.name for y in graph.output)]
        names += [name for name in wanted if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def rename(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    """Change the name of every value in place, in the subgraphs too. `new_name` is called for each use of a name."""
    for each in all_graphs(graph):
        for node in each.node:
            for names in node.input, node.output:
                names[:] = [name and new_name(name) for name in names]
        for value in (*each.input, *each.output, *each.value_info):
            value.name = new_name(value.name)
        for tensor in (*each.initializer, *(sparse.values for sparse in each.sparse_initializer)):
            tensor.name = new_name(tensor.name)


def model_of(graph: onnx.GraphProto, opsets: Opsets) -> onnx.ModelProto:
    """Wrap a graph in a model that imports just the domains in use, and has the lowest IR version that allows them.

    A domain that `opsets` lacks is imported at version 1.
    """
    domains = {"", *(domain_of(node) for node in all_nodes(graph.node))}
    imports = [helper.make_opsetid(domain, opsets.get(domain, 1)) for domain in sorted(domains)]
    version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return helper.make_model(graph, opset_imports=imports, ir_version=max(version, 4), producer_name="graphc")


def fragment_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    opsets: Opsets,
    initializers: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """Return a fragment that holds these nodes. Its outputs are the last node's outputs, still without types."""
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output if name]
    model = model_of(helper.make_graph(nodes, "fragment", inputs, outputs, initializers), opsets)
    for node in all_nodes(model.graph.node):
        for field in "doc_string", "metadata_props":  # an exporter's stack traces
            node.ClearField(field)
    return model


def encoded(model: onnx.ModelProto) -> str:
    """Return the fragment as the base64 text that an opaque op holds."""
    return base64.b64encode(model.SerializeToString()).decode()


def decoded(op: Opaque) -> onnx.ModelProto:
    """Return the op's fragment as an ONNX model, or raise if it is not valid.

    A fragment may come from IR text, which anyone can write. So external data is refused: onnxruntime would read any
    file that the fragment named.
    """
    with reading(f"the fragment of {op.label}", "an ONNX model"):
        model = onnx.load_model_from_string(base64.b64decode(op.fragment))
    is_whole = not model.functions and not any(tensor.external_data for tensor in all_tensors(model.graph))
    is_valid = "" in opsets_of(model) and model.graph.node and len(model.graph.output) == len(op.types)
    require(is_whole and is_valid, f"the fragment of {op.label} is not valid")
    return model


def with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Return a model with the same nodes, declared at another version of the standard domain."""
    return model_of(copy.copy(model.graph), {**opsets_of(model), "": opset})
