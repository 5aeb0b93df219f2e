"""Builds the plainest plan for a scheduled graph, which the in-place and reuse passes improve."""

import itertools

from graphc.ir import Graph, Leaf, Node
from graphc.ir.target import Target
from graphc.plan import Buffer, Place, Plan
from graphc.plan.liveness import lifetimes, storage_roots


def assign_buffers(graph: Graph, target: Target) -> Plan:
    """Give each value a buffer of its own, except that views and a variable's versions share theirs.

    The operands of a join are made in their places in its buffer, if all of them can be.
    """
    buffers: list[Buffer] = []
    places: dict[Node, Place] = {}
    owners: list[Node] = []  # of each buffer
    moved: dict[int, Place] = {}

    roots = storage_roots(graph)
    last_use = {root: last for root, (_, last) in lifetimes(graph, roots).items()}
    alignment = target.alignment

    def can_move(x: Node, join: Node) -> bool:
        """Say whether an operand can be made inside the join's buffer.

        It must not outlive the join, or it would keep the whole buffer alive.
        """
        owner = owners[places[x].buffer] if x in places else None
        if owner is None or isinstance(owner.op, Leaf) or places[x].buffer in moved:
            return False
        return owner.type.size == x.type.size != 0 and last_use[roots[x]] <= last_use[join]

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
            if (
                len(node.inputs) > 1
                and node.op.joins(*node.input_types)
                and all(can_move(x, node) for x in node.inputs)
            ):
                starts = list(itertools.accumulate((x.type.nbytes for x in node.inputs[:-1]), initial=0))
                parts = {places[x].buffer: Place(len(buffers), at) for x, at in zip(node.inputs, starts, strict=True)}
                if len(parts) == len(starts) and not any(at % alignment for at in starts):
                    moved |= parts
            owners.append(node)
            buffers.append(Buffer(graph.nbytes(node), variable=graph.versions.get(node)))
    for node, place in places.items():
        while place.buffer in moved:
            place = Place(moved[place.buffer].buffer, moved[place.buffer].offset + place.offset)
        places[node] = place
    return Plan(graph, target, tuple(buffers), places).end_to_end()
