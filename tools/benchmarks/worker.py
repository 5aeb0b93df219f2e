"""One engine in a process of its own, which times itself whenever it is asked to."""

import re
import statistics
import time
from pathlib import Path

import numpy as np

from tools.benchmarks.engines import ENGINES


def _memory(field):
    """Bytes from Linux's process status; 0 elsewhere."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0


def serve(pipe, engine, case, device, threads):
    build = ENGINES[engine](case, dict(np.load(case["feeds"])), device, threads)
    before, start = _memory("VmRSS"), time.perf_counter()
    run = build()
    results = [run()]
    ready = time.perf_counter() - start
    results += [run(), run()]
    pipe.send({"results": results, "ready_seconds": ready, "growth_bytes": _memory("VmHWM") - before})
    while seconds := pipe.recv():
        times, end = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))
