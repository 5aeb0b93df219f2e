"""Finds everything in an ONNX model that graphc cannot take, so that one error can list it all."""

from __future__ import annotations

import graphlib
from collections import defaultdict

import onnx

from graphc.errors import GraphcError, listing, require
from graphc.frontend.onnx_import.registry import CONVERTERS, DTYPES


def label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def ordered_nodes(graph: onnx.GraphProto, results: list[str]) -> list[onnx.NodeProto]:
    """The nodes that `results` need, each after its inputs, and in the file's order where that is valid."""
    given = {each.name for each in (*graph.input, *graph.initializer)} | {
        each.values.name for each in graph.sparse_initializer
    }
    nodes, makers = list(graph.node), dict[str, int]()
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            require(name not in makers and name not in given, f"the value '{name}' is defined twice")
            makers[name] = index
    needs: dict[int, list[int]] = {}
    wanted = list(results)
    while wanted:
        name = wanted.pop()
        require(name in makers or name in given, f"nothing defines the value '{name}'")
        if name in makers and makers[name] not in needs:
            inputs = list(filter(None, nodes[makers[name]].input))
            needs[makers[name]] = [makers[x] for x in inputs if x in makers]
            wanted += inputs
    if all(other < index for index, others in needs.items() for other in others):
        return [nodes[index] for index in sorted(needs)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise GraphcError(
            f"the graph has a cycle through {listing([label(nodes[i]) for i in error.args[1][1:]])}"
        ) from None


def check_supported(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], results: list[str]) -> None:
    problems: defaultdict[str, list[str]] = defaultdict(list)

    def check_dtype(number: int, where: str) -> None:
        if number not in DTYPES:
            known = number in onnx.TensorProto.DataType.values()
            problems[f"dtype {onnx.TensorProto.DataType.Name(number).lower() if known else number}"].append(where)

    for value in (
        *graph.input,
        *(value for value in graph.output if value.name in results and value not in graph.input),
    ):
        kind = value.type.WhichOneof("value")
        if kind not in ("tensor_type", None):
            problems[f"a {kind.removesuffix('_type')} value"].append(value.name)
        elif value.type.tensor_type.elem_type or value in graph.input:
            check_dtype(value.type.tensor_type.elem_type, value.name)
    used = {name for node in nodes for name in node.input} | set(results)
    for tensor in graph.initializer:
        if tensor.name in used:
            check_dtype(tensor.data_type, tensor.name)
    for sparse in graph.sparse_initializer:
        problems["a sparse initializer"].append(sparse.values.name)
    for node in nodes:
        standard = node.domain in ("", "ai.onnx")
        if not standard or node.op_type not in CONVERTERS:
            problems[f"op {'' if standard else node.domain + '.'}{node.op_type}"].append(label(node))
            continue
        attributes, found = CONVERTERS[node.op_type].attributes(node)
        for problem in found:
            problems[problem].append(label(node))
        if "to" in attributes:
            check_dtype(attributes["to"], label(node))
        if isinstance(attributes.get("value"), onnx.TensorProto):
            check_dtype(attributes["value"].data_type, label(node))
    if problems:
        notes = [f"{problem} ({len(places)}): {listing(places, 4)}" for problem, places in sorted(problems.items())]
        raise GraphcError("it uses what graphc does not support", notes=notes)
