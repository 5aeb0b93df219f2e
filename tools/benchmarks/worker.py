"""One engine in a process of its own, which times itself whenever it is asked to."""

import re
import statistics
import time
import timeit
from pathlib import Path

import numpy as np

from tools.benchmarks.engines import engine


def memory(field):
    """Bytes from Linux's process status; 0 elsewhere."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0


def gpu_free_bytes():
    """The first call makes the context, which so counts for no engine."""
    from graphc.runtime.cuda.gpu import gpu_at

    return gpu_at(0).free_bytes()


def gemm_rate(device, threads):
    """Operations a second in a large product on onnxruntime, at best: what this machine can do."""
    import graphc as gc

    size, products = (1024, 8) if device == "cpu" else (4096, 16)

    def chain(b):
        x = w = b.param("w", gc.f32[size, size], 1 / size) * b.input("x", gc.f32[()])
        for _ in range(products):
            x = x @ w
        return {"y": x[0, 0]}

    program = gc.compile(gc.load(chain), device, threads)
    return 2 * products * size**3 / min(timeit.repeat(lambda: program.run({"x": 1.0}), repeat=15, number=1))


def serve(pipe, name, case, device, threads, goes_on=bool):
    build = engine(name)(case, dict(np.load(case["feeds"])), device, threads)
    free = gpu_free_bytes() if device == "cuda" else 0
    before, start = memory("VmRSS"), time.perf_counter()
    run = build()
    results = [run()]
    ready = time.perf_counter() - start
    results += [run(), run()]
    sizes = {"growth_bytes": memory("VmHWM") - before, "planned_bytes": getattr(run, "planned_bytes", None)}
    if device == "cuda":  # the engines start one at a time, so nothing else has taken any meanwhile
        sizes["growth_bytes"] = run.allocated_bytes() if hasattr(run, "allocated_bytes") else free - gpu_free_bytes()
    pipe.send({"results": results, "ready_seconds": ready, **sizes})
    while seconds := pipe.recv():
        times, end = [], time.perf_counter() + seconds
        while goes_on(not times or time.perf_counter() < end):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))
