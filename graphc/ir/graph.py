"""Defines nodes and graphs, which are immutable, flat, typed and in SSA form."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import cast
from weakref import WeakSet

from graphc.ir.dims import Sizes, dim_names
from graphc.ir.guards import Guard
from graphc.ir.keys import CHECK
from graphc.ir.lazy import Lazy
from graphc.ir.op import Op, SeveralResults
from graphc.ir.origin import NOWHERE, Origin
from graphc.ir.split_request import SplitRequest
from graphc.ir.structure import Assign, Constant, Depend, Input, Result, Variable, Weight
from graphc.ir.types import ForeignType, TensorType
from graphc.support.errors import GraphcError, require


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)  # frozen, it would take four times as long to make
class Node:
    """A node applies an op to operands, and also stands for its first result. A `result` node reads each other one.

    Nodes compare by identity, and never change.
    """

    op: Op
    inputs: tuple[Node, ...]
    type: TensorType
    origin: Origin = NOWHERE
    request: SplitRequest | None = None

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"

    @property
    def input_types(self) -> list[TensorType]:
        return [node.type for node in self.inputs]

    @property
    def types(self) -> tuple[TensorType, ...]:
        """Return the types of all the node's results."""
        return _result_types(self.op, *self.input_types) if isinstance(self.op, SeveralResults) else (self.type,)

    @property
    def reads(self) -> tuple[Node, ...]:
        """Return the operands whose data the node reads. Any other operand only has to run before the node."""
        if isinstance(self.op, Depend):
            return self.inputs[:1]
        return self.inputs[1:] if isinstance(self.op, Assign) else self.inputs

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, (Constant, Weight))  # `|` would make a new union in each call

    @property
    def has_empty_value(self) -> bool:
        """Say whether the node's first result or any of its operands has no elements."""
        return any(x.type.size == 0 for x in (self, *self.inputs))

    @property
    def guards(self) -> list[Guard]:
        """Return the guards that the node's op puts on the sizes, except for those that are proven to hold always."""
        found = self.op.guards(*self.input_types)
        return [dataclasses.replace(guard, origin=self.origin) for guard in found if not guard.always_holds]

    @property
    def dim_names(self) -> tuple[str, ...]:
        """Return the named dimensions in the node's type and in its op's attributes."""
        attributes = (value if isinstance(value, tuple) else (value,) for value in vars(self.op).values())
        return dim_names(dim for dims in (self.type.shape, *attributes) for dim in dims)

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        """Return a copy of the node with other operands. The caller must see that they have the same types."""
        return Node(self.op, tuple(inputs), self.type, self.origin, self.request)

    def describe(self) -> str:
        return f"{self.op.name} at {self.origin}" if str(self.origin) else self.op.name


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph is a list of nodes in an order in which they can run, with its outputs, updates, weights and guards."""

    name: str
    nodes: tuple[Node, ...]  # every node follows its operands
    outputs: Mapping[str, Node]
    updates: Mapping[str, Node] = field(default_factory=dict)  # the last version of each written variable
    # By key: the data of weights, the first values of variables and the defaults of inputs.
    weights: Mapping[str, Lazy] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()  # what the model needs of its named dimensions
    bounds: Sizes = field(default_factory=dict)  # the sizes that its memory is planned for, if any are still open
    given_dims: tuple[str, ...] = ()  # named dimensions that come from an earlier stage, and maybe from no input

    @cached_property
    def checks(self) -> dict[str, Node]:
        """Return the outputs that hold indices for the runtime to check, by name. No run returns them to its caller."""
        return {name: node for name, node in self.outputs.items() if name.startswith(CHECK)}

    @cached_property
    def _op_classes(self) -> set[type[Op]]:
        return {type(node.op) for node in self.nodes}

    def has(self, *classes: type[Op]) -> bool:
        """Say whether any node's op is an instance of one of these classes."""
        return any(issubclass(cls, classes) for cls in self._op_classes)

    @cached_property
    def inputs(self) -> dict[str, Node]:
        return {node.op.key: node for node in self.nodes if type(node.op) is Input}

    @cached_property
    def variables(self) -> dict[str, Node]:
        return {node.op.key: node for node in self.nodes if isinstance(node.op, Variable)}

    @cached_property
    def trainable(self) -> dict[str, Node]:
        return {key: node for key, node in self.variables.items() if cast(Variable, node.op).trainable}

    @cached_property
    def versions(self) -> dict[Node, str]:
        """Map each version of a variable (its `variable` node, and each write to it) to the variable's key."""
        keys = {node: key for key, node in self.variables.items()}
        for node in self.nodes:
            if isinstance(node.op, Assign) and node.inputs[0] in keys:
                keys[node] = keys[node.inputs[0]]
        return keys

    @property
    def roots(self) -> list[Node]:
        """Return the nodes that a run must compute: the outputs, and then the updates of variables."""
        return [*self.outputs.values(), *self.updates.values()]

    @property
    def dim_names(self) -> tuple[str, ...]:
        """Return the named dimensions whose sizes are known when a run starts: the inputs' own, and `given_dims`."""
        of_inputs = dim_names(dim for node in self.inputs.values() for dim in node.type.shape)
        return tuple(dict.fromkeys([*of_inputs, *self.given_dims]))

    @cached_property
    def finders(self) -> dict[str, Node]:
        """Map each named dimension that depends on the data to its finder: the node whose shape tells its size."""
        found: dict[str, Node] = {}
        if all(cls.found_dims is Op.found_dims for cls in self._op_classes):
            return found
        for node in self.nodes:
            maker = maker_of(node)[0]
            for name in maker.op.found_dims():
                if name in dim_names(node.type.shape):
                    found.setdefault(name, node)
        return found

    @cached_property
    def input_guards(self) -> list[Guard]:
        """Return the guards that can be checked before a run, as none of their dimensions depends on the data."""
        return [guard for guard in self.guards if self.finders.keys().isdisjoint(guard.names)]

    @cached_property
    def further_results(self) -> dict[Node, list[Node]]:
        """Map each node that has `result` nodes, which read its results after the first, to those nodes."""
        found: dict[Node, list[Node]] = {}
        for node in self.nodes:
            if isinstance(node.op, Result):
                found.setdefault(node.inputs[0], []).append(node)
        return found

    def results_of(self, node: Node) -> dict[int, Node]:
        """Return the node's results by index: the node itself at 0, and then its `result` nodes in this graph."""
        return {0: node} | {cast(Result, x.op).index: x for x in self.further_results.get(node, ())}

    def needs(self, node: Node) -> tuple[Node, ...]:
        """Return the nodes that must run before this node: its operands, and the finders of its named dimensions."""
        if not self.finders:
            return node.inputs
        finders = (self.finders.get(name, node) for name in node.dim_names)
        return (*node.inputs, *(finder for finder in finders if finder is not node))

    @cached_property
    def at_bounds(self) -> dict[Node, Node]:
        """Map each node to a copy with the graph's bounds put in for its open sizes, for counting bytes and time.

        In a graph without bounds, each node maps to itself.
        """
        if not self.bounds:
            return {node: node for node in self.nodes}
        bind_type = cache(lambda type: type.bind(self.bounds))
        bound: dict[Node, Node] = {}
        for node in self.nodes:
            op = node.op.bind(self.bounds) if node.op.is_open else node.op
            bound[node] = Node(op, tuple(bound[x] for x in node.inputs), bind_type(node.type), node.origin)
        return bound

    def nbytes(self, node: Node) -> int:
        """Return the bytes that a plan gives the node's value: its size at the graph's bounds.

        An open size in a graph without bounds raises an UnknownSizeError.
        """
        return (self.at_bounds[node] if self.bounds else node).type.nbytes

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for x in node.inputs:
                users[x].append(node)
        return users

    @cached_property
    def use_counts(self) -> Mapping[Node, int]:
        """Return how often each node is used as an operand, an output or an update."""
        return Counter([operand for node in self.nodes for operand in node.inputs] + self.roots)

    def pruned(self) -> Graph:
        """Return the graph without the nodes and weights that no output or update needs.

        Inputs stay, since they are the interface. A guard goes only if the finder of one of its dimensions does.
        """
        if self in _pruned:
            return self
        live = {*self.roots, *self.inputs.values()}
        for node in reversed(self.nodes):
            if node in live:
                live.update(self.needs(node) if self.finders else node.inputs)
        nodes = tuple(filter(live.__contains__, self.nodes))
        keys = {node.op.key for node in nodes if not node.inputs and isinstance(node.op, (Input, Variable, Weight))}
        weights = {key: data for key, data in self.weights.items() if key in keys}
        lost = {name for name, finder in self.finders.items() if finder not in live}
        guards = tuple(guard for guard in self.guards if lost.isdisjoint(guard.names)) if lost else self.guards
        _pruned.add(graph := dataclasses.replace(self, nodes=nodes, weights=weights, guards=guards))
        return graph

    def bind(self, sizes: Sizes) -> Graph:
        """Return the graph with numbers put in for these named dimensions. Sizes that break a guard are an error."""
        for guard in self.guards:
            if guard.bind(sizes).never_holds:
                raise guard.error(sizes, {})
        guards = (guard.bind(sizes) for guard in self.guards)
        bounds = {name: bound for name, bound in self.bounds.items() if name not in sizes}
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = make_node(node.op.bind(sizes), [new[x] for x in node.inputs], node.origin, node.request)
        return dataclasses.replace(
            self.mapped(new.values(), new),
            guards=tuple(guard for guard in guards if guard.names),
            bounds=bounds,
            given_dims=tuple(name for name in self.given_dims if name not in sizes),
        )

    def with_ops(self, successor: Callable[[Op], Op]) -> Graph:
        """Return the graph with each op replaced by `successor(op)`, which must have the same result types."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
            if (op := successor(node.op)) is not node.op:
                new[node] = dataclasses.replace(new[node], op=op)
        return self if all(old.op is each.op for old, each in new.items()) else self.mapped(new.values(), new)

    def mapped(self, nodes: Iterable[Node], new: Mapping[Node, Node]) -> Graph:
        """Return a copy of the graph made of `nodes`. `new` maps each old output and update to its new node."""
        outputs = {name: new[node] for name, node in self.outputs.items()}
        updates = {key: new[node] for key, node in self.updates.items()}
        return dataclasses.replace(self, nodes=tuple(nodes), outputs=outputs, updates=updates)


_pruned: WeakSet[Graph] = WeakSet()  # known to be pruned; each rewrite prunes both its input and its result


@lru_cache(4096)  # repeated layers ask the same again and again
def result_type(op: Op, *types: TensorType) -> TensorType:
    """Return the type of the op's first result for operands of these types, or raise a GraphcError if it has none.

    It also raises for a wrong number of operands, a guard of the op that can never hold, or a result or an attribute
    beyond graphc's limits.
    """
    op.check_arity(len(types))
    for operand in types:
        if isinstance(operand, ForeignType) and not op.takes_foreign:
            raise GraphcError(f"{op.name} cannot take {operand}, which only opaque ONNX nodes read")
    type = op.infer(*types)
    for guard in op.guards(*types):
        require(not guard.never_holds, guard.reason)
    type.within_limits()
    for name, value in op.attributes().items():
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int) and not -(2**63) <= number < 2**63:
                raise GraphcError(f"the {name} of this {op.name} does not fit 64 bits")
    return type


@lru_cache(4096)
def _result_types(op: SeveralResults, *types: TensorType) -> tuple[TensorType, ...]:
    return op.infer_all(*types)


def make_node(op: Op, inputs: Iterable[Node], origin: Origin, request: SplitRequest | None = None) -> Node:
    """Return a new node with its type inferred. A type error points at the place of `origin` in the user's source.

    `request` is the split among ranks that the model asked for in the call that makes this node, if any.
    """
    operands = tuple(inputs)
    try:
        return Node(op, operands, result_type(op, *[node.type for node in operands]), origin, request)
    except GraphcError as error:
        raise error.at(origin.location) from None


def maker_of(node: Node) -> tuple[Node, int]:
    """Return the node whose kernel writes this value, and the value's index among that node's results."""
    return (node.inputs[0], node.op.index) if isinstance(node.op, Result) else (node, 0)


def ancestors(
    roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> dict[Node, None]:
    """Return the roots and all nodes that they depend on, as an ordered set in which each follows its operands.

    `operands` gives the operands to follow from a node, so that a caller can leave some out.
    """
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [] if stack[-1] in done else [node for node in operands(stack[-1]) if node not in done]
        if waiting:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return done
