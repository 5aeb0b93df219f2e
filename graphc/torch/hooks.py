"""Finds the hooks that PyTorch would call in the backward pass, where a compiled step calls no Python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from graphc.ir import Origin
from graphc.torch.aliases import Problem
from graphc.torch.gradients import steps_before
from graphc.torch.nodes import place

NO_PYTHON = "graphc calls no Python in a step"
FOR_ALL_MODULES = vars(torch.nn.modules.module)


def backward_hooks(module: torch.nn.Module) -> list[Problem]:
    """Return a problem for each backward hook on the module's layers, on its parameters or on all modules."""
    places = [
        key or type(module).__name__ for key, x in module.named_modules() if x._backward_hooks or x._backward_pre_hooks
    ]
    if FOR_ALL_MODULES["_global_backward_hooks"] or FOR_ALL_MODULES["_global_backward_pre_hooks"]:
        places.append("all modules")
    problems = [Problem("a module's backward hook", NO_PYTHON, Origin(None, each)) for each in places]
    with torch.inference_mode(False), torch.enable_grad():
        for key, x in module.named_parameters():
            is_trained = x.requires_grad and not x.is_inference()
            on_node = is_trained and _hooks_on(torch.autograd.graph.get_gradient_edge(x).node)
            if x._backward_hooks or x._post_accumulate_grad_hooks or on_node:
                problems.append(Problem("register_hook", NO_PYTHON, Origin(None, key)))
    return problems


def hooked_gradients(results: Iterable[torch.Tensor]) -> list[Problem]:
    """Return a problem for each hook on a `grad_fn` on the way to these tensors."""
    problems = []
    for step in steps_before(results):
        for code in (getattr(hook, "__code__", None) for hook in _hooks_on(step)):
            origin = Origin(place(code.co_filename, code.co_firstlineno) if code else None, step.name())
            problems.append(Problem("a hook on a grad_fn", NO_PYTHON, origin))
    return problems


def _hooks_on(node: Any) -> list[Any]:
    """Return the hooks and pre-hooks of an autograd node.

    A node does not show its hooks, but the handle of a new hook leads to the table that holds them all.
    """
    found = []
    for register in node.register_hook, node.register_prehook:
        with register(print) as handle:
            found += [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]
    return found
