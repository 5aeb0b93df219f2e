"""Moves kernels and opaque nodes from one version of the standard ONNX domain to another.

Ops state their kernels only at opset 18, and this module derives the form for any other version.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx.version_converter

from graphc.backend.fragments import all_nodes, domain_of, opsets_of, with_opset
from graphc.backend.onnx_types import element_type
from graphc.ir import DType, Kernel, SizeInput
from graphc.ir.dims import dim_names
from graphc.support.errors import GraphcError

Written = TypeVar("Written")

OPSET = 18  # at which ops state their kernels: CUDA has one for each
OLDEST_OPSET = 7
NEWEST_RUNNABLE = 28  # the newest that onnxruntime 1.32 opens

# Before these versions, an op's inputs after the first were attributes.
ATTRIBUTES_BEFORE = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ("axes",))),
    **dict.fromkeys(["ReduceMean", "ReduceMax", "ReduceMin"], (18, ("axes",))),
}
# At these versions an op's meaning changed, though its signature did not show it.
CHANGED_AT = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "GridSample": 20, "GroupNormalization": 21}
CHANGED_AT |= {"Max": 8, "Min": 8, "Sum": 8, "Mean": 8, "ConvTranspose": 11}
# ONNX's version converter is not trusted to keep the meaning of these.
NOT_CONVERTED = ("Hardmax", "GroupNormalization", "Resize", "Upsample", "RoiAlign", "DFT", "Scan", "ConvTranspose")


class OpsetError(GraphcError):
    """A node has no form at this opset."""

    def __init__(self, what: str, opset: int) -> None:
        super().__init__(f"{what} cannot be written at opset {opset}")


@cache
def schema_of(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def kernel_at(kernel: Kernel, operands: Sequence[DType], opset: int) -> Kernel:
    """Return a kernel of opset 18 in the form that `opset` has for it, or raise `OpsetError` if there is none.

    `operands` are the element types of the node's operands. A kernel outside the standard domain is returned as it is.
    """
    if opset == OPSET or kernel.domain:
        return kernel
    inputs = list(range(len(operands)) if kernel.inputs is None else kernel.inputs)
    kernel = _adapted(dataclasses.replace(kernel, inputs=inputs), operands, opset)
    if opset > OPSET:
        return kernel
    schema = schema_of(kernel.op_type, opset)
    if schema is None or len(kernel.inputs or ()) > schema.max_input or kernel.result >= schema.max_output:
        raise OpsetError(kernel.op_type, opset)
    for index, item in enumerate(kernel.inputs or ()):
        if isinstance(item, int):
            name = onnx.TensorProto.DataType.Name(element_type(operands[item])).lower()
            if f"tensor({name})" not in schema.inputs[min(index, len(schema.inputs) - 1)].types:
                raise OpsetError(f"{kernel.op_type} of {operands[item]}", opset)
    attributes = {name: value for name, value in kernel.attributes.items() if name in schema.attributes}
    for name in kernel.attributes.keys() - attributes.keys():
        if not _is_default(kernel.op_type, name, kernel.attributes[name]):
            raise OpsetError(f"{kernel.op_type} with {name}", opset)
    return dataclasses.replace(kernel, attributes=attributes)


def _is_default(op_type: str, name: str, value: Any) -> bool:
    if name == "dilations":
        return set(value) == {1}
    return bool(value == _defaults(schema_of(op_type, OPSET)).get(name))


def _adapted(kernel: Kernel, operands: Sequence[DType], opset: int) -> Kernel:
    """Return the kernel with the inputs and attributes that its op takes at `opset`, if they differ from opset 18.

    Raise `OpsetError` if the op cannot compute the same there.
    """
    inputs, attributes = list(kernel.inputs or ()), dict(kernel.attributes)
    since, names = ATTRIBUTES_BEFORE.get(kernel.op_type, (0, ()))
    if opset < since:
        values = [_literal(item, kernel.op_type, opset) for item in inputs[1:]]
        if kernel.op_type == "Slice" and values[3:] == [[1]]:
            values.pop()  # the step
        if len(values) <= len(names):
            attributes |= dict(zip(names, values[0] if kernel.op_type == "TopK" else values, strict=False))
            inputs = inputs[:1]
    match kernel.op_type:
        case "Gemm" if opset < 11 and len(inputs) == 2:
            inputs.append(np.zeros(1, operands[0].numpy))
        case "Resize" if opset < 11:
            raise OpsetError("Resize", opset)
        case "Resize" if opset < 13:  # no input before the last could be left out
            inputs = [np.zeros(0, np.float32) if item is None else item for item in inputs]
        case "Softmax" | "LogSoftmax" if opset < 13 and attributes["axis"] != -1:
            raise OpsetError(f"{kernel.op_type} over an inner axis", opset)
        case "Clip" if opset < 11 and attributes["min"] > attributes["max"]:
            raise OpsetError("Clip with crossed bounds", opset)
        case "Max" | "Min" if opset < 8:
            raise OpsetError(kernel.op_type, opset)
        case "GridSample" if opset >= 20:
            attributes["mode"] = attributes["mode"].removeprefix("bi")
    return dataclasses.replace(kernel, inputs=inputs, attributes=attributes)


def _literal(item: Any, op_type: str, opset: int) -> Any:
    """Return a kernel's constant input as an attribute's value. An input that only a run knows raises `OpsetError`."""
    if isinstance(item, SizeInput) and not dim_names(item.items):
        return list(item.items)
    if not isinstance(item, np.ndarray):
        raise OpsetError(f"{op_type} with open sizes", opset)
    return item.tolist()


def _defaults(schema: onnx.defs.OpSchema | None) -> dict[str, Any]:
    attributes = schema.attributes.items() if schema else ()
    found = {name: onnx.helper.get_attribute_value(a.default_value) for name, a in attributes if a.default_value.type}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in found.items()}


def means_the_same(model: onnx.ModelProto, opset: int) -> bool:
    """Say whether the fragment's nodes can be declared at this opset as they are."""
    own = opsets_of(model)[""]
    return all(_node_means_the_same(node, own, opset) for node in _standard_nodes(model))


