"""Has every index checked against its range.

onnxruntime does not do that reliably: it counts a negative class number from the end, and on CUDA it reads a zero.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from graphc.ir import Constant, Depend, Dim, Emitter, Graph, Input, Node, Value, i8, i16, i32, i64, u8, u16, u32
from graphc.ir.dims import at_most, maximum, minimum
from graphc.ir.interpreter import evaluate
from graphc.ir.keys import CHECK
from graphc.ops.elementwise import Cast, Equal, Where
from graphc.ops.indexing import CheckIndices, Gather, Indexed, known_before_a_run, out_of_range
from graphc.ops.pooling import MaxPoolIndices
from graphc.ops.reductions import ArgMax
from graphc.ops.shapes import Broadcast, Iota, Reshape, Transpose
from graphc.ops.update_slice import UpdateSlice
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, is_splat, rewrite
from graphc.support.errors import GraphcError


@dataclass(frozen=True)
class _Allowed:
    """An index is allowed if `low <= index < high`, or if it equals `ignored`."""

    low: Dim
    high: Dim
    ignored: int | None

    def holds(self, index: int) -> bool:
        return (at_most(self.low, index) and at_most(index + 1, self.high)) or index == self.ignored

    def meet(self, other: _Allowed) -> _Allowed:
        """Return the indices that both ranges allow."""
        extra = [x for x in (self.ignored, other.ignored) if x is not None and self.holds(x) and other.holds(x)]
        return _Allowed(maximum(self.low, other.low), minimum(self.high, other.high), next(iter(extra), None))


@register_pass()
def bound_indices(graph: Graph, log: PassLog) -> Graph:
    """Have every index checked against the size of the axis that it indexes.

    A constant index is checked now if the axis's size is known, and is an error if it is out of range. An input records
    its range, against which feeds are checked. Any other index gets a `check_indices` node, unless its op keeps it in
    range.
    """
    allowed: dict[Node, _Allowed] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) and node.op.bounds:
            allowed[node] = _Allowed(*node.op.bounds, node.op.ignored)
        if isinstance(node.op, Indexed):
            size = node.inputs[0].type.shape[node.op.axis]
            source, ignored = _unmasked(_moves_of(node.inputs[1])[0])
            wanted = _Allowed(-size if node.op.wraps else 0, size, ignored)
            allowed[source] = allowed.get(source, wanted).meet(wanted)
    checked: dict[Node, Value] = {}

    def rule(r: Rewriter, node: Node) -> Value | None:
        wanted = allowed.get(r.original)
        if wanted and isinstance(node.op, Input):
            r.nodes.pop()  # inputs are never pruned, so the old one has to go here
            return r.emit(dataclasses.replace(node.op, bounds=(wanted.low, wanted.high), ignored=wanted.ignored))
        if not isinstance(node.op, Indexed):
            return None
        wanted = allowed.get(_moves_of(r.original.inputs[1])[0])
        source, *moves = _moves_of(node.inputs[1])
        if wanted is None or isinstance(source.op, Input) or _is_always_within(source, wanted):
            return None
        if source in r.constants and isinstance(wanted.high, int):
            if fault := out_of_range(evaluate([source], r.weights)[0], int(wanted.low), wanted.high):
                raise GraphcError(f"a constant index of {node.describe()} is {fault}")
            return None
        if source not in checked:
            log.applied["computed index"] += 1
            checked[source] = CheckIndices(wanted.low, wanted.high)(r.value(source))
        indices = checked[source]
        for move in moves:
            indices = move.op(indices, *r.values(move)[1:])
        x, _, *rest = r.values(node)
        return node.op(x, indices, *rest)

    return rewrite(graph, rule)


def _moves_of(indices: Node) -> list[Node]:
    """Return the node that the indices come from, followed by each node on the way, which keeps all their elements."""
    chain = [indices]
    while isinstance(chain[0].op, Reshape | Transpose | Broadcast | Depend) or _widens(chain[0]):
        chain.insert(0, chain[0].inputs[0])
    return chain


def _widens(node: Node) -> bool:
    return node.op == Cast(i64) and node.inputs[0].type.dtype in (i8, i16, i32, u8, u16, u32)


def _unmasked(source: Node) -> tuple[Node, int | None]:
    """Return the input and the number in `where(input == number, 0, input)`, which is how a loss ignores a label.

    For any other node, return the node itself and None.
    """
    match source:
        case Node(Where(), (Node(Equal(), (same, Node(Constant() as number))), zero, x)):
            fed = _moves_of(x)[0]
            if same is x and is_splat(zero, 0) and number.type.size == 1 and isinstance(fed.op, Input):
                return fed, int(number.evaluate().item())
    return source, None


def _is_always_within(node: Node, wanted: _Allowed) -> bool:
    """Say whether the node's op can only give indices in the wanted range, as an `argmax` or an `iota` may."""
    match node.op:
        case ArgMax(axis):
            return at_most(node.inputs[0].type.shape[axis], wanted.high)
        case MaxPoolIndices():
            return at_most(node.inputs[0].type.size, wanted.high)
        case Iota(count):
            return at_most(count, wanted.high)
        case CheckIndices(low, high):
            return at_most(wanted.low, low) and at_most(high, wanted.high)
    return False


@register_pass()
def return_checks(graph: Graph, log: PassLog) -> Graph:
    """Make each `check_indices` an output, for the runtime to look at.

    Indices that are known before the run are checked then. The rest are checked after it, so the kernels get 0 in place
    of a bad index.
    """
    checks = [node for node in graph.nodes if isinstance(node.op, CheckIndices)]
    if not checks:
        return graph
    early = known_before_a_run(graph)
    emitter, new = Emitter(), dict[Node, Node]()
    returned: dict[str, Node] = {}
    for node in graph.nodes:
        new[node] = node.with_inputs(new[x] for x in node.inputs)
        emitter.nodes.append(new[node])
        if isinstance(node.op, CheckIndices):
            returned[f"{CHECK}{len(returned)}"] = new[node]
            emitter.origin, x = node.origin, Value(emitter, new[node].inputs[0])
            new[node] = x.node if node in early else Where()((x >= node.op.low) & (x < node.op.high), x, 0).node
    graph = graph.mapped(emitter.nodes, new)
    return dataclasses.replace(graph, outputs={**graph.outputs, **returned})


@register_pass()
def refuse_negative_labels(graph: Graph, log: PassLog) -> Graph:
    """Make a portable file fail on an index that is out of range, such as a negative token or class number.

    ONNX would count a negative index from the end, and has no assertion. But a runtime's gather fails on an index past
    the end, so a bad index is moved there.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        op, operands = node.op, r.values(node)
        if isinstance(op, CheckIndices):
            (index,) = operands
            is_bad = (index < op.low) | (index >= op.high)
            return index + Gather(0)(r.full(index.dtype[1], 0), is_bad.astype(i64))
        if isinstance(op, UpdateSlice):
            x, new, start = operands
            return op(x, new, _past_the_end_if_negative(start, x.shape[op.axis]))
        if isinstance(op, Indexed) and not op.wraps:
            x, index, *rest = operands
            if not _is_always_within(_moves_of(index.node)[0], _Allowed(0, x.shape[op.axis], None)):
                index = _past_the_end_if_negative(index, x.shape[op.axis])
            return dataclasses.replace(op, wraps=True)(x, index, *rest)
        return None

    return rewrite(graph, rule)


def _past_the_end_if_negative(index: Value, size: Dim) -> Value:
    return Where()(index < 0, index.emitter.lift(size, index.dtype), index)
