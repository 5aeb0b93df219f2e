"""Makes a rank's compiler, or its program, from a model and a parallel mode."""

from __future__ import annotations

import dataclasses

from graphc.driver.compiling.options import Options
from graphc.driver.compiling.train import Train, model_for, traces_for
from graphc.driver.program import Program
from graphc.driver.ranks.agreement import agree, describe_training, with_first_weights
from graphc.driver.ranks.communicator import AmongRanks, together
from graphc.driver.ranks.compiler import Rank, RankCompiler
from graphc.driver.ranks.modes import DataParallel, Parallel
from graphc.driver.ranks.partitioned import PartitionedCompiler
from graphc.driver.ranks.replicated import ReplicatedCompiler, before_local_training
from graphc.driver.step import Step
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.traces import Traces
from graphc.ir.printer import format_graph
from graphc.passes.pipelines import Pipeline
from graphc.runtime.settings import Settings
from graphc.runtime.world import world


def rank_compiler(
    model: ModelDefinition,
    train: Train | None,
    options: Options,
    mode: Parallel,
    rank: Rank,
    traces: Traces | None = None,
) -> RankCompiler:
    """Return one rank's compiler: replicated for data-parallel training without `sync_bn`, and else partitioned.

    `traces` saves tracing the model again, if the caller has its traces for this `train` already.
    """
    model = model_for(model, train)
    is_local = train is not None and isinstance(mode, DataParallel) and not mode.sync_bn
    optimize = before_local_training if is_local else Pipeline.before_training if train else Pipeline.optimize
    kind = ReplicatedCompiler if is_local else PartitionedCompiler
    return kind(model, traces or traces_for(model, train), optimize, options, train, mode, rank)


def compile_on_ranks(
    model: ModelDefinition, train: Train | None, options: Options, mode: Parallel, settings: Settings
) -> Program:
    """Return this rank's program, or with `train` its step. All ranks must call it.

    The ranks first check that they agree on the model and the options, and take rank 0's weights and dropout seed.
    """
    ranks = world()
    model = model.with_seed(ranks.exchange(model.seed)[0])  # for dropout; the weights follow below
    with together(ranks):
        model = model_for(model, train)
        traces = traces_for(model, train)
    run = {"the parallel mode": mode, "the sizes": sorted(model.dims.items()), "the precision": options.precision}
    run |= {"the memory budget": options.budget_bytes, "the disabled passes": sorted(options.disabled)}
    agree(ranks, run | describe_training(train) | {"the model": format_graph(traces.first)})
    model = with_first_weights(ranks, model, model.first_values(traces))
    with together(ranks):
        compiler = rank_compiler(model, train, options, mode, Rank(ranks.rank, ranks.size), traces)
    settings, communicator = dataclasses.replace(settings, among_ranks=True), AmongRanks(ranks, compiler)
    return Program(compiler, settings, communicator) if train is None else Step(compiler, train, settings, communicator)
