"""Describes convolutions and attention to cuDNN."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from graphc.ir import TensorType, bf16, f16, f32, static
from graphc.runtime.cuda.cudnn_descriptors import Attribute, Attributes, Descriptor, Kind, Type
from graphc.targets.cuda.attention_ops import CudnnAttending, CudnnAttentionGrad
from graphc.targets.cuda.library_ops import Cudnn, CudnnBackwardData, CudnnBackwardFilter, CudnnForward
from graphc.targets.fusion.attention import SWAP

DATA_TYPES = {f32: 0, f16: 2, bf16: 9}
TENSORS = ["image", "filter", "output", "q", "k", "v", "y", "statistics", "scale", "dq", "dk", "dv", "dy"]
TENSOR_IDS = {name: number for number, name in enumerate([*TENSORS, "scores", "masked", "fill"], 1)}
ALIGNMENT = 32  # bytes that cuDNN may count on; it gains nothing from more
ATTENTION_ALIGNMENT = 16  # the gradients lie end to end, and a head has a multiple of 8 elements
CROSS_CORRELATION, GREATER_OR_EQUAL = 1, 303

# A convolution's attributes are numbered in a row: alpha, beta, the window, the filter, the image, the output.
CONVOLUTIONS: dict[type[Cudnn], tuple[Kind, int]] = {
    CudnnForward: (Kind.FORWARD, 700),
    CudnnBackwardData: (Kind.BACKWARD_DATA, 706),
    CudnnBackwardFilter: (Kind.BACKWARD_FILTER, 712),
}
# After the graph that masks the scores come the ids of its input and its output.
FORWARD_ATTRIBUTES = {"q": 2800, "k": 2801, "v": 2802, "y": 2803, "statistics": 2804, "scale": 2805, "mask": 2811}
BACKWARD_ATTRIBUTES = {
    "q": 2851, "k": 2852, "v": 2853, "y": 2854, "statistics": 2855, "scale": 2856,
    "dq": 2859, "dk": 2860, "dv": 2861, "dy": 2862, "mask": 2867,
}  # fmt: skip

Make = Callable[[Kind, Attributes], Descriptor]


class Problem(NamedTuple):
    op: Cudnn | CudnnAttending
    types: tuple[TensorType, ...]  # of its operands, but for the workspace, and then of its results
    workspace_bytes: int


def describe(make: Make, problem: Problem) -> Descriptor:
    """The graph of the one operation."""
    if isinstance(problem.op, Cudnn):
        return _graph(make, _convolution(make, problem.op, problem.types))
    return _graph(make, _attention(make, problem.op, problem.types))


def addresses_by_id(problem: Problem, addresses: Sequence[int]) -> dict[int, int]:
    """Given the address of each of the problem's types. cuDNN reads the scale and the fill on the host."""
    op = problem.op
    if isinstance(op, Cudnn):
        return {TENSOR_IDS[name]: address for name, address in zip(op.tensors, addresses, strict=True)}
    places = list(addresses)
    if isinstance(op, CudnnAttentionGrad):
        places[-1:] = itertools.accumulate((x.nbytes for x in problem.types[:2]), initial=places[-1])
    named = dict(zip(_attention_types(op, problem.types), places, strict=True))
    numbers = {"scale": op.scale, "fill": -math.inf} if op.causal else {"scale": op.scale}
    named |= {name: ctypes.addressof(_host_float(number)) for name, number in numbers.items()}
    return {TENSOR_IDS[name]: address for name, address in named.items()}


@cache
def _host_float(number: float) -> ctypes.c_float:
    return ctypes.c_float(number)


def _graph(make: Make, operation: Descriptor) -> Descriptor:
    return make(Kind.GRAPH, {Attribute.GRAPH_OPS: (Type.DESCRIPTOR, [operation])})


