"""Compiles for ranks that split each op among themselves, and so give the results of one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.ranks.compiler import RankCompiler, Shards, whole_inputs
from graphc.driver.ranks.modes import Auto, SemiAuto
from graphc.frontend.traces import Traces
from graphc.ir import Graph, Sizes, Value
from graphc.ir.keys import AVERAGE
from graphc.passes.parallel.costs import Network, StrategyCosts
from graphc.passes.parallel.search import Search, options
from graphc.passes.parallel.shardings import Sharding, convert
from graphc.passes.parallel.strategies import Batch, Strategies, propagate
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.optimizers import by_rate
from graphc.plan import Report

PRICES = (0.25, 1, 4, 16, 64, 1e4)  # what the fastest plan's memory costs, in multiples of its time


class PartitionedCompiler(RankCompiler):
    """Makes one rank's plans by partitioning the whole batch's graph: by batch, as the model says, or as a search
    finds.
    """

    def _check_model(self) -> None:
        """Check the splits of a `SemiAuto` model on its graph as written.

        A size that the user has not given is taken as a multiple of the number of ranks, which any valid count divides.
        """
        if not isinstance(self.mode, SemiAuto):
            return
        sizes = {name: self.model.dims.get(name, self.rank.count * size) for name, size in self.first_sizes.items()}
        graph = self.source_graph(sizes).bind(sizes)
        propagate(graph, self._batch(sizes), self.rank.count, True, {}, strict=True)

    def _rank_graph(
        self, sizes: Sizes, rows: tuple[int, ...], budget: int | None, pipeline: Pipeline
    ) -> tuple[Graph, Shards]:
        whole = self._forward(sizes, pipeline)
        whole = pipeline.apply(whole, "expand-batch-norms", "cse")
        averages = {AVERAGE + key: sharding for key, sharding in self.shardings.items()}  # an evaluation may read them
        self.shardings |= {key: averages[key] for key in whole.variables if key in averages}
        chosen = self._choose(whole, self._batch(sizes), budget)
        graph = self._partitioned(whole, chosen, self.rank.index, pipeline)
        boxes = {name: chosen[node].result.box(node.type, self.rank.index) for name, node in whole.inputs.items()}
        inputs = whole_inputs(graph, {name: node.type for name, node in whole.inputs.items()})
        self.shardings = {key: chosen[node].result for key, node in whole.variables.items()} | self.shardings
        return graph, Shards(inputs, {**graph.weights, **whole.weights}, boxes, whole, chosen)

    def costs(self, whole: Graph, network: Network) -> StrategyCosts:
        """Return the cost model for the graph's strategies, which also counts each parameter's training state."""
        train, states = self.train, 0
        if train and train.optimizer:
            states = max(each.states for each in by_rate(train.optimizer).values())
            states += (train.accumulate > 1) + (train.ema is not None)
        return StrategyCosts(whole, self.target, self.rank.count, network, self.train is not None, states)

    def _choose(self, whole: Graph, batch: Batch, budget: int | None) -> Strategies:
        """Return the strategy of each node: by propagation, or for `Auto` by a search for the fastest.

        Under a budget, memory gets a rising price until the real plan of rank 0, which has the most rows, fits. That
        may miss a cheaper plan between two prices. If no plan fits, the strategies of the smallest are returned.
        """
        if not isinstance(self.mode, Auto):
            return propagate(whole, batch, self.rank.count, isinstance(self.mode, SemiAuto), self.shardings)
        costs = self.costs(whole, Network(self.mode.bandwidth, self.mode.latency))
        search = Search(costs, options(whole, batch, self.rank.count, self.shardings))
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
                pipeline = self.options.pipeline()
                total = Report.of(
                    self._planned(self._partitioned(whole, chosen, 0, pipeline), budget, pipeline)
                ).total_bytes
                if total <= budget:
                    return chosen
                tried.append((total, chosen))
        return min(tried, key=lambda each: each[0])[1]

    def _partitioned(self, whole: Graph, chosen: Strategies, rank: int, pipeline: Pipeline) -> Graph:
        """Return one rank's part of the graph under the chosen strategies, in training as a whole step."""
        graph = pipeline.apply(whole, "partition", rank=rank, ranks=self.rank.count, strategies=chosen)
        leaves = whole.variables | whole.inputs

        def gather(key: str, gradient: Value) -> Value:
            return convert(gradient, leaves[key].type, chosen[leaves[key]].result, Sharding(), rank)

        groups = {key: [cut[:2] for _, cut in chosen[node].result.cuts] for key, node in whole.variables.items()}
        return self._step(graph, gather, groups, pipeline)

    def beside(self, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph]) -> Compiler:
        return for_inference(self, traces, optimize)


def for_inference(step: RankCompiler, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph]) -> Compiler:
    """Return a compiler for inference that reads the step's variables as they are split.

    It partitions in every mode, so evaluation gives one process's results.
    """
    return PartitionedCompiler(step.model, traces, optimize, step.options, None, step.mode, step.rank, step.shardings)
