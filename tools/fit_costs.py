"""Fit a target's `KernelCosts` on this machine: `python -m tools.fit_costs [cpu|cuda]`.

Each cost is the time of a chain of stock kernels that are bound by it alone: generated ones would fuse.
"""

import argparse
import statistics
import time

import numpy as np

import graphc as gc
from graphc.ir.target import KernelCosts

SHORT, LONG = 8, 72  # kernels in a chain; the difference leaves out the call and its copies
ELEMENTS = 1 << 18  # of a tensor that stays in the cache
MATRIX = 512


def chain_nanoseconds(step, shape, length, device, threads):
    def net(b):
        y = x = b.input("x", gc.f32[shape])
        for _ in range(length):
            y = step(y, x)
        return y

    program, feeds, times = (
        gc.compile(gc.load(net), device, threads, kernels="stock"),
        {"x": np.zeros(shape, np.float32)},
        [],
    )
    for _ in range(40):
        start = time.perf_counter_ns()
        program.run(feeds)
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times)


def fit(device, threads):
    def kernel(step, *shape):
        short, long = (chain_nanoseconds(step, shape, length, device, threads) for length in (SHORT, LONG))
        return (long - short) / (LONG - SHORT)

    start = kernel(gc.nn.add, 1)
    moved = 3 * 4 * ELEMENTS  # bytes of two operands and a result
    traffic, products = kernel(gc.nn.add, ELEMENTS) - start, kernel(gc.nn.matmul, MATRIX, MATRIX) - start
    return KernelCosts(round(start), round(moved / traffic, 1), round(MATRIX**3 / products, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(fit(options.device, options.threads))
