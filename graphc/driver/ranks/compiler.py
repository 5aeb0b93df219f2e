"""Makes the plans of one rank among several. It needs no MPI, so it also serves to forecast a run's cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from graphc.driver.compiling import program_cache
from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.options import Options
from graphc.driver.compiling.selection import Selection, input_ops
from graphc.driver.compiling.train import Train, step_graph
from graphc.driver.ranks.modes import DataParallel, Parallel
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.library.losses import LOSS, BuiltInLoss
from graphc.frontend.traces import Traces
from graphc.ir import Emitter, Graph, Input, Lazy, Sizes, TensorType, Value, Variable
from graphc.ir.dims import bind_dim
from graphc.ir.keys import RESERVED, matches
from graphc.ops.collectives import AllReduce
from graphc.passes.lower.stages import require_one_stage
from graphc.passes.parallel.shardings import Box, Sharding
from graphc.passes.parallel.strategies import Batch, Strategies, propagate
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.accumulate import only_sums_over_ranks
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.divisors import divisor_of
from graphc.passes.train.sharded_state import StateShard
from graphc.plan import Plan
from graphc.runtime.host import compiling
from graphc.support.errors import GraphcError, require
from graphc.support.files import PathLike

OBJECTIVE = RESERVED + "objective"


class Rank(NamedTuple):
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Shards:
    """Says how a rank's plan relates to the whole model."""

    inputs: Mapping[str, Input]  # with their whole types
    defaults: Mapping[str, Lazy]
    boxes: Mapping[str, Box]  # the part of each input that the rank reads
    whole: Graph | None = None  # the graph before partitioning, unless each rank has its own
    strategies: Strategies | None = None


