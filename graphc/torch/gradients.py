"""Finds the gradients that a trace of the forward pass would lose."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from graphc.ir import Origin
from graphc.torch.aliases import Problem
from graphc.torch.nodes import place


def own_gradients(results: Iterable[torch.Tensor]) -> list[Problem]:
    """The `autograd.Function`s on the way to these tensors. Those of custom ops are left to the table."""
    seen, classes = set(), dict[Any, None]()
    waiting = [x.grad_fn for x in results]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            if isinstance(step, BackwardCFunction) and not step.name().startswith("GeneratedBackwardFor_"):
                classes[step._forward_cls] = None
    codes = {cls.__name__: inspect.unwrap(cls.backward).__code__ for cls in classes}
    return [
        Problem(name, "it has a backward of its own", Origin(place(code.co_filename, code.co_firstlineno)))
        for name, code in codes.items()
    ]
