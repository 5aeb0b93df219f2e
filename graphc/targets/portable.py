"""Standard ONNX that stock onnxruntime runs on either provider. Its plans run on the CPU."""

import dataclasses

from graphc.ir import f16, u64
from graphc.ir.target import Target
from graphc.ops.activations import Clip, Relu, Sigmoid, Tanh
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Add, Div, Mul, Sub
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.pooling import MaxPool
from graphc.targets.onnxruntime import cpu_provider, cuda_provider, every_provider
from graphc.targets.onnxruntime.cpu_doubles import with_doubles

PORTABLE = Target(
    name="portable",
    alignment=256,
    costs=cpu_provider.COSTS,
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
        "fold-constants",
        "cse",
    ),
    lowerings=with_doubles(cuda_provider.LOWERINGS),
    kernels=every_provider.STANDARD_KERNELS,
    scratch=cpu_provider.SCRATCH,
    dtypes=every_provider.DTYPES,
    packed=cpu_provider.PACKED,
)

# A file cannot check its indices as a plan does. It may keep float16, which a GPU computes faster and for which
# onnxruntime adds casts by itself on the CPU.
PORTABLE_FILE = dataclasses.replace(
    PORTABLE,
    passes=(
        "refuse-negative-labels",
        "widen",
        "expand",
        "split-long-sums",
        "exact-integers",
        "simplify",
        "cse",
        "fold-constants",
        "simplify",
        "cse",
    ),
    dtypes={
        **every_provider.DTYPES,
        **dict.fromkeys([Relu, Sigmoid, Tanh, Clip, MaxPool, MatMul, Gemm, Conv], every_provider.USUAL | {f16}),
        **dict.fromkeys([Add, Sub, Mul, Div], every_provider.USUAL | {f16, u64}),
    },
    accumulates_wide=(MatMul, Gemm, Conv),
)