def _standard_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(model.graph.node) if not domain_of(node)]


def _node_means_the_same(node: onnx.NodeProto, own: int, opset: int) -> bool:
    """Say whether a node that was written at the opset `own` keeps its meaning when it is declared at `opset`."""
    old, new = schema_of(node.op_type, own), schema_of(node.op_type, opset)
    if old is None or new is None:
        return old is new  # onnxruntime has a few ops of its own in the standard domain
    if old.since_version == new.since_version:
        return True
    if opset < own or new.deprecated or own < CHANGED_AT.get(node.op_type, 0) <= opset:
        return False  # an earlier version may take fewer types or values
    ports = [[[port.name for port in ports] for ports in (schema.inputs, schema.outputs)] for schema in (old, new)]
    return ports[0] == ports[1] and old.attributes.keys() == new.attributes.keys() and _defaults(old) == _defaults(new)


def lowest_opset(model: onnx.ModelProto) -> int:
    """Return the lowest opset at which each of the fragment's nodes has the version that it has now."""
    own = opsets_of(model)[""]
    schemas = (schema_of(node.op_type, own) for node in _standard_nodes(model))
    return max((schema.since_version for schema in schemas if schema), default=min(own, OPSET))


def fragment_at(model: onnx.ModelProto, opset: int, label: str) -> onnx.ModelProto:
    """Return the fragment at another opset, through ONNX's version converter if a node would change its meaning.

    Raise `OpsetError` where that converter fails or is not trusted. `label` names the fragment in that error.
    """
    own = opsets_of(model)[""]
    changed = {node.op_type for node in _standard_nodes(model) if not _node_means_the_same(node, own, opset)}
    if not changed:
        return with_opset(model, opset)
    if changed.isdisjoint(NOT_CONVERTED):
        with contextlib.suppress(
            RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError
        ):
            return onnx.version_converter.convert_version(model, opset)
    raise OpsetError(label, opset)


def at_lowest_opset(write: Callable[[int], Written], preferred: int, lowest: int | None = None) -> Written:
    """Return `write(opset)` for the first opset at which that raises no `OpsetError`.

    The search goes up from `preferred` to ONNX's newest, and then down from `preferred` to `lowest`, if that is given.
    If no opset serves, it raises a plain `GraphcError`.
    """
    upward = range(preferred, max(preferred, onnx.defs.onnx_opset_version()) + 1)
    errors = []
    for opset in (*upward, *reversed(range(lowest or preferred, preferred))):
        try:
            return write(opset)
        except OpsetError as error:
            errors.append(error)
    raise GraphcError(f"no one opset has all of the model's ops: {errors[0].message}")
