"""Requests of mixed sizes to MiniLM, counted from a cold start: the time includes loading and compiling."""

import multiprocessing
import statistics
import time

import numpy as np

from tools import onnx_models
from tools.benchmarks.worker import memory

REQUESTS = 200  # in each of the two timed parts
SOAK_REQUESTS = 5000


def requests(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        ids = rng.integers(1000, 20000, (rng.integers(1, 9), rng.integers(5, 129)))
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _builder(engine, path, device, threads):
    """The imports happen here, outside the timed part."""
    import onnxruntime as ort

    import graphc as gc
    import graphc.driver.api
    import graphc.frontend.onnx_import.reader

    ort.set_default_logger_severity(3)

    def compiled():
        program = gc.compile(gc.load(path), device, threads)
        return lambda feeds: next(iter(program.run(feeds).values()))

    def onnxruntime():
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        provider = ("CUDAExecutionProvider", {"use_tf32": 0}) if device == "cuda" else "CPUExecutionProvider"
        if device == "cuda":
            ort.preload_dlls()
        session = ort.InferenceSession(path, options, [provider])
        return lambda feeds: session.run(None, feeds)[0]

    return compiled if engine == "graphc" else onnxruntime


def _serve(engine, path, device, threads, count):
    """The seconds and the process's growth after every REQUESTS requests, and a sample of the results."""
    build, marks, samples = _builder(engine, path, device, threads), [], []
    before, start = memory("VmRSS"), time.perf_counter()
    run = build()
    for number, feeds in enumerate(requests(count), 1):
        samples.append(run(feeds)[-1, -1, :8].copy())
        if number % REQUESTS == 0:
            marks.append((time.perf_counter() - start, memory("VmRSS") - before))
    return marks, np.array(samples)


def _in_a_new_process(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_serve, arguments)


def report(device, threads, rounds):
    path, ratios, figures = str(onnx_models.minilm()[0]), ([], []), {}
    for round_ in range(rounds):
        parts, samples = {}, {}
        for engine in ("graphc", "onnxruntime")[:: -1 if round_ % 2 else 1]:
            ((first, _), (both, growth)), samples[engine] = _in_a_new_process(
                engine, path, device, threads, 2 * REQUESTS
            )
            parts[engine], figures[engine] = (first, both - first), {"seconds": (first, both - first), "growth": growth}
        np.testing.assert_allclose(samples["graphc"], samples["onnxruntime"], atol=1e-4)
        for found, ours, theirs in zip(ratios, parts["graphc"], parts["onnxruntime"], strict=True):
            found.append(theirs / ours)
    for index, (label, found) in enumerate(zip(("first", "next"), ratios, strict=True)):
        times = ", ".join(f"{engine} {each['seconds'][index]:.2f} s" for engine, each in figures.items())
        speed = f"{statistics.median(found):.2f}x ({min(found):.2f}-{max(found):.2f})"
        print(f"minilm-serving, the {label} {REQUESTS} requests: {speed} of onnxruntime's speed; last round {times}")
    print("  RSS MiB: " + ", ".join(f"{engine} {each['growth'] / 2**20:.0f}" for engine, each in figures.items()))
    marks, _ = _in_a_new_process("graphc", path, device, threads, SOAK_REQUESTS)
    growth = " ".join(f"{size / 2**20:.0f}" for _, size in marks[4::5])
    print(f"  graphc's RSS MiB after each {5 * REQUESTS} of {SOAK_REQUESTS} requests: {growth}", flush=True)
