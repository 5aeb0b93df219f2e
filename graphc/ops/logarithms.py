"""Takes the logarithm of a probability from its logits, which works even if the probability underflows to 0."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphc.ir import Constant, Node, Value, ancestors
from graphc.ir.interpreter import evaluate
from graphc.ops.activations import LogSoftmax, Sigmoid, Softmax, Softplus
from graphc.ops.elementwise import Add, Cast, Neg, Sub, Where
from graphc.ops.shapes import Pad


class _Form(NamedTuple):
    """Holds logarithms that were computed from logits. A concatenation or a pad can leave elements without one."""

    logs: Value
    known: Value | None  # 1 where `logs` holds one and 0 elsewhere; None if it does everywhere


def stable_log(p: Value, plain_log: Callable[[Value], Value]) -> Value | None:
    """Emit `log(p)` from the logits of the softmax or the sigmoid that `p` comes from.

    On its way to `p`, a probability may pass through ops that only move data, and a sigmoid's also through `1 - x`.
    Elements of another origin get `plain_log`. Return None if no element of `p` has logits.
    """
    # For each node, the forms of log(node) and of log(1 - node).
    forms: dict[Node, Sequence[_Form | None]] = {}
    for node in ancestors([p.node], _sources):
        operands = [Value(p.emitter, x) for x in node.inputs]
        if isinstance(node.op, Sigmoid):
            forms[node] = _Form(-Softplus()(-operands[0]), None), _Form(-Softplus()(operands[0]), None)
        elif isinstance(node.op, Softmax):
            forms[node] = _Form(LogSoftmax(node.op.axis)(operands[0]), None), None
        elif other := _complement(node):
            forms[node] = forms[other][::-1]
        else:
            forms[node] = [_moved(node, operands, {x: forms[x][side] for x in _sources(node)}) for side in (0, 1)]
    form = forms[p.node][0]
    if form is None or form.known is None:
        return form and form.logs
    known = form.known > 0
    return Where()(known, form.logs, plain_log(Where()(known, 1, p)))


def _sources(node: Node) -> Sequence[Node]:
    """Return the operands whose elements this node holds, either unchanged or as `1 - x`."""
    if other := _complement(node):
        return [other]
    if isinstance(node.op, Cast) and node.inputs[0].type == node.type:
        return node.inputs
    return node.inputs[node.op.moves]


def _complement(node: Node) -> Node | None:
    """Return `x` if the node computes `1 - x`, and else None."""
    match node:
        case Node(Sub(), (one, x)) | Node(Add(), (one, Node(Neg(), (x,))) | (Node(Neg(), (x,)), one)):
            return x if x.type == node.type and _is_one(one) else None
    return None


def _is_one(node: Node) -> bool:
    """Say whether the node is a constant of all ones, even behind the casts and reshapes that exporters add."""
    source = node
    while len(source.inputs) == 1:
        source = source.inputs[0]
    is_known = isinstance(source.op, Constant) and all(x.type.is_static for x in ancestors([node]))
    return is_known and bool((evaluate([node], {})[0] == 1).all())


def _moved(node: Node, operands: list[Value], forms: dict[Node, _Form | None]) -> _Form | None:
    """Apply the node's op to its operands' logarithms, to move them as it moves the probabilities.

    `forms` has an entry for each operand whose elements the op moves, which is None if that has no logarithms from
    logits. Return None if no operand has any.
    """
    if not any(forms.values()):
        return None
    op = dataclasses.replace(node.op, value=0.0) if isinstance(node.op, Pad) else node.op
    logs, known = list(operands), list(operands)
    for index, x in enumerate(operands):
        if form := forms.get(x.node):
            logs[index] = form.logs
            known[index] = x.emitter.full(x.type, 1) if form.known is None else form.known
        elif x.node in forms:
            logs[index] = known[index] = x.emitter.full(x.type, 0)
    everywhere = not isinstance(op, Pad) and all(form and form.known is None for form in forms.values())
    return _Form(op(*logs), None if everywhere else op(*known))
