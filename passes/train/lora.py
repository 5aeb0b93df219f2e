"""Adds low-rank adapters to a graph: beside a frozen weight, a product of two thin matrices that is trained."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphc.ir import Array, Emitter, Graph, Lazy, Node, TensorType, Value, f32, product, static
from graphc.ir.attributes import coerce
from graphc.ir.keys import check_patterns, matches
from graphc.ops.elementwise import Cast
from graphc.ops.gradient_marks import StopGradient, WithSlope
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.quantization import Dequantize, Quantize, limits_of, quantized_weights
from graphc.ops.shapes import Transpose
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.support.errors import require


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters: each matrix, table or filter that a pattern matches acts as `W + B A * alpha / rank`.

    Where an exporter has renamed a weight, as to `onnx::MatMul_91`, a pattern matches its layer's name.

    `step.state_dict()` holds the base weights and the adapters, and `step.model()` has them merged. An adapted 16-bit
    weight becomes float32 there, and the adapters of a quantized weight stay beside it.

    Args:
        patterns: The layers to adapt.
        rank: The inner size of `B A`.
        alpha: By default the rank.

    Example:
        ```python
        step = gc.compile(model, train=gc.Train(lora=gc.LoRA(["linear_0"], rank=4)))
        ```
    """

    patterns: Sequence[str]
    rank: int = 8
    alpha: float | None = None

    def __post_init__(self) -> None:
        patterns = [self.patterns] if isinstance(self.patterns, str) else self.patterns
        object.__setattr__(self, "patterns", coerce(patterns, tuple[str, ...], "the patterns of LoRA"))
        require(self.patterns, "LoRA needs at least one pattern")
        require(coerce(self.rank, int, "the rank of LoRA") >= 1, f"the rank of LoRA must be 1 or more, not {self.rank}")
        coerce(self.alpha, float | None, "the alpha of LoRA")
        require(0 < self.scale < math.inf, f"the alpha of LoRA must be above 0, not {self.alpha}")

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


class Adapter(NamedTuple):
    """An adapter describes the matrices A `[rank, inputs]` and B `[outputs, rank]` that LoRA adds to one weight.

    Their keys are those of the PEFT library.
    """

    layer: str
    weight: TensorType
    inputs_first: bool  # the weight is `[inputs, outputs]`, and not as in PyTorch's `Linear`
    rank: int
    scale: float
    is_looked_up: bool = False

    @property
    def keys(self) -> tuple[str, str]:
        return f"{self.layer}.lora_A.weight", f"{self.layer}.lora_B.weight"

    @property
    def types(self) -> tuple[TensorType, TensorType]:
        sides = self.weight.shape[0], product(self.weight.shape[1:])
        (inputs, outputs), dtype = sides if self.inputs_first else sides[::-1], self.weight.dtype.accumulator
        return dtype[self.rank, inputs], dtype[outputs, self.rank]

    def merged(self, weight: Lazy, a: Array, b: Array) -> Lazy:
        """Return the weight with the scaled product `b @ a` added to it.

        A 16-bit weight becomes float32, since rounding it again would lose much of what was learned.
        """
        type = self.weight.dtype.accumulator[self.weight.shape]

        def load() -> Array:
            change = b @ a * self.scale
            change = (change.T if self.inputs_first else change).reshape(static(type.shape))
            return np.asarray(weight.load().astype(type.dtype.numpy) + change, type.dtype.numpy)

        return Lazy(type, load)


def adapters_for(lora: LoRA, graph: Graph, layers: Mapping[str, str]) -> dict[str, Adapter]:
    """Return an adapter for each weight that LoRA's patterns match, by the weight's key.

    Only trainable or quantized weights with two axes or more count. `layers` maps each key that an exporter made up to
    its layer's name. A pattern that matches nothing is an error, and so is a matched weight that the model writes or
    that has an adapter already.
    """
    weights = {key: node for key, node in graph.trainable.items() if node.type.rank >= 2} | quantized_weights(graph)
    names = {key: key if key not in layers else f"{layers[key]}.weight" for key in weights}
    check_patterns("LoRA", lora.patterns, [*names.values(), *(key for key in weights if key in layers)])
    users, adapters = graph.users(), dict[str, Adapter]()
    for key, node in weights.items():
        if matches(key, lora.patterns) or matches(names[key], lora.patterns):
            require(key not in graph.updates, f"LoRA cannot adapt '{key}', which the model writes")
            layer = names[key].removesuffix(".weight")
            layer = key if any(layer == other.layer for other in adapters.values()) else layer
            reader, is_transposed = _first_reader(node, users)
            is_looked_up = isinstance(reader.op, Gather) and reader.op.axis == 0
            inputs_first = node.type.rank == 2 and is_transposed != (is_looked_up or _has_inputs_first(reader, node))
            adapters[key] = Adapter(layer, node.type, inputs_first, lora.rank, lora.scale, is_looked_up)
            require(adapters[key].keys[0] not in graph.variables, f"'{key}' has an adapter already")
    return adapters


