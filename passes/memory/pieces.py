"""Says whether a node can run on a few samples of its batch at a time, and gives its form for such a piece."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache

from graphc.ir import Constant, Emitter, Input, Node, TensorType, Value, ancestors, f32
from graphc.ir.body import Body
from graphc.ir.graph import maker_of
from graphc.ops.fused import Fused
from graphc.ops.matmul import Gemm
from graphc.ops.reductions import ReduceMean
from graphc.ops.shapes import Broadcast, Concat, Reshape, Slice, Transpose
from graphc.passes.lower.fuse import AS_GOOD_IN_STOCK
from graphc.targets.cpu.stacked_products import StackedProduct
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.channels_last import Anchor, ChannelMoments, ChannelTotals, WeightGradLast
from graphc.targets.fusion.roles import Role, anchor_of, operand_columns, role_of, sums_squares

# The stock kernels that give an element the same bits wherever it lies.
EXACT_IN_STOCK = (*AS_GOOD_IN_STOCK, Broadcast, Concat, Reshape, Slice, Transpose)


@dataclasses.dataclass(frozen=True)
class Pieces:
    """This divides a batch into pieces of `longest` samples, and a last piece of the samples that are left."""

    batch: int
    longest: int

    @property
    def count(self) -> int:
        return len(self.ranges)

    @property
    def ranges(self) -> list[range]:
        return [range(start, min(start + self.longest, self.batch)) for start in range(0, self.batch, self.longest)]

    @property
    def samples(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    def divide(self, type: TensorType) -> bool:
        """Say whether a tensor can be cut by samples: it is not empty, and the batch divides its first axis."""
        return type.rank > 0 and type.size != 0 and int(type.shape[0]) % self.batch == 0

    def type_for(self, type: TensorType, samples: int) -> TensorType:
        """Return the type of a piece with this many samples of a tensor of `type`."""
        return type.with_dim(0, int(type.shape[0]) // self.batch * samples)


def cut_operands(node: Node, pieces: Pieces) -> list[bool] | None:
    """Return for each operand whether a piece takes only its own samples, or None if the node must run whole."""
    if isinstance(node.op, Fused):
        kernel = kernel_in_pieces(node.op.body, pieces)
        return [x in kernel.cut for x in kernel.graph.inputs.values()] if kernel else None
    return _cut_operands(node, pieces) if isinstance(node.op, EXACT_IN_STOCK) else None


def _is_sum(node: Node) -> bool:
    """Say whether the node adds up over all samples, as a filter's gradient or a sum of columns does."""
    return isinstance(node.op, WeightGradLast) or role_of(node) is Role.COLUMN_SUM


def _cut_operands(node: Node, pieces: Pieces) -> list[bool] | None:
    """Return for each operand of an unfused node whether a piece takes only its own samples.

    Return None if the op has no split by samples, or if one could change the order of its additions.
    """
    if isinstance(
        node.op, Gemm | StackedProduct | AttendingLast
    ):  # the number of rows can change the order of their additions
        return None
    for split in node.op.splits(node.type, *node.input_types):
        cut = [axis is not None for axis in split.operands]
        is_by_sample = split.result == 0 and set(split.operands) <= {0, None}
        if is_by_sample and all(pieces.divide(x.type) for x in (node, *itertools.compress(node.inputs, cut))):
            return cut
    return None


@lru_cache(4096)
def kernel_in_pieces(body: Body, pieces: Pieces) -> KernelInPieces | None:
    """Return the form of a `fused` node's body for these pieces, or None if it must run whole."""
    kernel = KernelInPieces(body, pieces)
    return kernel if kernel.can_be_cut() else None


