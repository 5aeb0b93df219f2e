"""Orders and runs the passes that serve every target.

Each target in `graphc.targets` lists the passes that lower for it, and `graphc.driver.ranks` adds the passes for
several ranks. The optimizing and training passes run once, with sizes open. Lowering runs for each exact plan, and once
for all ranges of sizes. The memory passes run for each plan.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from graphc.backend.opsets import OPSET
from graphc.ir import DType, Graph, f16, f32
from graphc.ir.keys import PRINT, matches
from graphc.ir.target import Target
from graphc.ir.verify import verify
from graphc.ops.gradient_marks import Watch
from graphc.passes.memory.assign_buffers import assign_buffers
from graphc.passes.memory.budget import fit_budget
from graphc.passes.registry import PASSES
from graphc.passes.rewrite import PassLog
from graphc.passes.train.apply_updates import SharingRanks
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.optimizers import Optimizers
from graphc.passes.train.sharded_state import StateShard
from graphc.plan import Plan
from graphc.plan.verify import verify_plan
from graphc.support import progress
from graphc.support.discovery import import_all
from graphc.support.errors import GraphcError, require, unknown
from graphc.targets.portable import PORTABLE, portable_file

import_all("graphc.passes")

OPTIONAL = tuple(name for name, each in PASSES.items() if each.switch == name)
# The rewrites that help on any target. Each target lists the passes that lower for it.
OPTIMIZING = ("simplify", "stabilize", "cse", "fuse-patterns", "fold-bn", "dequantize-late", "fold-constants")


def left_out(names: Iterable[str], inplace: bool, reuse: bool) -> list[str]:
    """Return the passes to disable: `names`, plus `in-place` and `reuse` where their flags are false."""
    disabled = list(names)
    if not inplace:
        disabled.append("in-place")
    if not reuse:
        disabled.append("reuse")
    return disabled


def _is_unchanged(subject: Any, result: Any) -> bool:
    if not isinstance(subject, Graph) or not isinstance(result, Graph):
        return False
    return all(getattr(subject, each.name) == getattr(result, each.name) for each in dataclasses.fields(Graph))


def _returning(graph: Graph, wanted: Callable[[str], bool]) -> Graph:
    """Return the graph with only the outputs whose names `wanted` accepts."""
    return dataclasses.replace(graph, outputs={name: node for name, node in graph.outputs.items() if wanted(name)})


@dataclass
class Pipeline:
    """A pipeline runs passes for one target and precision, skips the disabled passes, and logs what the others did."""

    verify_each: ClassVar[bool] = False  # the tests turn this on
    disabled: Collection[str] = ()
    target: Target = PORTABLE
    precision: DType = f32  # of products and convolutions
    kept: Collection[str] = ()  # the keys of variables that never become constants, since other programs write them
    per_parameter: bool = False  # each parameter counts its own updates, since not every size trains all of them
    logs: list[PassLog] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in self.disabled:
            if name not in OPTIONAL:
                raise unknown("optional pass", name, OPTIONAL)

    def _run(self, name: str, subject: Any, **options: Any) -> Any:
        """Run one pass on a graph or a plan, log it, and return its result. A disabled pass returns `subject`."""
        if PASSES[name].switch in self.disabled:
            return subject
        options = {key: getattr(self, key) for key in PASSES[name].parameters & {"target", "precision"}} | options
        progress.step(name)
        log, start = PassLog(name), time.perf_counter()
        result = PASSES[name].function(subject, log, **options)
        log.seconds = time.perf_counter() - start
        log.nodes_before, log.nodes_after = (
            len((x.graph if isinstance(x, Plan) else x).nodes) for x in (subject, result)
        )
        self.logs.append(log)
        if self.verify_each and not _is_unchanged(subject, result):
            try:
                if isinstance(result, Plan):
                    verify_plan(result)
                else:
                    verify(result)
            except GraphcError as error:
                raise AssertionError(f"pass {name} left an invalid result: {error}") from error
        return result

    def apply(self, graph: Graph, *names: str, **options: Any) -> Graph:
        """Run the named passes in order, each with these options, and return the resulting graph."""
        for name in names:
            graph = self._run(name, graph, **options)
        return graph

    def optimize(self, graph: Graph, keep: Collection[str] = ()) -> Graph:
        """Run the rewrites that help on any target, and return the optimized graph.

        Variables that nothing writes become constants, except those in `keep` or `self.kept`.
        """
        graph = self.apply(graph, "dce")
        graph = self.apply(graph, "freeze", keep={*keep, *self.kept})
        graph = self.apply(graph, *OPTIMIZING)
        # With stock kernels it would only be spelled out again, in a form that onnxruntime does not know.
        return self.apply(graph, "fuse-attention") if self.target.generators else graph

    def before_stages(self, graph: Graph) -> Graph:
        """Return the graph ready to be cut into stages. The islands between the stages are never lowered."""
        return self.apply(graph, "unsigned-weights", "fold-constants")

    def before_training(self, graph: Graph) -> Graph:
        """Return the forward graph ready for differentiation, with its frozen part optimized as in inference."""
        graph = self.apply(graph, "keep-idle-parameters") if self.per_parameter else graph
        return self.apply(self.optimize(graph, keep=graph.trainable), "absorb-bias")

    def step(
        self,
        forward: Graph,
        loss: str,
        optimizer: Optimizers | None,
        gradients: Sequence[str],
        split: SharingRanks | None = None,
        accumulate: int = 1,
        ema: float | None = None,
        may_defer: Callable[[Graph], bool] = lambda step: False,
        shard: StateShard | None = None,
        clip_norm: float | None = None,
    ) -> Graph:
        """Build a training step from a forward graph: the backward pass, and the updates if there is an optimizer.

        `loss` names the output to differentiate. The step returns the forward graph's outputs, and as `<name>.grad` the
        gradient of each parameter, input or watched output that matches a pattern in `gradients`. With neither an
        optimizer nor patterns, it returns the gradients of all parameters. `accumulate` is the number of runs in one
        update, `ema` the decay of the parameters' moving averages, and `clip_norm` the largest norm of all gradients.

        With several ranks, `split` gives by key the stride and the count of each group of ranks that hold a variable's
        other parts, and the output `loss` is differentiated but not returned. If `accumulate` is over 1, `may_defer` is
        given the differentiated graph, and says whether the ranks accumulate their own gradients, and exchange only the
        sums. `shard` is this rank's part of the optimizer's state, if it does not keep all of it.
        """
        inputs = [name for name, x in forward.inputs.items() if x.type.dtype.is_float and matches(name, gradients)]
        for key in forward.variables if optimizer else ():  # the optimizer would update it by that output
            require(key + GRAD not in forward.outputs, f"the output '{key}{GRAD}' has the name of a gradient")
        scales_loss = optimizer is not None and self.precision is f16
        step = self.apply(forward, "scale-loss", loss=loss) if scales_loss else forward
        watched = [name for name, x in forward.outputs.items() if isinstance(x.op, Watch) and matches(name, gradients)]
        step = self.apply(self.apply(step, "autodiff", loss=loss, inputs=inputs, watched=watched), "join-slices")
        if accumulate > 1:
            step = self.apply(step, "accumulate-gradients", count=accumulate, before_exchange=may_defer(step))
        if split is not None:
            step = _returning(self.apply(step, "bucket-gradients"), lambda name: name != loss)
        if optimizer:
            if scales_loss:
                step = self.apply(step, "unscale-gradients", split=split, forward_outputs=forward.outputs)
            options = {"keep": gradients, "split": split, "ema": ema, "shard": shard, "clip_norm": clip_norm}
            step = self.apply(step, "apply-updates", optimizer=optimizer, **options)
            step = self.apply(step, "sparse-gradients")
            return self.apply(step, "skip-overflows") if scales_loss else step
        return _returning(
            step, lambda name: name in forward.outputs or matches(name.removesuffix(GRAD), gradients or ["*"])
        )

    def export(self, graph: Graph, opset: int = OPSET) -> Graph:
        """Lower an optimized graph to the nodes of a portable file at this opset, without the model's prints."""
        if any(name.startswith(PRINT) for name in graph.outputs):
            graph = _returning(graph, lambda name: not name.startswith(PRINT)).pruned()
        return dataclasses.replace(self, target=portable_file(opset)).lower(graph)

    def lower(self, graph: Graph, without: Collection[str] = ()) -> Graph:
        """Lower an optimized graph to the target's kernels, skipping the target's passes that `without` names."""
        if self.target.name != PORTABLE.name:  # a file cannot say in which order to run the pieces
            graph = self.apply(graph, "split-logits")
        if self.precision is not f32:  # constant weights are then stored in 16 bits
            graph = self.apply(self.apply(graph, "mixed-precision", dtype=self.precision), "cse", "fold-constants")
        return self.apply(graph, *(name for name in self.target.passes if name not in without))

    def plan(self, graph: Graph, trains: bool = False, budget: int | None = None) -> Plan:
        """Schedule a lowered graph, give each value an address, and return the verified plan.

        With a budget, it is the fastest plan that fits, or else the smallest, with no error. A plan that `trains`
        recomputes cheap values even without a budget. If `rematerialize` is disabled, nothing is recomputed and the
        budget is ignored. Sizes that a kernel of the target cannot take are an error.
        """
        may_recompute = "rematerialize" not in self.disabled
        graph = self.apply(graph, "choose-schedules", "insert-copies")
        graph = self.apply(graph, "schedule", recomputes=trains and may_recompute)
        if budget is not None and may_recompute:
            plan = fit_budget(graph, trains, budget, self)
        else:
            plan = self.pack(self.place(self.apply(graph, "rematerialize") if trains else graph))
        verify_plan(plan)
        plan.check_limits()
        return plan

    def with_new_logs(self) -> Pipeline:
        """Return a pipeline with the same options, whose passes do not enter this one's logs."""
        return dataclasses.replace(self, logs=[])

    def place(self, graph: Graph) -> Plan:
        """Assign buffers to the values of a scheduled graph, and let kernels write in place where they can."""
        return cast(Plan, self._run("in-place", assign_buffers(graph, self.target)))

    def pack(self, plan: Plan) -> Plan:
        """Give the plan's buffers their addresses, which buffers that are never alive together may share."""
        return cast(Plan, self._run("reuse", plan))

    def by_name(self, graph: Graph, names: Iterable[str]) -> Iterable[tuple[str, Graph | Plan]]:
        """Run the named passes in order, and yield each name with its result, for `graphc opt` and the golden tests.

        The graph becomes a plan before the first pass that takes a plan. An unknown name is an error, and so is a pass
        on graphs after that point.
        """
        subject: Graph | Plan = graph
        for name in names:
            if name not in PASSES:
                raise unknown("pass", name, PASSES)
            if PASSES[name].on_plan:
                if isinstance(subject, Graph):
                    subject = assign_buffers(subject, self.target)
                    try:
                        verify_plan(subject)
                    except GraphcError as error:
                        raise GraphcError(error.message, notes=["run insert-copies and schedule first"]) from None
            else:
                require(isinstance(subject, Graph), f"{name} must come before the passes that plan memory")
            subject = self._run(name, subject)
            yield name, subject
