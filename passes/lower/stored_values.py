"""Decides which values of a graph are stored. Any other is computed again inside each kernel that needs it."""

from __future__ import annotations

from graphc.ir import Graph, Leaf, Node, ancestors, f32
from graphc.ops.quantization import RoundToByte
from graphc.ops.shapes import Concat, Reshape
from graphc.targets.fusion.channels_last import Anchor
from graphc.targets.fusion.planes import StackPlanes
from graphc.targets.fusion.roles import (
    NARROW,
    READING_MEMORY,
    Role,
    computed_operands,
    is_widening,
    role_of,
    takes_epilogue,
    viewed_operands,
)
from graphc.targets.fusion.views import view_of

# These costs are in units of the time that reading one float32 element from memory takes.
STORE = 1.5
CHEAP_OP, COSTLY_OP = 0.04, 0.3
MOST_NODES, MOST_READS = 24, 4  # in the expression of a value that is not stored


class StoredValues:
    """This analysis finds the set `stored`: the nodes of a graph whose values are written to memory."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.users = graph, graph.users()
        self.roles = {node: role_of(node) for node in graph.nodes}
        self.stored = {node for node, role in self.roles.items() if role not in (Role.ELEMENTWISE, Role.VIEW)}
        for node in (*graph.roots, *(x for x in graph.nodes if isinstance(x.op, RoundToByte) and self._is_shared(x))):
            self._store(node)
        self._store_what_is_read_from_memory()
        self.stored -= {node for node in graph.nodes if self._joins_in_a_prologue(node)}
        for node in graph.nodes:
            if self.roles[node] is Role.ANCHOR and node in self.stored and takes_epilogue(node):
                self._store(self._end_of_epilogue(node))
        self._store_what_is_costly()
        for node in graph.nodes:
            self.stored -= self._anchor_in_prologue(node)

    def _is_shared(self, node: Node) -> bool:
        return self._uses(node) > 1

    def _store(self, node: Node) -> None:
        """Mark the node as stored, or for a reshape its operand, since a reshape takes no kernel and no memory."""
        while isinstance(node.op, Reshape) and self.roles[node]:
            node = node.inputs[0]
        self.stored.add(node)

    def _store_what_is_read_from_memory(self) -> None:
        """Store the operands that stock kernels, templates, strided views and broadcasts must read from memory.

        A kernel computes a value on the way only where it needs each element once, and in order.
        """
        for node, role in self.roles.items():
            for index, x in enumerate(node.inputs):
                is_strided = role is Role.VIEW and not isinstance(node.op, Reshape)
                is_broadcast = role is Role.ELEMENTWISE and x.type.size != node.type.size
                is_read_by_template = role is Role.ANCHOR and index not in computed_operands(node)
                if index in viewed_operands(node) and (view := view_of(x, self.stored)).has_aligned_rows:
                    self.stored.add(view.base)
                elif role is None or is_read_by_template or isinstance(node.op, READING_MEMORY):
                    self._store(x)
                elif is_strided or is_broadcast:
                    self.stored.add(view_of(x, self.stored).base)

    def _joins_in_a_prologue(self, node: Node) -> bool:
        """Say whether the node is a join that all its readers can compute in their prologues."""
        if not isinstance(node.op, Concat | StackPlanes) or not self.roles[node] or node in self.graph.roots:
            return False
        return all(
            self.roles[user] and isinstance(user.op, Anchor) and index in user.op.computed
            for user in self.users[node]
            for index, x in enumerate(user.inputs)
            if x is node
        )

    def _anchor_in_prologue(self, node: Node) -> set[Node]:
        """Return the anchor before this node with its epilogue, if the node can compute them by tiles and gains by it.

        Their result then never leaves the cache, though the edges of each task's tiles are computed twice. Otherwise
        the set is empty.
        """
        if not isinstance(node.op, Anchor) or not self.roles[node] or not node.op.gains_from_tiles(node):
            return set()
        end = node.inputs[0]
        size = end.type.size
        behind = ancestors(
            [end], lambda x: () if x in self.stored and (x is not end or self.roles[x] is Role.ANCHOR) else x.inputs
        )
        anchors = [x for x in behind if self.roles[x] is Role.ANCHOR and x.type.size == size]
        if len(anchors) != 1 or not node.op.computes_in_prologue(node, anchor := anchors[0]):
            return set()
        inside = {anchor}
        for x in behind:
            inside |= {x} if not inside.isdisjoint(x.inputs) else set()
        is_private = all(self.users[x] and set(self.users[x]) <= {*inside, node} for x in inside)
        is_elementwise = all(self.roles[x] is Role.ELEMENTWISE and x.type.size == size for x in inside - {anchor})
        reads_memory = all(x in self.stored for x in anchor.inputs) and anchor.inputs[0].type.dtype is f32
        fits = end in inside and is_private and is_elementwise and reads_memory and inside.isdisjoint(self.graph.roots)
        return inside if fits else set()

    def _end_of_epilogue(self, anchor: Node) -> Node:
        """Return the value at which an anchor's epilogue should end, and which is stored in place of its result.

        A candidate follows from the anchor by elementwise ops, and nothing else needs what leads to it. The last of the
        candidates with the narrowest elements wins, unless a later one is stored anyway. With no such candidate, it is
        the anchor itself.
        """
        end, inside, waiting = anchor, {anchor}, list(self.users[anchor])
        while waiting and len(inside) < MOST_NODES:
            ready = [x for x in waiting if not any(y in waiting for y in x.inputs)]
            node = ready[0]
            keeps_order = self.roles[node] is Role.ELEMENTWISE or isinstance(node.op, Reshape)
            is_number = node.type.dtype.is_float or node.type.dtype in NARROW
            if not keeps_order or node.type.size != anchor.type.size or not is_number:
                break
            inside.add(node)
            waiting = [x for x in waiting if x is not node]
            if not waiting and (_width(node) <= _width(end) or node in self.stored):
                end = node
            if node in self.stored:
                break
            waiting += self.users[node]
        return end

    def _store_what_is_costly(self) -> None:
        """Store each elementwise value that is too costly to compute again in every kernel that needs it."""
        reads: dict[Node, frozenset[Node]] = {}  # the stored values that an expression reads in full
        nodes: dict[Node, frozenset[Node]] = {}
        for node in self.graph.nodes:
            if node not in self.stored:
                whole = [x for x in node.inputs if x.type.size == node.type.size]
                reads[node] = frozenset[Node]().union(*(reads[x] for x in whole))
                nodes[node] = frozenset([node]).union(*(nodes[x] for x in whole))
                is_candidate = self.roles[node] is Role.ELEMENTWISE and not is_widening(node)
                if is_candidate and self._is_worth_storing(node, reads[node], nodes[node]):
                    self.stored.add(node)
            if node in self.stored:
                reads[node], nodes[node] = frozenset([node]), frozenset()

    def _is_worth_storing(self, node: Node, reads: frozenset[Node], nodes: frozenset[Node]) -> bool:
        """Say whether storing the node beats computing its expression `nodes` from the stored `reads` at each use."""
        each_time, uses = sum(map(_width, reads)) + sum(map(_cost, nodes)), self._uses(node)
        is_large = sum(not is_widening(x) for x in nodes) > MOST_NODES or len(reads) > MOST_READS
        # What the backward pass needs in 16 bits should not wait for it in 32.
        saves_memory = uses > 1 and any(_width(x) > _width(node) and not isinstance(x.op, Leaf) for x in reads)
        return is_large or saves_memory or (uses - 1) * each_time > (STORE + uses) * _width(node)

    def _uses(self, node: Node) -> int:
        """Return the number of the node's readers, looking through reshapes and casts to float32."""
        return sum(self._uses(x) if isinstance(x.op, Reshape) or is_widening(x) else 1 for x in set(self.users[node]))


def _width(node: Node) -> float:
    """Return the size of one of the node's elements in memory, as a share of a float32."""
    return node.type.dtype.numpy.itemsize / 4 if node.type.dtype in NARROW else 1


def _cost(node: Node) -> float:
    return COSTLY_OP if node.op.is_costly else CHEAP_OP if node.op.elementwise else 0
