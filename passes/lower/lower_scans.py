"""Writes each scan as ONNX's `Scan`, which from there on is an opaque node."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from onnx import helper

from graphc.backend.dataflow import to_onnx
from graphc.backend.fragments import encoded, fragment_of
from graphc.backend.onnx_types import ranked_value_info
from graphc.backend.opsets import OPSET
from graphc.ir import Graph, Input, Node, TensorType, Value
from graphc.ir.dims import named
from graphc.ir.graph import make_node
from graphc.ir.types import size_sources
from graphc.ops.opaque import Opaque
from graphc.ops.scan import Scan
from graphc.ops.shapes import Iota
from graphc.passes.lower.expand import expand
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.portable import PORTABLE


@register_pass()
def lower_scans(graph: Graph, log: PassLog) -> Graph:
    """Replace each loop over time that has no generated kernel with an opaque node that holds ONNX's `Scan`."""

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if type(node.op) is not Scan:
            return None
        log.applied["scan"] += 1
        sizes = [r.emit(Iota(named(name))) for name in _untold_sizes(node.op.body.graph)]
        return r.emit_all(_as_onnx(node.op, node, [x.type for x in sizes]), *r.values(node), *sizes)

    return rewrite(graph, rule) if graph.has(Scan) else graph


def _untold_sizes(body: Graph) -> list[str]:
    """Return the named dimensions that the body uses, but that no axis of an operand is a multiple of."""
    told = size_sources({key: x.type for key, x in body.inputs.items()})
    return list(dict.fromkeys(name for x in body.nodes for name in x.dim_names if name not in told))


def _as_onnx(op: Scan, node: Node, sizes: Sequence[TensorType]) -> Opaque:
    """Return the opaque op that holds this scan as ONNX's `Scan`.

    `sizes` holds the types of further operands, whose lengths tell the body its other sizes.
    """
    further = (make_node(Input(type, f"size{index}"), [], node.origin) for index, type in enumerate(sizes))
    graph = dataclasses.replace(op.body.graph, nodes=(*op.body.graph.nodes, *further))
    body = to_onnx(expand(graph, PassLog(), PORTABLE))[0].graph
    passed = op.carried + op.sliced
    names = [*(f"operand{index}" for index in range(passed)), *(value.name for value in body.input[passed:])]
    del body.input[passed:]  # the body captures these
    results = [f"result{index}" for index in range(len(node.types))]
    directions: dict[str, Any] = {"scan_input_directions": [int(op.reverse)] * op.sliced}
    if len(results) > op.carried:
        directions["scan_output_directions"] = [int(op.reverse)] * (len(results) - op.carried)
    proto = helper.make_node("Scan", names[:passed], results, body=body, num_scan_inputs=op.sliced, **directions)
    model = fragment_of([proto], list(map(ranked_value_info, names, [*node.input_types, *sizes])), {"": OPSET})
    return Opaque("Scan", encoded(model), node.types)
