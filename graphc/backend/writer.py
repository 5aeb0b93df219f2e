"""Turns kernels into ONNX nodes. Subclasses decide how values are named and connected."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.backend.fragments import decoded, model_of, opsets_of, rename
from graphc.backend.onnx_types import element_type
from graphc.backend.opsets import OPSET, fragment_at, kernel_at
from graphc.ir import RESULT, Array, DType, Kernel, Node, Shape, SizeInput, TensorType, i8
from graphc.ir.target import Target
from graphc.ops.opaque import Opaque
from graphc.ops.quantization import UnpackNibbles
from graphc.support.errors import require


class NibbleType(TensorType):
    """Marks a tensor of bytes that a file declares as twice as many 4-bit integers."""


def tensor_header(name: str, type: TensorType) -> onnx.TensorProto:
    """Return an initializer that still lacks its data."""
    if isinstance(type, NibbleType):
        nibbles = onnx.TensorProto.INT4 if type.dtype is i8 else onnx.TensorProto.UINT4
        return onnx.TensorProto(name=name, data_type=nibbles, dims=map(int, UnpackNibbles().infer(type).shape))
    return onnx.TensorProto(name=name, data_type=element_type(type.dtype), dims=map(int, type.shape))


def mark_external(tensor: onnx.TensorProto, **where: object) -> onnx.TensorProto:
    """Mark the tensor's data as external, with `where` as its location, offset and length, and return the tensor."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


class Writer:
    """Builds an ONNX graph node by node, with unique names and one initializer for equal literals."""

    def __init__(self, target: Target, reserved: Iterable[str] = (), opset: int = OPSET) -> None:
        self.graph = onnx.GraphProto()
        self.target = target
        self.opsets = {"": opset}
        self.spliced: dict[bytes, str] = {}  # the initializers that came with fragments
        self.taken = set(reserved)
        self.literals: dict[object, str] = {}

    def operand(self, node: Node, shape: Shape) -> str:
        """Return the name under which a kernel finds the value of `node` in this shape."""
        raise NotImplementedError

    def kernel(self, node: Node) -> Kernel:
        with np.errstate(over="ignore"):  # a bound or a fill past its type's range is infinite
            return self.target.kernel(node)

    def sizes(self, sizes: SizeInput) -> str:
        """Return the name of an int64 tensor that holds these sizes."""
        return self.literal(np.array(sizes.dims, np.int64))

    def fresh(self, stem: str) -> str:
        """Reserve and return an unused name that starts with `stem`."""
        number = len(self.taken)
        while f"{stem}_{number}" in self.taken:
            number += 1
        self.taken.add(f"{stem}_{number}")
        return f"{stem}_{number}"

    def literal(self, array: Array, role: str = "setting") -> str:
        """Return the name of an initializer that holds the array.

        Equal arrays share an initializer only within a role, since CUDA reads settings on the host and data on the
        device.
        """
        key = (role, array.dtype, array.shape, array.tobytes())
        if key not in self.literals:
            self.literals[key] = self.fresh(role)
            self.graph.initializer.append(numpy_helper.from_array(array, self.literals[key]))
        return self.literals[key]

    def add(self, op_type: str, inputs: Sequence[str], result: str | None = None, **attributes: Any) -> str:
        """Add a standard ONNX node with one result, and return that result's name: `result`, or else a new one."""
        result = result or self.fresh(op_type.lower())
        self.graph.node.append(helper.make_node(op_type, inputs, [result], self.fresh(op_type), **attributes))
        return result

    def write(self, node: Node, results: Sequence[str], label: str) -> Shape:
        """Add the node's kernel, and return the shape that its first result is declared with.

        `results` has a name for each of the node's results, and `label` starts the ONNX node's name. A kernel that has
        no form at the writer's opset raises `OpsetError`.
        """
        if isinstance(node.op, Opaque):
            self.splice(node.op, [self.operand(x, x.type.shape) for x in node.inputs], results, label)
            return node.type.shape
        kernel = kernel_at(self.kernel(node), [x.type.dtype for x in node.inputs], self.opsets[""])
        inputs = []
        for item in range(len(node.inputs)) if kernel.inputs is None else kernel.inputs:
            if isinstance(item, int):
                inputs.append(self.operand(node.inputs[item], kernel.declared.get(item, node.inputs[item].type.shape)))
            elif isinstance(item, SizeInput):
                inputs.append(self.sizes(item))
            else:
                inputs.append("" if item is None else self.literal(item))
        outputs = [*(self.fresh("unused") for _ in range(kernel.result)), *results]
        attributes: dict[str, Any] = {
            k: element_type(v) if isinstance(v, DType) else v for k, v in kernel.attributes.items()
        }
        proto = helper.make_node(
            kernel.op_type, inputs, outputs, self.fresh(label), domain=kernel.domain or None, **attributes
        )
        self.graph.node.append(proto)
        return kernel.declared.get(RESULT, node.type.shape)

    def splice(self, op: Opaque, operands: Sequence[str], results: Sequence[str], label: str) -> None:
        """Add the nodes of the op's fragment, with new names for its inner values.

        `operands` and `results` are the names that its inputs and outputs get, and `label` starts each node's name. A
        fragment that has no form at the writer's opset raises `OpsetError`.
        """
        model = fragment_at(decoded(op), self.opsets[""], op.label)
        for domain, version in opsets_of(model).items():
            ours = self.opsets.setdefault(domain, version)
            require(ours == version, f"one model cannot import '{domain}' at both version {ours} and {version}")
        graph = model.graph
        require(len(graph.input) == len(operands), f"the fragment of {op.label} takes other operands")
        names = dict(zip((value.name for value in (*graph.input, *graph.output)), (*operands, *results), strict=True))
        for tensor in graph.initializer:
            key = hashlib.sha256(tensor.SerializeToString()).digest()
            if key not in self.spliced:
                self.spliced[key] = self.fresh(tensor.name)
                self.graph.initializer.append(tensor)
                self.graph.initializer[-1].name = self.spliced[key]
            names[tensor.name] = self.spliced[key]
        del graph.initializer[:]
        rename(graph, lambda name: names.get(name) or names.setdefault(name, self.fresh(name)))
        for node in graph.node:
            node.name = self.fresh(label)
        self.graph.node.extend(graph.node)

    def model(self, name: str, metadata: Mapping[str, str] | None = None) -> onnx.ModelProto:
        self.graph.name = name or "model"
        model = model_of(self.graph, self.opsets)
        helper.set_model_props(model, dict(metadata or {}))
        return model
