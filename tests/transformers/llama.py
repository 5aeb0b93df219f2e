"""examples/llama.dsl at a small size."""

import numpy as np

import graphc as gc
from tests.helpers import EXAMPLES

SMALL = {"vocabulary": 96, "width": 48, "hidden": 40, "layers": 2, "heads": 6, "key_heads": 2, "context": 24}


def small_llama(dims=None, **options):
    """Its weights are large enough for attention to matter. Like a published file, they hold no cache."""
    path, options, rng = EXAMPLES / "llama.dsl", SMALL | options, np.random.default_rng(0)
    shapes = {key: x.shape for key, x in gc.load(path, options=options | {"context": 0}).state_dict().items()}
    weights = {key: rng.normal(len(shape) == 1, 0.2, shape).astype(gc.bf16.numpy) for key, shape in shapes.items()}
    return gc.load(path, dims or {"N": 1, "T": 1}, weights, options)


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, SMALL["vocabulary"], (batch, length))
