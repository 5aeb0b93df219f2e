"""This module defines the small networks that the trial and `graphc doctor` train, so that they need no
user's model.
"""

from __future__ import annotations

from graphc.frontend import nn
from graphc.frontend.builder import Builder
from graphc.ir import Value, f32, i64


def smooth_network(b: Builder) -> Value:
    """Classify small images with no ReLU and no pool, so that rounding changes a step only a little."""
    x = nn.conv2d(b.input("image", f32[8, 4, 6, 6]), 8, 3, pad=1, bias=False)
    scores: Value = nn.linear(nn.flatten(nn.tanh(nn.batch_norm(x))), 4)
    return scores


def convolutional_network(b: Builder) -> Value:
    """Classify images with a stem, a pool and a residual block."""
    x = nn.conv2d(b.input("image", f32[16, 3, 32, 32]), 32, 3, stride=2, pad=1, bias=False)
    x = nn.max_pool(nn.relu(nn.batch_norm(x)), 2)
    x = nn.relu(x + nn.conv2d(nn.relu(nn.batch_norm(nn.conv2d(x, 32, 3, pad=1, bias=False))), 32, 1))
    scores: Value = nn.linear(x.mean((2, 3)), 10)
    return scores


def transformer(b: Builder) -> Value:
    """Classify sequences of tokens with one block of causal attention and dropout."""
    x = nn.embedding(b.input("tokens", i64[4, 48]), 100, 64)
    heads = nn.linear(nn.layer_norm(x), 3 * 64).reshape(4, 48, 6, 32).transpose(0, 2, 1, 3)
    mixed = nn.attention(heads[:, :2], heads[:, 2:4], heads[:, 4:], causal=True, dropout=0.1)
    x = x + nn.dropout(nn.gelu(nn.linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape), 64)), 0.1)
    scores: Value = nn.linear(x.mean(1), 10)
    return scores
