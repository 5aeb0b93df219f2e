"""Runs a model on calibration data, to observe its layers' inputs and to measure quantized models against it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.driver.api import compile
from graphc.driver.feeds import sizes_of
from graphc.driver.program import Program
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.model import model_with
from graphc.ir import Array, Graph
from graphc.ir.keys import PRINT, RESERVED
from graphc.ops.indexing import Gather
from graphc.passes.pipelines import Pipeline
from graphc.quantization.activations import Observed
from graphc.quantization.layers import Layer, Scheme, weight_of
from graphc.quantization.rewriting import SWITCHES, quantized_trace
from graphc.support import progress
from graphc.support.errors import GraphcError, require

Batch = Mapping[str, Array]
INPUT_OF = RESERVED + "input_of."  # the prefix of the outputs that are layers' inputs
MOST_OFFSET = 3  # times the spread of an output: no more of its norm than that counts
MEASURED_ROWS, MOST_MEASURED_BATCHES = 32, 16  # errors are measured on the first batches, up to either count


@contextlib.contextmanager
def blaming(number: int) -> Iterator[None]:
    """Add the batch's number, counted from 1, to the message of a `GraphcError` that the block raises."""
    try:
        yield
    except GraphcError as error:
        error.message = f"calibration batch {number}: {error.message}"
        raise


class Calibration:
    """Runs the float model once on every batch, and gathers each layer's inputs in `observed`.

    It keeps the first few batches with the float model's outputs, and measures quantized models on them.
    """

    def __init__(self, model: ModelDefinition, layers: Mapping[str, Layer], batches: Iterable[Batch]) -> None:
        self.observed = {key: Observed(layer) for key, layer in layers.items()}
        self.batch_count = self.measured_rows = 0
        self._model = model
        self._measured: list[tuple[Batch, dict[str, Any]]] = []
        program = None
        for self.batch_count, batch in enumerate(batches, 1):
            progress.step(f"calibration batch {self.batch_count}")
            with blaming(self.batch_count):
                if program is None:
                    self._model = model.with_dims(sizes_of(batch, model.inputs))
                    program = _compiled(self._model.with_rewrite(functools.partial(_with_inputs_of, layers)))
                results = program.run(batch)
            for name in [name for name in results if name.startswith(INPUT_OF)]:
                self.observed[name.removeprefix(INPUT_OF).partition(".")[2]].add(results.pop(name))
            if self.measured_rows < MEASURED_ROWS and len(self._measured) < MOST_MEASURED_BATCHES:
                self._measured.append(({name: x.copy() for name, x in batch.items()}, results))
                self.measured_rows += next((len(x) for x in batch.values() if x.ndim), 1)
        require(self.batch_count, "the calibration data has no batch")

    def error_of(self, model: ModelDefinition) -> float:
        """Return the relative error of a quantized model against the float model, in its worst output."""
        return self._error(_compiled(model.with_dims(self._model.dims)), {}, len(self._measured))

    def most_harmful(self, schemes: Mapping[str, Scheme], allowed: float) -> list[str]:
        """Return the keys of the fewest layers, most harmful first, that must stay floats for the error to be
        `allowed`.

        A layer's harm is the error with only that layer quantized. The list has at least one key. All measurements
        share one program, in which an input switches each layer's quantization on or off.
        """
        rewrite = functools.partial(quantized_trace, schemes=schemes, has_switches=True)
        program, keys = _compiled(self._model.with_rewrite(rewrite)), list(schemes)
        harms: dict[str, float] = {}
        for key in keys:
            progress.step(f"measuring layer {len(harms) + 1} of {len(keys)}")
            harms[key] = self._error(program, {SWITCHES: np.array(keys) == key}, math.ceil(len(self._measured) / 4))
        ranked = sorted(keys, key=harms.__getitem__, reverse=True)
        fewest, most = 1, len(keys)
        while fewest < most:
            count = (fewest + most) // 2
            error = self._error(program, {SWITCHES: np.isin(keys, ranked[count:])}, len(self._measured))
            fewest, most = (fewest, count) if error <= allowed else (count + 1, most)
        return ranked[:most]

    def _error(self, program: Program, switches: Batch, batch_count: int) -> float:
        """Return the program's relative error in its worst output, over the first `batch_count` of the kept batches.

        `switches` holds further feeds, which are added to each batch.
        """
        batches, expected = zip(*self._measured[:batch_count], strict=True)
        actual = [program.run({**batch, **switches}) for batch in batches]
        names = [name for name, x in expected[0].items() if isinstance(x, np.ndarray)]
        errors = (_relative_error([y[name] for y in actual], [y[name] for y in expected]) for name in names)
        return max(errors, default=0.0)


def _compiled(model: ModelDefinition) -> Program:
    """Compile the model for the CPU, so that each run starts from the model's first state and prints nothing."""

    def rewrite(graph: Graph, training: bool) -> Graph:
        outputs = {name: node for name, node in graph.outputs.items() if not name.startswith(PRINT)}
        quiet = dataclasses.replace(graph, outputs=outputs)
        return Pipeline().apply(quiet, "drop-writes") if graph.updates else quiet

    return compile(model_with(model.with_rewrite(rewrite)), "cpu")


def _with_inputs_of(layers: Mapping[str, Layer], graph: Graph, training: bool) -> Graph:
    """Return the trace with a further output for each activation that one of these layers multiplies.

    Each is named `<INPUT_OF><number>.<the weight's key>`. `training` is not used.
    """
    outputs = dict(graph.outputs)
    for node in graph.pruned().nodes:
        found = weight_of(node)
        if found and found[0] in layers and not isinstance(node.op, Gather):
            outputs[f"{INPUT_OF}{len(outputs)}.{found[0]}"] = node.inputs[0]
    return dataclasses.replace(graph, outputs=outputs)


def _relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """Return the norm of the difference over the norm of the expected values, given one output of several batches.

    The divisor is at most `MOST_OFFSET` times the norm about the mean, so that a large common offset hides no error.
    For an output that holds no floats, the error is the share of elements that differ. An output whose shape differs,
    such as a list of detections, counts as all wrong in that batch.
    """
    pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if a.shape == b.shape and a.size]
    misshapen = sum(a.shape != b.shape for a, b in zip(actual, expected, strict=True)) / len(actual)
    if not pairs:
        return misshapen
    got, wanted = (np.concatenate([x.ravel() for x in arrays]) for arrays in zip(*pairs, strict=True))
    if wanted.dtype.kind in "biuOSU":
        return max(misshapen, float((got != wanted).mean()))
    counts = np.abs(wanted.astype(np.float64)) < 1e30  # which leaves out what a mask has filled in
    got, wanted = got[counts].astype(np.float64), wanted[counts].astype(np.float64)
    difference = np.linalg.norm(got - wanted)
    if not difference:
        return misshapen
    size = min(np.linalg.norm(wanted), MOST_OFFSET * np.linalg.norm(wanted - wanted.mean()) or math.inf)
    return max(misshapen, float(difference / size)) if size and np.isfinite(difference) else math.inf
