"""Differentiates a graph in reverse mode."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from graphc.ir import (
    Assign,
    Emitter,
    ForeignType,
    Gradients,
    Graph,
    Node,
    Result,
    SeveralResults,
    TensorType,
    Value,
    ancestors,
)
from graphc.ops.attention import AttentionGrad
from graphc.ops.elementwise import Cast
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.opaque import QUANTIZED_OPS, Opaque
from graphc.ops.quantization import Quantize
from graphc.ops.scan import Scan
from graphc.ops.shapes import Reshape
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.safe_gradients import SafeGradients
from graphc.passes.train.scan_gradient import scan_gradient
from graphc.support.errors import GraphcError, listing, require, unknown

GRAD = ".grad"


def loss_output(graph: Graph, name: str) -> Node:
    """Return the node of the output with this name, and raise an error unless it exists and is a float."""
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

    `watched` names outputs that get a gradient too, if they are floats. An input or a watched output that the loss does
    not depend on gets zeros. A loss that is not a scalar counts as its sum. A parameter that the model writes collects
    the gradients of all its versions; none passes through the write. `mask` is given a node, one of its operands and
    the gradient that passes between them, and returns what passes in its place.

    Gradients are ordinary nodes, so they can be differentiated again. `SafeGradients` keeps 0 * inf out of them. One
    error lists all ops that lack a gradient.
    """
    result = loss_output(graph, loss)
    trainable = graph.trainable.keys()
    sources = {node: key for node, key in graph.versions.items() if key in trainable}
    sources |= {graph.inputs[name]: name for name in inputs}
    wanted = {name: graph.outputs[name] for name in watched if graph.outputs[name].type.dtype.is_float}
    emitter = Emitter.extending(graph)
    emitter.origin = result.origin
    path = _path(graph, sources, [result], set(wanted.values()))
    _check_gradients(path, sources)
    seeds = {result: emitter.full(result.type, 1)} if result in path else {}
    totals: dict[str, Value] = {}
    for node, dy in _backward(path, seeds, sources, SafeGradients(graph, path), mask):
        totals |= {name: dy for name, x in wanted.items() if x is node}
        if node in sources:
            totals[sources[node]] = totals[sources[node]] + dy if sources[node] in totals else dy
    wanted |= {name: graph.inputs[name] for name in inputs}
    totals |= {name: emitter.full(x.type, 0) for name, x in wanted.items() if name not in totals}
    log.applied["gradient"] += len(totals)
    outputs = dict(graph.outputs)
    for key, total in totals.items():
        require(key + GRAD not in outputs, f"the output '{key}{GRAD}' has the name of a gradient")
        outputs[key + GRAD] = total.node
    return dataclasses.replace(graph, nodes=tuple(emitter.nodes), outputs=outputs, weights=emitter.weights).pruned()


def pulled_back(ys: Sequence[Value], dys: Gradients, xs: Sequence[Value]) -> list[Value | None]:
    """Emit the gradient of each of `xs`, given those of `ys`. This is the vector-Jacobian product.

    A None in `dys` says that this `y` has no gradient. The result is ordinary graph code, so it can be differentiated
    again. It is None where no gradient arrives. An op on the way that lacks a gradient is an error.
    """
    emitter, wanted = ys[0].emitter, {x.node for x in xs if x.dtype.is_float}
    graph, origin = emitter.finish("forward", {f"y{index}": y.node for index, y in enumerate(ys)}), emitter.origin
    given = [(y.node, dy.astype(y.dtype)) for y, dy in zip(ys, dys, strict=True) if dy is not None]
    path = _path(graph, (), [y for y, _ in given], wanted)
    _check_gradients([node for node in path if not path.keys().isdisjoint(float_reads(node))], {})
    seeds: dict[Node, Value] = {}
    for y, dy in given:
        seeds[y] = seeds[y] + dy if y in seeds else dy
    firsts = [node for node in wanted if path.keys().isdisjoint(float_reads(node))]
    found = dict(_backward(path, seeds, firsts, SafeGradients(graph, path, is_differentiated_again=True)))
    emitter.origin = origin
    return [found.get(x.node) if x.node in wanted else None for x in xs]


def distinct(x: Value) -> Value:
    """Return an equal value in a node of its own, so that its gradient is told apart from that of other uses."""
    return Reshape(x.node.type.shape)(x)


