"""Finds what is live at the step where a plan needs the most memory."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from graphc.ir import Input, Node
from graphc.ir.dims import round_up
from graphc.plan.plan import Plan


class Holder(NamedTuple):
    """Counts the buffers and the bytes that one layer and source line hold at the peak."""

    layer: str
    source: str  # the file and line
    buffers: int
    bytes: int


def last_values(plan: Plan, step: int) -> dict[int, Node]:
    """Map each buffer's number to the latest value that was fed to it or computed in it, up to and including `step`.

    A step is a node's position in the plan's graph. A buffer that has no such value yet is left out.
    """
    inputs = list(plan.graph.inputs.values())
    kernels = filter(plan.runs_kernel, plan.graph.nodes[: step + 1])
    made = (node for kernel in kernels for node in (kernel, *plan.graph.further_results.get(kernel, ())))
    return {plan.places[node].buffer: node for node in (*inputs, *made)}


def layer_of(node: Node) -> str:
    return node.origin.scope or (f"input {node.op.key}" if isinstance(node.op, Input) else "(no layer)")


def layers_of(node: Node) -> list[str]:
    """Return the names of the layers whose work the node's kernel does, in order. A fused node may have several."""
    return list(node.origin.layers) or [layer_of(node)]


def source_of(node: Node) -> str:
    """Return the `file:line` of the model that the node comes from, or "" if that is unknown."""
    return f"{place.file}:{place.line}" if (place := node.origin.location) else ""


def peak_step(plan: Plan) -> int:
    live = plan.live_bytes()
    return live.index(max(live))


def alive_at_peak(plan: Plan) -> list[Holder]:
    """Return the memory that is live at the plan's peak, summed by layer and source line, largest first."""
    step = peak_step(plan)
    nodes = last_values(plan, step)
    sizes, counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for buffer, (first, last) in plan.lifetimes().items():
        if first <= step <= last and buffer in nodes:
            key = layer_of(nodes[buffer]), source_of(nodes[buffer])
            sizes[key] += round_up(plan.buffers[buffer].size, plan.alignment)
            counts[key] += 1
    return [Holder(*key, counts[key], size) for key, size in sizes.most_common()]