def _first_reader(weight: Node, users: Mapping[Node, list[Node]]) -> tuple[Node, bool]:
    """Return the first node that reads a weight, behind any casts and transposes, and whether it gets it transposed.

    If nothing reads the weight, the node is the weight itself, or the last of those casts and transposes.
    """
    user = next(iter(users[weight]), weight)
    if user is weight or not isinstance(user.op, Cast | Transpose):
        return user, False
    reader, is_transposed = _first_reader(user, users)
    return reader, is_transposed != isinstance(user.op, Transpose)


def _has_inputs_first(reader: Node, weight: Node) -> bool:
    """Say whether `reader` computes `x @ w`, where `w` is the stored `weight` after any casts and transposes.

    The reader must be a `matmul`, or a `gemm` that transposes neither operand. True means that `w` is
    `[inputs, outputs]`. The caller must allow for the transposes between `weight` and `w`.
    """
    if reader.op not in (MatMul(), Gemm()):
        return False
    second = reader.inputs[1]
    while second is not weight and isinstance(second.op, Cast | Transpose):
        second = second.inputs[0]
    return second is weight


def with_adapters(
    graph: Graph, adapters: Mapping[str, Adapter], first_value: Callable[[str], Lazy], trainable: bool = True
) -> Graph:
    """Return the graph with each adapter's matrices declared as variables, and their product added to its weight.

    `adapters` is keyed by the adapted weights' keys. `first_value` gives a matrix's initial value by its key, and
    `trainable` says whether the matrices are params or states. A matrix product or a lookup gets a thin branch beside
    it, so that neither the adapted weight nor its gradient is ever made. Any other op reads the adapted weight in full.
    """
    changes: dict[Node, tuple[Value, Value]] = {}  # what is to be added to a value, as the product of two matrices
    weights = graph.variables | quantized_weights(graph)
    adapted_nodes = {weights[key]: adapter for key, adapter in adapters.items() if key in weights}

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if adapter := adapted_nodes.get(r.original):
            a, b = (r.variable(key, first_value(key), trainable) for key in adapter.keys)
            changes[node] = (
                (a.transpose() * adapter.scale, b.transpose()) if adapter.inputs_first else (b, a * adapter.scale)
            )
        if changes.keys().isdisjoint(node.inputs):
            return None
        x, *others = r.values(node)
        if isinstance(op, Cast) and op.dtype.is_float:
            changes[node] = changes[x.node]
        elif op == Transpose((1, 0)):
            changes[node] = changes[x.node][1].transpose(), changes[x.node][0].transpose()
        elif isinstance(op, Gather) and op.axis == 0 and x.rank == 2:
            left, right = changes[x.node]
            return _plus(r.value(node), op(left, others[0]) @ right)
        elif (
            isinstance(op, MatMul | Gemm)
            and x.node not in changes
            and others[0].rank == 2
            and not getattr(op, "trans_a", False)
        ):
            left, right = changes[others[0].node]
            left, right = (right.transpose(), left.transpose()) if getattr(op, "trans_b", False) else (left, right)
            return _plus(r.value(node), x.astype(left.dtype) @ left @ right)
        else:
            return op(
                *(_plus(y, changes[y.node][0] @ changes[y.node][1]) if y.node in changes else y for y in r.values(node))
            )
        return None

    # A weight that this size does not use stays declared, with its adapter, since another size may.
    adapted = rewrite(graph, rule)
    emitter = Emitter.extending(adapted)
    for key, node in graph.variables.items():
        if key not in adapted.variables:
            emitter.nodes.append(node)
            emitter.weights[key] = graph.weights[key]
            for each in adapters[key].keys if key in adapters else ():
                emitter.variable(each, first_value(each), trainable)
    return dataclasses.replace(adapted, nodes=tuple(emitter.nodes), weights=emitter.weights)


def _plus(x: Value, change: Value) -> Value:
    return (x.astype(change.dtype) + change.reshape(x.shape)).astype(x.dtype)


def with_gradients_through_rounding(graph: Graph) -> Graph:
    """Let a gradient pass each activation that is quantized and dequantized, as if only its range had been clamped."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Dequantize) or not isinstance((rounding := node.inputs[0]).op, Quantize):
            return None
        x, *parameters = (StopGradient()(y) if y.dtype.is_float else y for y in r.values(rounding))
        low, high = (node.op(r.full(rounding.type, end), *parameters) for end in limits_of(rounding.type.dtype))
        rounded = StopGradient()(r.value(node))
        is_clamped = ((rounded <= low) & (x <= low)) | ((rounded >= high) & (x > high))
        return WithSlope()(r.value(rounding.inputs[0]), (~is_clamped).astype(f32), rounded)

    return rewrite(graph, rule) if graph.has(Quantize) else graph
