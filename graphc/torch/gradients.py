"""Walks autograd's graph to find the custom gradients that a trace of the forward pass would lose."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from graphc.ir import Origin
from graphc.torch.aliases import Problem
from graphc.torch.nodes import place


def steps_before(results: Iterable[torch.Tensor]) -> list[Any]:
    """Return the nodes of autograd's graph that the gradients of these tensors would pass through."""
    seen: dict[Any, None] = {}
    waiting = [x.grad_fn for x in results]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen[step] = None
            waiting += [earlier for earlier, _ in step.next_functions]
    return list(seen)


def own_gradients(results: Iterable[torch.Tensor]) -> list[Problem]:
    """Return a problem for each `autograd.Function` that the gradients of these tensors would pass through.

    The functions that PyTorch generates for custom ops are left out, since the table of converters decides on those
    ops.
    """
    steps = (step for step in steps_before(results) if isinstance(step, BackwardCFunction))
    classes = [step._forward_cls for step in steps if not step.name().startswith("GeneratedBackwardFor_")]
    codes = {cls.__name__: inspect.unwrap(cls.backward).__code__ for cls in classes}
    return [
        Problem(name, "it has a backward of its own", Origin(place(code.co_filename, code.co_firstlineno)))
        for name, code in codes.items()
    ]
