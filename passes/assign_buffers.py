"""The plainest plan, which the in-place and reuse passes improve."""

from graphc.ir import Graph, Node
from graphc.plan import Buffer, Place, Plan


def assign_buffers(graph: Graph, alignment: int) -> Plan:
    """Give each value a buffer of its own, except that views and a variable's versions share theirs."""
    buffers: list[Buffer] = []
    places: dict[Node, Place] = {}
    for node in graph.nodes:
        if node.is_constant:
            continue
        offset = node.op.view(*node.input_types)
        if node in graph.versions and node.inputs:
            places[node] = places[node.inputs[0]]
        elif offset is not None and offset % alignment == 0 and node.inputs[0] in places:
            base = places[node.inputs[0]]
            places[node] = Place(base.buffer, base.offset + offset)
        else:
            places[node] = Place(len(buffers))
            buffers.append(Buffer(node.type.nbytes, variable=graph.versions.get(node)))
    return Plan(graph, alignment, tuple(buffers), places).end_to_end()
