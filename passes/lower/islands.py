"""Decides how opaque nodes run: as kernels of the plan's own sessions, or together in islands."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphc.backend.dataflow import to_onnx
from graphc.backend.fragments import decoded, encoded, opsets_of, with_opset
from graphc.backend.inference import is_one_kernel
from graphc.backend.onnx_types import ranked_value_info
from graphc.backend.opsets import NEWEST_RUNNABLE, OPSET, lowest_opset, means_the_same
from graphc.ir import Emitter, Graph, Input, Node, Value
from graphc.ir.graph import maker_of
from graphc.ir.target import Target
from graphc.ops.opaque import Island, Opaque
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.support.errors import listing


class Merged(NamedTuple):
    """This holds an island's op, with the nodes of the old graph that it reads and that it replaces."""

    op: Island
    operands: list[Node]
    results: list[Node]  # the values that its results stand for


def merge(members: Sequence[Node], read_outside: Collection[Node]) -> Merged:
    """Merge opaque nodes and their `result` nodes, given in order, into one island.

    The island's results are the members that are in `read_outside`.
    """
    inside = set(members)
    operands = list(dict.fromkeys(x for node in members for x in node.inputs if x not in inside))
    results = [node for node in members if node in read_outside]
    emitter = Emitter()
    new = {x: emitter.add_node(Input(x.type, f"operand{index}"), []) for index, x in enumerate(operands)}
    for node in members:
        emitter.origin = node.origin
        new[node] = emitter.add_node(node.op, [new[x] for x in node.inputs])
    ops = [node.op for node in members if isinstance(node.op, Opaque)]
    graph = emitter.finish("island", {f"result{index}": new[node] for index, node in enumerate(results)})
    model, _ = to_onnx(graph, opset=max(opsets_of(decoded(op))[""] for op in ops))
    for value, node in zip((*model.graph.input, *model.graph.output), (*operands, *results), strict=True):
        value.CopyFrom(ranked_value_info(value.name, node.type))
    counts = Counter(op.label for op in ops)
    label = listing([name if count == 1 else f"{count} {name}" for name, count in counts.items()])
    return Merged(Island(label, encoded(model), tuple(node.type for node in results)), operands, results)


@register_pass()
def form_islands(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Merge opaque nodes into islands, each of which runs in an onnxruntime session of its own.

    On the CPU, an opaque node that is one kernel stays in the plan, at the opset of the plan's sessions.
    """
    if not any(type(node.op) is Opaque for node in graph.nodes):
        return graph
    graph = _with_kernels_marked(graph, log, target)
    groups: defaultdict[int, list[Node]] = defaultdict(list)
    for node, level in reversed(_levels(graph).items()):
        groups[level].append(node)
    users, emitter, new = graph.users(), Emitter(), dict[Node, Node]()
    for level, nodes in sorted(groups.items(), reverse=True):
        if level % 2 == 0:
            for node in nodes:
                new[node] = node.with_inputs(new[x] for x in node.inputs)
                emitter.nodes.append(new[node])
            continue
        inside = set(nodes)
        op, operands, results = merge(nodes, {*graph.roots, *(x for x in nodes if not inside.issuperset(users[x]))})
        emitter.origin = nodes[0].origin
        values = emitter.emit_all(op, *(Value(emitter, new[x]) for x in operands))
        new |= {node: value.node for node, value in zip(results, values, strict=True)}
        log.applied["island"] += 1
    inputs = [new[node] for node in graph.inputs.values()]
    return graph.mapped(dict.fromkeys([*inputs, *emitter.nodes]), new).pruned()


def _with_kernels_marked(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Move each opaque node that is one kernel to the plan's opset, and make every other an island of one node."""
    models = {node.op: decoded(node.op) for node in graph.nodes if type(node.op) is Opaque and not node.op.quantized}
    opset = min(max([OPSET, *map(lowest_opset, models.values())]), NEWEST_RUNNABLE)

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if type(node.op) is not Opaque:
            return None
        model = models.get(node.op)
        if (
            target.on_cpu
            and model
            and means_the_same(model, opset)
            and is_one_kernel(moved := with_opset(model, opset))
        ):
            log.applied["kernel"] += 1
            return r.emit_all(dataclasses.replace(node.op, fragment=encoded(moved)), *r.values(node))
        return r.emit_all(Island(**vars(node.op)), *r.values(node))

    return rewrite(graph, rule)


def _levels(graph: Graph) -> dict[Node, int]:
    """Return each node's level, counted from the outputs: odd for islands and even for the rest.

    The nodes are in reverse order. No path leaves a level and comes back to it, so each odd level can be one island. A
    node is as late as it can be, which keeps the dequantizing of a weight beside the kernel that reads it.
    """
    users = graph.users()
    levels: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        maker = maker_of(node)[0]
        level = max((levels[user] for user in users[node]), default=0)
        levels[node] = level_from(level, odd=isinstance(maker.op, Island))
    for node, results in graph.further_results.items():
        levels.update(dict.fromkeys(results, levels[node]))
    return levels


def level_from(level: int, odd: bool) -> int:
    """Return the first level from `level` on that is odd, as an island's is, or with `odd` false that is even."""
    return level if (level % 2 == 1) == odd else level + 1
