"""This module compares two tensors on their device, so that only a few numbers cross to the host."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from graphc.backend.onnx_types import element_type
from graphc.backend.writer import Writer
from graphc.ir import DType, f32, f64, i64
from graphc.runtime.device import Device, Slot
from graphc.runtime.sessions import open_plain
from graphc.runtime.settings import Settings
from graphc.targets.portable import PORTABLE

PIECE = 1 << 23  # elements that are compared at a time; a float32 counts this far exactly
HUGE = 9000  # under the 10,000 with which some models mask, also in 16 bits


class Comparison(NamedTuple):
    wrong: int  # the elements that differ
    unknown: int  # those whose expected value is not finite, and which are not compared


def compare(actual: Slot, expected: Slot, tolerance: float = 0, noise: float = 0) -> Comparison:
    """Count the elements of `actual` that differ from `expected`, and those whose expected value is not finite.

    The latter are not compared. An element may be off by `noise` plus `tolerance` times the largest expected magnitude
    among the `PIECE` elements that are compared with it. A huge value, such as a mask's fill, sets the scale only for
    itself. The differences of integers and of doubles are taken in 64 bits, so that their low bits count.
    """
    dtype, size = actual.type.dtype, int(actual.type.size)
    session, totals = _session(actual.block.device, dtype), np.zeros(2, np.int64)
    bounds = {"share": np.array(tolerance, np.float32), "noise": np.array(noise, np.float32)}
    for start in range(0, size, PIECE):
        binding = session.io_binding()
        for name, slot in ("actual", actual), ("expected", expected):
            piece = slot.block.binder(slot.offset + dtype[start].nbytes, dtype[min(PIECE, size - start)])
            piece(binding, name, False)
        for name, bound in bounds.items():
            binding.bind_cpu_input(name, bound)
        for name in Comparison._fields:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        totals += [int(count) for count in binding.copy_outputs_to_cpu()]
    return Comparison(*totals.tolist())


@cache
def _session(device: Device, dtype: DType) -> Any:
    """Return a session that computes the two counts of a `Comparison` for vectors of this element type."""
    writer, as_float = Writer(PORTABLE), element_type(f32)
    zero, huge, infinite = (writer.literal(np.array(x, np.float32), "number") for x in (0, HUGE, np.inf))
    exact = f64 if dtype is f64 else f32 if dtype.is_float else i64
    for name in "actual", "expected":
        writer.add("Cast", [name], f"exact_{name}", to=element_type(exact))
        writer.graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), [None]))
    writer.graph.input.extend(helper.make_tensor_value_info(name, as_float, []) for name in ("share", "noise"))
    writer.add("Cast", ["exact_expected"], "expected_floats", to=as_float)
    writer.add("Abs", ["expected_floats"], "sizes")
    writer.add("Less", ["sizes", infinite], "is_known")
    writer.add("Less", ["sizes", huge], "is_usual")
    writer.add("Where", ["is_usual", "sizes", zero], "usual_sizes")
    writer.add("ReduceMax", ["usual_sizes"], "largest", keepdims=0)
    writer.add("Where", ["is_usual", "largest", "sizes"], "scales")
    writer.add("Mul", ["scales", "share"], "relative")
    writer.add("Add", ["relative", "noise"], "allowed")
    writer.add("Sub", ["exact_actual", "exact_expected"], "exact_differences")
    writer.add("Cast", ["exact_differences"], "differences", to=as_float)
    writer.add("Abs", ["differences"], "errors")
    writer.add("LessOrEqual", ["errors", "allowed"], "is_right")  # which a NaN is not
    writer.add("Not", ["is_right"], "differs")
    writer.add("And", ["differs", "is_known"], "is_wrong")
    writer.add("Not", ["is_known"], "is_unknown")
    for name in Comparison._fields:
        writer.add("Cast", [f"is_{name}"], f"{name}_ones", to=as_float)
        writer.add("ReduceSum", [f"{name}_ones"], name, keepdims=0)
        writer.graph.output.append(helper.make_tensor_value_info(name, as_float, []))
    return open_plain(writer.model("comparison").SerializeToString(), Settings(device, 1))
