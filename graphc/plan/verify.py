"""Verifies a plan, by replaying it on a map of which node last wrote each byte.

It shares no liveness analysis with the planner, so that one mistake cannot hide in both.

A plan with open sizes is replayed at its bounds. That proves it for every size at which no value is larger: each value
then starts where it did, and uses a part of the same bytes. `SizeRange` checks that of each new size.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict

from graphc.ir import Graph, Guard, Input, Node, Result, Sizes, Variable
from graphc.ir.verify import verify
from graphc.plan.plan import Plan
from graphc.support.errors import GraphcError, require


class _Bytes:
    """Records which node last wrote each byte of one memory, as sorted, disjoint ranges."""

    def __init__(self) -> None:
        self.runs: list[tuple[int, int, Node]] = []

    def _touching(self, start: int, end: int) -> slice:
        return slice(
            bisect_right(self.runs, start, key=lambda run: run[1]), bisect_left(self.runs, end, key=lambda run: run[0])
        )

    def write(self, start: int, end: int, writer: Node) -> None:
        span = self._touching(start, end)
        old = self.runs[span]
        left = [(old[0][0], start, old[0][2])] if old and old[0][0] < start else []
        right = [(end, old[-1][1], old[-1][2])] if old and old[-1][1] > end else []
        self.runs[span] = [*left, (start, end, writer), *right]

    def holds(self, start: int, end: int, writer: Node) -> bool:
        """Say whether all bytes from `start` up to `end` still hold what `writer` wrote there."""
        runs = self.runs[self._touching(start, end)]
        return len(runs) == 1 and runs[0][0] <= start and end <= runs[0][1] and runs[0][2] is writer


class _Replay:
    """Steps through a plan without computing anything, and checks that each value is still intact when it is read."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.nbytes = plan.graph.nbytes
        self.memory: defaultdict[str | None, _Bytes] = defaultdict(_Bytes)
        self.writers: dict[Node, Node] = {}
        self.joined: dict[Node, Node] = {}  # writers whose bytes have become part of a larger value

    def writer(self, node: Node) -> Node:
        """Return the node that the memory map should show as this value's writer, through views and joins."""
        writer = self.writers[node]
        while writer in self.joined:
            writer = self.joined[writer]
        return writer

    def extent(self, node: Node) -> tuple[str | None, int, int]:
        """Return the key of the variable that holds the value (None for the arena), and its start and end in bytes."""
        space, start = self.plan.address(node)
        return space, start, start + self.nbytes(node)

    def check_place(self, node: Node) -> None:
        """Check that the node's place is aligned, inside its buffer, and in its variable's storage if it has one."""
        plan = self.plan
        require((node in plan.places) != node.is_constant, "constants, and only constants, have no place")
        if node.is_constant:
            return
        place = plan.places[node]
        require(0 <= place.buffer < len(plan.buffers), "its buffer does not exist")
        space, start, end = self.extent(node)
        require(
            place.offset >= 0 and place.offset + self.nbytes(node) <= plan.buffers[place.buffer].size,
            "it overruns its buffer",
        )
        require(start >= 0 and start % plan.alignment == 0, "it is not aligned")
        if space is not None:
            variable = plan.graph.variables.get(space)
            require(variable and end <= variable.type.nbytes, f"it lies outside the variable '{space}'")
        if node in plan.graph.versions:
            require((space, start) == (plan.graph.versions[node], 0), "it is not in its variable's storage")

    def write(self, node: Node) -> None:
        self.writers[node] = node
        space, start, end = self.extent(node)
        if start < end:
            self.memory[space].write(start, end, node)

    def read(self, node: Node) -> None:
        if not node.is_constant and self.nbytes(node):
            space, start, end = self.extent(node)
            require(self.memory[space].holds(start, end, self.writer(node)), f"its {node.describe()} was overwritten")

    def step(self, node: Node) -> None:
        """Replay one node: check that the operands that it reads are intact, and record the bytes of its results."""
        if isinstance(node.op, Result):  # its operand's kernel wrote it
            return
        for operand in node.reads:
            self.read(operand)
        if not self.plan.runs_kernel(node):
            for result in self.plan.graph.further_results.get(node, ()):  # all are empty
                self.write(result)
            if self.nbytes(node) and node.op.joins(*node.input_types):
                for operand in (x for x in node.inputs if self.nbytes(x)):
                    require(self.extent(self.writer(operand)) == self.extent(operand), "it joins a part of a value")
                    self.joined[self.writer(operand)] = node
                self.write(node)
            elif node.reads and self.nbytes(node):
                self.writers[node] = self.writers[node.reads[0]]
            return
        further = self.plan.graph.further_results.get(node, [])
        require(len({result.op for result in further}) == len(further), "one of its results has two places")
        self.write_result(node, node)
        for result in further:
            self.write_result(node, result)
        for result in (node, *further) if further else ():
            self.read(result)

    def write_result(self, node: Node, result: Node) -> None:
        """Record that the node's kernel writes `result`, which may overlap only an operand that it can overwrite.

        `result` is the node itself or one of its `result` nodes. Any other overlap with an operand raises a
        GraphcError.
        """
        space, start, end = self.extent(result)
        for index, operand in enumerate(node.inputs):
            if operand in node.reads and not operand.is_constant and self.nbytes(operand):
                other_space, other_start, other_end = self.extent(operand)
                if space == other_space and start < other_end and other_start < end:
                    is_alike = operand.type.dtype is result.type.dtype and operand.type.size == result.type.size
                    number = result.op.index if isinstance(result.op, Result) else 0
                    allowed = index in node.op.overwrites(number) and (start, end) == (other_start, other_end)
                    require(allowed and is_alike, "it overlaps one of its operands")
        self.write(result)


