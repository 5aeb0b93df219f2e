"""Brings a model into the form that the converters take: no functions, and its nodes in order."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterable

import onnx
import onnx.inliner

from graphc import limits
from graphc.backend.fragments import all_nodes, domain_of, given_names, opsets_of, read_names, subgraphs
from graphc.support.errors import GraphcError, listing, require

OPSET_PROPERTY = "graphc.opset"  # on a node from a function that imports its domain at another version than the model


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), "") or node.op_type)


def opsets_for(node: onnx.NodeProto, of_model: dict[str, int]) -> dict[str, int]:
    """Return the opset version of each domain for a node: the model's, unless the node was inlined from a function with
    others.
    """
    tagged = ((inner, entry) for inner in all_nodes([node]) for entry in inner.metadata_props)
    return of_model | {domain_of(inner): int(entry.value) for inner, entry in tagged if entry.key == OPSET_PROPERTY}


def check_nesting(nodes: Iterable[onnx.NodeProto], depth: int = 1) -> None:
    """Refuse subgraphs that are nested more deeply than the limit."""
    for node in nodes:
        for graph in subgraphs(node):
            if depth > limits.SUBGRAPH_DEPTH:
                limit = f"the limit is {limits.SUBGRAPH_DEPTH}"
                raise GraphcError(f"too many subgraphs inside one another at the node '{name_of(node)}': {limit}")
            check_nesting(graph.node, depth + 1)


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its local functions inlined. A node records its function's opset if the model's differs.

    A model without functions is returned as it is. Otherwise the argument's own opsets and nodes are changed too.
    """
    if not model.functions:
        return model
    import onnx_ir  # it takes 40 MiB and half a second, which other models are spared
    from onnx_ir.passes.common import InlinePass

    _check_inlined_size(model)
    opsets = opsets_of(model)
    for function in model.functions:
        require(set(function.input).isdisjoint(function.output), f"the function {function.name} returns its own input")
        own = opsets_of(function)
        for node in all_nodes(function.node):
            version = own.get(domain_of(node))
            if version and version != opsets.setdefault(domain_of(node), version):
                node.metadata_props.add(key=OPSET_PROPERTY, value=str(version))
    for each in model, *model.functions:
        del each.opset_import[:]
        each.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in opsets.items())
    attributes = (each for function in model.functions for node in all_nodes(function.node) for each in node.attribute)
    if any(each.ref_attr_name and each.type == onnx.AttributeProto.GRAPH for each in attributes):
        return onnx.inliner.inline_local_functions(model)  # onnx-ir cannot pass a graph to a function
    return onnx_ir.to_proto(InlinePass()(onnx_ir.from_proto(model)).model)


def _check_inlined_size(model: onnx.ModelProto) -> None:
    """Refuse a model whose functions are recursive, or would give too many nodes once they are inlined."""

    def calls(nodes: Iterable[onnx.NodeProto]) -> list[str]:
        return [f"{node.domain}.{node.op_type}:{node.overload}" for node in all_nodes(nodes)]

    bodies = {f"{each.domain}.{each.name}:{each.overload}": calls(each.node) for each in model.functions}
    counts: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(bodies).static_order():
            counts[name] = sum(counts[inner] for inner in bodies[name]) if name in bodies else 1
    except graphlib.CycleError as error:
        raise GraphcError(f"the function {error.args[1][0].rstrip(':')} calls itself") from None
    total = sum(counts.get(name, 1) for name in calls(model.graph.node))
    limits.check(total, limits.NODES, "nodes once the functions are inlined")


def ordered_nodes(graph: onnx.GraphProto, results: list[str], outer: Collection[str] = ()) -> list[onnx.NodeProto]:
    """Return the nodes that `results` need, each after its inputs, and in the file's order if that order is valid.

    `outer` names the values of enclosing graphs that a subgraph may read. A cycle is an error, and so is a value that
    is defined twice, or needed and not defined.
    """
    given = given_names(graph)
    nodes, makers = list(graph.node), dict[str, int]()
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            require(name not in makers and name not in given, f"the value '{name}' is defined twice")
            makers[name] = index
    needs: dict[int, list[int]] = {}
    wanted = [(name, "an output") for name in results]
    while wanted:
        name, reader = wanted.pop()
        require(
            name in makers or name in given or name in outer, f"nothing defines the value '{name}', which is {reader}"
        )
        if name in makers and makers[name] not in needs:
            node = nodes[makers[name]]
            inputs = read_names(node)
            needs[makers[name]] = [makers[x] for x in inputs if x in makers]
            wanted += [(x, f"read by the node '{name_of(node)}'") for x in inputs]
    if all(other < index for index, others in needs.items() for other in others):
        return [nodes[index] for index in sorted(needs)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise GraphcError(
            f"the graph has a cycle through {listing([name_of(nodes[i]) for i in error.args[1][1:]])}"
        ) from None