class KernelInPieces:
    """This is the form in which a generated kernel runs on one piece of the batch at a time.

    A piece gives its samples of the kernel's results, and its share of each sum over the batch.
    """

    def __init__(self, body: Body, pieces: Pieces) -> None:
        self.graph, self.pieces = body.graph, pieces
        self.sums = [node for node in self.graph.nodes if _is_sum(node)]
        self.after_sums = set(self.sums)
        for node in self.graph.nodes:
            if not self.after_sums.isdisjoint(node.inputs):
                self.after_sums.add(node)
        self.by_sample = [node for node in self.graph.roots if node not in self.after_sums]
        self.cut: set[Node] = set()  # what a piece has only its own samples of
        self.bodies: dict[int, Body] = {}  # by the samples of a piece

    def can_be_cut(self) -> bool:
        """Say whether the kernel can run in pieces, and if so build its body for each length of a piece."""
        if not self._sums_go_by_pieces() or not self._find_what_is_cut():
            return False
        for samples in set(self.pieces.samples):
            emitter = Emitter()
            values = self._piece(emitter, samples)
            # A single sample can turn a reduction or a transpose into one of another template.
            if any(role_of(values[x].node) is not role_of(x) for x in self.cut):
                return False
            self.bodies[samples] = _body(emitter, [values[x] for x in (*self.by_sample, *self.sums)])
        return True

    def _sums_go_by_pieces(self) -> bool:
        """Say whether the kernel's sums over the batch can be added up from the sums of its pieces."""
        anchor = anchor_of(self.graph)
        if anchor and isinstance(anchor.op, WeightGradLast):
            return self.sums == [anchor]
        has_template = anchor is None or isinstance(anchor.op, Anchor | Concat)
        ends_in_sums = all(maker_of(x)[0] in self.sums for x in self.after_sums)
        rows = (int(x.inputs[0].type.size) // int(operand_columns(x, 0)) for x in self.sums)
        return not self.sums or (has_template and ends_in_sums and all(n % self.pieces.batch == 0 for n in rows))

    def _find_what_is_cut(self) -> bool:
        """Fill `cut`, and return False if some node has no form for a piece, or is needed both whole and cut."""
        self.cut = {*self.by_sample, *(x for node in self.sums for x in node.inputs)}
        whole: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node in self.cut and node.inputs:
                cut = _cut_operands(node, self.pieces)
                if cut is None:
                    return False
                for x, is_cut in zip(node.inputs, cut, strict=True):
                    (self.cut if is_cut else whole).add(x)
            elif node not in self.sums:
                whole.update(x for x in node.inputs if x not in self.after_sums)
        are_divided = all(self.pieces.divide(x.type) and not isinstance(x.op, Constant) for x in self.cut)
        return are_divided and self.cut.isdisjoint(whole)

    def _piece(self, emitter: Emitter, samples: int) -> dict[Node, Value]:
        """Emit the body for a piece of this many samples, up to its sums, and return each node's new value."""
        values: dict[Node, Value] = {}
        for node in self.graph.nodes:
            if node in self.after_sums and node not in self.sums:
                continue
            op, operands, emitter.origin = node.op, [values[x] for x in node.inputs], node.origin
            if node in self.cut:
                type = self.pieces.type_for(node.type, samples)
                op = Input(type, op.key) if isinstance(op, Input) else op.part(type)
            elif role_of(node) is Role.COLUMN_SUM:
                op, operands = ChannelTotals(sums_squares(node)), [operands[0].reshape(-1, operand_columns(node, 0))]
            values[node] = emitter.emit(op, *operands)
        return values

    def piece(self, samples: int, operands: Sequence[Value]) -> dict[Node, Value]:
        """Emit the kernel for one piece, and return its value for each node in `by_sample` and in `sums`.

        `operands` are the piece's own, in the order of the body's inputs. `can_be_cut` must have returned True first.
        """
        results = _call(Fused(self.bodies[samples]), dict(zip(self.graph.inputs, operands, strict=True)))
        return dict(zip((*self.by_sample, *self.sums), results, strict=True))

    def finish(
        self, earlier: Mapping[Node, Value], last: Mapping[Node, Value], operands: Mapping[str, Value]
    ) -> dict[Node, Value]:
        """Emit and return the results that follow from the sums over the whole batch.

        `earlier` holds the sums of all pieces but the last, and `last` the last piece's. `operands` holds the kernel's
        operands by the keys of the body's inputs. The result is keyed by the body's nodes, and is empty if there are no
        sums.
        """
        results = [node for node in self.graph.roots if node in self.after_sums]
        if self.sums and isinstance(self.sums[0].op, WeightGradLast):
            terms = {"earlier": earlier[self.sums[0]], "last": last[self.sums[0]]}
            return dict(zip(results, _call(self._epilogue(results), {**operands, **terms}), strict=True))
        finished = {node: _of_totals(node, earlier[node] + last[node]) for node in self.sums}
        return {node: finished[maker_of(node)[0]][maker_of(node)[1]] for node in results}

    def _epilogue(self, results: list[Node]) -> Fused:
        """Return a kernel that adds two parts of a filter's gradient, and applies its epilogue, such as an update."""
        emitter, gradient = Emitter(), self.sums[0]
        values = {gradient: emitter.emit(Input(gradient.type, "earlier")) + emitter.emit(Input(gradient.type, "last"))}
        for node in ancestors(results, lambda node: () if node is gradient else node.inputs):
            if node is not gradient:
                emitter.origin = node.origin
                values[node] = emitter.emit(node.op, *(values[x] for x in node.inputs))
        return Fused(_body(emitter, [values[x] for x in results]))


def _of_totals(node: Node, totals: Value) -> Sequence[Value]:
    """Return the results of a sum, a mean or moments from the batch's totals, rounded as their kernel rounds them."""
    count = int(node.inputs[0].type.size) // int(totals.shape[1])
    if isinstance(node.op, ChannelMoments):
        return ChannelMoments.of_totals(totals, count)
    return [(totals / count if isinstance(node.op, ReduceMean) else totals).astype(f32).reshape(node.type.shape)]


def _body(emitter: Emitter, results: Sequence[Value]) -> Body:
    """Return a kernel's body with these results, which takes only the inputs that they need."""
    emitter.nodes = list(ancestors(y.node for y in results))
    return Body(emitter.finish("", {str(index): y.node for index, y in enumerate(results)}))


def _call(op: Fused, operands: Mapping[str, Value]) -> Sequence[Value]:
    values = [operands[key] for key in op.body.graph.inputs]
    return values[0].emitter.emit_all(op, *values)
