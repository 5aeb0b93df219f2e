"""Finds the factors by which data is multiplied for a model's float inputs. No factor is ever guessed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.driver.state.training_state import SCALE, SCALED_TYPES
from graphc.frontend.library.losses import LABEL
from graphc.ir import Array, DType, TensorType
from graphc.ir.attributes import coerce
from graphc.support.errors import GraphcError, require, unknown


def _kind(array: Array) -> str:
    """Return "float" for floats of any width, which hold the same numbers.

    Return the type's name for integers, since each width has another range.
    """
    return "float" if DType.of(array).is_float else array.dtype.name


class Scales:
    """Holds each input's factor: the user's, or else the factor that a checkpoint recorded for data of the
    same kind.
    """

    def __init__(self, inputs: Mapping[str, TensorType], given: Mapping[str, float], notes: Mapping[str, Any]) -> None:
        require(
            isinstance(given, Mapping), f"scale maps input names to factors, as in {{'image': 1 / 255}}, not {given!r}"
        )
        for name in given.keys() - inputs.keys():
            raise unknown("input", name, inputs)
        self.given: dict[str, float] = {
            name: coerce(factor, float, f"the scale of '{name}'") for name, factor in given.items()
        }
        self._inputs, self._recorded, self._recorded_kinds = inputs, notes.get(SCALE, {}), notes.get(SCALED_TYPES, {})
        self.applied: set[str] = set()  # the inputs that have been scaled
        # What a checkpoint records. It follows the batches that are yet to come.
        self.notes = {SCALE: dict(self._recorded), SCALED_TYPES: dict(self._recorded_kinds)}

    def factor(self, name: str, array: Array) -> float | None:
        """Return the factor for an input's array, and note it for the checkpoint.

        None means no scaling, with which integers for a float input are refused. Integer labels get 1, unless they may
        be pixels. A factor other than 1 that meets both integers and floats under one name is an error.
        """
        factor = self.given[name] if name in self.given else self._recorded_for(name, array)
        if factor is not None:
            if name not in self.applied:
                self.applied.add(name)
                self.notes[SCALE][name], self.notes[SCALED_TYPES][name] = factor, _kind(array)
            first_kind = self.notes[SCALED_TYPES][name]
            if factor != 1 and (first_kind == "float") != (_kind(array) == "float"):
                raise GraphcError(
                    f"the scale of '{name}' would multiply both {first_kind} and {_kind(array)} data by {factor:g}",
                    notes=["floats may be scaled already: give all data of that name as integers, or all as floats"],
                )
            return factor
        type = self._inputs.get(name)
        if name != LABEL or not type or not type.dtype.is_float or array.dtype.kind not in "iub":
            return None
        may_be_pixels = array.dtype == np.uint8 and array.max(initial=0) > 1
        return None if may_be_pixels else 1

    def _recorded_for(self, name: str, array: Array) -> float | None:
        """Return the checkpoint's factor for this input, or None if it has none for this kind of data.

        A factor that was recorded without a kind is for integers.
        """
        if name not in self._recorded:
            return None
        is_same = (
            self._recorded_kinds[name] == _kind(array) if name in self._recorded_kinds else _kind(array) != "float"
        )
        return float(coerce(self._recorded[name], float, f"the recorded scale of '{name}'")) if is_same else None
