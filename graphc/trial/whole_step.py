"""This module judges a small training step, in which stock kernels, generated kernels and libraries share one
stream.
"""

from __future__ import annotations

import numpy as np

from graphc.driver.api import compiler_for
from graphc.driver.compiling.proving import without_failures
from graphc.driver.compiling.train import Train
from graphc.driver.loading import load
from graphc.driver.verification import random_feeds, relative_error
from graphc.ir import Array
from graphc.plan import Plan
from graphc.runtime.cuda.calls import RUNS_BEFORE_CAPTURE
from graphc.runtime.cuda.verdicts import CAPTURE, STREAM, Verdict
from graphc.runtime.device import Device
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.trial.attempts import Attempts
from graphc.trial.examples import smooth_network
from graphc.trial.kernels import judge_kernels

STEPS = RUNS_BEFORE_CAPTURE + 2
TOLERANCE = 1e-3


def judge_whole_step(device: Device, attempts: Attempts) -> None:
    """Train a small network, and record the verdicts `STREAM` and `CAPTURE`, unless both exist.

    For `STREAM`, the step with its kernels launched one by one must agree with the stock kernels. For `CAPTURE`, the
    step as CUDA graphs must give the same bits as those launches.
    """
    verdicts, settings = attempts.verdicts, Settings(device, 1, deterministic=True, tries_kernels=True)
    if STREAM in verdicts and CAPTURE in verdicts:
        return
    model = load(smooth_network)
    generated, stock = (compiler_for(model, "cuda", train=Train(), kernels=x).plan() for x in ("generated", "stock"))
    plan = without_failures(generated, settings, verdicts, lambda some: judge_kernels(some, settings, attempts))

    def judge_launches() -> Verdict:
        actual, expected = _results(plan, settings), _results(stock, settings)
        error = max(relative_error(actual[name], expected[name]) for name in expected)
        return Verdict(f"differed from the stock kernels by {error:.1e}" if error > TOLERANCE else "")

    def judge_graphs() -> Verdict:
        expected = _results(plan, settings)
        verdicts[CAPTURE] = Verdict()  # a pass for now, so that the table of calls records CUDA graphs
        actual = _results(plan, settings)
        is_same = all(np.array_equal(actual[name], expected[name]) for name in expected)
        return Verdict("" if is_same else "differed from its launches")

    attempts.make(STREAM, "a training step", "stock kernels compute everything", judge_launches)
    attempts.make(CAPTURE, "a step as CUDA graphs", "kernels are launched one by one", judge_graphs)


def _results(plan: Plan, settings: Settings) -> dict[str, Array]:
    """Run a few steps on a new machine, and return the last step's outputs and the trained variables.

    Each step has other feeds, so that a kernel which reads stale feeds shows.
    """
    machine, graph = Machine(settings), plan.graph
    defaults = {name: graph.weights[name].load() for name in graph.inputs if name in graph.weights}
    for step in range(STEPS):
        feeds = {name: np.roll(x, step) for name, x in random_feeds(graph).items()}
        outputs = machine.run(plan, defaults | feeds)
    return outputs | {key: machine.variables[key].read() for key in graph.trainable}
