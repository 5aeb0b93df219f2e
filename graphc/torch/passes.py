"""Runs a model's forward and backward passes as one node of PyTorch's autograd.

Both passes are one plan. A `pause` node between them ends a segment, and the run waits there for the gradients of the
outputs while PyTorch computes the loss. The pause also says which outputs have a gradient, and masks keep the others
out of the sums. A graph keeps an arena between calls, and one more for each forward call that still waits for its
backward. `retain_graph=True` copies the arena meanwhile.

Under `create_graph=True` the backward pass is a second model, which runs in the same way. For that, a call holds its
operands until its backward pass.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphc.driver.arguments import CompileArguments
from graphc.driver.running.paused import PausedRun, Runner
from graphc.frontend.builder import Builder
from graphc.frontend.definition import ModelDefinition, Source
from graphc.ir import Array, Sizes, Value
from graphc.support.errors import require
from graphc.torch.derivatives import emit_grad
from graphc.torch.devices import CPU, Loan, keeping_current, with_current_switches
from graphc.torch.watching import version_of

# PyTorch's idle threads spin on the cores for a while after each of its ops. A forward pass of fewer multiply-adds than
# this is done sooner on one thread than on several that compete with those.
LEAST_SHARED_WORK = 20_000_000
WORK_OF_AN_ELEMENT = 10  # the cost of each element that an op computes, in multiply-adds, beside its products
KEPT_SIZES = 1024


class Operands(NamedTuple):
    """Holds what one call gives a model, by the keys of the model's inputs and variables."""

    fed: Mapping[str, torch.Tensor]
    borrowed: Mapping[str, torch.Tensor]  # the plan reads these where they lie
    arrays: Mapping[str, Array]
    sizes: Sizes

    def tensor(self, key: str) -> torch.Tensor:
        return self.fed[key] if key in self.fed else self.borrowed[key]


