"""Keeps the table of converters. A converter's keyword parameters are the ONNX attributes that it supports."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import onnx
from onnx import helper

from graphc.backend.onnx_files import as_text
from graphc.ir.attributes import annotations_of, coerce
from graphc.support.discovery import enter_once
from graphc.support.errors import GraphcError

CONVERTERS: dict[str, Converter] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """A converter is a function that turns one kind of ONNX node into graphc's ops, with facts about what it needs."""

    function: Callable[..., Any]
    fixed: tuple[int, ...]  # the inputs that must be known at compile time
    outputs: int | None  # how many outputs it gives, or None for any number
    whole: bool  # it gives several ops, where onnxruntime has one kernel: a portable file keeps the node

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return {n: p for n, p in inspect.signature(self.function).parameters.items() if p.kind is p.KEYWORD_ONLY}

    def attributes(self, node: onnx.NodeProto) -> tuple[dict[str, Any], list[str]]:
        """Return the node's attributes as keyword arguments, and a list of what the converter does not support in the
        node.
        """
        values, problems = {}, []
        for attribute in node.attribute:
            name, value = attribute.name, helper.get_attribute_value(attribute)
            value = list(map(as_text, value)) if attribute.strings else as_text(value)
            if name not in self.parameters:
                problems.append(f"attribute {node.op_type}.{name}")
                continue
            try:
                values[name] = coerce(value, annotations_of(self.function)[name], name)
            except GraphcError:
                problems.append(f"attribute {node.op_type}.{name}={value!r:.40}")
        given = {attribute.name for attribute in node.attribute}
        absent = (name for name, p in self.parameters.items() if p.default is p.empty and name not in given)
        problems += [f"{node.op_type} without its attribute {name}" for name in absent]
        if self.outputs is not None and any(node.output[self.outputs :]):
            problems.append(f"{node.op_type} with more than {self.outputs} output(s)")
        return values, problems


Converters = Mapping[tuple[str, str], Converter]  # by domain and op type


def converts(
    *op_types: str, fixed: tuple[int, ...] = (), outputs: int | None = 1, whole: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the converter of these ONNX ops.

    `fixed` lists the inputs that must be known at compile time, and `outputs` is the most outputs that it gives, or
    None for any number. `whole` says that it emits several ops where onnxruntime has one kernel, so that a portable
    file keeps the node as it is.
    """

    def enter(function: Function) -> Function:
        converter = Converter(function, fixed, outputs, whole)
        for op_type in op_types:
            enter_once(CONVERTERS, op_type, converter)
        return function

    return enter
