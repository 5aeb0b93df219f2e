"""Convolutions with the algorithm that `select-algorithms` has chosen for `block-layout`."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from graphc.ir import Op, register
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightGrad

Algorithm = Literal["plain", "direct", "gemm", "winograd"]


@dataclass(frozen=True, kw_only=True)
class Chosen(Convolution):
    """These attributes leave the result alone."""

    algorithm: Algorithm = "plain"
    tile: Ints = ()  # Winograd's outputs a tile, on each axis


@register
class ChosenConv(Conv, Chosen):
    name = "chosen_conv"


@register
class ChosenConvTranspose(ConvTranspose, Chosen):
    name = "chosen_conv_transpose"


@register
class ChosenConvWeightGrad(ConvWeightGrad, Chosen):
    name = "chosen_conv_weight_grad"


def with_algorithm(op: Convolution, algorithm: Algorithm, tile: Ints = ()) -> Chosen:
    kinds: dict[type[Op], type[Chosen]] = {
        Conv: ChosenConv,
        ConvTranspose: ChosenConvTranspose,
        ConvWeightGrad: ChosenConvWeightGrad,
    }
    chosen = op if isinstance(op, Chosen) else kinds[type(op)](**vars(op))
    return dataclasses.replace(chosen, algorithm=algorithm, tile=tile)
