"""How compiling a training step grows with depth: python -m tools.benchmarks.growth [--batch N] [--rounds R]"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tools.benchmarks.worker import memory

SOURCE = Path(__file__).parents[2] / "examples/deep_resnet.dsl"
BLOCKS = (11, 111)


def measure(blocks, batch):
    """Seconds and bytes to load and compile, then the bytes after one step."""
    import graphc as gc
    import graphc.driver.api
    from graphc.runtime.sessions import quiet

    quiet()
    before, start = memory("VmRSS"), time.perf_counter()
    model = gc.load(SOURCE, {"N": batch}, options={"blocks": blocks})
    step = gc.compile(model, "cpu", 2, train=gc.Train(optimizer=gc.SGD(0.1, momentum=0.9)))
    seconds, compiled = time.perf_counter() - start, memory("VmHWM") - before
    image = np.random.default_rng(0).standard_normal((batch, 3, 32, 32), np.float32)
    assert np.isfinite(step.run({"image": image, "label": np.arange(batch) % 10})["loss"])
    return seconds, compiled / 2**20, (memory("VmHWM") - before) / 2**20, step.report.total_bytes / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    runs = {blocks: [] for blocks in BLOCKS}
    for blocks in BLOCKS * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs[blocks].append(pool.submit(measure, blocks, options.batch).result())
    small, large = ([statistics.median(column) for column in zip(*runs[blocks], strict=True)] for blocks in BLOCKS)
    print(f"{'layers':28}" + "".join(f"{9 * blocks + 2:>9}" for blocks in BLOCKS))
    titles = ("seconds to compile", "MiB to compile", "MiB after a step", "MiB planned")
    for title, a, b in zip(titles, small, large, strict=True):
        print(f"{title:28}{a:>9.1f}{b:>9.1f}{b / a:>8.1f}x")


if __name__ == "__main__":
    main()
