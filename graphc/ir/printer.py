"""Writes the text form of a graph."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from graphc.ir.graph import Graph, Node
from graphc.ir.origin import Origin
from graphc.ir.split_request import SplitRequest


def format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return repr(value).replace("\n", "\n  ")  # a body's lines are indented


def format_graph(
    graph: Graph,
    origins: bool = False,
    comment: Callable[[Node], str] | None = None,
    file_name: Callable[[str], str] = str,
) -> str:
    """Return the graph as text that `parse_graph` reads back. Small constants show their data, and weights their keys.

    With `origins`, each line says where it comes from, with paths passed through `file_name`. `comment` gives a comment
    for the end of each node's line.
    """
    numbers = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = [f"graph {format_value(graph.name)} {{"]

    def where(origin: Origin) -> str:
        if not origins or not str(origin):
            return ""
        place = origin.location
        at = f" {format_value(file_name(place.file))}:{place.line}:{place.column}" if place else ""
        return f" @ {format_value(origin.scope)}{at}"

    lines += [f"  guard {guard} {format_value(guard.reason)}{where(guard.origin)}" for guard in graph.guards]
    lines += [f"  dim {name}" for name in graph.given_dims]
    lines += [f"  bound {name} = {size}" for name, size in graph.bounds.items()]
    splits: dict[SplitRequest, str] = {}
    for request in dict.fromkeys(node.request for node in graph.nodes if node.request):
        splits[request] = f"${len(splits)}"
        operands = ", ".join(map(str, request.operands))
        lines.append(f"  split {splits[request]} = {format_value(request.counts)} of ({operands})")
    for node in graph.nodes:
        arguments = [numbers[x] for x in node.inputs]
        arguments += [f"{name}={format_value(value)}" for name, value in node.op.attributes().items()]
        line = f"  {numbers[node]} = {node.op.name}({', '.join(arguments)}) : {', '.join(map(str, node.types))}"
        if node.request:
            line += f" {splits[node.request]}"
        line += where(node.origin)
        if comment and (text := comment(node)):
            line += f"  # {text}"
        lines.append(line)
    lines += [f"  output {format_value(name)} = {numbers[node]}" for name, node in graph.outputs.items()]
    lines += [f"  update {format_value(key)} = {numbers[node]}" for key, node in graph.updates.items()]
    return "\n".join([*lines, "}\n"])
