"""Cuts a plan into segments: ONNX models in which every tensor is an input or an output, ready to be bound.

ONNX has no place for an execution order or a buffer offset. So a segment lists its kernels in the plan's order, every
result is an output and every view is one more input, and the runtime binds each to its planned address. A segment
states no sizes, so that plans with equal segments can share a session.
"""

from __future__ import annotations

import dataclasses
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx
from onnx import helper

from graphc.backend.fragments import decoded, opsets_of
from graphc.backend.onnx_types import element_type
from graphc.backend.opsets import OPSET
from graphc.backend.writer import Writer, mark_external, tensor_header
from graphc.ir import RESULT, Constant, Graph, Kernel, Node, SeveralResults, Shape, SizeInput, TensorType, Weight, i64
from graphc.ir.dims import dim_names, round_up
from graphc.ir.hardware import Hardware
from graphc.ir.target import Target
from graphc.ops.collectives import AllReduceStart, AllReduceWait, Collective
from graphc.ops.opaque import Island, Opaque
from graphc.ops.pause import Pause
from graphc.plan import Plan

SEGMENT_KERNELS = 1000  # opening and binding a session take time quadratic in its outputs
PACKED_BYTES = 16 << 20  # a larger weight is not packed, since it exists twice while that happens
PACKED_FILE = "packed"  # holds the packed weights while their session opens
PAGE = 4096
BETWEEN_SESSIONS = Collective | Island | Pause
POLL_KERNELS = 100  # while a message is in flight: it moves on only between segments
# No file can know this name, so none can hold a node that calls an address.
GENERATED_DOMAIN = f"graphc.{secrets.token_hex(16)}"
CALLS = "calls"  # the input that holds the table of calls to generated kernels
ENTRY_HEAD = 5  # the numbers in a table's entry before the kernel's arguments


class PackedWeights:
    """Lays out `PACKED_FILE`, the temporary file from which onnxruntime reads the weights that it packs for its
    kernels.
    """

    def __init__(self) -> None:
        self.keys: dict[int, str] = {}  # by offset
        self._end = 0

    def initializer(self, name: str, weight: Weight) -> onnx.TensorProto:
        """Give the weight the next free pages of the file, and return an initializer whose external data lies there."""
        offset, size = self._end, weight.type.nbytes
        self.keys[offset], self._end = weight.key, offset + round_up(size, PAGE)
        return mark_external(tensor_header(name, weight.type), location=PACKED_FILE, offset=offset, length=size)


class Port(NamedTuple):
    """Names an input or output of a segment, and the node at whose address it is bound."""

    name: str
    node: Node
    type: TensorType


@dataclass(frozen=True)
class Segment:
    """Holds the ONNX model for consecutive kernels of a plan, and all that the runtime needs to bind and run it."""

    model: bytes  # states no sizes, so that plans for other sizes can share a session
    inputs: list[Port]
    outputs: list[Port]
    sizes: dict[str, SizeInput]  # the inputs that hold open sizes
    packed: dict[int, str]  # the keys of the weights that are initializers, by their offsets in PACKED_FILE
    kernels: list[tuple[str, str]]  # the name and op type of each node, in order
    then: list[Node]  # the collectives, islands or pause that follow
    rows: list[list[Node]]  # the generated kernels that each node of the custom op calls
    cpu: Hardware | None  # the CPU that those kernels were generated for; None for a GPU's
    opaque: list[str]  # the names of the kernels that graphc has no op for, which may fail on their data

    @property
    def generated(self) -> list[Node]:
        """The segment's generated kernels, in order. They have no ports: their addresses are in the table of calls."""
        return [node for row in self.rows for node in row]


def call_entries(plan: Plan) -> dict[Node, range]:
    """Return each generated kernel's range in the table of calls, whose first number is the scratch's address."""
    entries, start = {}, 1
    for node, kernel in plan.generated.items():
        entries[node] = range(start, start + ENTRY_HEAD + len(node.inputs) + len(node.types) + len(kernel.sizes))
        start = entries[node].stop
    return entries


def cut(plan: Plan, for_cpu: bool, packs: bool = False, whole: bool = False, joins: bool = False) -> list[Segment]:
    """Cut the plan's kernels into segments. Collectives, an island or a pause end a segment.

    A segment also ends after `SEGMENT_KERNELS` kernels, unless `whole` is set. While a message is in flight it always
    ends after `POLL_KERNELS`, since MPI moves a message on only when it is polled between segments.

    With `packs`, a weight that only repacking kernels of one segment read is an initializer, not a bound input. With
    `joins`, generated kernels that follow each other are one node, which keeps its threads from one kernel to the next.

    `for_cpu` says that the sessions will run on the CPU, so that their inputs and outputs need not declare ranks.
    """
    packable: dict[Node, bool] = {}
    for node in plan.kernels:
        for index, x in enumerate(node.inputs):
            is_small_matrix = x.type.rank == 2 and isinstance(x.op, Weight) and x.type.nbytes <= PACKED_BYTES
            fits = is_small_matrix or (isinstance(x.op, Weight) and isinstance(node.op, SeveralResults))
            packable[x] = packable.get(x, packs) and fits and plan.target.packs(node.op, index)
    runs: list[list[Node]] = []
    homes: dict[Node, int] = {}
    flying = 0
    for node in plan.kernels:
        if isinstance(node.op, BETWEEN_SESSIONS):
            flying += isinstance(node.op, AllReduceStart) - isinstance(node.op, AllReduceWait)
            runs = runs or [[]]
            runs[-1].append(node)
            if isinstance(node.op, Pause):  # nothing may follow it in its segment
                runs.append([])
            continue
        most = POLL_KERNELS if flying else math.inf if whole else SEGMENT_KERNELS
        if not runs or len(runs[-1]) >= most or (runs[-1] and isinstance(runs[-1][-1].op, BETWEEN_SESSIONS)):
            runs.append([])
        runs[-1].append(node)
        for x in node.inputs:  # each session that packed it would hold a copy
            packable[x] = packable[x] and homes.setdefault(x, len(runs)) == len(runs)
    opaque = (node.op for node in plan.kernels if type(node.op) is Opaque)
    opset = max((opsets_of(decoded(op))[""] for op in opaque), default=OPSET)
    entries = call_entries(plan)
    return [
        _SegmentWriter(plan.graph, plan.target, packable, for_cpu, opset).segment(run, entries, joins) for run in runs
    ]


