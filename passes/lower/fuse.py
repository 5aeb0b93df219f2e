"""Groups nodes into `fused` nodes, each of which is one generated kernel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Hashable, Iterable

from graphc.ir import Assign, Emitter, Graph, Input, Leaf, Node, Op, Origin, Result, Value, ancestors, f32
from graphc.ir.body import Body
from graphc.ir.op import exactly
from graphc.ir.target import Target
from graphc.ops.activations import IsPositive, Relu
from graphc.ops.elementwise import Abs, Add, Cast, Div, Mul, Neg, Predicate, Sqrt, Sub
from graphc.ops.fused import Fused
from graphc.ops.shapes import Reshape
from graphc.passes.lower.kernel_groups import Group
from graphc.passes.lower.stored_values import StoredValues
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.channels_last import Anchor, ChannelMoments
from graphc.targets.fusion.roles import Role, is_widening, role_of

# By itself, such an op's stock kernel on the CPU is as fast, gives the same bits, and needs no compiling.
AS_GOOD_IN_STOCK = (Add, Sub, Mul, Div, Neg, Abs, Sqrt, Relu, IsPositive, Cast, Predicate)
WITHOUT_STOCK_KERNEL = (Anchor, AttendingLast, ChannelMoments)


@register_pass(optional=True)
def fuse(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Group nodes into `fused` nodes, each of which is one generated kernel.

    `StoredValues` decides which values are written to memory. Each starts a `Group`, which joins an earlier group where
    their loops fit. On the CPU, a single op of `AS_GOOD_IN_STOCK` keeps its stock kernel.
    """
    graph = _scalars_first(_widening_after_broadcasts(_reading_past_writes(graph)))
    return _Fuser(graph, StoredValues(graph), AS_GOOD_IN_STOCK if target.on_cpu else ()).fused(log)