class RankCompiler(Compiler):
    """Makes one rank's plans, which are all exact. A subclass says how the work is split.

    `optimize` gives only the forward graph. Differentiation comes after partitioning, for each size.
    """

    is_local = False  # whether the model's own reductions see only the rank's rows

    def __init__(
        self,
        model: ModelDefinition,
        traces: Traces,
        optimize: Callable[[Pipeline, Graph], Graph],
        options: Options,
        train: Train | None,
        mode: Parallel,
        rank: Rank,
        shardings: Mapping[str, Sharding] | None = None,
    ) -> None:
        super().__init__(model, traces, optimize, options)
        require_one_stage(self.graph)
        require(
            not (train and any(matches(name, train.gradients) for name in model.watched)),
            "the gradient of a watched value is only for one rank",
        )
        self.takes_empty_inputs = False
        self.train, self.mode, self.rank = train, mode, rank
        self.shardings = dict(shardings or {})  # of the variables; the first plan fixes them
        self.shards: WeakKeyDictionary[Plan, Shards] = WeakKeyDictionary()
        self._owners: dict[str, str] = {}  # the parameter of each state of the optimizer
        is_sharded = isinstance(mode, DataParallel) and mode.shard_optimizer and rank.count > 1
        self.state_shard = StateShard(*rank) if is_sharded else None
        self.sharded_states: dict[str, TensorType] = {}  # the whole type of each state that is kept as a shard
        dim = model.batch_dim(traces)
        if dim is None:
            raise GraphcError(f"{model.name} has no input with a batch axis to split")
        self.batch_dim = dim
        self.batched = [
            name for name, type in self.inputs.items() if type.shape[:1] == (dim,) and name not in traces.first.weights
        ]
        if isinstance(mode, DataParallel):
            self.shardings = dict.fromkeys(traces.first.variables, Sharding())
        if shardings is None:
            self._check_model()

    def _check_model(self) -> None:
        """Raise if the model cannot be split in this mode."""
        raise NotImplementedError

    def _rank_graph(
        self, sizes: Sizes, rows: tuple[int, ...], budget: int | None, pipeline: Pipeline
    ) -> tuple[Graph, Shards]:
        """Return the graph of this rank's whole step, and how it relates to the whole model.

        `rows` holds each rank's share of the batch, and is empty for the usual shares.
        """
        raise NotImplementedError

    def _batch(self, sizes: Sizes) -> Batch:
        return Batch(int(bind_dim(self.batch_dim, sizes)), self.batched)

    def _forward(self, sizes: Sizes, pipeline: Pipeline) -> Graph:
        """Return the optimized forward graph at these sizes, with the ranges of its indices."""
        return pipeline.apply(self._plannable_graph(sizes, pipeline), "bound-indices")

    @compiling()
    def make_plan(
        self, sizes: Sizes, budget: int | None, pipeline: Pipeline | None = None, rows: tuple[int, ...] = ()
    ) -> Plan:
        pipeline = pipeline or self.options.pipeline()
        graph, shards = self._rank_graph(sizes, rows, budget, pipeline)
        plan = self._planned(graph, budget, pipeline)
        self.shards[plan] = shards
        self._owners |= {key: cast(Variable, node.op).owner for key, node in graph.variables.items()}
        for key, node in graph.variables.items() if self.state_shard else ():
            owner = graph.variables.get(self._owners[key], node)
            if node.type.shape != owner.type.shape:
                self.sharded_states[key] = node.type.with_shape(owner.type.shape)
        return plan

    def stages(self, sizes: Sizes | None = None) -> None:
        """Return None, since a graph that needs stages is refused on several ranks."""

    def _fallback_from(self, plan: Plan) -> None:
        """Return None: no rank may change its kernels alone, since the splits of the work depend on them."""

    def select(self, sizes: Sizes, rows: tuple[int, ...] = ()) -> Selection:
        """Select the exact plan for these sizes.

        There are no ranges, since the split of the work depends on the sizes.
        """
        plan = self.plan(sizes, rows)
        shards = self.shards[plan]
        return Selection(plan, shards.inputs, shards.defaults, boxes=shards.boxes)

    def _planned(self, graph: Graph, budget: int | None, pipeline: Pipeline) -> Plan:
        """Return the plan for a rank's graph, after adding the checks of divisors and making all writes wait for the
        checks.

        The collectives are ordered too. Indices get no check here: the whole graph has given them one, since a rank's
        part does not know their ranges.
        """
        gated = pipeline.apply(pipeline.apply(graph, "check-divisors"), "gate-writes", ranks=self.rank.count)
        ordered, done = pipeline.apply(gated, "order-collectives"), ["bound-indices", "check-divisors", "gate-writes"]
        return program_cache.lowered_and_planned(pipeline, ordered, self.trains, budget, without=done)

    def _loss_is_a_sum(self) -> bool:
        """Say whether the ranks' losses add up to the whole loss.

        With `grad_reduce="sum"`, a user's own loss always does.
        """
        assert self.train and isinstance(self.mode, DataParallel)
        if isinstance(self.train.loss, BuiltInLoss):
            return self.train.loss.reduction != "mean"
        loss, inputs = self.traces.first.outputs[LOSS], self.traces.first.inputs.values()
        return self.mode.grad_reduce == "sum" or loss.type.size != 1 or divisor_of(loss, inputs) is None

    def _step(
        self,
        graph: Graph,
        gather: Callable[[str, Value], Value],
        groups: Mapping[str, list[tuple[int, int]]],
        pipeline: Pipeline,
    ) -> Graph:
        """Return a rank's forward graph with the gradients and the updates added, or as it is for inference.

        Every rank holds the loss, and the gradient is that of the sum over the ranks, so the loss is scaled first.
        `gather` makes a returned gradient whole. `groups` gives the stride and the count of each cut of each variable.
        """
        if self.train is None:
            return graph
        factor = 1 / self.rank.count
        if isinstance(self.mode, DataParallel) and (self.is_local or self.mode.grad_reduce == "sum"):
            sums_gradients = self.mode.grad_reduce == "sum"
            if sums_gradients and not self._loss_is_a_sum():  # the loss holds the mean over the ranks
                factor *= self.rank.count
            elif self._loss_is_a_sum() and not sums_gradients:
                factor /= self.rank.count
        emitter, loss = Emitter.extending(graph), graph.outputs[LOSS]
        emitter.origin = loss.origin
        while isinstance(loss.op, AllReduce):  # its gradient is known without a message
            factor *= loss.op.count
            loss = loss.inputs[0]
        outputs = {**graph.outputs, OBJECTIVE: (Value(emitter, loss) * factor).node}
        step = emitter.finish(graph.name, outputs, graph.metadata)
        step = step_graph(
            self.train, pipeline, step, OBJECTIVE, split=groups, may_defer=self._may_defer, shard=self.state_shard
        )
        emitter = Emitter.extending(step)
        gradients = {
            name: gather(name.removesuffix(GRAD), Value(emitter, node)).node
            for name, node in step.outputs.items()
            if name not in graph.outputs
        }
        return emitter.finish(step.name, {**step.outputs, **gradients}, step.metadata)

    def _may_defer(self, step: Graph) -> bool:
        """Say whether this step's gradients are exchanged only in the run that updates.

        Raise if they should be, but some gradient is not one sum over all ranks.
        """
        is_plain = only_sums_over_ranks(step, self.rank.count)
        require(
            is_plain or not self.defers_exchange, "ranks can accumulate gradients only where each is one sum over all"
        )
        return self.defers_exchange

    @property
    def defers_exchange(self) -> bool:
        """Whether each rank accumulates its own gradients, and exchanges them only in the run that updates.

        A step that returns a gradient needs its messages in every run.
        """
        train = self.train
        return bool(train and train.accumulate > 1 and not train.gradients and isinstance(self.mode, DataParallel))

    def by_batch(self, graph: Graph) -> Strategies:
        """Return the strategies that split each op of the graph by batch, at the first sizes."""
        return propagate(graph, self._batch(self.first_sizes), self.rank.count, False, self.shardings)

    def sharding_of(self, key: str) -> Sharding:
        """Return how a variable is split among the ranks. An optimizer's state is split like its parameter."""
        return self.shardings.get(self._owners.get(key) or key, Sharding())

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None:
        raise GraphcError("a program for several ranks has no file", notes=["export its model, or save a checkpoint"])


def whole_inputs(graph: Graph, types: Mapping[str, TensorType]) -> dict[str, Input]:
    """Return the input ops of a rank's graph, with the whole `types` in the place of the rank's parts."""
    return {name: dataclasses.replace(op, type=types.get(name, op.type)) for name, op in input_ops(graph).items()}
