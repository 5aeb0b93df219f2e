"""Seeded cases for the tests of templates."""

import contextlib
import random

import pytest

from graphc.ir.dims import named
from graphc.support.errors import GraphcError
from tests.kernels.harness import SEEDS, WIDTHS

CASES = [
    *(pytest.param("cpu", seed, marks=[pytest.mark.sweep] * (seed >= len(WIDTHS))) for seed in SEEDS),
    *(pytest.param("shim", seed, marks=pytest.mark.peers) for seed in SEEDS[: len(SEEDS) // 3]),
    *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in SEEDS[: len(SEEDS) // 3]),
]
seeds = pytest.mark.parametrize(("check", "seed"), CASES, indirect=["check"])


class Draw(random.Random):
    """Every other case leaves its sizes open."""

    def __init__(self, seed, salt):
        super().__init__(f"{seed} {salt}")
        self.is_open, self.sizes = seed % 2 == 1, {}

    def pair(self, low, high):
        return self.randint(low, high), self.randint(low, high)

    def channels(self):
        return self.choice([self.randint(1, 20), self.randint(1, 70), 16 * self.randint(1, 5), self.randint(120, 290)])

    def dim(self, name, size):
        self.sizes[name] = size
        return named(name) if self.is_open else size

    def image(self, channels):
        batch, height, width = (
            self.randint(1, 5),
            self.randint(1, 17),
            self.choice([7, self.randint(1, 19), self.randint(20, 70)]),
        )
        return self.dim("N", batch), channels, self.dim("H", height), self.dim("W", width)

    def valid(self, make):
        """The first graph that is well formed at the drawn sizes."""
        while True:
            with contextlib.suppress(GraphcError):
                graph = make()
                graph.bind(self.sizes)
                return graph