def verify_plan(plan: Plan) -> None:
    """Raise a GraphcError unless running the plan computes its graph within its memory."""
    graph, replay = plan.graph, _Replay(plan)
    verify(graph)
    what = ""
    try:
        for step, node in enumerate(graph.nodes):
            what = f"step {step} ({node.op.name})"
            replay.check_place(node)
            if isinstance(node.op, Input):
                require(plan.address(node)[0] is None, "an input must be in the arena")
            if isinstance(node.op, Input | Variable):
                replay.write(node)
        for step, node in enumerate(graph.nodes):
            what = f"step {step} ({node.op.name})"
            replay.step(node)
        for name, node in (*graph.outputs.items(), *{**graph.variables, **graph.updates}.items()):
            what = f"'{name}' at the end"
            require(not node.is_constant, "it has no place")
            replay.read(node)
    except GraphcError as error:
        raise GraphcError(f"invalid plan: {what}: {error.message}") from None


class SizeRange:
    """Tells at which sizes of the named dimensions a verified plan may run."""

    def __init__(self, graph: Graph) -> None:
        self.bounds = graph.bounds
        self._room = {node.type: graph.nbytes(node) for node in graph.nodes if not node.type.is_static}
        self._guards = {*graph.guards, *(guard for node in graph.nodes for guard in node.guards)}

    def admits(self, sizes: Sizes) -> bool:
        """Say whether the plan may run at these sizes: they keep its bounds and guards, and every value fits its room.

        Sizes that make a value empty are left to a plan of their own, since kernels treat empty values specially.
        """
        return (
            all(sizes[name] <= bound for name, bound in self.bounds.items())
            and all(guard.holds(sizes) for guard in self._guards)
            and all(0 < type.bind(sizes).nbytes <= room for type, room in self._room.items())
        )

    def rules(self) -> list[Guard]:
        """Return as guards what `admits` asks of sizes within the bounds, for code that checks them outside Python."""
        rules = sorted(self._guards, key=str)
        for type, room in self._room.items():
            rules.append(Guard(1, "<=", type.size, f"a value of {type} is empty"))
            rules.append(Guard(type.size, "<=", room // type.dtype.numpy.itemsize, f"a value of {type} has no room"))
        return rules
