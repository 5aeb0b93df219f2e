"""The plans of one rank among several. It needs no MPI, so it also says what a run would cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from graphc.driver.compiler import Compiler, Options
from graphc.driver.ranks.modes import Auto, DataParallel, Parallel, SemiAuto
from graphc.driver.train import LOSS, Train, traces_for
from graphc.errors import GraphcError, require
from graphc.files import PathLike
from graphc.frontend.library.losses import LABEL, BuiltInLoss
from graphc.frontend.model import Model, Sizes, Traces
from graphc.ir import Emitter, Graph, Input, Lazy, Node, Sym, TensorType, Value, f32
from graphc.ir.keys import RESERVED
from graphc.ops.collectives import AllReduce
from graphc.ops.normalization import BatchNormTraining
from graphc.passes.parallel.costs import Costs, Network
from graphc.passes.parallel.layouts import Box, Layout, convert, shares
from graphc.passes.parallel.replicate import gather_rows
from graphc.passes.parallel.search import Search, options
from graphc.passes.parallel.strategies import Batch, Strategies, propagate
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.autodiff import GRAD
from graphc.plan import Plan, Report
from graphc.runtime.host import collector_paused

OBJECTIVE = RESERVED + "objective"
SHARE = "@share"  # a prefix, among the sizes, for the rows of each rank where they are not the usual ones
PRICES = (0.25, 1, 4, 16, 64, 1e4)  # of all the memory, in times of a step


class Rank(NamedTuple):
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Shards:
    """How a rank's plan relates to the whole model."""

    interface: Graph  # the inputs, with their whole types
    boxes: Mapping[str, Box]  # the part of each input that the rank reads
    whole: Graph | None = None  # the graph before partitioning, unless each rank has its own
    strategies: Strategies | None = None


