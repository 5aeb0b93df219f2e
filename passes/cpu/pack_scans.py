"""Gives recurrent layers and their gradients to the CPU's template for scans."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import Constant, Emitter, Graph, Input, Node, Value
from graphc.ir.body import Body
from graphc.ops.matmul import MatMul
from graphc.ops.recurrent import Recurrent
from graphc.ops.scan import Scan
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.scans import GateProduct, PackedScan, fits_the_template, packed_gates


@register_pass(optional=True)
def pack_scans(graph: Graph, log: PassLog) -> Graph:
    """Give each recurrent layer, and each scan that fits the template, a generated loop with packed weights.

    A layer becomes one product for the inputs of all steps, and a scan whose matrices are packed before it. The scans
    of its gradient get such a loop too.
    """

    def as_scans(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, Recurrent) or node.has_empty_value:
            return None
        return node.op.as_scans(*r.values(node))

    def packed(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if type(node.op) is not Scan or not (results := _packed(node.op, r.values(node))):
            return None
        log.applied["scan"] += 1
        return results

    return rewrite(rewrite(graph, as_scans), packed) if graph.has(Recurrent, Scan) else graph


def _packed(op: Scan, operands: list[Value]) -> Sequence[Value] | None:
    """Return the results of the scan as a `PackedScan`, or None if its body does not fit the template.

    What is the same in every step moves out of the loop.
    """
    graph, passed, emitter = op.body.graph, op.carried + op.sliced, Emitter()
    inputs, hidden = list(graph.inputs.values()), operands[0].shape[-1] if operands[0].rank else 0
    if not isinstance(hidden, int) or not hidden:
        return None
    inside = {x: emitter.emit(Input(x.type, f"x{index}")) for index, x in enumerate(inputs[:passed])}
    outside = dict(zip(inputs[passed:], operands[passed:], strict=True))
    whole: dict[Node, Value] = {}  # the step's input for each value that it reads whole

    def read_whole(x: Value) -> Value:
        if isinstance(x.node.op, Constant) and x.type.size == 1:
            return emitter.emit(x.node.op)
        if x.node not in whole:
            whole[x.node] = emitter.emit(Input(x.type, f"x{passed + len(whole)}"))
        return whole[x.node]

    def read(x: Node) -> Value:
        return inside[x] if x in inside else read_whole(outside[x])

    for node in (x for x in graph.nodes if not isinstance(x.op, Input)):
        if len(node.types) > 1:
            return None
        if all(x in outside for x in node.inputs):
            outside[node] = operands[0].emitter.emit(node.op, *map(outside.__getitem__, node.inputs))
        elif isinstance(node.op, MatMul) and node.inputs[1] in outside and _has_gates(node.inputs[1], hidden):
            a, matrix = node.inputs
            inside[node] = GateProduct(hidden)(read(a), read_whole(packed_gates(outside[matrix], hidden)))
        else:
            inside[node] = emitter.emit(node.op, *map(read, node.inputs))
    body = Body(emitter.finish(graph.name, {name: read(y).node for name, y in graph.outputs.items()}))
    scan, outer = PackedScan(body, op.carried, op.sliced, op.reverse), operands[0].emitter
    if not fits_the_template(scan):
        return None
    return outer.emit_all(scan, *operands[:passed], *(Value(outer, x) for x in whole))


def _has_gates(matrix: Node, hidden: int) -> bool:
    """Say whether the node is a matrix of known size with `hidden` columns for each gate of a recurrent cell."""
    type = matrix.type
    return type.rank == 2 and type.is_static and type.size != 0 and type.shape[1] % hidden == 0
