"""Lets a kernel write its result over an operand that nothing reads afterwards."""

from __future__ import annotations

import dataclasses

from graphc.ir import Assign, Node, Result
from graphc.ir.graph import maker_of
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.plan import Place, Plan
from graphc.plan.liveness import is_used_once, overwritable, readers_before_writes


@register_pass(optional=True, on_plan=True)
def in_place(plan: Plan, log: PassLog) -> Plan:
    """Let each kernel write its result over an operand that dies, or straight into a variable's storage."""
    graph = plan.graph
    last = {buffer: end for buffer, (_, end) in plan.lifetimes().items()}
    homes = _updates_in_place(plan)
    moved: dict[int, int] = {}
    places: dict[Node, Place] = {}
    for step, kernel in enumerate(graph.nodes):
        if kernel not in plan.places or isinstance(kernel.op, Result):
            continue
        for node in (kernel, *graph.further_results.get(kernel, ())):
            own, offset = plan.places[node]
            if node in homes:
                moved[own] = homes[node]
                log.applied["variable update"] += 1
            elif (operands := overwritable(node)) and _has_own_buffer(plan, node):
                for buffer in (places[x].buffer for x in operands if x in places):
                    # A larger buffer would stay alive whole for the sake of a part.
                    fits = last.get(buffer) == step and plan.buffers[buffer].size == graph.nbytes(node)
                    if fits and _may_overwrite(node, buffer, places):
                        moved[own], last[buffer] = buffer, last[own]
                        log.applied["operand overwritten"] += 1
                        break
            places[node] = Place(moved.get(own, own), offset)
    return dataclasses.replace(plan, places=places).end_to_end()


def _has_own_buffer(plan: Plan, node: Node) -> bool:
    """Say whether a kernel writes the node to a buffer that it fills alone. A part of a join must stay where it is."""
    return plan.runs_kernel(maker_of(node)[0]) and plan.buffers[plan.places[node].buffer].size == plan.graph.nbytes(
        node
    )


def _may_overwrite(node: Node, buffer: int, places: dict[Node, Place]) -> bool:
    """Say whether the node may be written to this buffer, given the operands that its kernel reads there.

    The kernel must read each of them element by element as it writes.
    """
    kernel, result = maker_of(node)
    return all(
        index in kernel.op.overwrites(result) and x in overwritable(node)
        for index, x in enumerate(kernel.inputs)
        if x in places and places[x].buffer == buffer
    )


def _updates_in_place(plan: Plan) -> dict[Node, int]:
    """Return the results that their kernels can write straight into a variable's storage, each with that buffer.

    They are the variable's next version, and the values that lead to it in place.
    """
    graph = plan.graph
    steps = {node: step for step, node in enumerate(graph.nodes)}
    places = dict(plan.places)
    homes: dict[Node, int] = {}
    for write, readers in readers_before_writes(graph).items():
        old, new = write.inputs
        storage, ready = places[write].buffer, max(steps[x] for x in (old, *readers))
        # Each kernel that leads to it in place can work there too, once the old version has been read.
        chain = [new]
        for node in chain:
            kernel = maker_of(node)[0]
            if (
                is_used_once(graph, node)
                and not node.is_constant
                and not isinstance(node.op, Assign)
                and _has_own_buffer(plan, node)
                and steps[kernel] >= ready
                and _may_overwrite(node, storage, places)
            ):
                homes[node] = storage
                if kernel not in graph.further_results:
                    chain += [x for x in overwritable(node) if x.type == node.type][:1]
    return homes
