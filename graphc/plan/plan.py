"""Defines the plan, with the buffers and places that give each value its address."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from graphc.ir import Assign, Graph, Leaf, Node, Result, Sizes
from graphc.ir.dims import round_up
from graphc.ir.printer import format_graph
from graphc.ir.target import GeneratedKernel, Target
from graphc.plan.liveness import lifetimes
from graphc.support.errors import printable, require


class Buffer(NamedTuple):
    """A buffer is a run of bytes in the arena, or, if `variable` holds a key, the storage of that variable."""

    size: int
    offset: int = 0
    variable: str | None = None


class Place(NamedTuple):
    """A place says where a value lies: the number of its buffer, and its offset in bytes within that buffer."""

    buffer: int
    offset: int = 0


def end_of_arena(buffers: Iterable[Buffer]) -> int:
    return max((buffer.offset + buffer.size for buffer in buffers if buffer.variable is None), default=0)


@dataclass(frozen=True, eq=False)
class Plan:
    """A plan is a lowered graph in execution order, with a place in a buffer for each value that is no constant."""

    graph: Graph  # its nodes are in execution order
    target: Target
    buffers: tuple[Buffer, ...]
    places: Mapping[Node, Place]  # of every node but the constants
    scratch_limit: int | None = None  # bytes; a generated kernel takes only as many threads as have room in it

    @property
    def alignment(self) -> int:
        return self.target.alignment

    @cached_property
    def arena_bytes(self) -> int:
        return round_up(end_of_arena(self.buffers), self.alignment)

    def address(self, node: Node) -> tuple[str | None, int]:
        """Return the key of the variable whose storage holds the node (None for the arena), and the offset there."""
        place = self.places[node]
        buffer = self.buffers[place.buffer]
        return buffer.variable, buffer.offset + place.offset

    def runs_kernel(self, node: Node) -> bool:
        """Say whether a kernel runs for this node.

        None runs for a leaf, a `result` node or an empty tensor, nor for a view, a join or a write whose data already
        lies in its place.
        """
        if isinstance(node.op, Leaf | Result):
            return False
        if node.type.size == 0 and not node.op.communicates and all(type.size == 0 for type in node.types):
            return False
        if node.op.joins(*node.input_types):
            buffer, start = self.places[node]
            starts = itertools.accumulate((x.type.nbytes for x in node.inputs), initial=start)
            return any(self.places.get(x) != (buffer, at) for x, at in zip(node.inputs, starts, strict=False))
        offset = 0 if isinstance(node.op, Assign) else node.op.view(*node.input_types)
        if offset is None or node.reads[0] not in self.places:
            return True
        source = self.places[node.reads[0]]
        return self.places[node] != (source.buffer, source.offset + offset)

    @cached_property
    def kernels(self) -> list[Node]:
        return [node for node in self.graph.nodes if self.runs_kernel(node)]

    @cached_property
    def generated(self) -> dict[Node, GeneratedKernel]:
        """Map each node that runs a kernel of graphc's own to that kernel.

        The target's fallback applies only if some node has a generator. So a plan that fuses nothing keeps its stock
        kernels, and needs no compiler.
        """
        fused = {node: kernel for node in self.kernels if (kernel := self.target.generated(node))}
        kernels = ((node, fused.get(node) or self.target.fallback(node)) for node in self.kernels if fused)
        return {node: kernel for node, kernel in kernels if kernel}

    def threads_for(self, shared_floats: int, own_floats: int) -> int:
        """Return how many threads a generated kernel may use, given its shared floats of scratch and each thread's own.

        That is as many of the target's threads as have room within `scratch_limit`, but at least 1.
        """
        if self.scratch_limit is None or not own_floats:
            return self.target.threads
        return max(1, min(self.target.threads, (self.scratch_limit // 4 - shared_floats) // own_floats))

    def generated_scratch_bytes(self, sizes: Sizes) -> int:
        """Return the bytes of the one scratch block that the generated kernels use in turn, at these sizes."""
        counts = {kernel.scratch_floats(sizes) for kernel in self.generated.values()}
        return 4 * max((shared + self.threads_for(shared, own) * own for shared, own in counts), default=0)

    def check_limits(self) -> None:
        """Refuse sizes that a kernel of the target cannot take."""
        for node in self.kernels:
            self.target.check(self.graph.at_bounds[node])

    def lifetimes(self) -> dict[int, tuple[int, int]]:
        """Map the number of each buffer in the arena to the first and the last step at which it is in use."""
        in_arena = {node: at.buffer for node, at in self.places.items() if self.buffers[at.buffer].variable is None}
        return lifetimes(self.graph, in_arena)

    def live_bytes(self) -> list[int]:
        """Return the arena's live bytes at each step. One further item gives them after the last step."""
        changes = [0] * (len(self.graph.nodes) + 2)
        for buffer, (first, last) in self.lifetimes().items():
            size = round_up(self.buffers[buffer].size, self.alignment)
            changes[first] += size
            changes[last + 1] -= size
        return list(itertools.accumulate(changes[:-1]))

    def end_to_end(self) -> Plan:
        """Return the plan with unused buffers dropped, and those of the arena laid end to end so that none overlap.

        The buffers are numbered anew, and the new plan has no `scratch_limit`.
        """
        numbers: dict[int, int] = {}
        buffers: list[Buffer] = []
        end = 0
        for place in self.places.values():
            if place.buffer not in numbers:
                numbers[place.buffer] = len(buffers)
                buffer = self.buffers[place.buffer]
                if buffer.variable is None:
                    buffer = Buffer(buffer.size, end)
                    end += round_up(buffer.size, self.alignment)
                buffers.append(buffer)
        places = {node: Place(numbers[place.buffer], place.offset) for node, place in self.places.items()}
        return Plan(self.graph, self.target, tuple(buffers), places)

    def format(self) -> str:
        """Return the graph's text form, with each value's address in a comment."""

        def comment(node: Node) -> str:
            if node not in self.places:
                return ""
            variable, offset = self.address(node)
            free = not isinstance(node.op, Leaf) and not self.runs_kernel(node)
            return f"{printable(variable or 'arena')} + {offset}" + (", no kernel" if free else "")

        return format_graph(self.graph, comment=comment) + f"# arena: {self.arena_bytes} bytes\n"

    def to_json(self) -> dict[str, Any]:
        places = [self.places.get(node) for node in self.graph.nodes]
        return {
            "alignment": self.alignment,
            "buffers": self.buffers,
            "places": places,
            "scratch_limit": self.scratch_limit,
        }

    @staticmethod
    def from_json(graph: Graph, target: Target, data: Mapping[str, Any]) -> Plan:
        """Rebuild the plan of this graph from what `to_json` returned, without verifying it.

        Another target's alignment or an invalid number raises a GraphcError. Data of another structure raises a
        KeyError, a TypeError or a ValueError.
        """
        buffers = tuple(Buffer(*buffer) for buffer in data["buffers"])
        places = {node: Place(*place) for node, place in zip(graph.nodes, data["places"], strict=True) if place}
        require(data["alignment"] == target.alignment, "the plan has another target's alignment")
        scratch_limit = data.get("scratch_limit")
        numbers = [scratch_limit or 0, *(n for row in (*buffers, *places.values()) for n in row[:2])]
        require(all(type(n) is int and 0 <= n < 2**63 for n in numbers), "the plan holds an invalid number")
        return Plan(graph, target, buffers, places, scratch_limit)
