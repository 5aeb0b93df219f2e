"""This module runs islands, the groups of opaque nodes that get an onnxruntime session of their own.

Unlike a segment's session, an island's optimizes its graph and allocates for itself. Its operands and results pass
through the host.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from graphc.backend.fragments import decoded
from graphc.backend.inference import runnable
from graphc.backend.segments import PAGE, PackedWeights
from graphc.ir import Array, Constant, Lazy, Node, Weight
from graphc.ops.opaque import Island
from graphc.runtime.sessions import open_island
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError

# NumPy has these types itself. The others come from ml_dtypes, and onnxruntime takes only their bytes.
PLAIN_TYPES = (*range(onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16), onnx.TensorProto.UNDEFINED)


class IslandSession:
    """Runs one island in an onnxruntime session.

    The island's constant operands are initializers of the session, so that onnxruntime can pack and fuse them.
    """

    def __init__(self, node: Node, weights: Mapping[str, Lazy], settings: Settings) -> None:
        op = cast(Island, node.op)
        self._what = f"{op.label} at {node.origin}" if str(node.origin) else op.label
        self.microseconds: list[float] | None = [] if settings.profile else None
        try:
            try:
                self._open(node, weights, settings, through_a_file=True)
            except OSError:  # there is no room for a temporary file
                self._open(node, weights, settings, through_a_file=False)
        except GraphcError as error:
            error.notes.append(f"in {self._what}")
            if "." in op.label:
                error.notes.append("for ops of your own, name their library: custom_ops=[...], or --custom-ops")
            raise

    def _open(self, node: Node, weights: Mapping[str, Lazy], settings: Settings, through_a_file: bool) -> None:
        """Turn the island's constant operands into initializers, and open the session.

        With `through_a_file`, weights larger than a page reach onnxruntime through a temporary file, which saves copies
        of them but may raise OSError.
        """
        model, packed = runnable(decoded(cast(Island, node.op))), PackedWeights()
        graph, fed = model.graph, []
        for value, x in zip(graph.input, node.inputs, strict=True):
            if isinstance(x.op, Weight) and through_a_file and x.type.nbytes > PAGE:
                graph.initializer.append(packed.initializer(value.name, x.op))
            elif isinstance(x.op, Weight | Constant):
                array = x.op.evaluate() if isinstance(x.op, Constant) else weights[x.op.key].load()
                graph.initializer.append(numpy_helper.from_array(array, value.name))
            else:
                fed.append(value)
        graph.ClearField("input")
        graph.input.extend(fed)
        self._names = [value.name for value in graph.input]
        self._gives_arrays = all(value.type.tensor_type.elem_type in PLAIN_TYPES for value in graph.output)
        try:
            self._session = open_island(model.SerializeToString(), packed.keys, weights, settings)
        except GraphcError:  # given shapes that the source did not state, inference can refuse what the kernels take
            for value in (value for value in graph.input if value.type.HasField("tensor_type")):
                value.type.tensor_type.ClearField("shape")
            self._session = open_island(model.SerializeToString(), packed.keys, weights, settings)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        """Run the island on those of its operands that are not constant, and return its results."""
        start = time.perf_counter()
        try:
            feeds = {name: self._feed(x) for name, x in zip(self._names, operands, strict=True)}
            if self._gives_arrays:
                results = list(self._session.run(None, feeds))
            else:
                results = [_as_array(value) for value in self._session.run_with_ort_values(None, feeds)]
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise GraphcError(f"{self._what} failed while running: {error}") from None
        if self.microseconds is not None:
            self.microseconds.append((time.perf_counter() - start) * 1e6)
        return results

    def _feed(self, x: Any) -> Any:
        """Return an operand in the form in which the session takes it. Types from ml_dtypes go as their bytes."""
        if not isinstance(x, np.ndarray) or x.dtype.kind in "OSU":
            return x
        x, element = np.require(x, requirements="C"), helper.np_dtype_to_tensor_dtype(x.dtype)
        if element in PLAIN_TYPES:
            return x if self._gives_arrays else ort.OrtValue.ortvalue_from_numpy(x)
        data = numpy_helper.from_array(x).raw_data.ljust(x.nbytes, b"\0")  # elements under a byte are packed
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.frombuffer(data, x.dtype).reshape(x.shape), element)


def _as_array(value: Any) -> Array:
    """Copy an onnxruntime value of any element type into a new NumPy array."""
    if value.element_type() in PLAIN_TYPES:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))
