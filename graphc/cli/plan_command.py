"""`graphc plan` reports the memory that a model needs, without running it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from graphc.cli import flags, output, parallel_flags
from graphc.cli.output import say, say_lines
from graphc.cli.planning import compiler_of, summary_of
from graphc.cli.training_flags import TrainingFlags, with_training_flags
from graphc.support.files import check_output, write_text
from graphc.support.units import format_bytes, parse_bytes
from graphc.training import DEFAULT_BATCH

if TYPE_CHECKING:
    from graphc.driver.compiling.compiler import Compiler


SHOWN = 5


@with_training_flags
def plan(
    source: flags.Source,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    target: Annotated[flags.TargetName | None, Option(help="By default, this machine's device.")] = None,
    inplace: flags.Inplace = True,
    reuse: flags.Reuse = True,
    disable: flags.Disable = None,
    memory_budget: flags.Budget = None,
    max_batch: Annotated[bool, Option("--max-batch", help="Find the largest batch within --memory-budget.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Draw the plan on a web page.")] = None,
    ranks: Annotated[int, Option(min=1, max=1 << 16, help="Plan for one of this many ranks. None is started.")] = 1,
    parallel: parallel_flags.Mode = None,
    sync_bn: parallel_flags.SyncBn = False,
    grad_reduce: parallel_flags.GradReduce = "mean",
    bandwidth: parallel_flags.Bandwidth = parallel_flags.BANDWIDTH,
    latency: parallel_flags.Latency = parallel_flags.LATENCY,
    steps: Annotated[bool, Option("--steps", help="Print each node in order, with its address.")] = False,
    explain: flags.Explain = False,
    as_json: flags.Json = False,
    train: flags.Train = False,
    custom_ops: flags.CustomOps = None,
    kernels: flags.Kernels = "auto",
    precision: flags.Precision = "f32",
    *,
    training: TrainingFlags,
) -> None:
    """Say how much memory a model takes, without running it or allocating that memory.

    Example: graphc plan net.dsl --train --max-batch --memory-budget 8GiB
    """
    from graphc.driver.compiling.compiler import check_budget
    from graphc.driver.ranks.compiler import RankCompiler
    from graphc.driver.ranks.forecast import forecast
    from graphc.driver.stored.tuned_files import load_if_tuned
    from graphc.frontend.model import definition_of, with_dims
    from graphc.passes.parallel.costs import Network
    from graphc.plan import Report
    from graphc.plan.page import page
    from graphc.plan.peak import alive_at_peak

    if max_batch and (memory_budget is None or html or steps):
        raise BadParameter("it needs --memory-budget, and takes neither --html nor --steps", param_hint="--max-batch")
    if parallel and ranks == 1:
        raise BadParameter("it needs --ranks", param_hint="--parallel")
    mode = parallel_flags.mode_of(parallel, sync_bn, grad_reduce, bandwidth, latency) if ranks > 1 else None
    if html:
        check_output(html, source, weights, contents="a web page")
    if tuned := load_if_tuned(source):
        flags.refuse_for_tuned(
            source,
            weights=weights,
            dim=dim,
            set=sets,
            target=target,
            train=train,
            disable=flags.disabled(disable, inplace, reuse),
            ranks=ranks > 1,
            kernels=kernels != "auto",
            precision=precision != "f32",
            max_batch=max_batch,
        )
        check_budget(tuned.plan, memory_budget, {})
        found, name, sizes, logs = tuned.plan, tuned.plan.target.name, {}, []
        report = Report.of(found)
        summary = {"model": found.graph.name, "planned_for": name} | output.memory_json(report, found)
    else:
        model = flags.load_model(source, weights, flags.sizes(dim), sets, 0, custom_ops)
        first = definition_of(model).batch_dim() or 1
        if ranks > 1 and not isinstance(first, int) and first.names[0] not in model.dims:
            batch = max(DEFAULT_BATCH, ranks)  # as `train` would, and enough to split
            model = with_dims(model, {first.names[0]: batch})
        compiler = compiler_of(
            model,
            ranks,
            target=target,
            disable=flags.disabled(disable, inplace, reuse),
            memory_budget=memory_budget,
            train=training.if_wanted(train, model.outputs),
            parallel=mode,
            kernels=kernels,
            precision=precision,
        )
        if max_batch:
            _print_max_batch(compiler, as_json)
            return
        summary = summary_of(compiler)
        if isinstance(compiler, RankCompiler):
            summary |= forecast(compiler, Network(max(parse_bytes(bandwidth), 1), latency * 1e-6))
        report = compiler.report()
        found, name, sizes, logs = compiler.largest_plan(), compiler.target.name, compiler.first_sizes, compiler.logs
    if html:
        kind = f"{'a training step of ' if train else ''}{found.graph.name} on {name}"
        write_text(html, page(found, kind + "".join(f", {dim}={size}" for dim, size in sizes.items())))
    holders = alive_at_peak(found)
    if as_json:
        say_lines(json.dumps(summary | {"at_peak": [holder._asdict() for holder in holders]}, indent=2))
        return
    if steps:
        say_lines(found.format())
    if explain:
        output.print_passes(logs, explain)
    if mode:
        _print_forecast(summary)
    output.print_memory(report, found, f"{name}, for each rank" if mode else name, sizes)
    say("alive at the peak")
    rows = [(layer, format_bytes(size).rjust(11), place) for layer, place, _, size in holders[:SHOWN]]
    if rest := holders[SHOWN:]:
        rows.append((f"{len(rest)} more", format_bytes(sum(holder.bytes for holder in rest)).rjust(11), ""))
    output.table(rows)
    if html:
        say(f"wrote {html}")


def _print_forecast(found: dict[str, Any]) -> None:
    """Print each layer's split and the bytes that it sends, and the predicted time of a step on several ranks.

    `found` is the `--json` report, with the entries that `forecast` gives.
    """

    network = f"{found['bandwidth'] / 1e9:g} GB/s with a latency of {found['latency'] * 1e6:g} us"
    say(f"{found['ranks']} ranks, each sending {network}")
    rows = [
        (
            row["layer"],
            row.get("op", ""),
            json.dumps(row["split"]) if "split" in row else "",
            format_bytes(row["sent_bytes"]).rjust(11),
        )
        for row in found["layers"]
    ]
    output.table([("layer", "op", "split", "sent".rjust(11)), *rows])
    times = [f"{found[f'{kind}_seconds'] * 1e3:.2f} ms" for kind in ("predicted", "compute", "communication")]
    say(f"each rank sends {format_bytes(found['sent_bytes'])} a step")
    say("predicted time on two CPU cores a rank: {} ({} of compute, {} of communication)".format(*times))


def _print_max_batch(compiler: Compiler, as_json: bool) -> None:
    """Find and print the largest batch that fits the memory budget, without recomputation and with it."""
    from graphc.driver.compiling.capacity import NoBatchFitsError, batch_name, max_batch_of, usable_bytes

    budget, name, target = compiler.options.memory_budget or 0, batch_name(compiler), compiler.target.name
    usable = usable_bytes(budget, target)
    sizes: dict[str, int] = {}
    if not as_json:
        say(f"the largest batch in {format_bytes(parse_bytes(budget))} on {target}")
        if target == "cuda":
            say(f"  plans may take {format_bytes(usable)}: the rest is left for CUDA's context and libraries")
    for key, label in ("max_batch", "at full speed"), ("max_batch_recomputing", "with recomputation"):
        try:
            sizes[key] = max(max_batch_of(compiler, budget, key != "max_batch"), *sizes.values(), 0)
        except NoBatchFitsError:
            if sizes:
                raise
            sizes[key] = 0
        if not as_json:
            say(f"  {label:20}{f'{name}={sizes[key]}' if sizes[key] else 'none'}")
    if as_json:
        say_lines(json.dumps({"planned_for": target, "dim": name, "usable_bytes": usable} | sizes, indent=2))
