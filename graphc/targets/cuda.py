"""onnxruntime's CUDA provider."""

from graphc.errors import GraphcError, TooManyElementsError
from graphc.ir import Node
from graphc.ir.target import KernelCosts, Target
from graphc.ops.shapes import Broadcast
from graphc.targets.onnxruntime import cuda_provider, every_provider

MOST_ELEMENTS = 2**31 - 1  # the kernels index with int32
MOST_AXES = 8  # and keep a broadcast's strides in arrays of this length


def has_too_many_axes(node: Node) -> bool:
    return (node.op.elementwise or isinstance(node.op, Broadcast)) and node.type.rank > MOST_AXES


def _check_limits(node: Node) -> None:
    largest = max((x.type for x in (node, *node.reads)), key=lambda type: int(type.size))
    if int(largest.size) > MOST_ELEMENTS and not node.op.communicates:
        raise TooManyElementsError(
            f"{node.describe()} has a tensor {largest}, and a CUDA kernel takes fewer than 2^31 elements",
            notes=["use a smaller batch, or the CPU"],
        )
    if has_too_many_axes(node):
        raise GraphcError(f"{node.describe()} broadcasts to {node.type}, and CUDA takes at most {MOST_AXES} axes")


CUDA = Target(
    name="cuda",
    alignment=256,
    # Not fitted on a GPU. Only their ratios matter, and these are a CPU's.
    costs=KernelCosts(start_nanoseconds=1000, bytes_per_nanosecond=80, products_per_nanosecond=85),
    passes=(
        "widen",
        "expand",
        "split-long-sums",
        "exact-integers",
        "simplify",
        "cse",
        "fold-constants",
        "simplify",
        "cse",
        "bound-indices",
        "return-checks",
        "guard-extremes",
        "merge-axes",
        "fold-constants",
        "cse",
    ),
    lowerings=cuda_provider.LOWERINGS,
    kernels={**every_provider.STANDARD_KERNELS, **every_provider.CONTRIBUTED_KERNELS},
    scratch=every_provider.SCRATCH,
    dtypes=every_provider.DTYPES,
    check=_check_limits,
)
