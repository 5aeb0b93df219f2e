"""`torch.compile(module, backend="graphc")`: Dynamo's graphs run in graphc's plans, under PyTorch's autograd."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.fx import GraphModule

from graphc.driver.compiler import Options
from graphc.driver.paused import PausedRun, Runner
from graphc.errors import require, unknown
from graphc.runtime.devices import settings_for, target_for
from graphc.torch.captured import SEED, Captured
from graphc.torch.tensors import as_tensor, shared_array

DEFAULTS: dict[str, Any] = {"memory_budget": None, "kernels": "auto", "precision": "f32", "disable": ()}
_compiled: WeakSet[_Compiled] = WeakSet()
_said: set[str] = set()


def compile_graph(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What Dynamo calls. `options` holds arguments of `gc.compile`; `mode` is Inductor's, and changes nothing."""
    for name in (options or {}).keys() - DEFAULTS.keys():
        raise unknown("option", name, DEFAULTS)
    # A new graph often takes the place of an old one, as when Dynamo first meets a second batch size.
    for earlier in _compiled:
        earlier.release_idle_memory()
    given = DEFAULTS | dict(options or {})
    _options_for(given, torch.get_num_threads()).pipeline()  # a wrong option is an error, and no reason to fall back
    try:
        captured = Captured(module, examples)
        if captured.computes:
            _compiled.add(compiled := _Compiled(module, captured, given))
            return compiled
    except Exception as error:  # whatever the cause, PyTorch can still run the graph
        _say_once(error)
    return module.forward  # type: ignore[no-any-return]


def _options_for(given: Mapping[str, Any], threads: int) -> Options:
    target = target_for("cpu", given["kernels"], threads)
    return Options(target, given["disable"], given["memory_budget"], precision=given["precision"])


def _say_once(error: Exception) -> None:
    if (text := str(error)) not in _said:
        _said.add(text)
        warnings.warn(f"graphc leaves a part of the model to PyTorch: {text}", stacklevel=2)


class _Compiled:
    """One graph. It is planned at its first call, for that call's sizes and PyTorch's number of threads."""

    def __init__(self, module: GraphModule, captured: Captured, options: Mapping[str, Any]) -> None:
        self._module, self._captured, self._options = module, captured, options
        self._runners: dict[int, Runner] = {}
        self._runner()  # it fails now if an op has no gradient

    def release_idle_memory(self) -> None:
        for runner in self._runners.values():
            runner.release_idle_memory()

    def _runner(self) -> Runner:
        threads = torch.get_num_threads()
        if threads not in self._runners:
            options = _options_for(self._options, threads)
            settings = settings_for("cpu", threads, tf32=False, cuda_graph=False, deterministic=False)
            self._runners = {threads: Runner(self._captured.model, self._captured.gradients, options, settings)}
        return self._runners[threads]

    def __call__(self, *arguments: Any) -> Any:
        captured = self._captured
        sizes = captured.sizes(arguments)
        if not captured.takes(arguments, sizes):
            return self._module(*arguments)
        feeds = {name: shared_array(arguments[index]) for name, index in captured.fed.items()}
        feeds |= {name: np.empty(sizes[name], np.uint8) for name in captured.numbers}
        feeds[SEED] = shared_array(torch.randint(2**30, ())) if captured.is_random else np.array(0)
        parameters = {key: arguments[index] for key, index in captured.borrowed.items()}
        run = self._runner().start(feeds, {key: shared_array(x) for key, x in parameters.items()})
        if captured.gradients:
            sources = (arguments[index] for index in captured.sources.values())
            results = _Differentiable.apply(run, captured, list(parameters.values()), *sources)
        else:
            results = [as_tensor(x) for x in run.take_results()]
        return captured.outputs(arguments, results, sizes)


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: PausedRun, captured: Captured, parameters: list[Any], *sources: Any) -> Any:
        results = [as_tensor(x) for x in run.take_results()]
        ctx.run, ctx.captured = run, captured
        ctx.save_for_backward(*parameters)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, needs in zip(results, captured.needs, strict=True) if not needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> Any:
        require(
            not torch.is_grad_enabled(), "graphc has no gradient of a gradient, so it cannot take create_graph=True"
        )
        _ = ctx.saved_tensors  # it refuses a second backward pass, and parameters that have changed since the forward
        given = [None if dy is None else shared_array(dy) for dy in dys]
        found = ctx.run.finish(given, keeps=torch._C._autograd._get_current_graph_task_keep_graph())
        # As in PyTorch, what only an unused output depends on gets no gradient, and so no weight decay.
        reached = {name for dy, needs in zip(dys, ctx.captured.needs, strict=True) if dy is not None for name in needs}
        dxs = (as_tensor(found[name]) if name in reached and name in found else None for name in ctx.captured.sources)
        return None, None, None, *dxs
