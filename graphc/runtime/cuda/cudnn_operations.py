"""This module states a library call as a `Problem`, and describes convolutions to cuDNN.

Images are channels-last. cuDNN's engines for that layout include its channels-first engines, which transpose inside
their workspace, so the trial times both layouts.
"""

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
    """A problem is one product or convolution at fixed sizes, which a library is asked to compute."""

    op: LibraryOp
    types: tuple[TensorType, ...]  # of its two operands and its result
    workspace_bytes: int


def problem_of(node: Node, sizes: Sizes, bounds: Sizes) -> Problem:
    """Return the problem that a library's node poses at these sizes.

    It may use all the workspace that the plan has at its `bounds`.
    """
    assert isinstance(node.op, LibraryOp)
    first, second, workspace = node.input_types
    types = tuple(type.bind(sizes) for type in (first, second, node.type))
    return Problem(node.op.bind(sizes), types, workspace.bind(bounds).nbytes)


def describe(make: Make, problem: Problem) -> Descriptor:
    """Return cuDNN's operation graph that holds just the problem's convolution.

    `make` creates a finalized descriptor from its kind and its attributes.
    """
    operation = _convolution(make, cast(Cudnn, problem.op), problem.types)
    return make(Kind.GRAPH, {Attribute.GRAPH_OPS: (Type.DESCRIPTOR, [operation])})


def addresses_by_id(problem: Problem, addresses: Sequence[int]) -> dict[int, int]:
    """Return the addresses of the problem's two operands and its result, by the ids under which cuDNN knows them."""
    return {TENSOR_IDS[name]: at for name, at in zip(cast(Cudnn, problem.op).tensors, addresses, strict=True)}


def _tensor(make: Make, name: str, type: TensorType) -> tuple[Type, list[Descriptor]]:
    """Describe a channels-last tensor to cuDNN, and return the descriptor as the value of an attribute.

    `name` is the tensor's role: `filter`, `image` or `output`. cuDNN lists the channels second whatever the layout, and
    learns the layout from the strides.
    """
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
    """Describe a convolution or one of its gradients to cuDNN, which infers the groups from the filter's channels.

    `types` are those of the op's two operands and its result.
    """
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
