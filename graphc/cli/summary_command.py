"""`graphc summary` lists a model's layers with their results, parameters and operations."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from graphc.cli import flags, output
from graphc.cli.output import say, say_lines
from graphc.support.units import format_bytes

if TYPE_CHECKING:
    from graphc.ir import Graph, Node


def _figures(nodes: list[Node], graph: Graph) -> dict[str, int]:
    """Return the trainable parameters, the operations in products, and the variables' bytes of these nodes."""
    from graphc.ir import Variable

    variables = [node for node in nodes if isinstance(node.op, Variable)]
    trainable = set(graph.trainable.values())
    return {
        "parameters": sum(int(node.type.size) for node in variables if node in trainable),
        "operations": sum(2 * node.op.products(node.type, *node.input_types) for node in nodes),
        "stored_bytes": sum(node.type.nbytes for node in variables),
    }


def _layers(graph: Graph, depth: int | None) -> list[dict[str, Any]]:
    """Return a row of figures for each layer, with scopes cut off at `depth` levels, or whole if that is None.

    A variable counts for the first layer that reads it. What lies in no layer counts for a row with an empty name.
    """
    from graphc.frontend.watching import layer_results, scopes_of

    layer_of: dict[Node, str] = {}
    for node in graph.nodes:
        if node.inputs and (scopes := scopes_of(node)[:depth]):
            layer_of[node] = scopes[-1]
    for node in reversed(graph.nodes):
        if node in layer_of:
            layer_of |= {x: layer_of[node] for x in node.inputs if not x.inputs}
    members: dict[str, list[Node]] = {layer_of[node]: [] for node in graph.nodes if node in layer_of and node.inputs}
    for node in graph.nodes:
        members.setdefault(layer_of.get(node, ""), []).append(node)
    results = layer_results(graph)
    rows = [
        {"layer": name, "result": str(results[name].type) if name in results else ""} | _figures(nodes, graph)
        for name, nodes in members.items()
    ]
    return [row for row in rows if row["layer"] or row["operations"] or row["stored_bytes"]]


def summary(
    source: flags.Source,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    weights: flags.Weights = None,
    depth: Annotated[int | None, Option(min=1, help="Join the layers below this many levels of names.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List each layer's result, parameters, operations and stored bytes.

    Example: graphc summary net.dsl --dim N=8
    """
    from graphc.frontend.model import definition_of

    model = definition_of(flags.load_model(source, weights, flags.sizes(dim), sets, 0))
    sizes = model.inference.smallest_sizes(model.dims)
    graph = model.inference.at(sizes).bind(sizes)
    layers, total = _layers(graph, depth), _figures(list(graph.nodes), graph)
    if as_json:
        say_lines(json.dumps({"model": model.name, "dims": sizes, "layers": layers, **total}, indent=1))
        return
    say(model.name + "".join(f"  {name}={size}" for name, size in sizes.items()))
    rows = [
        (
            row["layer"] or "(no layer)",
            row["result"],
            f"{row['parameters']:13,}",
            f"{row['operations']:17,}",
            f"{format_bytes(row['stored_bytes']):>10}",
        )
        for row in [*layers, {"layer": "total", "result": "", **total}]
    ]
    output.table([("layer", "result", f"{'parameters':>13}", f"{'operations':>17}", f"{'stored':>10}"), *rows])
