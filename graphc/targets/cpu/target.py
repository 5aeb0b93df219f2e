"""onnxruntime's CPU provider, with its blocked kernels where the CPU has them."""

from functools import cache

from graphc.ir.target import Target
from graphc.ops.convolution import ConvWeightGrad
from graphc.ops.pooling import MaxPoolGrad
from graphc.targets.onnxruntime import cpu_provider, every_provider

PLAIN_PASSES = (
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
    "fold-constants",
    "cse",
)
BLOCKED_PASSES = (
    "expand-early",
    "exact-integers",
    "simplify",
    "cse",
    "fold-constants",
    "simplify",
    "cse",
    "bound-indices",
    "return-checks",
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


@cache
def cpu_target(block: int) -> Target:
    return Target(
        name="cpu",
        alignment=64,
        costs=cpu_provider.COSTS,
        passes=BLOCKED_PASSES if block else PLAIN_PASSES,
        lowerings=every_provider.LOWERINGS,
        kernels={**every_provider.STANDARD_KERNELS, **every_provider.CONTRIBUTED_KERNELS},
        scratch=cpu_provider.SCRATCH,
        packed=cpu_provider.PACKED,
        expanded_late=(ConvWeightGrad, MaxPoolGrad),
        block=block,
    )
