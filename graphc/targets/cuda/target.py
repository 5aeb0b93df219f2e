"""Defines the two targets for onnxruntime's CUDA provider: one with its stock kernels, one with generated ones."""

import dataclasses
from collections.abc import Iterable, Sequence

from graphc.ir import Node, Value, boolean, i32, i64
from graphc.ir.target import GeneratedKernel, KernelCosts, Target
from graphc.ops.activations import Sigmoid
from graphc.ops.attention import Attending
from graphc.ops.cells import GRU, RNN
from graphc.ops.fused import Fused
from graphc.ops.indexing import CheckIndices, ScatterAdd
from graphc.ops.indexing_nd import GatherND, ScatterND
from graphc.ops.normalization import ChannelCentre
from graphc.ops.pooling import MaxPoolGrad
from graphc.ops.recurrent import Recurrent
from graphc.ops.resizing import ResizeGrad
from graphc.ops.rotary import Rotary
from graphc.ops.shapes import Broadcast, Concat, split_axis
from graphc.support.errors import GraphcError, TooManyElementsError, require
from graphc.targets.cuda.flash_ops import Flash
from graphc.targets.cuda.generate import generate
from graphc.targets.cuda.library_ops import LIBRARY_TYPES, LibraryOp, Workspace, has_workspace
from graphc.targets.cuda.loops import loop_kernel
from graphc.targets.onnxruntime import cuda_provider, every_provider

MOST_ELEMENTS = 2**31 - 1  # the kernels index with int32
MOST_AXES = 8  # and keep a broadcast's strides in arrays of this length
NO_SOURCE = GeneratedKernel("", (), 0)


def has_too_many_axes(node: Node) -> bool:
    return (node.op.elementwise or isinstance(node.op, Broadcast)) and node.type.rank > MOST_AXES


def _check_limits(node: Node) -> None:
    """Refuse a node that has more elements or more axes than CUDA's kernels take."""
    inside = node.op.body.graph.nodes if isinstance(node.op, Fused) else ()
    tensors = (x.type for x in (node, *node.reads, *inside) if not isinstance(x.op, Workspace))
    largest = max(tensors, key=lambda type: int(type.size), default=i64[()])
    if int(largest.size) > MOST_ELEMENTS and not node.op.communicates:
        raise TooManyElementsError(
            f"{node.describe()} has a tensor {largest}, and a CUDA kernel takes fewer than 2^31 elements",
            notes=["use a smaller batch, or the CPU"],
        )
    if has_too_many_axes(node):
        raise GraphcError(f"{node.describe()} broadcasts to {node.type}, and CUDA takes at most {MOST_AXES} axes")


def require_deterministic(kernels: Iterable[Node]) -> None:
    """Raise a GraphcError if these kernels hold a scatter whose threads could write to one place in any order.

    That is any `scatter_nd`, and a `scatter_add` with more than one index along its axis. A plain `scatter` passes.
    """
    for node in kernels:
        op = node.op
        if isinstance(op, ScatterND) or (isinstance(op, ScatterAdd) and node.inputs[1].type.shape[op.axis] != 1):
            raise GraphcError(
                f"{node.describe()} has no deterministic kernel on CUDA",
                notes=["the gradients of embeddings and gathers need it, and with stock kernels that of max pooling"],
            )


def _recurrent(op: Recurrent, *operands: Value) -> Sequence[Value] | None:
    """Lower a recurrent layer to scans if the CUDA provider cannot run it, and otherwise return None.

    cuDNN has only the GRU that resets after its product, its kernels read the sequences' lengths on the host, and the
    provider takes no RNN with a ReLU.
    """
    has_lengths = not operands[-1].dtype.is_float
    is_odd = (isinstance(op, GRU) and not op.resets_after) or (isinstance(op, RNN) and op.activation != "Tanh")
    return op.as_scans(*operands) if has_lengths or is_odd else None


