"""Turns kernels into ONNX nodes. Subclasses decide how values are named and connected."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.ir import RESULT, Array, DType, Kernel, Node, Shape, SizeInput, TensorType
from graphc.ir.target import Target

# Opset 18 has CUDA kernels for every op that graphc emits.
OPSET, IR_VERSION = 18, 8


@cache
def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


def tensor_header(name: str, type: TensorType) -> onnx.TensorProto:
    """An initializer that still lacks its data."""
    return onnx.TensorProto(name=name, data_type=element_type(type.dtype), dims=map(int, type.shape))


def mark_external(tensor: onnx.TensorProto, **where: object) -> onnx.TensorProto:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


class Writer:
    def __init__(self, target: Target, reserved: Iterable[str] = ()) -> None:
        self.graph = onnx.GraphProto()
        self.target = target
        self.taken = set(reserved)
        self.literals: dict[object, str] = {}

    def operand(self, node: Node, shape: Shape) -> str:
        """The name under which a kernel finds `node` with this shape."""
        raise NotImplementedError

    def kernel(self, node: Node) -> Kernel:
        with np.errstate(over="ignore"):  # a bound or a fill past its type's range is infinite
            return self.target.kernel(node)

    def sizes(self, sizes: SizeInput) -> str:
        return self.literal(np.array(sizes.dims, np.int64))

    def fresh(self, stem: str) -> str:
        number = len(self.taken)
        while f"{stem}_{number}" in self.taken:
            number += 1
        self.taken.add(f"{stem}_{number}")
        return f"{stem}_{number}"

    def literal(self, array: Array, role: str = "setting") -> str:
        """An initializer. Roles are kept apart since CUDA reads settings on the host and data on the device."""
        key = (role, array.dtype, array.shape, array.tobytes())
        if key not in self.literals:
            self.literals[key] = self.fresh(role)
            self.graph.initializer.append(numpy_helper.from_array(array, self.literals[key]))
        return self.literals[key]

    def add(self, op_type: str, inputs: Sequence[str], result: str | None = None, **attributes: Any) -> str:
        result = result or self.fresh(op_type.lower())
        self.graph.node.append(helper.make_node(op_type, inputs, [result], self.fresh(op_type), **attributes))
        return result

    def write(self, node: Node, result: str, label: str) -> Shape:
        """Add the node's kernel, and return the shape that its result is declared with."""
        kernel = self.kernel(node)
        inputs = []
        for item in range(len(node.inputs)) if kernel.inputs is None else kernel.inputs:
            if isinstance(item, int):
                inputs.append(self.operand(node.inputs[item], kernel.declared.get(item, node.inputs[item].type.shape)))
            else:
                inputs.append(
                    "" if item is None else self.sizes(item) if isinstance(item, SizeInput) else self.literal(item)
                )
        outputs = [*(self.fresh("unused") for _ in range(kernel.result)), result]
        attributes: dict[str, Any] = {
            k: element_type(v) if isinstance(v, DType) else v for k, v in kernel.attributes.items()
        }
        proto = helper.make_node(
            kernel.op_type, inputs, outputs, self.fresh(label), domain=kernel.domain or None, **attributes
        )
        self.graph.node.append(proto)
        return kernel.declared.get(RESULT, node.type.shape)

    def model(self, name: str, metadata: Mapping[str, str] | None = None) -> onnx.ModelProto:
        self.graph.name = name or "model"
        domains = sorted({node.domain for node in self.graph.node} - {""})
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="graphc")
        helper.set_model_props(model, dict(metadata or {}))
        return model
