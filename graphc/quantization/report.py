"""Formats the report of what quantizing did to each layer and to the model's size."""

from __future__ import annotations

from collections.abc import Mapping

from graphc.quantization.layers import FixedScale, Layer, Scheme
from graphc.support.units import format_bytes

HEADINGS = ("layer", "weights", "error", "inputs", "error")


def _row(layer: Layer, scheme: Scheme | None, reason: str) -> tuple[str, ...]:
    if not scheme:
        return layer.name, f"floats: {reason}", "", "floats", ""
    weights = f"int{scheme.bits} by {'block' if scheme.block else 'row' if layer.kind == 'table' else 'channel'}"
    form, error = scheme.activations, scheme.activation_error
    inputs = "fixed scale" if isinstance(form, FixedScale) else form if form == "floats" else f"by {form[:-1]}"
    inputs = "" if layer.kind == "table" else inputs
    return layer.name, weights, f"{scheme.weight_error:.2%}", inputs, "" if error is None else f"{error:.2%}"


def table_of(layers: Mapping[str, Layer], schemes: Mapping[str, Scheme], reasons: Mapping[str, str]) -> str:
    """Return a line for each layer. `reasons` says why each layer that has no scheme stays in floats."""
    rows = [HEADINGS, *(_row(layer, schemes.get(key), reasons.get(key, "")) for key, layer in layers.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def sizes_line(before: int, after: int) -> str:
    return f"weights: {format_bytes(before)} before, {format_bytes(after)} after ({after / max(before, 1):.2f} of that)"
