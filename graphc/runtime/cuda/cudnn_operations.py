"""Describes convolutions to cuDNN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from graphc.ir import Node, Sizes, TensorType, bf16, f16, f32, static
from graphc.runtime.cuda.cudnn_descriptors import Attribute, Attributes, Descriptor, Kind, Type
from graphc.targets.cuda.library_ops import Cudnn, CudnnBackwardData, CudnnBackwardFilter, CudnnForward, LibraryOp

DATA_TYPES = {f32: 0, f16: 2, bf16: 9}
TENSOR_IDS = {"filter": 1, "image": 2, "output": 3}
ALIGNMENT = 32  # bytes that cuDNN may count on; it gains nothing from more
CROSS_CORRELATION = 1

# A convolution's attributes are numbered in a row: alpha, beta, the window, the filter, the image, the output.
CONVOLUTIONS: dict[type[Cudnn], tuple[Kind, int]] = {
    CudnnForward: (Kind.FORWARD, 700),
    CudnnBackwardData: (Kind.BACKWARD_DATA, 706),
    CudnnBackwardFilter: (Kind.BACKWARD_FILTER, 712),
}

Make = Callable[[Kind, Attributes], Descriptor]


class Problem(NamedTuple):
    """What a library is asked to compute."""

    op: LibraryOp
    types: tuple[TensorType, ...]  # of its two operands and its result
    workspace_bytes: int


def problem_of(node: Node, sizes: Sizes, bounds: Sizes) -> Problem:
    """Return what a library is asked at these sizes. It may use all the workspace that the plan has at its bounds."""
    assert isinstance(node.op, LibraryOp)
    first, second, workspace = node.input_types
    types = tuple(type.bind(sizes) for type in (first, second, node.type))
    return Problem(node.op.bind(sizes), types, workspace.bind(bounds).nbytes)


def describe(make: Make, problem: Problem) -> Descriptor:
    """Return cuDNN's graph of the one convolution."""
    operation = _convolution(make, cast(Cudnn, problem.op), problem.types)
    return make(Kind.GRAPH, {Attribute.GRAPH_OPS: (Type.DESCRIPTOR, [operation])})


def addresses_by_id(problem: Problem, addresses: Sequence[int]) -> dict[int, int]:
    """Given the address of each of the problem's types, return them by the ids that cuDNN knows."""
    return {TENSOR_IDS[name]: at for name, at in zip(cast(Cudnn, problem.op).tensors, addresses, strict=True)}


def _tensor(make: Make, name: str, type: TensorType) -> tuple[Type, list[Descriptor]]:
    """cuDNN lists the channels second, whatever the layout."""
    shape, order = static(type.shape), [0, type.rank - 1, *range(1, type.rank - 1)]
    attributes: Attributes = {
        Attribute.DATA_TYPE: (Type.DATA_TYPE, [DATA_TYPES[type.dtype]]),
        Attribute.DIMENSIONS: (Type.INT64, [shape[axis] for axis in order]),
        Attribute.TENSOR_STRIDES: (Type.INT64, [math.prod(shape[axis + 1 :]) for axis in order]),
        Attribute.TENSOR_ID: (Type.INT64, [TENSOR_IDS[name]]),
        Attribute.ALIGNMENT: (Type.INT64, [ALIGNMENT]),
    }
    return Type.DESCRIPTOR, [make(Kind.TENSOR, attributes)]


def _convolution(make: Make, op: Cudnn, types: Sequence[TensorType]) -> Descriptor:
    """cuDNN finds the groups from the channels of the filter."""
    unit = (1,) * (len(op.strides) == 1)  # a signal is an image of one row
    pads = [0] * len(unit) + list(static(op.before))
    window = make(
        Kind.CONVOLUTION,
        {
            Attribute.COMPUTE_TYPE: (Type.DATA_TYPE, [DATA_TYPES[f32]]),
            Attribute.MODE: (Type.CONVOLUTION_MODE, [CROSS_CORRELATION]),
            Attribute.SPATIAL_RANK: (Type.INT64, [len(pads)]),
            Attribute.DILATIONS: (Type.INT64, unit + op.dilations),
            Attribute.STRIDES: (Type.INT64, unit + op.strides),
            Attribute.PADS_BEFORE: (Type.INT64, pads),
            Attribute.PADS_AFTER: (Type.INT64, pads),
        },
    )
    named = {name: x.with_shape((x.shape[0], *unit, *x.shape[1:])) for name, x in zip(op.tensors, types, strict=True)}
    values: list[tuple[Type, Sequence[Any]]] = [(Type.FLOAT, [1.0]), (Type.FLOAT, [0.0]), (Type.DESCRIPTOR, [window])]
    values += [_tensor(make, name, named[name]) for name in TENSOR_IDS]
    kind, first = CONVOLUTIONS[type(op)]
    return make(kind, dict(enumerate(values, first)))