class Passes:
    """Runs a model's two passes on PyTorch's tensors. It plans again when PyTorch's settings, such as
    threads, change.
    """

    def __init__(
        self, model: ModelDefinition, reached: Sequence[Sequence[str]], device: torch.device, given: CompileArguments
    ) -> None:
        """Keep the model. `reached` holds, for each output, the keys of the operands that its gradient reaches."""
        self.model, self.reached, self.device, self._given = model, reached, device, given
        self.sources = sorted({key for keys in reached for key in keys})
        self._runners: dict[tuple[CompileArguments, bool], Runner] = {}
        self._work = functools.lru_cache(KEPT_SIZES)(functools.partial(_work_of, model))
        self._derivatives: dict[tuple[int, ...], Passes] = {}

    def runner(self, sizes: Sizes) -> Runner:
        """Return the runner for these sizes under PyTorch's present settings. A small graph gets one CPU thread."""
        arguments = with_current_switches(self._given, self.device)
        is_small = self.device == CPU and self._work(tuple(sizes.items())) < LEAST_SHARED_WORK
        if not (runner := self._runners.get((arguments, is_small))):
            settings = (chosen := dataclasses.replace(arguments, threads=1) if is_small else arguments).settings()
            wanted = [index for index, keys in enumerate(self.reached) if keys]
            runner = Runner(self.model, wanted, self.sources, chosen.options_on(settings.device), settings)
            self._runners = {key: each for key, each in self._runners.items() if key[0] == arguments}
            self._runners[arguments, is_small] = runner
        return runner

    def release_idle_memory(self) -> None:
        with keeping_current(self.device):
            for runner in self._runners.values():
                runner.release_idle_memory()
        for derivative in self._derivatives.values():
            derivative.release_idle_memory()

    def run(self, operands: Operands, results: list[torch.Tensor], written: Sequence[str] = ()) -> Sequence[Any]:
        """Run the forward pass into the empty `results`, and return them attached to autograd's graph.

        `written` holds the keys of the operands that the caller goes on to write.
        """
        loan = Loan(self.device)
        feeds = {**operands.arrays, **{key: loan.to_read(x) for key, x in operands.fed.items()}}
        variables = {key: loan.to_read(x) for key, x in operands.borrowed.items()}
        targets = [*map(loan.to_write, results)]
        loan.wait()
        with keeping_current(self.device):
            run = self.runner(operands.sizes).start(feeds, variables, targets)
        loan.settle()
        if not self.sources:
            return results
        with torch.enable_grad():  # the graph may switch it on by itself
            kept = operands._replace(fed={key: _kept(x, key in written) for key, x in operands.fed.items()})
            return list(_Differentiable.apply(self, run, kept, results, *map(operands.tensor, self.sources)))

    def differentiable_gradients(self, operands: Operands, dys: Mapping[int, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the sources' gradients, given those of some outputs, so that they can be differentiated again.

        A second model computes them. It repeats the forward pass, with the same random numbers.
        """
        names = {index: f"d{len(self.model.inputs)}_{index}" for index in dys}
        keys = sorted({key for index in dys for key in self.reached[index]})
        if tuple(dys) not in self._derivatives:
            source = Source("gradients", functools.partial(self._emit_gradients, names, keys), has_weights=True)
            model = ModelDefinition(source, self.model.dims, 0, None, "")
            self._derivatives[tuple(dys)] = Passes(
                model, [[*keys, *names.values()]] * len(keys), self.device, self._given
            )
        fed = {**operands.fed, **{names[index]: dy for index, dy in dys.items()}}
        results = [torch.empty_like(operands.tensor(key), memory_format=torch.contiguous_format) for key in keys]
        return dict(zip(keys, self._derivatives[tuple(dys)].run(operands._replace(fed=fed), results), strict=True))

    def _emit_gradients(self, names: Mapping[int, str], keys: Sequence[str], b: Builder) -> dict[str, Value]:
        """Emit the forward pass and then the gradients of the operands with these `keys`.

        `names` holds, by an output's position, the name of the new input that takes that output's gradient.
        """
        outputs = list(self.model.source.function(b).values())
        dys = [b.input(name, outputs[index].type) for index, name in names.items()]
        xs = [b.inputs[key] if key in b.inputs else Value(b, b.latest[key]) for key in keys]
        return {f"y{index}": dx for index, dx in enumerate(emit_grad([outputs[index] for index in names], dys, xs))}


def _work_of(model: ModelDefinition, sizes: tuple[tuple[str, int], ...]) -> int:
    """Estimate the time of a forward pass at these sizes, as a number of multiply-adds."""
    nodes = [node for node in model.inference.at(dict(sizes)).bind(dict(sizes)).nodes if node.inputs]
    products = sum(node.op.products(node.type, *node.input_types) for node in nodes)
    return products + WORK_OF_AN_ELEMENT * sum(int(node.type.size) for node in nodes if not node.inputs[node.op.moves])


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor with another's memory and gradient that holds no reference to that other tensor."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        return dy


def _kept(x: torch.Tensor, is_written: bool) -> torch.Tensor:
    """Return a tensor that keeps an operand for a later pass: a copy if the caller will write it, or else an alias.

    If `x` itself were kept, a write to it could make a reference cycle that is never freed.
    """
    if is_written:
        return x.clone()
    return _Alias.apply(x) if x.grad_fn else x if x.requires_grad else x.detach()


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Makes the results of a forward pass that has run depend on its sources, in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, run: PausedRun, operands: Operands, results: list[Any], *sources: Any) -> Any:
        ctx.passes, ctx.run, ctx.types = passes, run, [(x.shape, x.dtype, x.device) for x in sources]
        ctx.operands, ctx.versions = operands, _versions(operands)
        # A detached tensor keeps its values if the parameter's `data` is replaced, and moves along with its storage.
        ctx.save_for_backward(*(operands.borrowed[key].detach() for key in run.still_read))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, keys in zip(results, passes.reached, strict=True) if not keys))
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # `backward()` may be called by a compiled function
    def backward(ctx: Any, *dys: Any) -> Any:
        # PyTorch refuses a second backward pass here, and parameters that have changed since the forward pass.
        parameters = dict(zip(ctx.run.still_read, ctx.saved_tensors, strict=True))
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()
        given = {index: dy.to_dense() for index, dy in enumerate(dys) if dy is not None}
        if torch.is_grad_enabled() and given:
            is_unchanged = _versions(ctx.operands) == ctx.versions
            require(is_unchanged, "create_graph=True reads the forward pass's tensors again, and one has been written")
            dxs = ctx.passes.differentiable_gradients(ctx.operands, given)
        else:
            dxs = _finish(ctx, parameters, [given.get(index) for index in range(len(dys))], keeps)
        if not keeps:
            ctx.operands = None
            ctx.run.release()
        return None, None, None, None, *map(dxs.get, ctx.passes.sources)


def _versions(operands: Operands) -> list[int]:
    return [*map(version_of, operands.fed.values()), *map(version_of, operands.borrowed.values())]


def _finish(ctx: Any, parameters: Mapping[str, Any], dys: Sequence[Any], keeps: bool) -> dict[str, torch.Tensor]:
    """Resume the paused run for its backward pass, and return the gradients by key.

    `ctx` is autograd's context of the forward pass, and `parameters` holds the borrowed tensors that the backward pass
    reads, by key. `dys` has None for an output with no gradient, and a source that only such outputs reach is left out
    of the result. With `keeps`, the run can be resumed again, as `retain_graph` asks.
    """
    passes: Passes = ctx.passes
    # As in PyTorch, what only an unused output depends on gets no gradient, and so no weight decay.
    reached = {key for dy, keys in zip(dys, passes.reached, strict=True) if dy is not None for key in keys}
    dxs = {
        key: torch.empty(shape, dtype=dtype, device=device)
        for key, (shape, dtype, device) in zip(passes.sources, ctx.types, strict=True)
        if key in reached
    }
    loan = Loan(passes.device)
    given = [None if dy is None else loan.to_read(dy) for dy in dys]
    variables = {key: loan.to_read(x.contiguous()) for key, x in parameters.items()}
    targets = {key: loan.to_write(dx) for key, dx in dxs.items()}
    loan.wait()
    with keeping_current(passes.device):
        ctx.run.finish(given, variables, targets, keeps=keeps)
    loan.settle()
    return dxs
