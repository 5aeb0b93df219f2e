"""`torch.compile(module, backend="graphc")`: Dynamo's graphs run in graphc's plans, under PyTorch's autograd."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from graphc.driver.arguments import CompileArguments
from graphc.driver.running.paused import PausedRun, Runner
from graphc.runtime.checks import RefusedDataError
from graphc.support.errors import GraphcError, require, unknown
from graphc.torch.captured import SEED, Captured, key_of
from graphc.torch.devices import CPU, Loan, is_being_captured, keeping_current, with_current_switches
from graphc.torch.retrace import held_tensors

OPTIONS = ("memory_budget", "kernels", "precision", "disable")  # the arguments of `gc.compile` that it takes
_compiled: WeakSet[_Compiled] = WeakSet()
_said: set[str] = set()


def compile_graph(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What Dynamo calls. `options` holds arguments of `gc.compile`; `mode` is Inductor's, and changes nothing."""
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
    return module.forward  # type: ignore[no-any-return]


def _say_once(error: Exception) -> None:
    if (text := str(error)) not in _said:
        _said.add(text)
        warnings.warn(f"graphc leaves a part of the model to PyTorch: {text}", stacklevel=2)


class _Compiled:
    """One graph. It is planned at its first call, for that call's sizes and PyTorch's settings, such as its threads."""

    def __init__(
        self, module: GraphModule, held: Sequence[torch.Tensor], captured: Captured, given: CompileArguments
    ) -> None:
        """`held` are the tensors that the graph holds itself. They count as further arguments."""
        self._module, self._held, self._captured, self._given = module, held, captured, given
        self._runners: dict[CompileArguments, Runner] = {}
        self._has_failed = False  # in a call that PyTorch could run
        with keeping_current(captured.device):
            self._runner()  # it fails now if an op has no gradient
        if captured.device != CPU:
            torch.cuda.empty_cache()  # an arena cannot lie in the memory that PyTorch keeps for later

    def release_idle_memory(self) -> None:
        with keeping_current(self._captured.device):
            for runner in self._runners.values():
                runner.release_idle_memory()

    def _runner(self) -> Runner:
        captured, arguments = self._captured, with_current_switches(self._given, self._captured.device)
        if not (runner := self._runners.get(arguments)):
            settings = arguments.settings()
            options = arguments.options_on(settings.device)
            wanted = [index for index, result in enumerate(captured.results) if result.sources]
            runner = Runner(captured.model, wanted, [*map(key_of, captured.sources)], options, settings)
            self._runners = {arguments: runner}
        return runner

    def __call__(self, *passed: Any) -> Any:
        captured, arguments = self._captured, (*passed, *self._held)
        sizes = captured.sizes(arguments)
        is_pytorchs = self._has_failed or _is_transformed() or is_being_captured(captured.device)
        if is_pytorchs or not captured.takes(arguments, sizes):
            return self._module(*passed)
        loan = Loan(captured.device)
        feeds = {key_of(index): loan.to_read(arguments[index]) for index in captured.fed}
        feeds |= {name: np.empty(sizes[name], np.uint8) for name in captured.numbers}
        seed = torch.randint(2**30, (), device=captured.device) if captured.is_random else None
        feeds[SEED] = np.array(0) if seed is None else loan.to_read(seed)
        parameters = {key_of(index): arguments[index] for index in captured.borrowed}
        evaluate = captured.evaluator(sizes)
        results = [result.new(evaluate) for result in captured.results]
        try:
            variables, targets = {key: loan.to_read(x) for key, x in parameters.items()}, [*map(loan.to_write, results)]
            loan.wait()
            with keeping_current(captured.device):
                run = self._runner().start(feeds, variables, targets)
        except GraphcError as error:
            return self._leave_to_pytorch(error, passed)
        loan.settle()
        if captured.sources:
            with torch.enable_grad():  # the graph may switch it on by itself
                sources = (arguments[index] for index in captured.sources)
                results = _Differentiable.apply(run, captured, results, parameters, *sources)
        return captured.finish(arguments, results, evaluate)

    def _leave_to_pytorch(self, error: GraphcError, passed: Sequence[Any]) -> Any:
        """Run a call that graphc could not plan or run. The error stands if PyTorch fails too, or under a budget."""
        # On a GPU, PyTorch would answer a bad index later, with a fault that ends the CUDA context.
        would_fault = self._captured.device != CPU and isinstance(error, RefusedDataError)
        if would_fault or self._given.memory_budget is not None:
            raise error
        try:
            outputs = self._module(*passed)
        except Exception as cause:  # as for an index that is out of range
            raise error from cause
        self._has_failed, self._runners = True, {}
        _say_once(error)
        return outputs


def _is_transformed() -> bool:
    """Whether a tensor may carry more than its values: a tangent of forward-mode autograd, or a batch of `vmap`."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Makes the results of a forward pass that has run depend on its sources, in autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, run: PausedRun, captured: Captured, results: list[Any], parameters: dict[str, Any], *sources: Any
    ) -> Any:
        ctx.run, ctx.captured, ctx.types = run, captured, [(x.shape, x.dtype, x.device) for x in sources]
        # A detached tensor keeps its values if the parameter's `data` is replaced, and moves along with its storage.
        ctx.save_for_backward(*(parameters[key].detach() for key in run.still_read))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, each in zip(results, captured.results, strict=True) if not each.sources))
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # `backward()` may be called by a compiled function
    def backward(ctx: Any, *dys: Any) -> Any:
        require(
            not torch.is_grad_enabled(), "graphc has no gradient of a gradient, so it cannot take create_graph=True"
        )
        # PyTorch refuses a second backward pass here, and parameters that have changed since the forward pass.
        parameters = dict(zip(ctx.run.still_read, ctx.saved_tensors, strict=True))
        # As in PyTorch, what only an unused output depends on gets no gradient, and so no weight decay.
        results = (each for dy, each in zip(dys, ctx.captured.results, strict=True) if dy is not None)
        reached = {index for each in results for index in each.sources}
        dxs = {
            key_of(index): torch.empty(shape, dtype=dtype, device=device)
            for index, (shape, dtype, device) in zip(ctx.captured.sources, ctx.types, strict=True)
            if index in reached
        }
        loan = Loan(ctx.captured.device)
        given = [None if dy is None else loan.to_read(dy.to_dense()) for dy in dys]
        variables = {key: loan.to_read(x.contiguous()) for key, x in parameters.items()}
        targets = {key: loan.to_write(dx) for key, dx in dxs.items()}
        loan.wait()
        with keeping_current(ctx.captured.device):
            ctx.run.finish(given, variables, targets, keeps=torch._C._autograd._get_current_graph_task_keep_graph())
        loan.settle()
        return None, None, None, None, *(dxs.get(key_of(index)) for index in ctx.captured.sources)
