"""Turns a count that only a run can tell into a dimension. The program is cut into stages at that point."""

from __future__ import annotations

import numpy as np
from onnx import helper, numpy_helper

from graphc.backend.fragments import encoded, fragment_of
from graphc.backend.onnx_types import ranked_value_info
from graphc.frontend.builder import Builder
from graphc.ir import Dim, Value, i64
from graphc.ir.dims import dim_names, named
from graphc.ops.opaque import Opaque

OPSET = 18


def found_size(b: Builder, count: Value) -> Dim:
    """Return a new dimension that equals this integer scalar in each run, or 0 if the scalar is negative.

    It is the length of an opaque `Range` node's result.
    """
    name = f"found_{len(b.found_dims)}"
    while name in dim_names(dim for type in b.input_types.values() for dim in type.shape):
        name += "_"
    b.found_dims.append(name)
    size = named(name) - 1
    constants = [numpy_helper.from_array(np.array(n, np.int64), key) for key, n in (("zero", 0), ("one", 1))]
    node = helper.make_node("Range", ["zero", "count", "one"], ["numbers"])
    fragment = fragment_of([node], [ranked_value_info("count", i64[()])], {"": OPSET}, constants)
    fragment.graph.output[0].CopyFrom(ranked_value_info("numbers", i64[(size,)]))
    b.emit_all(Opaque("Range", encoded(fragment), (i64[(size,)],), (name,)), count.astype(i64).reshape(()))
    return size
