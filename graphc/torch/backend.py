"""Implements `torch.compile(module, backend="graphc")`, which runs Dynamo's graphs as plans under PyTorch's autograd.

`retrace.py` traces a graph into ATen ops, `captured.py` makes a model of that trace, and `passes.py` runs the model.
What graphc cannot compile runs in eager PyTorch, with one warning for each cause.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from graphc.driver.arguments import CompileArguments
from graphc.ir import Array
from graphc.runtime.checks import RefusedDataError
from graphc.support.errors import GraphcError, unknown
from graphc.torch.captured import SEED, Captured, key_of
from graphc.torch.devices import CPU, is_being_captured, keeping_current
from graphc.torch.passes import Operands, Passes
from graphc.torch.retrace import held_tensors
from graphc.torch.splitting import NodesRefusedError, split_around

OPTIONS = ("memory_budget", "kernels", "precision", "disable")  # the arguments of `gc.compile` that it takes
_compiled: WeakSet[_Compiled] = WeakSet()
_said: set[str] = set()


def compile_graph(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs, and return the function that runs in its place.

    If only some nodes are unsupported, they run in eager PyTorch between plans for the rest. After any other failure
    the whole graph does. `options` holds arguments of `gc.compile`; `mode` is Inductor's, and changes nothing. A wrong
    option raises an error.
    """
    for name in (options or {}).keys() - OPTIONS:
        raise unknown("option", name, OPTIONS)
    # A new graph often takes the place of an old one, as when Dynamo first meets a second batch size.
    for earlier in _compiled:
        earlier.release_idle_memory()
    given = CompileArguments(**(options or {}))
    is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in examples)
    # A wrong option is an error, and no reason to fall back.
    dataclasses.replace(given, target="cuda" if is_on_gpu else "cpu").options().pipeline()
    held = list(held_tensors(module).values())
    tensors = [x for x in (*examples, *held) if isinstance(x, torch.Tensor)]
    try:
        has_empty_batch = any(x.ndim > 1 and not x.size(0) for x in tensors)  # PyTorch's layers treat it specially
        if tensors and not has_empty_batch and (captured := Captured(module, [*examples, *held])).results:
            _compiled.add(compiled := _Compiled(module, held, captured, given))
            return compiled
    except Exception as error:  # whatever the cause, PyTorch can still run the graph
        _say_once(error)
        if isinstance(error, NodesRefusedError) and error.nodes:
            compile_part = functools.partial(torch.compile, backend=functools.partial(compile_graph, options=options))
            with contextlib.suppress(AssertionError):  # as for a region of autocast that the graph leaves open
                return split_around(module, error.nodes, compile_part).forward  # type: ignore[no-any-return]
    return module.forward  # type: ignore[no-any-return]


def _say_once(error: Exception) -> None:
    """Warn that a part of the model runs in eager PyTorch, once for each text of an error."""
    if (text := str(error)) not in _said:
        _said.add(text)
        warnings.warn(f"graphc leaves a part of the model to PyTorch: {text}", stacklevel=2)


class _Compiled:
    """Runs in place of one of Dynamo's graphs. A call that the plan cannot take runs in eager PyTorch."""

    def __init__(
        self, module: GraphModule, held: Sequence[torch.Tensor], captured: Captured, given: CompileArguments
    ) -> None:
        """Prepare the graph's passes. `held` are the tensors that the graph holds, which count as further arguments."""
        self._module, self._held, self._captured, self._given = module, held, captured, given
        reached = [[*map(key_of, result.sources)] for result in captured.results]
        self._passes = Passes(captured.model, reached, captured.device, given)
        self._has_failed = False  # in a call that PyTorch could run
        with keeping_current(captured.device):
            self._passes.runner(captured.model.dims)  # it fails now if an op has no gradient
        if captured.device != CPU:
            torch.cuda.empty_cache()  # an arena cannot lie in the memory that PyTorch keeps for later

    def release_idle_memory(self) -> None:
        self._passes.release_idle_memory()

    def __call__(self, *passed: Any) -> Any:
        """Run the graph on Dynamo's arguments. A random graph draws its seed from the generator of PyTorch's device."""
        captured, arguments = self._captured, (*passed, *self._held)
        sizes = captured.sizes(arguments)
        is_pytorchs = self._has_failed or _is_transformed() or is_being_captured(captured.device)
        if is_pytorchs or not captured.takes(arguments, sizes):
            return self._module(*passed)
        fed = {key_of(index): arguments[index] for index in captured.fed}
        arrays: dict[str, Array] = {name: np.empty(sizes[name], np.uint8) for name in captured.numbers}
        if captured.is_random:
            fed[SEED] = torch.randint(2**30, (), device=captured.device)
        else:
            arrays[SEED] = np.array(0)
        operands = Operands(fed, {key_of(index): arguments[index] for index in captured.borrowed}, arrays, sizes)
        evaluate = captured.evaluator(sizes)
        empty = [result.new(evaluate) for result in captured.results]
        try:
            results = self._passes.run(operands, empty, [*map(key_of, captured.written)])
        except GraphcError as error:
            return self._leave_to_pytorch(error, passed)
        return captured.finish(arguments, results, evaluate)

    def _leave_to_pytorch(self, error: GraphcError, passed: Sequence[Any]) -> Any:
        """Run a call that graphc could not plan or run in eager PyTorch, which then gets all later calls too.

        graphc's error is raised instead if PyTorch fails as well, under a memory budget, or for bad data on a GPU.
        """
        # On a GPU, PyTorch would answer a bad index later, with a fault that ends the CUDA context.
        would_fault = self._captured.device != CPU and isinstance(error, RefusedDataError)
        if would_fault or self._given.memory_budget is not None:
            raise error
        try:
            outputs = self._module(*passed)
        except Exception as cause:  # as for an index that is out of range
            raise error from cause
        self._has_failed = True
        self.release_idle_memory()
        _say_once(error)
        return outputs


def _is_transformed() -> bool:
    """Say whether forward-mode autograd or `torch.func` is active, so a tensor may carry a tangent or a batch."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())
