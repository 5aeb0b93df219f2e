"""The ops. Importing this package fills the registry."""

from graphc.ops import (
    activations,
    blocked,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalization,
    pooling,
    reductions,
    shapes,
)

__all__ = [
    "activations",
    "blocked",
    "convolution",
    "elementwise",
    "indexing",
    "matmul",
    "normalization",
    "pooling",
    "reductions",
    "shapes",
]