class RankCompiler(Compiler):
    """`optimize` gives the forward graph. Differentiation comes after partitioning, for each size."""

    def __init__(
        self,
        model: Model,
        traces: Traces,
        optimize: Callable[[Pipeline, Graph], Graph],
        options: Options,
        train: Train | None,
        mode: Parallel,
        rank: Rank,
        layouts: Mapping[str, Layout] | None = None,
    ) -> None:
        super().__init__(model, traces, optimize, options)
        self.train, self.mode, self.rank = train, mode, rank
        self.is_local = train is not None and isinstance(mode, DataParallel) and not mode.sync_bn
        self.layouts = dict(layouts or {})  # of the variables; the first plan fixes them
        self.shards: WeakKeyDictionary[Plan, Shards] = WeakKeyDictionary()
        firsts = {
            name: type.shape[0] for name, type in self.inputs.items() if type.rank and name not in traces.first.weights
        }
        require(firsts, f"{model.name} has no input with a batch axis to split")
        # Of the inputs' first axes, the batch is the one that the labels or the outputs have, if there is one.
        results = [self.inputs.get(LABEL), *model.outputs.values()]
        leading = [type.shape[0] for type in results if type and type.rank and type.shape[0] in firsts.values()]
        self.batch_dim = min([*leading, *firsts.values()], key=lambda dim: not isinstance(dim, Sym))
        self.batched = [name for name, dim in firsts.items() if dim == self.batch_dim]
        if self.is_local and not (isinstance(self.batch_dim, Sym) and self.batch_dim.factor == 1):
            notes = ["give the inputs a first axis such as N, or pass sync_bn=True"]
            raise GraphcError("for each rank to run its own rows, the model needs a named batch dimension", notes=notes)
        if isinstance(mode, DataParallel):
            self.layouts = dict.fromkeys(traces.first.variables, Layout())
        if isinstance(mode, SemiAuto) and layouts is None:
            self._check_requests()

    def _batch(self, sizes: Sizes) -> Batch:
        return Batch(int(f32[self.batch_dim].bind(sizes).size), self.batched)

    def _check_requests(self) -> None:
        """On the graph as written, and at a batch that any count divides unless the user gave one."""
        sizes = {name: self.model.dims.get(name, self.rank.count * size) for name, size in self.first_sizes.items()}
        graph = self.source_graph(sizes).bind(sizes)
        propagate(graph, self._batch(sizes), self.rank.count, True, {}, strict=True)

    def _forward(self, sizes: Sizes, pipeline: Pipeline) -> Graph:
        return pipeline.apply(self._graph_at(sizes, pipeline), "bound-indices")

    @collector_paused()
    def make_plan(self, sizes: Sizes, budget: int | None, pipeline: Pipeline | None = None) -> Plan:
        pipeline = pipeline or Pipeline(self.options.disabled)
        given = tuple(size for name, size in sizes.items() if name.startswith(SHARE))
        sizes = {name: size for name, size in sizes.items() if not name.startswith(SHARE)}
        if self.is_local:
            graph, shards = self._replicated(sizes, given or shares(self._batch(sizes).size, self.rank.count), pipeline)
        else:
            whole = self._forward(sizes, pipeline)
            whole = pipeline.apply(pipeline.apply(whole, "expand", only=(BatchNormTraining,)), "cse")
            chosen = self._choose(whole, self._batch(sizes), budget)
            graph = self._partitioned(whole, chosen, self.rank.index, pipeline)
            boxes = {name: chosen[node].result.box(node.type, self.rank.index) for name, node in whole.inputs.items()}
            shards = Shards(
                _interface(graph, {name: node.type for name, node in whole.inputs.items()}, whole), boxes, whole, chosen
            )
            self.layouts = {key: chosen[node].result for key, node in whole.variables.items()} | self.layouts
        plan = self._planned(graph, budget, pipeline)
        self.shards[plan] = shards
        return plan

    def _planned(self, graph: Graph, budget: int | None, pipeline: Pipeline) -> Plan:
        graph = pipeline.lower(pipeline.apply(graph, "order-collectives"), self.target)
        return pipeline.plan(graph, self.target.alignment, self.trains, budget)

    def costs(self, whole: Graph, network: Network) -> Costs:
        optimizer = self.train.optimizer if self.train else None
        return Costs(whole, self.rank.count, network, self.train is not None, optimizer.states if optimizer else 0)

    def _choose(self, whole: Graph, batch: Batch, budget: int | None) -> Strategies:
        """Under a budget, memory gets a rising price until the plan of rank 0, which has the most rows, fits."""
        if not isinstance(self.mode, Auto):
            return propagate(whole, batch, self.rank.count, isinstance(self.mode, SemiAuto), self.layouts)
        costs = self.costs(whole, Network(self.mode.bandwidth, self.mode.latency))
        search = Search(costs, options(whole, batch, self.rank.count, self.layouts))
        fastest = search.best()
        if budget is None:
            return fastest
        scale = costs.total(fastest) / max(1, sum(costs.memory(node, each) for node, each in fastest.items()))

        def candidates() -> Iterator[Strategies]:
            yield fastest
            yield from (search.best(price * scale) for price in PRICES)

        tried: list[tuple[int, Strategies]] = []
        for chosen in candidates():
            if all(chosen != other for _, other in tried):
                pipeline = Pipeline(self.options.disabled)
                total = Report.of(
                    self._planned(self._partitioned(whole, chosen, 0, pipeline), budget, pipeline)
                ).total_bytes
                if total <= budget:
                    return chosen
                tried.append((total, chosen))
        return min(tried, key=lambda each: each[0])[1]

    def _partitioned(self, whole: Graph, chosen: Strategies, rank: int, pipeline: Pipeline) -> Graph:
        graph = pipeline.apply(whole, "partition", rank=rank, ranks=self.rank.count, strategies=chosen)
        leaves = whole.variables | whole.inputs

        def gather(key: str, gradient: Value) -> Value:
            return convert(gradient, leaves[key].type, chosen[leaves[key]].result, Layout(), rank)

        groups = {key: [cut[:2] for _, cut in chosen[node].result.cuts] for key, node in whole.variables.items()}
        return self._step(graph, gather, groups, pipeline)

    def _replicated(self, sizes: Sizes, rows: tuple[int, ...], pipeline: Pipeline) -> tuple[Graph, Shards]:
        assert isinstance(self.batch_dim, Sym)
        (name,), rank = self.batch_dim.names, self.rank.index
        require(rows[0], "rank 0 needs at least one row, since the state follows it")
        own = self._forward({**sizes, name: max(rows[rank], 1)}, pipeline)
        axes = self._batch_axes(name)
        weights = {LOSS: bool(rows[rank]) if self._loss_is_a_sum() else rows[rank] / sum(rows)}
        graph = pipeline.apply(
            own,
            "replicate",
            rank=rank,
            shares=rows,
            batch_axes=axes,
            weights=weights,
            inputs=own.inputs.keys() - set(self.batched),
        )
        graph = self._step(
            graph, lambda key, g: gather_rows(g, 0, rank, rows) if key in self.batched else g, {}, pipeline
        )
        first = sum(rows[:rank]) if rows[rank] else 0
        types = {key: self.inputs[key].bind(sizes) for key in own.inputs}
        boxes = dict.fromkeys(self.batched, (slice(first, first + max(rows[rank], 1)),))
        return graph, Shards(_interface(graph, types, own), boxes)

    def _batch_axes(self, name: str) -> dict[str, int]:
        """The axis of each output that grows with the batch."""
        for key, type in self.inputs.items():
            elsewhere = any(isinstance(dim, Sym) and name in dim.names for dim in type.shape[key in self.batched :])
            if elsewhere:
                message = f"the input '{key}' is {type}, so it has no rows of {name} to give each rank"
                raise GraphcError(message, notes=["pass sync_bn=True"])
        small, large = ({**self.first_sizes, name: size} for size in (2, 4))
        outputs = [self.traces.at(sizes).bind(sizes).outputs for sizes in (small, large)]
        axes = {}
        for key, node in outputs[0].items():
            pairs = list(zip(node.type.shape, outputs[1][key].type.shape, strict=True))
            grown = [axis for axis, (a, b) in enumerate(pairs) if a != b]
            if len(grown) > 1 or (grown and pairs[grown[0]][1] != 2 * pairs[grown[0]][0]):
                raise GraphcError(
                    f"the output '{key}' cannot be put together from the ranks' rows", notes=["pass sync_bn=True"]
                )
            if grown:
                axes[key] = grown[0]
        return axes

    def _loss_is_a_sum(self) -> bool:
        """A scalar loss of the user's own is taken to be what `grad_reduce` says."""
        assert self.train and isinstance(self.mode, DataParallel)
        if isinstance(self.train.loss, BuiltInLoss):
            return self.train.loss.reduction != "mean"
        return self.mode.grad_reduce == "sum" or self.traces.first.outputs[LOSS].type.size != 1

    def _step(
        self,
        graph: Graph,
        gather: Callable[[str, Value], Value],
        groups: Mapping[str, list[tuple[int, int]]],
        pipeline: Pipeline,
    ) -> Graph:
        """Every rank holds the loss, and the gradient is that of the sum over the ranks."""
        if self.train is None:
            return graph
        factor = 1 / self.rank.count
        if isinstance(self.mode, DataParallel) and (self.is_local or self.mode.grad_reduce == "sum"):
            factor *= self.rank.count ** ((self.mode.grad_reduce == "sum") - self._loss_is_a_sum())
        emitter, loss = Emitter.extending(graph), graph.outputs[LOSS]
        emitter.origin = loss.origin
        while isinstance(loss.op, AllReduce):  # its gradient is known without a message
            factor *= loss.op.count
            loss = loss.inputs[0]
        outputs = {**graph.outputs, OBJECTIVE: (Value(emitter, loss) * factor).node}
        step = emitter.finish(graph.name, outputs, graph.metadata)
        step = pipeline.apply(step, "autodiff", loss=OBJECTIVE, inputs=self.train._inputs(graph))
        step = pipeline.apply(step, "bucket-gradients")
        step = dataclasses.replace(
            step, outputs={name: node for name, node in step.outputs.items() if name != OBJECTIVE}
        )
        step = pipeline.update(step, graph.outputs, self.train.optimizer, self.train.gradients, groups)
        emitter = Emitter.extending(step)
        gradients = {
            name: gather(name.removesuffix(GRAD), Value(emitter, node)).node
            for name, node in step.outputs.items()
            if name not in graph.outputs
        }
        return emitter.finish(step.name, {**step.outputs, **gradients}, step.metadata)

    def beside(self, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph]) -> Compiler:
        return RankCompiler(self.model, traces, optimize, self.options, None, self.mode, self.rank, self.layouts)

    def by_batch(self, graph: Graph) -> Strategies:
        return propagate(graph, self._batch(self.first_sizes), self.rank.count, False, self.layouts)

    def layout_of(self, key: str) -> Layout:
        """An optimizer's state for a parameter is split like it."""
        return self.layouts.get(
            key.removeprefix(RESERVED).partition(".")[2] if key.startswith(RESERVED) else key, Layout()
        )

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None:
        raise GraphcError("a program for several ranks has no file", notes=["export its model, or save a checkpoint"])


def rank_compiler(
    model: Model, train: Train | None, options: Options, mode: Parallel, rank: Rank, traces: Traces | None = None
) -> RankCompiler:
    optimize = Pipeline.optimize if train is None else Pipeline.before_training
    return RankCompiler(model, traces or traces_for(model, train), optimize, options, train, mode, rank)


def _interface(graph: Graph, types: Mapping[str, TensorType], defaults: Graph) -> Graph:
    """The inputs of a rank's graph, with their whole types and defaults."""
    nodes = []
    for name, node in graph.inputs.items():
        assert isinstance(node.op, Input)
        type = types.get(name, node.type)
        nodes.append(Node(dataclasses.replace(node.op, type=type), (), type))
    weights = {**graph.weights, **defaults.weights}
    return Graph(
        graph.name, tuple(nodes), {}, weights={name: weights[name] for name in graph.inputs.keys() & weights.keys()}
    )
