"""Describes what a graph is lowered for. An op holds its meaning, and a target all that depends on where it runs."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from graphc.ir.dims import Dim, Sizes, bind_dim, round_up
from graphc.ir.emitter import Value
from graphc.ir.graph import Node
from graphc.ir.hardware import Hardware
from graphc.ir.op import Kernel, Op, SeveralResults
from graphc.ir.types import DType, TensorType

Entry = TypeVar("Entry")
Emitted = Value | Sequence[Value] | None
# The functions in these tables take the op, and then one argument for each operand.
Lowerings = Mapping[type[Op], Callable[..., Emitted]]  # emits other ops, or returns None to keep this one
DTypes = Mapping[type[Op], frozenset[DType]]
Kernels = Mapping[type[Op], Callable[..., Kernel]]
Scratch = Mapping[type[Op], Callable[..., int]]  # bytes; the result's type comes before the operands'


class GeneratedKernel(NamedTuple):
    """Holds the C or CUDA source that graphc wrote for a node, with the sizes and the scratch that it needs."""

    source: str  # empty where a library computes the op
    sizes: tuple[Dim, ...]  # the open sizes, which the kernel takes as arguments
    shared_floats: Dim  # of scratch, for all threads together
    own_floats: Dim = 0  # of scratch, for each thread
    launches: tuple[tuple[str, Dim], ...] = ()  # on CUDA: the ending of each function's name, and its blocks
    skips_results: bool = False  # it takes the address 0 for a result that nothing reads

    def scratch_dims(self, sizes: Sizes) -> tuple[Dim, Dim]:
        """Return the floats of scratch that all threads share, and that each has for itself, in whole cache lines.

        Named dimensions that `sizes` lacks stay open.
        """
        return round_up(bind_dim(self.shared_floats, sizes), 16), round_up(bind_dim(self.own_floats, sizes), 16)

    def scratch_floats(self, sizes: Sizes) -> tuple[int, int]:
        """Return, as ints, the floats of scratch that all threads share and that each has, in whole cache lines.

        Raise an UnknownSizeError if `sizes` lacks a named dimension that they depend on.
        """
        shared, own = self.scratch_dims(sizes)
        return int(shared), int(own)


@dataclass(frozen=True)
class KernelCosts:
    """Estimates a kernel's time as the sum of its start, its memory traffic and its multiply-adds."""

    start_nanoseconds: float
    bytes_per_nanosecond: float
    products_per_nanosecond: float

    def nanoseconds(self, result: TensorType, operands: Sequence[TensorType], products: int) -> float:
        moved = sum(type.nbytes for type in (result, *operands))
        return self.start_nanoseconds + moved / self.bytes_per_nanosecond + products / self.products_per_nanosecond


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """A target holds the passes, the costs and the tables by op class with which a graph is lowered for one device.

    In each table, the entry for a class also serves its subclasses.
    """

    name: str
    alignment: int  # bytes, of every buffer
    costs: KernelCosts
    passes: tuple[str, ...]  # from an optimized graph to one whose every node is a kernel
    lowerings: Lowerings  # for the forms of an op that the target's kernel lacks or gets wrong
    kernels: Kernels  # in place of an op's standard form
    scratch: Scratch  # what a kernel takes outside the arena
    dtypes: DTypes  # the element types that an op's kernels take; `widen` sees to the others
    accumulates_wide: tuple[type[Op], ...] = ()  # their kernels add up narrow types in the accumulator by themselves
    packed: Mapping[type[Op], Container[int]] = field(default_factory=dict)  # the constants that a kernel may repack
    expanded_late: tuple[type[Op], ...] = ()  # a pass may have a faster form for these than their standard one
    generators: Mapping[type[Op], Callable[..., GeneratedKernel | None]] = field(default_factory=dict)  # take a node
    fallback: Callable[[Node], GeneratedKernel | None] = lambda node: None  # for a node that has no generator
    scheduled: Callable[[Op], Op] = lambda op: op  # gives the op of a generated kernel the schedule for the hardware
    hardware: Hardware = Hardware()  # noqa: RUF009  # it is frozen
    on_cpu: bool = True  # then onnxruntime can be asked here which opaque nodes are kernels
    check: Callable[[Node], None] = lambda node: None  # refuses a node whose sizes its kernel cannot take

    def __repr__(self) -> str:
        return f"<target {self.name}>"

    @property
    def threads(self) -> int:
        return self.hardware.threads

    def expand(self, op: Op, *operands: Value) -> Emitted:
        """Emit the op as simpler ops and return the results, or return None if the op is one kernel on this target."""
        lowering = _entry(self.lowerings, op)
        if lowering and (result := lowering(op, *operands)) is not None:
            return result
        if _entry(self.kernels, op) or _entry(self.generators, op):
            return None
        return op.expand_all(*operands) if isinstance(op, SeveralResults) else op.expand(*operands)

    def computes(self, op: Op, dtype: DType) -> bool:
        """Say whether the op's kernels here take this element type, and accumulate as widely as the op states.

        The answer is False for an op that has no entry in `dtypes`.
        """
        needs_wider_sums = op.accumulates and dtype.accumulator is not dtype
        if needs_wider_sums and not isinstance(op, self.accumulates_wide):
            return False
        return dtype in (_entry(self.dtypes, op) or ())

    def kernel(self, node: Node) -> Kernel:
        """Return the ONNX node that computes this node: the target's own form if it has one, and else the op's."""
        own = _entry(self.kernels, node.op)
        return own(node.op, *node.input_types) if own else node.op.kernel(*node.input_types)

    def generated(self, node: Node) -> GeneratedKernel | None:
        """Return the kernel that the op's generator writes for this node, or None if there is no such kernel."""
        generator = _entry(self.generators, node.op)
        return generator(node) if generator else None

    def with_eager_fallback(self) -> Target:
        """Return a copy of the target in which `fallback` is the generator of every op that has none.

        It is for planning a lowered graph, so that the fallback also serves a plan that fuses nothing.
        """
        return replace(self, generators={**self.generators, Op: self.fallback})

    def scratch_bytes(self, node: Node) -> int:
        """Return the bytes of scratch that the node's stock kernel takes outside the arena, or 0 if none is listed."""
        scratch = _entry(self.scratch, node.op)
        return scratch(node.op, node.type, *node.input_types) if scratch else 0

    def packs(self, op: Op, operand: int) -> bool:
        """Say whether the op's kernel may repack the constant that is its operand number `operand`."""
        return operand in (_entry(self.packed, op) or ())

    def nanoseconds(self, node: Node) -> float:
        """Return an estimate of the time that the node's kernel takes."""
        products = node.op.products(node.type, *node.input_types)
        return self.costs.nanoseconds(node.type, [x.type for x in node.reads], products)


def _entry(table: Mapping[type[Op], Entry], op: Op) -> Entry | None:
    """Return the table's entry for the op's class or its nearest base class, or None if there is none."""
    return next((table[cls] for cls in type(op).__mro__ if cls in table), None)
