"""Defines `gc.quantize`, which chooses a scheme for each layer, measures the result and spares harmful layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from graphc.frontend.definition import ModelDefinition
from graphc.frontend.model import Model, definition_of, model_with
from graphc.ir.attributes import coerce
from graphc.ir.keys import check_patterns, matches, with_ties
from graphc.ir.private_file import PrivateFile
from graphc.ops.quantization import Dequantize
from graphc.quantization.activations import calibrated_form, run_time_form
from graphc.quantization.batches import calibration_batches
from graphc.quantization.calibration import Calibration
from graphc.quantization.layers import BLOCK, Layer, Scheme, layers_of
from graphc.quantization.report import sizes_line, table_of
from graphc.quantization.rewriting import SCALE, quantized_trace
from graphc.quantization.rounding import as_unsigned, rounded_weight
from graphc.support import progress
from graphc.support.errors import listing, require
from graphc.training.data import Data

BITS = {"int8": 8, "int4": 4}
MOST_ERROR = {8: 0.05, 4: 0.2}  # in the outputs, by default


def quantize(
    model: Model,
    calibration: Data | None = None,
    weights: Literal["int8", "int4"] = "int8",
    keep: Sequence[str] = (),
    *,
    max_error: float | None = None,
    scale: Mapping[str, float] | None = None,
) -> Model:
    """Make a model with integer weights and products, and print its size and each layer's error.

    The result's `state_dict()` holds the integers under each weight's key, and their scales under `<key>_scale`.
    Integers of the type uint8 have the zero point 128, and the others 0.
    Filters, tables, and matrices whose depth is no multiple of 32 have 8 bits even with "int4". A weight that is not
    finite stays in floats, as does a depthwise or very thin convolution without calibration data.

    All calibration data is read, but for its labels. With it, each weight's rounding error is moved onto later weights,
    as in GPTQ. The printed error of the weights then rises, while that of the outputs falls.

    An output's error is the norm of its difference from the source's output, over the norm of the source's, and the
    worst output counts. For an output of integers, it is the share of the elements that differ.

    Args:
        model: A model with float weights. One that is quantized already is returned as it is.
        calibration: Typical inputs, as `gc.fit` takes them. With them, activations get fixed scales where those
            serve, and the layers that do most harm stay in floats. Without them, each run finds the scales, and
            nothing is measured.
        weights: The type of the weights.
        keep: Patterns of the layers that stay as they are.
        max_error: The relative error that the outputs may have: by default 0.05, or 0.2 for "int4".
        scale: A factor for each input whose calibration data is integers.

    Returns:
        A model like any other, which can be compiled, exported or built.

    Example:
        ```python
        small = gc.quantize(model, calibration={"image": images})
        gc.export(small, "net.int8.onnx")
        ```
    """
    source = definition_of(model)
    bits = _bits_of(weights)
    allowed = MOST_ERROR[bits] if max_error is None else coerce(max_error, float, "max_error")
    require(allowed >= 0, f"max_error must be 0 or more, not {max_error}")
    require(max_error is None or calibration is not None, "max_error needs calibration data to measure it on")
    patterns = with_ties(
        coerce([keep] if isinstance(keep, str) else keep, tuple[str, ...], "keep"), source.inference.builder.ties
    )
    if source.inference.first.has(Dequantize):
        print(f"{source.name} is quantized already, and stays as it is")
        return model
    layers = layers_of(source.inference.first, source.inference.builder.layers_of_weights)
    require(layers, f"{source.name} has no matrix, filter or table of floats to quantize")
    check_patterns("keep", patterns, list(dict.fromkeys(name for x in layers.values() for name in x.names)))
    reasons = {key: "kept" for key, x in layers.items() if any(matches(name, patterns) for name in x.names)}
    with progress.shown("quantizing"):
        wanted = {key: layer for key, layer in layers.items() if key not in reasons}
        seen = (
            None
            if calibration is None
            else Calibration(source, wanted, calibration_batches(source, calibration, scale or {}))
        )
        schemes: dict[str, Scheme] = {}
        for key, layer in wanted.items():
            progress.step(f"rounding layer {len(schemes) + 1} of {len(wanted)}")
            if scheme := _scheme_of(source, layer, bits, seen):
                schemes[key] = scheme
            else:
                reasons[key] = "not finite"
        verdict = "outputs: not measured, since there is no calibration data"
        if seen:
            error, harmful = _spare_harmful_layers(source, schemes, seen, allowed)
            reasons |= dict.fromkeys(harmful.keys() - schemes.keys(), "harmful")
            verdict = (
                f"outputs: relative error {error:.2%} on {seen.measured_rows} samples, where {allowed:.2%} is allowed"
            )
            for form in dict.fromkeys(harmful.values()):
                names = [layers[key].name for key in harmful if harmful[key] == form]
                verdict += f"\nthese did most harm, and are kept in {form}: {listing(names, len(names))}"
    result = _quantized(source, schemes)
    sizes = (sum(data.type.nbytes for data in each.weights.values()) for each in (source, result))
    print(table_of(layers, schemes, reasons), sizes_line(*sizes), verdict, sep="\n")
    return model_with(result)


def _bits_of(weights: object) -> int:
    require(isinstance(weights, str) and weights in BITS, f"weights must be 'int8' or 'int4', not {weights!r:.40}")
    return BITS[str(weights)]


class WeightRounding:
    """Quantizes models that have weights in common, as `quantize` does without calibration data.

    It prints nothing, rounds each layer once, and keeps the integers on disk.
    """

    def __init__(self, weights: str) -> None:
        self._bits = _bits_of(weights)
        self._schemes: dict[Layer, Scheme | None] = {}

    def applied_to(self, model: Model) -> Model:
        """Return the quantized model. Only the layers that no earlier model had are rounded anew.

        A layer is known by its key, type and use, and its values are not compared, so the models must agree in them.
        """
        source = definition_of(model)
        layers = layers_of(source.inference.first, source.inference.builder.layers_of_weights)
        new = [layer for layer in layers.values() if layer not in self._schemes]
        file = PrivateFile(sum(int(layer.type.size) for layer in new))
        for layer in new:
            scheme = _scheme_of(source, layer, self._bits, None)
            self._schemes[layer] = scheme and dataclasses.replace(
                scheme, integers=file.keep(scheme.integers.load()), scales=file.keep(scheme.scales.load())
            )
        return model_with(_quantized(source, {key: x for key, layer in layers.items() if (x := self._schemes[layer])}))


def _scheme_of(
    model: ModelDefinition, layer: Layer, bits: int, seen: Calibration | None, in_blocks: bool = False
) -> Scheme | None:
    """Choose how to quantize a layer and round its weight, or return None if the weight is not finite.

    Only a matrix that can have blocks gets 4 bits: tables, filters and other matrices always get 8. `seen` is None if
    there is no calibration data. `in_blocks` demands a scale for each block even where calibration finds that a faster
    form would do.
    """
    weight = model.weights[layer.key].load()
    if not np.isfinite(weight).all():
        return None
    takes_nibbles = run_time_form(layer) == "blocks" and not layer.is_looked_up and weight.shape[-1] % 2 == 0
    bits, observed = bits if takes_nibbles else 8, seen.observed[layer.key] if seen else None
    form, error = (
        calibrated_form(observed, weight, in_blocks or bits == 4) if observed else (run_time_form(layer), None)
    )
    block = BLOCK if form == "blocks" else 0
    rounded = rounded_weight(
        layer, weight, bits, block, observed.correlations if observed and observed.correlations.are_usable else None
    )
    integers = rounded.integers if block or form == "floats" else as_unsigned(rounded.integers)
    return Scheme(layer, bits, block, integers, rounded.scales, form, rounded.error, error)


def _spare_harmful_layers(
    model: ModelDefinition, schemes: dict[str, Scheme], seen: Calibration, allowed: float
) -> tuple[float, dict[str, str]]:
    """Make the most harmful layers more exact, in `schemes` itself, until the outputs' error is at most `allowed`.

    A matrix first gets 8 bits with a scale for each block, if its depth allows, and then floats. Any other layer goes
    straight to floats, which removes it from `schemes`. Return the error that is left, and by key the words for what
    each changed layer has become.
    """
    harmful: dict[str, str] = {}
    while (error := seen.error_of(_quantized(model, schemes)) if schemes else 0.0) > allowed:
        for key in seen.most_harmful(schemes, 0.95 * allowed):
            scheme = schemes[key]
            has_finer = run_time_form(scheme.layer) == "blocks" and (scheme.bits, scheme.block) != (8, BLOCK)
            finer = _scheme_of(model, scheme.layer, 8, seen, in_blocks=True) if has_finer else None
            harmful[key] = "8 bits by block" if finer else "floats"
            if finer:
                schemes[key] = finer
            else:
                del schemes[key]
    return error, harmful


def _quantized(model: ModelDefinition, schemes: Mapping[str, Scheme]) -> ModelDefinition:
    """Return the model with these layers quantized. A weight's key holds its integers, and `<key>_scale` its scales."""
    for key in schemes:
        require(key + SCALE not in model.weights, f"the scales of '{key}' need the key '{key}{SCALE}', which is taken")
    weights = {key: x.integers for key, x in schemes.items()} | {key + SCALE: x.scales for key, x in schemes.items()}
    return model.with_rewrite(functools.partial(quantized_trace, schemes=dict(schemes)), weights) if schemes else model
