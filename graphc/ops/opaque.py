"""Wraps the ONNX nodes that graphc has no op for. They are kept as they are, and only onnxruntime can compute them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NoReturn

from graphc.ir import OPS, ForeignType, SeveralResults, TensorType
from graphc.support.errors import GraphcError

QUANTIZED_OPS = re.compile("Quant|Dequant|QLinear|QGemm|QAttention|Integer|NBits")


@dataclass(frozen=True)
class Opaque(SeveralResults):
    """Computes its results from its operands by a fragment of an ONNX model. It is never folded or recomputed."""

    name, operands, differentiable = "opaque", ("operands*",), False
    has_effects = takes_foreign = True
    label: str  # its op type, after its domain if that is not the standard one
    fragment: str  # a whole ONNX model, in base64
    types: tuple[TensorType, ...]
    finds: tuple[str, ...] = ()  # a size that only the run tells is such a name less 1, since a name is never 0
    quantized: bool = False  # onnxruntime may fuse it with its neighbours of this kind
    reason: str = ""  # why it is opaque, if graphc has an op of its type

    @property
    def is_open(self) -> bool:
        return not all(type.is_static for type in self.types)

    def found_dims(self) -> tuple[str, ...]:
        return self.finds

    def outside_the_plan(self) -> str:
        return f"any scratch of the kernel {self.label}"

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def evaluate_all(self, *arrays: Any) -> NoReturn:
        raise GraphcError(f"only onnxruntime can compute {self.label}")

    def has_known_sizes(self, *operands: TensorType) -> bool:
        """Say whether a plan can hold the operands and results: no size depends on the data, and no type is foreign."""
        return not self.finds and not any(isinstance(type, ForeignType) for type in (*operands, *self.types))


@dataclass(frozen=True)
class Island(Opaque):
    """Runs opaque nodes in an onnxruntime session of their own, which optimizes them and allocates for itself."""

    name = "island"

    def outside_the_plan(self) -> str:
        return f"an island that allocates for itself: {self.label}"


# Not `register`: they have no NumPy value to check examples against.
OPS.update({Opaque.name: Opaque, Island.name: Island})
