"""Reverse-mode differentiation."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from graphc.ir import Assign, Emitter, ForeignType, Graph, Node, Result, SeveralResults, TensorType, Value, ancestors
from graphc.ops.elementwise import Cast
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.opaque import QUANTIZED_OPS, Opaque
from graphc.ops.quantization import Quantize
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.safe_gradients import SafeGradients
from graphc.support.errors import GraphcError, listing, require, unknown

GRAD = ".grad"


def loss_output(graph: Graph, name: str) -> Node:
    if name not in graph.outputs:
        raise unknown("output", name, graph.outputs)
    loss = graph.outputs[name]
    require(loss.type.dtype.is_float, f"the loss must be a float, not {loss.type}")
    return loss


@register_pass()
def autodiff(
    graph: Graph,
    log: PassLog,
    loss: str = "loss",
    inputs: Collection[str] = (),
    watched: Collection[str] = (),
    mask: Callable[[Node, Node, Value], Value] | None = None,
) -> Graph:
    """Add the output `<key>.grad` for each trainable variable that `loss` depends on, and for each of `inputs`.

    `watched` names outputs that get one too. A loss that is not a scalar counts as its sum. A parameter that the model
    writes collects the gradients of all its versions; none passes through the write. `mask` is given a node, one of
    its operands and the gradient that passes between them, and returns what passes in its place.
    """
    result = loss_output(graph, loss)
    trainable = graph.trainable.keys()
    sources = {node: key for node, key in graph.versions.items() if key in trainable}
    sources |= {graph.inputs[name]: name for name in inputs}
    wanted = {name: graph.outputs[name] for name in watched if graph.outputs[name].type.dtype.is_float}
    path = _path(graph, sources, result, set(wanted.values()))
    _check_gradients(path, sources)

    emitter = Emitter.extending(graph)
    emitter.origin = result.origin
    gradients = {result: emitter.full(result.type, 1)} if result in path else {}
    totals: dict[str, Value] = {}
    safe = SafeGradients(graph, path)
    further: defaultdict[Node, dict[int, Value]] = defaultdict(dict)  # the gradients of results after the first
    for node in reversed(path):
        op, dy = node.op, gradients.pop(node, None)
        emitter.origin = node.origin
        totals |= {name: dy for name, x in wanted.items() if x is node and dy is not None}
        if isinstance(op, SeveralResults) and (dy is not None or node in further):
            safe.pass_on(node)
            dys = [dy, *(further[node].get(index) for index in range(1, len(node.types)))]
            operands = (_wide(Value(emitter, x)) for x in node.inputs)
            dxs = op.gradient_of_all([None if dy is None else _wide(dy) for dy in dys], *operands)
        elif dy is None:
            continue
        elif node in sources:
            totals[sources[node]] = totals[sources[node]] + dy if sources[node] in totals else dy
            continue
        elif isinstance(op, Result):
            found = further[node.inputs[0]]
            found[op.index] = found[op.index] + dy if op.index in found else dy
            continue
        else:
            values = [dy, *(Value(emitter, x) for x in (node, *node.inputs))]
            only_moves = isinstance(op, Cast) or bool(node.inputs[op.moves])
            dy, y, *wide = values if only_moves else map(_wide, values)
            dxs = safe.of(node, y, dy, wide)
        for x, dx in zip(node.inputs, dxs, strict=True):
            if dx is not None and x in path:
                dx = (mask(node, x, dx) if mask else dx).astype(x.type.dtype)
                assert dx.type == x.type, f"the gradient of {node.op.name} is {dx.type} for {x.type}"
                gradients[x] = gradients[x] + dx if x in gradients else dx
    wanted |= {name: graph.inputs[name] for name in inputs}
    totals |= {name: emitter.full(x.type, 0) for name, x in wanted.items() if name not in totals}
    log.applied["gradient"] += len(totals)
    outputs = dict(graph.outputs)
    for key, total in totals.items():
        require(key + GRAD not in outputs, f"the output '{key}{GRAD}' has the name of a gradient")
        outputs[key + GRAD] = total.node
    return dataclasses.replace(graph, nodes=tuple(emitter.nodes), outputs=outputs, weights=emitter.weights).pruned()


def _wide(x: Value) -> Value:
    """An op's gradient is several ops, and 16 bits would be rounded after each. So it is rounded once, at its end."""
    return x.astype(x.dtype.accumulator) if x.dtype.is_float else x


def _path(graph: Graph, sources: Collection[Node], result: Node, watched: Collection[Node] = ()) -> dict[Node, None]:
    """The float nodes that lie between a source and the result, in order. No other needs a gradient."""
    varying: dict[Node, None] = {}
    for node in graph.nodes:
        passes_on = any(_stands_for_floats(node, type) for type in node.types)
        if node in sources or node in watched or (passes_on and any(x in varying for x in _float_reads(node))):
            varying[node] = None
    wanted = {result}
    for node in reversed(varying):
        if node in wanted and node not in sources:
            wanted.update(_float_reads(node))
    return {node: None for node in varying if node in wanted}


def _float_reads(node: Node) -> list[Node]:
    if isinstance(node.op, Assign | StopGradient):
        return []
    return [x for x in node.reads if isinstance(node.op, Result) or _stands_for_floats(x, x.type)]


def _stands_for_floats(node: Node, type: TensorType) -> bool:
    """Quantized integers do. If they ended the path, all layers before them would silently stay as they are."""
    if isinstance(type, ForeignType):
        return not type.text or "float" in type.text or "double" in type.text
    source = node
    while source.inputs[source.op.moves] and not type.dtype.is_float:
        source = source.inputs[0]
    is_opaquely_quantized = isinstance(source.op, Opaque) and bool(QUANTIZED_OPS.search(source.op.label))
    return type.dtype.is_float or is_opaquely_quantized or isinstance(source.op, Quantize)


def _check_gradients(path: Collection[Node], sources: Mapping[Node, str]) -> None:
    lacking = [node for node in path if not node.op.differentiable]
    if not lacking:
        return
    by_kind: defaultdict[str, list[Node]] = defaultdict(list)
    for node in lacking:
        by_kind[node.op.label if isinstance(node.op, Opaque) else node.op.name].append(node)
    notes = []
    for kind, nodes in by_kind.items():
        places = [str(node.origin) if isinstance(node.op, Opaque) else node.describe() for node in nodes]
        reasons = dict.fromkeys(node.op.reason for node in nodes if isinstance(node.op, Opaque) and node.op.reason)
        notes.append("; ".join([f"{kind} ({len(nodes)}): {listing(places, 32)}", *reasons]))
    upstream = ancestors(lacking, lambda node: [x for x in node.reads if x in path])
    keys = list(dict.fromkeys(sources[node] for node in upstream if node in sources))
    raise GraphcError(
        "the loss depends on ops that have no gradient",
        notes=[*notes, f"freeze what comes before them, or use stop_gradient: {listing(keys, 32)}"],
    )
