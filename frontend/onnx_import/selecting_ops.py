"""Converts the ONNX nodes that pick, place and order elements."""

from __future__ import annotations

from typing import Literal

from graphc.frontend.library import functions, sampling, selecting
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Value, i64
from graphc.ir.types import normalize_axis
from graphc.support.errors import NoNativeFormError


@converts("GatherND")
def gather_nd(n: OnnxNode, *, batch_dims: int = 0) -> Value:
    return selecting.gather_nd(n.input(0), n.input(1), batch_dims)


@converts("ScatterND", whole=True)
def scatter_nd(n: OnnxNode, *, reduction: Literal["none", "add"] = "none") -> Value:
    return selecting.scatter_nd(n.input(0), n.input(1), n.input(2), reduction)


@converts("CumSum", fixed=(1,))
def cumsum(n: OnnxNode, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return selecting.cumsum(n.input(), n.ints(1)[0], bool(exclusive), bool(reverse)).astype(n.input().dtype)


@converts("TopK", fixed=(1,), outputs=2)
def top_k(n: OnnxNode, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1) -> tuple[Value, ...]:
    if not sorted and not n.b.is_step:
        raise NoNativeFormError("its order is left to the runtime")
    return selecting.top_k(n.input(), n.dims(1)[0] if n.has(1) else k, axis, bool(largest))


@converts("Trilu", whole=True)
def trilu(n: OnnxNode, *, upper: int = 1) -> Value:
    return (selecting.triu if upper else selecting.tril)(n.input(), n.input(1).reshape(()) if n.has(1) else 0)


@converts("OneHot", fixed=(1,), whole=True)
def one_hot(n: OnnxNode, *, axis: int = -1) -> Value:
    indices, values, depth = n.input().astype(i64), n.input(2), n.array(1).item()
    depth = int(depth) if isinstance(depth, float) else depth
    axis = normalize_axis(axis, indices.rank + 1)
    indices = functions.unsqueeze(functions.where(indices < 0, indices + depth, indices), axis)
    return functions.where(indices == functions.arange(depth).along(axis, indices.rank), values[1], values[0])


@converts("GridSample", whole=True)
def grid_sample(
    n: OnnxNode,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: sampling.Padding = "zeros",
) -> Value:
    if not n.b.is_step:
        raise NoNativeFormError("onnxruntime's kernel is faster")
    modes: dict[str, sampling.Mode] = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
    return sampling.grid_sample(
        n.input(0), n.input(1), modes[mode.removeprefix("bi")], padding_mode, bool(align_corners)
    )
