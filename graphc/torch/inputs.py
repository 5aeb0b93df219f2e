"""Finds which example arguments of `gc.from_torch` become inputs, and which axes of those inputs are open."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from graphc.frontend.library.registry import bind_arguments
from graphc.ir import Sizes
from graphc.ir.attributes import coerce
from graphc.ir.types import normalize_axis
from graphc.support.errors import require, unknown
from graphc.torch.tensors import as_tensor

Dynamic = Mapping[str, Mapping[int, str]]
Tensors = dict[str, torch.Tensor]


class InputType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def with_tensors(name: str, value: Any, change: Callable[[str, torch.Tensor], Any]) -> Any:
    """Return a copy of a nested value in which each tensor is replaced by `change(its name, tensor)`.

    The tensors in a list or a tuple are named `name0`, `name1`, or `name_0` if `name` ends in a digit. Those in a
    mapping or a named tuple are named `name.key`, or `key` if `name` is empty. Other objects are not looked into.
    """
    if isinstance(value, torch.Tensor):
        return change(name, value)
    if isinstance(value, Mapping):
        return {key: with_tensors(f"{name}.{key}".lstrip("."), x, change) for key, x in value.items()}
    if type(value) in (list, tuple):
        start = f"{name}_" if name[-1].isdigit() else name
        return type(value)(with_tensors(f"{start}{index}", x, change) for index, x in enumerate(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(**with_tensors(name, dict(zip(value._fields, value, strict=True)), change))
    return value


def named_tensors(name: str, value: Any) -> Tensors:
    """Return the tensors in a nested value that is called `name`, each by its own name.

    Those in a list are named `name0`, `name1`, and those in a mapping `name.key`, or `key` if `name` is empty.
    """
    found: Tensors = {}
    with_tensors(name, value, found.setdefault)
    return found


def named_arguments(module: torch.nn.Module, example: Any) -> tuple[dict[str, Any], int]:
    """Return the example's arguments by name, and how many of them are passed by position.

    `example` is a mapping of arguments, a list or a tuple of them in order, or else the only one. NumPy arrays become
    tensors. Arguments that do not fit `forward` raise an error.
    """
    signature, what = inspect.signature(module.forward), f"{type(module).__name__}.forward"
    example = tree_map_only(np.ndarray, as_tensor, dict(example) if isinstance(example, Mapping) else example)
    if isinstance(example, Mapping):
        if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            bind_arguments(what, signature, (), example)
        return dict(example), int(_starts_with_a_required(signature, example))
    given = list(example) if isinstance(example, list | tuple) else [example]
    bind_arguments(what, signature, given, {})
    names = [x.name for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    names += [f"input{index}" for index in range(len(names), len(given))]
    return dict(zip(names, given, strict=False)), len(given)


class Inputs:
    """Holds the types of the example's tensors by name, with the names and the sizes of their open axes."""

    def __init__(self, arguments: Mapping[str, Any], positional: int, dynamic: Dynamic | None) -> None:
        """Describe the example's `arguments`, of which the first `positional` are passed by position.

        `dynamic` names each input's open axes. If it is None, axis 0 is `N` in each input that is as long there as the
        first.
        """
        self._positional = positional
        self.types = {name: InputType(x.shape, x.dtype, x.device) for name, x in named_tensors("", arguments).items()}
        require(self.types, "the example inputs hold no tensor")
        self.axes = self._default_axes() if dynamic is None else self._given_axes(dynamic)
        self.sizes: dict[str, int] = {}
        for name, axes in self.axes.items():
            for axis, dim in axes.items():
                size = self.types[name].shape[axis]
                first = self.sizes.setdefault(dim, size)
                require(size == first, f"axis {axis} of the example '{name}' is {size}, but {dim} is {first}")
                require(size, f"axis {axis} of the example '{name}' is empty")

    def _default_axes(self) -> dict[str, dict[int, str]]:
        """Name axis 0 `N` in each input that is as long there as the first. Any other, such as a mask, stays fixed."""
        batch = next((x.shape[:1] for x in self.types.values() if x.shape), None)
        return {name: {0: "N"} if x.shape[:1] == batch else {} for name, x in self.types.items()}

    def _given_axes(self, dynamic: Dynamic) -> dict[str, dict[int, str]]:
        """Check `dynamic`, and return the names of each input's open axes by their non-negative positions."""
        is_valid = isinstance(dynamic, Mapping) and all(isinstance(each, Mapping) for each in dynamic.values())
        require(is_valid, f"dynamic names axes by input, as in {{'x': {{0: 'N'}}}}, not {dynamic!r:.60}")
        found: dict[str, dict[int, str]] = {name: {} for name in self.types}
        for name, axes in dynamic.items():
            if name not in found:
                raise unknown("input", name, found)
            for axis, dim in axes.items():
                require(isinstance(dim, str) and dim.isidentifier(), f"an axis needs a name such as 'N', not {dim!r}")
                found[name][normalize_axis(coerce(axis, int, "an axis"), len(self.types[name].shape))] = dim
        return found

    def shape(self, name: str, sizes: Mapping[str, Any]) -> list[Any]:
        """Return an input's shape, with the entry of `sizes` for each open axis."""
        return [sizes[self.axes[name][i]] if i in self.axes[name] else n for i, n in enumerate(self.types[name].shape)]

    def empty(self, sizes: Sizes) -> list[torch.Tensor]:
        """Return an uninitialized tensor for each input at these sizes."""
        return [torch.empty(self.shape(name, sizes), dtype=x.dtype, device=x.device) for name, x in self.types.items()]

    def open_axes(self, fixed: Collection[str]) -> list[list[int]]:
        """Return each input's open axes, without those whose dimension is in `fixed`."""
        return [[axis for axis, dim in each.items() if dim not in fixed] for each in self.axes.values()]

    def call(self, module: torch.nn.Module, arguments: Mapping[str, Any]) -> Any:
        """Call the module with these arguments, passing the leading ones by position as the example does."""
        keywords = dict(arguments)
        return module(*[keywords.pop(name) for name in list(keywords)[: self._positional]], **keywords)


def _starts_with_a_required(signature: inspect.Signature, arguments: Mapping[str, Any]) -> bool:
    """Say whether the first of these arguments is the signature's first parameter, and has no default.

    Such an argument is passed by position, where a module's hooks expect it.
    """
    first = next(iter(signature.parameters.values()), None)
    is_required = first is not None and first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
    return is_required and first is not None and first.name == next(iter(arguments), None)
