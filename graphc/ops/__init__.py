"""The ops. Importing this package fills the registry."""

from graphc.ops import (
    activations,
    blocked,
    blocked_channels,
    blocked_gradients,
    collectives,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalization,
    pooling,
    reductions,
    shapes,
    unfolding,
)

__all__ = [
    "activations",
    "blocked",
    "blocked_channels",
    "blocked_gradients",
    "collectives",
    "convolution",
    "elementwise",
    "indexing",
    "matmul",
    "normalization",
    "pooling",
    "reductions",
    "shapes",
    "unfolding",
]
