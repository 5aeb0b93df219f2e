"""onnxruntime's CPU provider, with its blocked kernels where the CPU has them."""

from functools import cache

from graphc.ir import Graph, Sizes
from graphc.ir.dims import dim_names
from graphc.ir.target import Target
from graphc.ops.convolution import Conv, ConvWeightGrad
from graphc.ops.pooling import MaxPoolGrad
from graphc.targets.onnxruntime import cpu_provider, every_provider
from graphc.targets.onnxruntime.cpu_doubles import with_doubles

PLAIN_PASSES = (
    "fuse-quantized",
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
    "return-checks",
    "split-large-weights",
    "fold-constants",
    "cse",
)
BLOCKED_PASSES = (
    "fuse-quantized",
    "widen",
    "expand-early",
    "lower-scans",
    "form-islands",
    "exact-integers",
    "simplify",
    "cse",
    "fold-constants",
    "simplify",
    "cse",
    "bound-indices",
    "return-checks",
    "split-large-weights",
    "select-algorithms",
    "block-layout",
    "split-long-sums",
    "cse",
    "fuse-convolutions",
    "tune-sweeps",
    "fold-filters",
    "tile-batch",
    "expand",
    "fuse-convolutions",
    "fold-constants",
    "cse",
)


TUNED_PRODUCTS = 10**8  # multiply-adds in a step's convolutions: a few milliseconds
TILED_BYTES = 32 << 20  # of a batch of images, from which on tiles save much time and memory


def _wants_exact_plan(graph: Graph, sizes: Sizes, trains: bool) -> bool:
    """Winograd's form, batch tiles and the fast gradients of 2-D convolutions all need their sizes as numbers."""
    convolutions = [node for node in graph.nodes if isinstance(node.op, Conv) and node.type.rank == 4]
    if not convolutions:
        return False
    images = {node.type: node.type.bind(sizes) for node in convolutions}
    if trains:
        filters = (node.inputs[1].type.bind(sizes).with_dim(0, 1) for node in convolutions)
        products = sum(images[node.type].size * w.size for node, w in zip(convolutions, filters, strict=True))
        return bool(products >= TUNED_PRODUCTS)
    largest = max(images.values(), key=lambda type: type.nbytes)
    batch = int(largest.shape[0])
    if batch > 1 and largest.nbytes >= TILED_BYTES:
        return True
    # With images of a fixed size, the usual batches are few.
    return batch.bit_count() == 1 and not dim_names(dim for type in images for dim in type.shape[1:])


@cache
def cpu_target(block: int) -> Target:
    return Target(
        name="cpu",
        alignment=64,
        costs=cpu_provider.COSTS,
        passes=BLOCKED_PASSES if block else PLAIN_PASSES,
        lowerings=with_doubles(every_provider.LOWERINGS),
        kernels={**every_provider.STANDARD_KERNELS, **every_provider.CONTRIBUTED_KERNELS},
        scratch=cpu_provider.SCRATCH,
        dtypes=every_provider.DTYPES,
        packed=cpu_provider.PACKED,
        expanded_late=(ConvWeightGrad, MaxPoolGrad),
        block=block,
        wants_exact_plan=lambda *case: bool(block) and _wants_exact_plan(*case),
    )