def _tensor(
    make: Make, name: str, type: TensorType, order: Sequence[int], alignment: int, *flags: Attribute
) -> tuple[Type, list[Descriptor]]:
    """`order` holds the type's axes as cuDNN lists them."""
    shape = static(type.shape)
    attributes: Attributes = {
        Attribute.DATA_TYPE: (Type.DATA_TYPE, [DATA_TYPES[type.dtype]]),
        Attribute.DIMENSIONS: (Type.INT64, [shape[axis] for axis in order]),
        Attribute.TENSOR_STRIDES: (Type.INT64, [math.prod(shape[axis + 1 :]) for axis in order]),
        Attribute.TENSOR_ID: (Type.INT64, [TENSOR_IDS[name]]),
        Attribute.ALIGNMENT: (Type.INT64, [alignment]),
        **dict.fromkeys(flags, (Type.BOOLEAN, [True])),
    }
    return Type.DESCRIPTOR, [make(Kind.TENSOR, attributes)]


def _convolution(make: Make, op: Cudnn, types: Sequence[TensorType]) -> Descriptor:
    """cuDNN lists the channels second, whatever the layout. It finds the groups from those of the filter."""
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
    order = [0, len(pads) + 1, *range(1, len(pads) + 1)]
    values: list[tuple[Type, Sequence[Any]]] = [(Type.FLOAT, [1.0]), (Type.FLOAT, [0.0]), (Type.DESCRIPTOR, [window])]
    values += [_tensor(make, name, named[name], order, ALIGNMENT) for name in ("filter", "image", "output")]
    kind, first = CONVOLUTIONS[type(op)]
    return make(kind, dict(enumerate(values, first)))


def _attention_types(op: CudnnAttending, types: Sequence[TensorType]) -> dict[str, TensorType]:
    if isinstance(op, CudnnAttentionGrad):
        return dict(zip((*op.tensors, "dq", "dk", "dv"), (*types[:-1], *types[:3]), strict=True))
    return dict(zip((*op.tensors, "y", "statistics"), types, strict=False))


def _attention(make: Make, op: CudnnAttending, types: Sequence[TensorType]) -> Descriptor:
    def tensor(name: str, type: TensorType, *flags: Attribute) -> tuple[Type, list[Descriptor]]:
        """What has 16 bits lies as `[N, T, heads, D]`, and cuDNN lists the heads second."""
        return _tensor(make, name, type, range(4) if type.dtype is f32 else SWAP, ATTENTION_ALIGNMENT, *flags)

    is_backward = isinstance(op, CudnnAttentionGrad)
    numbers, scalar = BACKWARD_ATTRIBUTES if is_backward else FORWARD_ATTRIBUTES, f32[1, 1, 1, 1]
    attributes: dict[int, tuple[Type, Sequence[Any]]] = {
        numbers["scale"]: tensor("scale", scalar, Attribute.IS_BY_VALUE)
    }
    attributes |= {numbers[name]: tensor(name, type) for name, type in _attention_types(op, types).items()}
    if op.causal:
        (batch, queries, heads, _), keys = types[0].shape, types[1].shape[1]
        scores = f32[batch, heads, queries, keys]
        mask: Attributes = {  # it keeps a score whose row is at least its column
            Attribute.MASK_INPUT: tensor("scores", scores, Attribute.IS_VIRTUAL),
            Attribute.MASK_FILL: tensor("fill", scalar, Attribute.IS_BY_VALUE),
            Attribute.MASK_OUTPUT: tensor("masked", scores, Attribute.IS_VIRTUAL),
            Attribute.MASK_COMPARISON: (Type.POINTWISE_MODE, [GREATER_OR_EQUAL]),
        }
        attributes[numbers["mask"]] = Type.DESCRIPTOR, [_graph(make, make(Kind.BAND_MASK, mask))]
        attributes[numbers["mask"] + 1] = Type.INT64, [TENSOR_IDS["scores"]]
        attributes[numbers["mask"] + 2] = Type.INT64, [TENSOR_IDS["masked"]]
    return make(Kind.ATTENTION_BACKWARD if is_backward else Kind.ATTENTION, attributes)
