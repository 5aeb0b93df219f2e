"""Gives dynamically quantized products the one kernel that onnxruntime would fuse them into."""

from __future__ import annotations

from onnx import helper

from graphc.backend.fragments import encoded, fragment_of
from graphc.backend.onnx_types import ranked_value_info
from graphc.backend.opsets import OPSET
from graphc.ir import Graph, Node, Result, Value, f32
from graphc.ops.elementwise import Add, Cast, Mul
from graphc.ops.opaque import Opaque
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def fuse_quantized(graph: Graph, log: PassLog) -> Graph:
    """`cast(MatMulInteger(a, w, a_zero, w_zero)) * (a_scale * w_scale) + bias`, where `a` was quantized in the run."""
    if not any(_is(node, "MatMulInteger") for node in graph.nodes):
        return graph
    products: dict[Node, Node] = {}  # the scaling that each fused kernel stands for

    def rule(r: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Mul) and (y := _fused(r, node)) is not None:
            log.applied["product"] += 1
            products[y.node] = node
            return y
        for product, bias in [node.inputs, node.inputs[::-1]] if isinstance(node.op, Add) else []:
            is_bias = bias.is_constant and bias.type.shape == node.type.shape[-1:]
            if product in products and r.used_once(product) and is_bias:
                return _fused(r, products[product], bias)
        return None

    return rewrite(graph, rule)


def _is(node: Node, label: str) -> bool:
    return isinstance(node.op, Opaque) and node.op.label == label


def _fused(r: Rewriter, scaled: Node, *bias: Node) -> Value | None:
    for cast, scale in scaled.inputs, scaled.inputs[::-1]:
        product = cast.inputs[0] if cast.op == Cast(f32) else cast
        if not _is(product, "MatMulInteger") or len(product.inputs) != 4 or not isinstance(scale.op, Mul):
            continue
        a, w, a_zero, w_zero = product.inputs
        a_scale, w_scale = sorted(scale.inputs, key=lambda x: x.is_constant)
        is_dynamic = _is(a, "DynamicQuantizeLinear") and all(
            isinstance(x.op, Result) and x.inputs == (a,) for x in (a_scale, a_zero)
        )
        by_column = w.type.rank == 2 and all(x.type.shape in ((), (1,), w.type.shape[1:]) for x in (w_scale, w_zero))
        if is_dynamic and by_column and scaled.type.shape == product.type.shape:
            operands = [a, w, a_scale, w_scale, a_zero, w_zero, *bias]
            return r.emit(_kernel(scaled, operands), *map(r.value, operands))
    return None


def _kernel(result: Node, operands: list[Node]) -> Opaque:
    names = [f"x{index}" for index in range(len(operands))]
    node = helper.make_node("MatMulIntegerToFloat", names, ["y"], domain="com.microsoft")
    model = fragment_of(
        [node], [ranked_value_info(name, x.type) for name, x in zip(names, operands, strict=True)], {"": OPSET}
    )
    return Opaque("com.microsoft.MatMulIntegerToFloat", encoded(model), (result.type,))
