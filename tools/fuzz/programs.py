"""Random valid programs in inference and in training, against the float64 interpreter."""

import contextlib
import io
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.passes.memory import rematerialize, split_batch
from graphc.passes.memory.rematerialize import SMALL
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from tools.fuzz.guards import GuardedMachine
from tools.fuzz.oracle import Oracle, loss, never_refused, stock_runner
from tools.fuzz.random_programs import BATCHES, random_program

UPDATING = gc.Train(loss, gc.SGD(lr=1, momentum=0.9, weight_decay=0.1), gradients=["v0"])
GRADIENTS = gc.Train(loss, None, gradients=["*"])
TINY = 256  # these tensors are small, so recomputation gets this threshold in some cases


def _draw(rng, **options):
    _, dims = random_program(rng, **options)
    return _load(dims | {"N": rng.choice(BATCHES)})


def _load(dims):
    Path("dims.txt").write_text(str(dims))
    return gc.load("net.dsl", dims)


def _outcome(agreements):
    return "agreed" if all(agreements) else "sensitive to rounding"


def _run_plan(plan, feeds, machine=None):
    machine = machine or Machine(Settings(threads=1))
    machine.load(plan)
    machine.arena.owner[:] = 255  # NaN, so that a read of anything unwritten shows
    defaults = {name: plan.graph.weights[name].load() for name in plan.graph.inputs.keys() - feeds.keys()}
    return machine.run(plan, feeds | defaults) | {f"{key}.next": slot.read() for key, slot in machine.variables.items()}


def _run_once(program, feeds):
    """From the first state, to which it returns."""
    slots = program._executor.machine.variables
    before = {key: slot.read() for key, slot in slots.items()}
    results = program.run(feeds) | {f"{key}.next": slot.read() for key, slot in slots.items()}
    for key, slot in slots.items():
        slot.write(before[key])
    return results


def fuzz_programs():
    """A portable file, and the plans for the CPU and for CUDA, which the CPU provider runs."""

    def case(rng):
        model, train = _draw(rng), rng.choice([None, UPDATING, GRADIENTS])
        oracle = Oracle(model, train, model.dims)
        gc.export(model, "net.onnx", train)
        agreements = [oracle.check(stock_runner("net.onnx")(oracle.feeds), "portable")]
        for target, kernels in ("cpu", "auto"), ("cuda", "stock"):
            with mock.patch.object(rematerialize, "SMALL", rng.choice([TINY, SMALL])):
                compiler = compiler_for(model, target, train=train, kernels=kernels)
                plan = compiler.make_plan(model.dims, rng.choice([None, None, None, 0]))
            agreements.append(oracle.check(_run_plan(plan, oracle.feeds), target))
        return _outcome(agreements)

    return never_refused(case)


def fuzz_sizes():
    """One program at several sizes, and again as the cache gives it."""

    def case(rng):
        model, train = _draw(rng, most=6, open_sizes=True), rng.choice([None, UPDATING, GRADIENTS])
        options = {"train": train, "kernels": rng.choice(["generated", "stock"])}
        program, again, agreements = *(gc.compile(model, "cpu", 1, **options) for _ in range(2)), []
        for _ in range(3):
            sizes = {
                name: rng.choice(BATCHES) if name == "N" else rng.randint(1, n + 3) for name, n in model.dims.items()
            }
            try:
                oracle = Oracle(_load(sizes), train, sizes)
            except gc.GraphcError:  # a window does not fit, say
                _require_refusal(program, {"v0": np.ones(model.inputs["v0"].bind(sizes).shape, "f")})
                continue
            results = _run_once(program, oracle.feeds)
            agreements.append(oracle.check(results, f"{options['kernels']} kernels at {sizes}"))
            np.testing.assert_equal(_run_once(again, oracle.feeds), results)
        return _outcome(agreements)

    return never_refused(case)


def _require_refusal(program, feeds):
    try:
        program.run(feeds)
    except gc.GraphcError:
        return
    raise AssertionError(f"it ran on {feeds['v0'].shape}, at which it does not load")


def fuzz_kernels():
    """Generated kernels at each width, with each buffer against a page that may not be touched."""

    def case(rng):
        model, train, threads = _draw(rng, most=4), rng.choice([None, GRADIENTS]), rng.choice([1, 3])
        oracle, width = Oracle(model, train, model.dims), rng.choice(["4", "8", "16"])
        with (
            mock.patch.dict(os.environ, GRAPHC_VECTOR_WIDTH=width),
            mock.patch("graphc.runtime.calls.LEAST_SHARED_NANOSECONDS", 0),
        ):
            plan = compiler_for(model, "cpu", ["reuse"], train=train, kernels="generated", threads=threads).plan()
            results = _run_plan(plan, oracle.feeds, GuardedMachine(threads, at_end=rng.random() < 0.7))
        return _outcome([oracle.check(results, f"width {width}")])

    return never_refused(case)


