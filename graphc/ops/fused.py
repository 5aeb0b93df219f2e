"""Several nodes as one."""

from __future__ import annotations

from graphc.ir import Array, Emitter, Examples, Guard, Input, Samples, SeveralResults, TensorType, Value, f32, register
from graphc.ir.body import Body
from graphc.ops.activations import Tanh


@register
class Fused(SeveralResults):
    """The outputs of its body. Nodes are grouped after differentiation, so it has no gradient."""

    name, operands, differentiable = "fused", ("first", "rest*"), False
    body: Body

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        return self.body.result_types(*types)

    def guards(self, *types: TensorType) -> list[Guard]:
        return [guard for node in self.body.graph.nodes for guard in node.guards]

    def evaluate_all(self, *arrays: Array) -> list[Array]:
        return self.body.evaluate(*arrays)

    def expand_all(self, *values: Value) -> list[Value]:
        return self.body.inline(*values)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        emitter = Emitter()
        x, scale = emitter.emit(Input(f32[3, 4], "x")), emitter.emit(Input(f32[4], "scale"))
        y = Tanh()(x * scale)
        yield cls(Body(emitter.finish("scaled", {"y": y.node, "sums": y.sum(0).node}))), s.normal(3, 4), s.normal(4)
