"""Defines the CPU's targets: one with onnxruntime's stock kernels, and one with generated kernels where they help."""

import dataclasses
from functools import cache

from graphc.ir.hardware import Hardware
from graphc.ir.target import Target
from graphc.ops.activations import NormalCdf, Sigmoid
from graphc.ops.attention import Attending
from graphc.ops.convolution import ConvTranspose, ConvWeightGrad
from graphc.ops.fused import Fused
from graphc.ops.normalization import ChannelCentre
from graphc.ops.pooling import MaxPoolGrad
from graphc.ops.resizing import ResizeGrad
from graphc.ops.rotary import Rotary
from graphc.targets.cpu.generate import generate, scheduled
from graphc.targets.cpu.integer_products import IntegerAnchor, MultiplyAdd
from graphc.targets.cpu.loops import loop_kernel
from graphc.targets.cpu.scan_templates import scan_kernel
from graphc.targets.cpu.scans import PackedScan
from graphc.targets.onnxruntime import cpu_provider, every_provider
from graphc.targets.onnxruntime.cpu_doubles import with_doubles

STOCK_PASSES = (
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
    "split-large-weights",
    "keep-nans",
    "fold-constants",
    "cse",
)
GENERATING_PASSES = (
    "fuse-quantized",
    "requantize",
    "unsigned-weights",
    "widen",
    "pack-scans",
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
    "check-divisors",
    "gate-writes",
    "return-checks",
    "channels-last",
    "drop-masks",
    "heads-last",
    "simplify",
    "fold-constants",
    "select-algorithms",
    "pack-filters",
    "pack-matrices",
    "share-tables",
    "decompose",
    "stack-products",
    "cse",
    "fold-constants",
    "fuse",
    "fuse-alone",
    "expand",
    "split-long-sums",
    "keep-nans",
    "fold-constants",
    "cse",
)

STOCK_CPU = Target(
    name="cpu",
    alignment=64,
    costs=cpu_provider.COSTS,
    passes=STOCK_PASSES,
    lowerings=with_doubles({**every_provider.LOWERINGS, Sigmoid: every_provider.exact_sigmoid}),
    kernels={**every_provider.STANDARD_KERNELS, **every_provider.CONTRIBUTED_KERNELS},
    scratch=cpu_provider.SCRATCH,
    dtypes=every_provider.DTYPES,
    packed=cpu_provider.PACKED,
)


@cache
def generating_cpu(hardware: Hardware) -> Target:
    """Return the target whose kernels are generated for this hardware."""
    return dataclasses.replace(
        STOCK_CPU,
        passes=GENERATING_PASSES,
        expanded_late=(
            ConvTranspose,
            ConvWeightGrad,
            MaxPoolGrad,
            ResizeGrad,
            ChannelCentre,
            Sigmoid,
            NormalCdf,
            Attending,
            Rotary,
            IntegerAnchor,
            MultiplyAdd,
        ),
        generators={
            Fused: lambda node: generate(node.op, hardware),
            PackedScan: lambda node: scan_kernel(node, hardware),
        },
        fallback=loop_kernel,
        scheduled=lambda op: scheduled(op, hardware) if isinstance(op, Fused) else op,
        hardware=hardware,
    )
