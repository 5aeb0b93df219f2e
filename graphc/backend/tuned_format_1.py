"""Reads the plan of a tuned file of format 1."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from graphc.ir import Emitter, Lazy, Node, Value
from graphc.ir.parser import parse_graph
from graphc.ir.target import Target
from graphc.ops.shapes import Reshape
from graphc.plan.plan import Place, Plan
from graphc.targets.cpu.blocked import Blocked, as_blocked
from graphc.targets.cpu.blocked_channels import ScaledAdd


def read_plan(text: str, weights: Mapping[str, Lazy], target: Target, data: Mapping[str, Any]) -> Plan:
    """There, a plain convolution named its algorithm, and no type stated a layout: rank 5 stood for the blocked one.

    Where a blocked kernel reads such a value, a view now states that. A view takes no kernel and no memory.
    """
    old = parse_graph(text.replace(', algorithm="plain"', ""), "its graph", weights, checked=False)
    plan, emitter = Plan.from_json(old, target, data), Emitter()
    new: dict[Node, Node] = {}
    places: dict[Node, Place] = {}
    for node in old.nodes:
        emitter.origin, operands = node.origin, [new[x] for x in node.inputs]
        for index, x in enumerate(node.inputs):
            if _is_blocked_image(node, index):
                operands[index] = _stated(emitter, new[x])
                if x in plan.places:
                    places[operands[index]] = plan.places[x]
        new[node] = emitter.add_node(node.op, operands)
        if node in plan.places:
            places[new[node]] = plan.places[node]
    return dataclasses.replace(plan, graph=old.mapped(emitter.nodes, new), places=places)


def _is_blocked_image(node: Node, operand: int) -> bool:
    takes_images = isinstance(node.op, Blocked) and not isinstance(node.op, ScaledAdd) and operand in node.op.images
    return takes_images and node.inputs[operand].type.rank == 5


def _stated(emitter: Emitter, x: Node) -> Node:
    if x.type.layout == "blocked" or x.is_constant:
        return as_blocked(Value(emitter, x)).node
    return emitter.add_node(Reshape(x.type.shape, "blocked"), [x])  # on `x` itself, which may be a copy
