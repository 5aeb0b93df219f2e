"""Standard ONNX that stock onnxruntime runs on either provider. Its plans run on the CPU."""

from graphc.ir.target import Target
from graphc.targets.onnxruntime import cpu_provider, cuda_provider, every_provider

# A file cannot check its indices as a plan does, so it has passes of its own.
FILE_PASSES = (
    "refuse-negative-labels",
    "expand",
    "split-long-sums",
    "exact-integers",
    "simplify",
    "cse",
    "fold-constants",
    "simplify",
    "cse",
)

PORTABLE = Target(
    name="portable",
    alignment=256,
    costs=cpu_provider.COSTS,
    passes=(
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
    ),
    lowerings=cuda_provider.LOWERINGS,
    kernels=every_provider.STANDARD_KERNELS,
    scratch=cpu_provider.SCRATCH,
    packed=cpu_provider.PACKED,
)
