"""Compiles for ranks that each train the whole model on their own rows, as `DistributedDataParallel` does."""

from __future__ import annotations

from collections.abc import Callable

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.ranks.compiler import RankCompiler, Shards, whole_inputs
from graphc.driver.ranks.partitioned import for_inference
from graphc.frontend.library.losses import LOSS
from graphc.frontend.traces import Traces
from graphc.ir import Emitter, Graph, Sizes, Sym, Value, ancestors, f32
from graphc.ops.collectives import MeanOverRanks
from graphc.ops.elementwise import Where
from graphc.passes.parallel.replicate import gather_rows
from graphc.passes.parallel.shardings import shares
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.accumulate import DIVISOR
from graphc.passes.train.divisors import batch_rows, divisor_of
from graphc.support.errors import GraphcError, require


def before_local_training(pipeline: Pipeline, graph: Graph) -> Graph:
    """Optimize a forward graph whose loss the ranks will join by their rows.

    A loss that is divided by a count, as of a mask, first gets the weight that makes them join by that count.
    """
    loss, inputs = graph.outputs[LOSS], graph.inputs.values()
    divisor = divisor_of(loss, inputs)
    if (
        divisor
        and divisor.factors
        and not any(isinstance(node.op, MeanOverRanks) for node in ancestors(divisor.factors))
    ):
        emitter = Emitter.extending(graph)
        emitter.origin = loss.origin
        per_row = divisor.emit(emitter) / emitter.lift(batch_rows(inputs), f32)
        everyones = MeanOverRanks()(per_row)
        weighed = Value(emitter, loss) * Where()(everyones > 0, per_row / everyones, 1).astype(loss.type.dtype)
        graph = emitter.finish(graph.name, {**graph.outputs, LOSS: weighed.node}, graph.metadata)
    return pipeline.before_training(graph)


class ReplicatedCompiler(RankCompiler):
    """Makes one rank's step from the model at that rank's own number of rows.

    The model's reductions, such as a batch norm's statistics, stay local, and its state follows rank 0. The batch must
    be a named dimension. A rank without rows runs the first row, whose loss weighs nothing.
    """

    is_local = True

    def _check_model(self) -> None:
        if not (isinstance(self.batch_dim, Sym) and str(self.batch_dim).isidentifier()):
            notes = ["give the inputs a first axis such as N, or pass sync_bn=True"]
            raise GraphcError("for each rank to run its own rows, the model needs a named batch dimension", notes=notes)

    def _rank_graph(
        self, sizes: Sizes, rows: tuple[int, ...], budget: int | None, pipeline: Pipeline
    ) -> tuple[Graph, Shards]:
        assert isinstance(self.batch_dim, Sym)
        (name,), rank = self.batch_dim.names, self.rank.index
        rows = rows or shares(self._batch(sizes).size, self.rank.count)
        require(rows[0], "rank 0 needs at least one row, since the state follows it")
        own = self._forward({**sizes, name: max(rows[rank], 1)}, pipeline)
        axes = self._batch_axes(name)
        weights = {LOSS: bool(rows[rank]) if self._loss_is_a_sum() else rows[rank] / sum(rows)}
        weights |= {DIVISOR: bool(rows[rank])} if DIVISOR in own.outputs else {}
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
        types = {key: x.type.with_dim(0, sum(rows)) if key in self.batched else x.type for key, x in own.inputs.items()}
        boxes = dict.fromkeys(self.batched, (slice(first, first + max(rows[rank], 1)),))
        return graph, Shards(whole_inputs(graph, types), {**graph.weights, **own.weights}, boxes)

    def _batch_axes(self, name: str) -> dict[str, int]:
        """Return the batch axis of each output that grows with the dimension `name`.

        Raise if an input cannot be split by rows, or an output cannot be joined from them.
        """
        for key, type in self.inputs.items():
            other_axes = type.shape[1:] if key in self.batched else type.shape
            elsewhere = any(isinstance(dim, Sym) and name in dim.names for dim in other_axes)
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

    def beside(self, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph]) -> Compiler:
        return for_inference(self, traces, optimize)