@register_pass()
def fuse_alone(graph: Graph, log: PassLog) -> Graph:
    """Make a `fused` node of each op that has no stock kernel and is not fused yet, as when `fuse` is disabled."""

    def rule(r: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if not isinstance(node.op, WITHOUT_STOCK_KERNEL) or not role_of(node):
            return None
        log.applied[node.op.name] += 1
        inner = Emitter()
        results = inner.emit_all(node.op, *(inner.emit(Input(x.type, str(i))) for i, x in enumerate(node.inputs)))
        return r.emit_all(Fused(_body(inner, [y.node for y in results])), *r.values(node))

    return rewrite(graph, rule) if graph.has(*WITHOUT_STOCK_KERNEL) else graph


def _reading_past_writes(graph: Graph) -> Graph:
    """Make elementwise ops read the value that was written to a variable, in place of the variable's new version.

    An optimizer reads each state after writing it, so this makes its update one kernel.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        def is_passed(x: Node) -> bool:
            return isinstance(x.op, Assign) and x.inputs[1].op.elementwise and x.type == node.type

        if not node.op.elementwise or not any(map(is_passed, node.inputs)):
            return None
        return node.op(*(r.value(x.inputs[1] if is_passed(x) else x) for x in node.inputs))

    return rewrite(graph, rule) if graph.updates else graph.pruned()


def _widening_after_broadcasts(graph: Graph) -> Graph:
    """Move the cast of a narrow operand to float32 behind the operand's broadcast.

    A kernel broadcasts only what is stored. This way a 16-bit bias is read as it is, and needs no float32 copy.
    """

    def operand(r: Rewriter, x: Node, user: Node) -> Value:
        cast = x.inputs[0] if isinstance(x.op, Reshape) else x
        if x.type.size == user.type.size or not is_widening(cast):
            return r.value(x)
        return r.value(cast.inputs[0]).reshape(x.type.shape).broadcast_to(user.type.shape).astype(f32)

    def rule(r: Rewriter, node: Node) -> Value | None:
        if role_of(node) is not Role.ELEMENTWISE or all(x.type.size == node.type.size for x in node.inputs):
            return None
        return node.op(*(operand(r, x, node) for x in node.inputs))

    return rewrite(graph, rule) if any(map(is_widening, graph.nodes)) else graph


def _scalars_first(graph: Graph) -> Graph:
    """Move the inputs, and the scalars that need no tensor, to the front of the graph.

    Such a scalar, as an optimizer's step size, is then ready for any kernel.
    """
    early: dict[Node, None] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) or (
            node.type.size == 1
            and all(x in early and x.type.size == 1 for x in node.inputs)
            and not node.op.communicates
        ):
            early[node] = None
    return dataclasses.replace(graph, nodes=tuple(early | dict.fromkeys(graph.nodes)))


def _body(inner: Emitter, results: list[Node]) -> Body:
    graph = inner.finish("", {str(index): node for index, node in enumerate(results)})
    names = (name for node in graph.nodes for name in node.dim_names)
    return Body(
        dataclasses.replace(graph, given_dims=tuple(dict.fromkeys(x for x in names if x not in graph.dim_names)))
    )


class _Fuser:
    """The fuser puts each stored value into a group, and emits the graph in which each group is one `fused` node.

    A group runs in the place of its first stored value, or of a later stored value if nothing reads it until then.
    """

    def __init__(self, graph: Graph, values: StoredValues, left_to_stock: tuple[type[Op], ...]) -> None:
        self.graph, self.values, self.left_to_stock = graph, values, left_to_stock
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        is_anchor = (values.roles[node] is Role.ANCHOR for node in graph.nodes)
        self.anchors_up_to = list(itertools.accumulate(is_anchor))
        self.ops: dict[Hashable, Fused] = {}  # equal layers share one, and so all that is worked out about it
        self.makers: dict[Node, Group] = {}
        self.last_reader: dict[Node, Group] = {}
        self.needed = {self._stored_under(x) for x in graph.roots}  # the values wanted outside their own groups
        for node in graph.nodes:
            if isinstance(node.op, Result) and node.inputs[0] in self.makers:
                self.makers[node] = self.makers[node.inputs[0]]
                self.makers[node].results.append(node)
                self.makers[node].nodes.add(node)
            elif node in values.stored and values.roles[node]:
                self._place(Group.of(node, self.positions[node], values))
            elif node in values.stored:
                self._mark_read([self._stored_under(x) for x in node.inputs])

    def _stored_under(self, node: Node) -> Node:
        """Return the stored value that this node is, or is a view of."""
        while node not in self.values.stored:
            node = node.inputs[0]
        return node

    def _mark_read(self, values: list[Node]) -> None:
        self.needed.update(values)
        for value in values:
            if value in self.makers:
                self.makers[value].is_read = True

    def _ready_at(self, value: Node) -> int:
        """Return the position in the graph after which a stored value exists."""
        if value in self.makers:
            return self.makers[value].position
        return -1 if isinstance(value.op, Leaf) else self.positions[value]

    def _place(self, new: Group) -> None:
        """Merge a new group into an earlier one that makes or reads one of its operands, or else keep it apart.

        Either way it records which group makes the new result, and that its operands are read. A merge may move the
        earlier group to the new one's position.
        """
        makers = sorted({self.makers[x] for x in new.reads if x in self.makers}, key=lambda group: -group.position)
        shared = [x for x in new.reads if x in self.last_reader and new.reads_in_order(x) and x.type.size == new.size]
        siblings = [self.last_reader[x] for x in shared if self.last_reader[x].size == new.size]
        group = new
        for earlier in (*makers, *siblings) if self._computing(new) else ():
            if not self._computing(earlier) or not earlier.can_take(new):
                continue
            # A large result that is made early, or an operand that is read late, takes memory meanwhile.
            is_near = self.anchors_up_to[earlier.position] == self.anchors_up_to[new.position]
            if (is_near or new.sums) and all(self._ready_at(x) <= earlier.position for x in new.reads):
                group = earlier
            elif not earlier.is_read and earlier in makers and (is_near or earlier.anchor):
                group, earlier.position = earlier, new.position
            if group is earlier:
                earlier.take(new)
                break
        self._mark_read([x for x in new.reads if self.makers.get(x) is not group])
        self.makers[new.results[0]] = group
        self.last_reader |= {x: group for x in new.reads if new.reads_in_order(x)}

    def _computing(self, group: Group) -> list[Node]:
        """Return the group's nodes that compute something, which views and constants do not."""
        return [node for node in group.nodes if self.values.roles[node] not in (Role.VIEW, None)]

    def _is_worth_a_kernel(self, group: Group) -> bool:
        computing = self._computing(group)
        copies = any(self.values.roles[x] is Role.VIEW and x.op.view(*x.input_types) is None for x in group.nodes)
        if len(computing) == 1 and not copies:
            return not isinstance(computing[0].op, self.left_to_stock)
        return bool(computing)

    def fused(self, log: PassLog) -> Graph:
        """Return the graph with each group that is worth a kernel replaced by a `fused` node."""
        emitter, groups = Emitter(), {group.position: group for group in self.makers.values()}
        new: dict[Node, Node] = {}

        def emitted(root: Node) -> Node:
            """Copy a node unfused, after any operands that are not emitted yet: views, and ops that stay stock."""
            for node in ancestors([root], lambda node: () if node in new else node.inputs):
                if node not in new:
                    new[node] = node.with_inputs(new[x] for x in node.inputs)
                    emitter.nodes.append(new[node])
            return new[root]

        for position, node in enumerate(self.graph.nodes):
            group = groups.get(position)
            if group and self._is_worth_a_kernel(group) and group.reads:
                log.applied[
                    group.anchor.op.name if group.anchor else "rows" if group.reduces_rows else "elementwise"
                ] += 1
                op, operands, results, emitter.origin = self._fused_op(group)
                inputs = [Value(emitter, emitted(x)) for x in operands]
                new |= {old: y.node for old, y in zip(results, emitter.emit_all(op, *inputs), strict=True)}
            elif group:
                for result in group.results:
                    emitted(result)
            elif node in self.values.stored and node not in self.makers:
                emitted(node)
        roots = {node: emitted(node) for node in self.graph.roots}
        return self.graph.mapped(emitter.nodes, roots).pruned()

    def _fused_op(self, group: Group) -> tuple[Fused, list[Node], list[Node], Origin]:
        """Return a group's `fused` op, the old nodes that are its operands and its results, and its origin.

        The first result is one of the largest, since recomputation repeats only the first.
        """
        results = sorted((x for x in group.results if x in self.needed), key=lambda x: x.type.size != group.size)
        inside = group.nodes - group.reads.keys()  # a template may read a constant that an epilogue holds
        nodes = ancestors(results, lambda node: node.inputs if node in inside else ())
        numbers = {node: number for number, node in enumerate(nodes)}
        form = tuple((exactly(x.op), *map(numbers.get, x.inputs)) if x in inside else x.type for x in nodes)
        key = form, *map(numbers.get, results)
        if key not in self.ops:
            self.ops[key] = Fused(_copied_body(nodes, inside, results))
        layers = dict.fromkeys(x.origin.scope for x in nodes if x in inside and x.inputs and x.origin.scope)
        origin = dataclasses.replace((group.anchor or results[0]).origin, layers=tuple(layers))
        return self.ops[key], [x for x in nodes if x not in inside], results, origin


def _copied_body(nodes: Iterable[Node], inside: Container[Node], results: list[Node]) -> Body:
    """Return a kernel's body with copies of the nodes that are `inside`. The other nodes become its inputs."""
    inner, names = Emitter(), map(str, itertools.count())
    copies: dict[Node, Node] = {}
    for node in nodes:
        inner.origin = node.origin
        if node in inside:
            copies[node] = inner.add_node(node.op, [copies[x] for x in node.inputs])
        else:
            copies[node] = inner.add_node(Input(node.type, next(names)), [])
    return _body(inner, [copies[x] for x in results])