def _backward(
    path: dict[Node, None], seeds: Mapping[Node, Value], ends: Collection[Node], safe: SafeGradients,
    mask: Callable[[Node, Node, Value], Value] | None = None,
) -> Iterator[tuple[Node, Value]]:  # fmt: skip
    """Emit the backward pass along `path`, and yield each node that a gradient reaches, with its whole gradient.

    `seeds` holds the gradients to start from. No gradient passes beyond the nodes in `ends`. `mask` is given a node,
    one of its operands and the gradient that passes between them, and returns what passes in its place.
    """
    if not seeds:
        return
    gradients, emitter = dict(seeds), next(iter(seeds.values())).emitter
    further: defaultdict[Node, dict[int, Value]] = defaultdict(dict)  # the gradients of results after the first
    for node in reversed(path):
        op, dy = node.op, gradients.pop(node, None)
        emitter.origin = node.origin
        if dy is not None:
            yield node, dy
        if node in ends:
            continue
        if isinstance(op, SeveralResults) and (dy is not None or node in further):
            safe.pass_on(node)
            dys = [dy, *(further[node].get(index) for index in range(1, len(node.types)))]
            dxs = _gradient_of_all(op, dys, [Value(emitter, x) for x in node.inputs])
        elif dy is None:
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


def _gradient_of_all(op: SeveralResults, dys: Gradients, operands: list[Value]) -> Gradients:
    """Emit the gradient of each operand of an op with several results.

    `dys` holds the gradient of each result, or None if it has none. A loop, and attention's gradient, are
    differentiated through the ops inside them.
    """
    if isinstance(op, Scan):
        return scan_gradient(op, dys, operands, pulled_back)
    if isinstance(op, AttentionGrad):
        xs = [distinct(_wide(x)) for x in operands]
        return pulled_back(op.expand_all(*xs), dys, xs)
    return op.gradient_of_all([None if dy is None else _wide(dy) for dy in dys], *map(_wide, operands))


def _wide(x: Value) -> Value:
    """Cast a 16-bit float to its accumulator type, and return any other value as it is.

    An op's gradient is several ops, and 16 bits would be rounded after each. This way it is rounded once, at its end.
    """
    return x.astype(x.dtype.accumulator) if x.dtype.is_float else x


def _path(
    graph: Graph, sources: Collection[Node], results: Iterable[Node], watched: Collection[Node]
) -> dict[Node, None]:
    """Return, in order, the float nodes between a source or a watched node and a result. No other needs a gradient."""
    varying: dict[Node, None] = {}
    for node in graph.nodes:
        passes_on = any(_stands_for_floats(node, type) for type in node.types)
        if node in sources or node in watched or (passes_on and any(x in varying for x in float_reads(node))):
            varying[node] = None
    wanted = set(results)
    for node in reversed(varying):
        if node in wanted and node not in sources:
            wanted.update(float_reads(node))
    return {node: None for node in varying if node in wanted}


def float_reads(node: Node) -> list[Node]:
    """Return the operands to which the node can pass a gradient."""
    if isinstance(node.op, Assign | StopGradient):
        return []
    return [x for x in node.reads if isinstance(node.op, Result) or _stands_for_floats(x, x.type)]


def _stands_for_floats(node: Node, type: TensorType) -> bool:
    """Say whether a result of the node, of this type, holds floats or quantized integers.

    If quantized integers ended a gradient's path, all layers before them would silently go untrained.
    """
    if isinstance(type, ForeignType):
        return not type.text or "float" in type.text or "double" in type.text
    source = node
    while source.inputs[source.op.moves] and not type.dtype.is_float:
        source = source.inputs[0]
    is_opaquely_quantized = isinstance(source.op, Opaque) and bool(QUANTIZED_OPS.search(source.op.label))
    return type.dtype.is_float or is_opaquely_quantized or isinstance(source.op, Quantize)


def _check_gradients(path: Collection[Node], sources: Mapping[Node, str]) -> None:
    """Raise one error that lists all ops on the path that have no gradient, and the parameters before them.

    If all have gradients, it does nothing. `sources` maps the node of each parameter or input to its key.
    """
    lacking = [node for node in path if not (node.op.differentiable or isinstance(node.op, Scan | AttentionGrad))]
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
    notes += [f"freeze what comes before them, or use stop_gradient: {listing(keys, 32)}"] if keys else []
    raise GraphcError("the loss depends on ops that have no gradient", notes=notes)