def _with_checks(op: GatherND | ScatterND, x: Value, indices: Value, *updates: Value) -> Value | None:
    """Add checks to the indices of a GatherND or a ScatterND, or return None if they have them already.

    Unlike the CPU's, these kernels do not fail on an index that is out of range. A gather of integers other than int64
    is first rewritten as one of int64, which is then lowered in its turn.
    """
    if isinstance(indices.node.op, Concat) and isinstance(indices.node.inputs[0].op, CheckIndices):
        return None
    if isinstance(op, GatherND) and x.dtype.is_integer and x.dtype is not i64:  # there is no kernel for these
        return op(x.astype(i64), indices).astype(x.dtype)
    columns = split_axis(indices, indices.rank - 1, [1] * int(indices.shape[-1]))
    sizes = x.shape[op.batch_axes if isinstance(op, GatherND) else 0 :]
    checked = (CheckIndices(-size, size)(column) for size, column in zip(sizes, columns, strict=False))
    return op(x, Concat(indices.rank - 1)(*checked), *updates)


STOCK_CUDA = Target(
    name="cuda",
    alignment=256,
    # Not fitted on a GPU. Only their ratios matter, and these are a CPU's.
    costs=KernelCosts(start_nanoseconds=1000, bytes_per_nanosecond=80, products_per_nanosecond=85),
    passes=(
        "unsigned-weights",
        "widen",
        "expand",
        "lower-scans",
        "form-islands",
        "split-long-sums",
        "exact-integers",
        "simplify",
        "cse",
        "fold-constants",
        "simplify",
        "cse",
        "bound-indices",
        "check-divisors",
        "gate-writes",
        "return-checks",
        "keep-nans",
        "guard-extremes",
        "merge-axes",
        "fold-constants",
        "cse",
    ),
    lowerings={
        **cuda_provider.LOWERINGS,
        Sigmoid: every_provider.exact_sigmoid,
        Recurrent: _recurrent,
        GatherND: _with_checks,
        ScatterND: _with_checks,
    },
    kernels={**every_provider.STANDARD_KERNELS, **every_provider.CONTRIBUTED_KERNELS},
    scratch=every_provider.SCRATCH,
    dtypes=every_provider.DTYPES,
    on_cpu=False,
    check=_check_limits,
)


def _library_call(node: Node) -> GeneratedKernel:
    require(has_workspace(node), f"{node.describe()} has no workspace")
    return NO_SOURCE


GENERATING_CUDA = dataclasses.replace(
    STOCK_CUDA,
    passes=(
        "drop-masks",
        "call-attention",
        "call-libraries",  # before `widen`, which would take 16-bit products to float32
        "unsigned-weights",
        "widen",
        "expand-early",
        "call-libraries",
        "lower-scans",
        "form-islands",
        "exact-integers",
        "simplify",
        "cse",
        "fold-constants",
        "simplify",
        "cse",
        "bound-indices",
        "check-divisors",
        "gate-writes",
        "return-checks",
        "channels-last",
        "heads-last",
        "simplify",
        "fold-constants",
        "spread-long-sums",
        "decompose",
        "cse",
        "fold-constants",
        "fuse",
        "fuse-alone",
        "expand",
        "split-long-sums",
        "keep-nans",
        "guard-extremes",
        "merge-axes",
        "fold-constants",
        "cse",
        "add-workspaces",
    ),
    dtypes={**STOCK_CUDA.dtypes, LibraryOp: LIBRARY_TYPES, Flash: LIBRARY_TYPES | {boolean, i32}},
    accumulates_wide=(LibraryOp, Flash),
    expanded_late=(MaxPoolGrad, ResizeGrad, ChannelCentre, Sigmoid, Attending, Rotary),
    generators={
        Fused: lambda node: generate(node.op.body),
        LibraryOp: _library_call,
        Workspace: lambda node: NO_SOURCE,
    },
    fallback=loop_kernel,
)
