"""How long a training step takes to compile, and in what memory: python -m tools.benchmarks.growth [--rounds R]

Each model is compiled with empty caches, and then in a second process.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tools.benchmarks.worker import memory
from tools.benchmarks.workloads import EXAMPLES

# The source, its options and the batch.
MODELS = {
    "ResNet-50": ("resnet50.dsl", {}, 16),
    "101 layers": ("deep_resnet.dsl", {"blocks": 11}, 32),
    "1,001 layers": ("deep_resnet.dsl", {"blocks": 111}, 32),
}


def measure(cache, source, options, batch):
    """Seconds to load and compile, the MiB of the plan, and the process's growth after one step."""
    import graphc as gc
    import graphc.driver.api
    from graphc.runtime.sessions import quiet

    quiet()
    os.environ["XDG_CACHE_HOME"] = cache
    before, start = memory("VmRSS"), time.perf_counter()
    model = gc.load(EXAMPLES / source, {"N": batch}, options=options)
    step = gc.compile(model, "cpu", 2, train=gc.Train(optimizer=gc.SGD(0.1, momentum=0.9)))
    seconds = time.perf_counter() - start
    image = np.random.default_rng(0).standard_normal(model.inputs["image"].bind(model.dims).shape, np.float32)
    assert np.isfinite(step.run({"image": image, "label": np.arange(batch) % 10})["loss"])
    return seconds, step.report.total_bytes / 2**20, (memory("VmHWM") - before) / 2**20


def cold_and_cached(*model):
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        (cold, *sizes), (cached, *_) = (pool.submit(measure, cache, *model).result() for _ in range(2))
    return cold, cached, *sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    print(" " * 14 + "".join(f"{title:>14}" for title in ("empty cache s", "again s", "MiB planned", "MiB grown")))
    for name, model in MODELS.items():
        columns = zip(*(cold_and_cached(*model) for _ in range(rounds)), strict=True)
        print(f"{name:14}" + "".join(f"{statistics.median(column):>14.1f}" for column in columns), flush=True)


if __name__ == "__main__":
    main()