class _SegmentWriter(Writer):
    """Writes one segment.

    A view has no node here: it is one more input, bound inside the value that it is a view of.
    """

    def __init__(self, source: Graph, target: Target, packable: dict[Node, bool], for_cpu: bool, opset: int) -> None:
        super().__init__(target, opset=opset)
        self.source = source
        self.packable = packable
        self.ranked = not for_cpu  # the CPU needs no ranks, and they take a fifth of a session's memory
        self.names: dict[tuple[Node, Shape], str] = {}
        self.inputs: list[Port] = []
        self.open_sizes: dict[str, SizeInput] = {}
        self.packed = PackedWeights()

    def kernel(self, node: Node) -> Kernel:
        """Return the node's kernel.

        An elementwise op with a scalar operand is declared flat if its last axis is 1, as a 1x1 filter's is, since
        onnxruntime would broadcast the scalar element by element.
        """
        kernel, size = super().kernel(node), node.type.size
        if node.op.elementwise and node.type.shape[-1:] == (1,) and size != 1:
            sizes = [x.type.size for x in node.inputs]
            if set(sizes) == {1, size}:
                return dataclasses.replace(kernel, declared={i: (n,) for i, n in (*enumerate(sizes), (RESULT, size))})
        return kernel

    def operand(self, node: Node, shape: Shape) -> str:
        if isinstance(node.op, Constant):
            return self.literal(node.op.evaluate().reshape(tuple(map(int, shape))), "constant")
        if (node, shape) not in self.names:
            name = self.names[node, shape] = self.fresh("in")
            if isinstance(node.op, Weight) and self.packable[node]:
                self.graph.initializer.append(self.packed.initializer(name, node.op))
            else:
                self.inputs.append(Port(name, node, node.type.with_shape(shape)))
        return self.names[node, shape]

    def sizes(self, sizes: SizeInput) -> str:
        """Return the name of a tensor that holds the sizes.

        Open sizes are a new input for each use, since CUDA reads some on the host and others on the device.
        """
        if not dim_names(sizes.items):
            return super().sizes(sizes)
        name = self.fresh("sizes")
        self.open_sizes[name] = sizes
        self.graph.input.append(helper.make_tensor_value_info(name, element_type(i64), sizes.shape))
        return name

    def _call(self, node: Node, entry: range, joins: bool) -> None:
        """Add a node that calls the generated kernel at `entry` in the table.

        With `joins`, the last node, which must be such a call, is extended to this kernel instead.
        """
        if joins:
            next(attribute for attribute in self.graph.node[-1].attribute if attribute.name == "end").i = entry.stop
            return
        label, outputs = self.fresh(node.origin.scope or node.op.name), [self.fresh("unused")]
        self.graph.node.append(
            helper.make_node(
                "Generated", [CALLS], outputs, label, domain=GENERATED_DOMAIN, first=entry.start, end=entry.stop
            )
        )

    def segment(self, nodes: list[Node], entries: Mapping[Node, range], joins: bool) -> Segment:
        """Return the segment for these nodes, of which the last may be collectives, islands or a pause.

        `entries` has each generated kernel's range in the table of calls. With `joins`, generated kernels that follow
        each other become one node. A writer serves for one call only.
        """
        outputs, opaque, rows = [], [], list[list[Node]]()
        then = [node for node in nodes if isinstance(node.op, BETWEEN_SESSIONS)]
        previous = None
        for node in nodes[: len(nodes) - len(then)]:
            follows_a_call, previous = previous in entries, node
            if node in entries:
                self._call(node, entries[node], joins=joins and follows_a_call)
                rows += [] if joins and follows_a_call else [[]]
                rows[-1].append(node)
                continue
            names = [self.fresh("out") for _ in node.types]
            shape = self.write(node, names, node.origin.scope or node.op.name)
            opaque += [self.graph.node[-1].name] if isinstance(node.op, Opaque) else []
            ports = [Port(names[0], node, node.type.with_shape(shape))]
            ports += [Port(names[index], x, x.type) for index, x in self.source.results_of(node).items() if index]
            self.names |= {(port.node, port.type.shape): port.name for port in ports}
            outputs += ports
        for declared, ports in (self.graph.input, self.inputs), (self.graph.output, outputs):
            declared.extend(
                helper.make_tensor_value_info(
                    name, element_type(type.dtype), [None] * type.rank if self.ranked else None
                )
                for name, _, type in ports
            )
        if rows:
            self.graph.input.append(helper.make_tensor_value_info(CALLS, element_type(i64), None))
            self.graph.output.append(self.graph.input[-1])  # a session must give something
        kernels = [(node.name, node.op_type) for node in self.graph.node]
        model = self.model("segment").SerializeToString()
        sizes, cpu = self.open_sizes, self.target.hardware if self.target.on_cpu else None
        return Segment(model, self.inputs, outputs, sizes, self.packed.keys, kernels, then, rows, cpu, opaque)