def fuzz_precision():
    def case(rng):
        model, train, precision = _draw(rng, most=6), rng.choice([None, GRADIENTS]), rng.choice(["bf16", "f16"])
        oracle, route = Oracle(model, train, model.dims), rng.choice(["generated", "stock", "portable"])
        if route == "portable":
            gc.export(model, "net.onnx", train, precision=precision)
            results = stock_runner("net.onnx")(oracle.feeds)
        else:
            results = _run_once(
                gc.compile(model, "cpu", 1, train=train, kernels=route, precision=precision), oracle.feeds
            )
        if precision == "f16" and not all(np.isfinite(array).all() for array in results.values()):
            return "overflow"
        return _outcome([oracle.check(results, f"{route} in {precision}", precision)])

    return never_refused(case)


def fuzz_budgets():
    """A budget is kept, or refused with one that works, and it changes no bit."""

    @mock.patch.object(rematerialize, "SMALL", TINY)
    def case(rng):
        model, kernels = _draw(rng), rng.choice(["generated", "stock", "stock"])
        options = {"train": rng.choice([UPDATING, GRADIENTS]), "kernels": kernels}
        oracle, free = Oracle(model, options["train"], model.dims), gc.compile(model, "cpu", 1, **options)
        budget = free.report.total_bytes - int(rng.uniform(0, 0.4) * free.report.arena_bytes)
        try:
            step = gc.compile(model, "cpu", 1, memory_budget=budget, **options)
        except gc.GraphcError as error:
            smallest = int(re.search(r"that works is (\d+) bytes", str(error))[1])
            assert budget < smallest <= free.report.total_bytes
            step = gc.compile(model, "cpu", 1, memory_budget=(budget := smallest), **options)
        assert step.report.total_bytes <= budget
        np.testing.assert_equal(results := _run_once(step, oracle.feeds), _run_once(free, oracle.feeds))
        return _outcome([oracle.check(results, f"{kernels} kernels under a budget")])

    return never_refused(case)


def fuzz_pieces():
    """A program that runs a piece of the batch at a time is right, with or without recomputation."""

    @mock.patch.object(rematerialize, "SMALL", TINY)
    @mock.patch.object(split_batch, "SMALLEST_PIECE", 1)
    def case(rng):
        split = whole = None
        while split is whole:  # half of the programs have nothing to cut
            _, dims = random_program(rng)
            model, train = _load(dims | {"N": rng.choice([2, 3, 5, 8, 17])}), rng.choice([None, UPDATING, GRADIENTS])
            compiler = compiler_for(model, "cpu", train=train, kernels="generated", threads=1)
            pipeline = compiler.options.pipeline()
            whole = pipeline.lower(compiler.graph_at(model.dims))
            split = pipeline.apply(whole, "split-batch")
        oracle = Oracle(model, train, model.dims)
        plans = pipeline.plan(split), pipeline.plan(whole, train is not None, budget=0)
        return _outcome([oracle.check(_run_plan(plan, oracle.feeds), "pieces") for plan in plans])

    return never_refused(case)


def fuzz_quantized():
    """A quantized model gives its own graph's values, from generated kernels and as a file on stock ones."""

    def case(rng):
        model = None
        while model is None:
            model = quantized(rng, _draw(rng, most=5))
        oracle, width = Oracle(model, None, model.dims), rng.choice(["4", "8", "16"])
        gc.export(model, "net.onnx")
        with mock.patch.dict(os.environ, GRAPHC_VECTOR_WIDTH=width):
            plan = compiler_for(model, "cpu", ["reuse"], kernels="generated", threads=1).plan()
            results = _run_plan(plan, oracle.feeds, GuardedMachine(1, at_end=rng.random() < 0.7))
        on_stock = stock_runner("net.onnx")(oracle.feeds)
        return _outcome([oracle.check(results, f"width {width}"), oracle.check(on_stock, "portable")])

    return never_refused(case)


def quantized(rng, model):
    """Return the model in int8 or int4, with or without calibration, or None if it has no layer for that."""
    feeds = rng.choice([None, [Oracle(model, None, model.dims).feeds]])
    options = {"weights": rng.choice(["int8", "int8", "int4"])} | ({"max_error": 100} if feeds else {})
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return gc.quantize(model, feeds, **options)
        except gc.GraphcError as error:
            assert "no matrix, filter or table" in error.message, error
    return None
