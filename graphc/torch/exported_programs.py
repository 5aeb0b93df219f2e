"""Turns a `torch.export.ExportedProgram` back into what `gc.from_torch` takes: a module, an example and open axes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._pytree import tree_unflatten

from graphc.torch.inputs import Dynamic, named_tensors, with_tensors


def unpacked(program: Any, example: Any, dynamic: Dynamic | None) -> tuple[torch.nn.Module, Any, Dynamic]:
    """Return the program's module, an example and the open axes. The last two are the program's own unless given."""
    module = program.module()
    module.train = module.eval = _as_exported  # it has one mode, and would refuse to be put into any
    specs, fakes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    leaves = [node.meta["val"] for spec, node in zip(specs, fakes, strict=True) if spec.kind is InputKind.USER_INPUT]
    positional, named = tree_unflatten(leaves, program.call_spec.in_spec)
    arguments = dict(zip(inspect.signature(module.forward).parameters, positional, strict=False)) | named
    names: dict[Any, str] = {}
    axes: dict[str, dict[int, str]] = {}
    for name, fake in named_tensors("", arguments).items():
        sizes = {axis: n.node.expr for axis, n in enumerate(fake.shape) if isinstance(n, torch.SymInt)}
        axes[name] = {
            axis: names.setdefault(n, str(n) if n.is_Symbol else f"{name}_{axis}".replace(".", "_"))
            for axis, n in sizes.items()
            if n.free_symbols
        }
    if example is None:
        example = {name: with_tensors(name, x, _zeros_like) for name, x in arguments.items()}
    return module, example, axes if dynamic is None else dynamic


def _zeros_like(_: str, fake: torch.Tensor) -> torch.Tensor:
    return torch.zeros(
        [optimization_hint(size, fallback=2) for size in fake.shape], dtype=fake.dtype, device=fake.device
    )


def _as_exported(mode: bool = True) -> None:
    """Leave a module in the mode in which it was exported."""
