"""`graphc profile` times each layer and each kernel of a model."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from graphc.cli import flags, output
from graphc.cli.output import say, say_lines
from graphc.cli.training_flags import TrainingFlags, with_training_flags
from graphc.support.files import check_output, write_text

if TYPE_CHECKING:
    from graphc.ir import Node
    from graphc.plan import Plan
    from graphc.runtime.profiler import Limits, Timing


def _totals(timings: list[Timing], key: Callable[[Node], dict[str, str]]) -> list[dict[str, Any]]:
    """Group the kernels by `key`, and return a row with each group's total time and operations, the slowest first.

    `key` gives the labels of a kernel's node, such as `{"op": "conv"}`, which its group's row holds too.
    """
    groups: defaultdict[tuple[tuple[str, str], ...], list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[tuple(key(timing.node).items())].append(timing)
    rows = [
        dict[str, Any](names)
        | {"kernels": len(group), "ms": sum(each.microseconds for each in group) / 1000}
        | {"operations": sum(2 * node.op.products(node.type, *node.input_types) for node, _ in group)}
        for names, group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["ms"])


def _print(title: str, rows: list[dict[str, Any]], top: int) -> None:
    """Print the `top` first rows from `_totals` as a table, and then the total time of the rest."""
    total = sum(row["ms"] for row in rows) or 1
    lines = [("ms".rjust(9), "share", "kernels", "GFLOP/s", title, "")]
    for row in rows[:top]:
        rate = f"{row['operations'] / row['ms'] / 1e6:7.0f}" if row["operations"] and row["ms"] else ""
        names = (row.get("layer") or row["op"], row.get("source", ""))
        lines.append((f"{row['ms']:9.3f}", f"{row['ms'] / total:5.0%}", f"{row['kernels']:7}", rate, *names))
    if rest := rows[top:]:
        lines.append((f"{sum(row['ms'] for row in rest):9.3f}", "", "", "", f"and {len(rest)} more", ""))
    say()
    output.table(lines)


def _kind(node: Node) -> str:
    """Return the name that the tables give a kernel's kind: its op, or for a generated kernel its template."""
    from graphc.ops.fused import Fused
    from graphc.targets.fusion.roles import anchor_of

    if not isinstance(node.op, Fused):
        return node.op.name
    body = node.op.body.graph
    if anchor := anchor_of(body):
        return f"fused {anchor.op.name}{' (Winograd)' if getattr(anchor.op, 'tile', ()) else ''}"
    return "fused reduction" if any(x.op.accumulates for x in body.nodes) else "fused elementwise"


def _arithmetic(node: Node) -> dict[str, Any]:
    """Return the `type` that a kernel multiplies in, and the `speedup` over float32 that its instructions allow."""
    from graphc.targets.cpu.microkernels import MICROKERNELS

    row = MICROKERNELS.get(getattr(node.op, "microkernel", ""))
    name = {"u8": "int8"}.get(str(row.operands[0]), str(row.operands[0])) if row else str(node.type.dtype)
    return {"type": name, "speedup": row.speedup if row else 1}


def _kernel_rows(timings: list[Timing]) -> list[dict[str, Any]]:
    """Return a row for each kernel with its time, operations and bytes moved, the slowest first."""
    from graphc.plan.peak import layers_of

    rows = [
        {"number": number, "kind": _kind(node), "layers": layers_of(node), "ms": microseconds / 1000}
        | {"operations": 2 * node.op.products(node.type, *node.input_types)}
        | {"bytes": sum(type.nbytes for type in (*node.types, *(x.type for x in node.reads)))}
        | _arithmetic(node)
        for number, (node, microseconds) in enumerate(timings)
    ]
    return sorted(rows, key=lambda row: -cast(float, row["ms"]))


def _print_kernels(rows: list[dict[str, Any]], limits: Limits, top: int) -> None:
    """Print the `top` slowest kernels of the rows from `_kernel_rows`, each with its rate beside the machine's limit.

    A kernel is compared with the limit that it is nearer to: arithmetic in GFLOP/s, or memory bandwidth in GB/s.
    """
    lines = [("ms".rjust(9), "number", "rate".rjust(12), "limit", "type", "kind", "layers")]
    for row in rows[:top]:
        operations = limits.operations * row["speedup"]
        is_computing = row["operations"] / operations > row["bytes"] / limits.bytes
        amount, limit, unit = (
            (row["operations"], operations, "GFLOP/s") if is_computing else (row["bytes"], limits.bytes, "GB/s")
        )
        rate = f"{amount / max(row['ms'], 1e-3) / 1e6:4.0f} {unit:7}"
        lines.append(
            (
                f"{row['ms']:9.3f}",
                f"{row['number']:6}",
                rate,
                f"{limit / 1e9:5.0f}",
                row["type"],
                row["kind"],
                " + ".join(row["layers"]),
            )
        )
    say()
    output.table(lines)


def _source(plan: Plan, number: int) -> str:
    """Return the source code of the plan's kernel of this number. It is an error unless graphc generated that
    kernel.
    """
    from graphc.support.errors import require

    require(number < len(plan.kernels), f"there is no kernel {number}: the plan has {len(plan.kernels)}")
    node = plan.kernels[number]
    require(
        node in plan.generated, f"kernel {number} is onnxruntime's own {node.op.name}, so graphc has no source for it"
    )
    require(
        plan.generated[node].source, f"kernel {number} is a library's {node.op.name}, so graphc has no source for it"
    )
    return plan.generated[node].source


def _chrome_trace(timings: list[Timing]) -> dict[str, Any]:
    """Return the timings in Chrome's trace format, with the kernels end to end, each inside a span for its layer."""
    from graphc.plan.peak import layer_of, source_of

    events, now = [], 0.0
    for layer, run in itertools.groupby(timings, lambda timing: layer_of(timing.node)):
        group, common = list(run), {"ph": "X", "pid": 0, "tid": 0}
        events.append(common | {"name": layer, "cat": "layer", "ts": now, "dur": sum(t for _, t in group)})
        for node, time in group:
            details = {"source": source_of(node), "result": str(node.type), "operands": str(node.input_types)}
            events.append(common | {"name": _kind(node), "cat": "kernel", "ts": now, "dur": time, "args": details})
            now += time
    return {"traceEvents": events, "displayTimeUnit": "ms"}


@with_training_flags
def profile(
    source: flags.Source,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    disable: flags.Disable = None,
    memory_budget: flags.Budget = None,
    runs: Annotated[int, Option(min=1, max=500, help="Each time is the median of this many runs.")] = 5,
    top: Annotated[int, Option(min=1, help="How many rows of each table to print.")] = 15,
    trace: Annotated[Path | None, Option(help="Write a trace for chrome://tracing or Perfetto.")] = None,
    show_kernel: Annotated[int | None, Option(min=0, metavar="NUMBER", help="Print a kernel's source instead.")] = None,
    as_json: flags.Json = False,
    train: flags.Train = False,
    custom_ops: flags.CustomOps = None,
    kernels: flags.Kernels = "auto",
    precision: flags.Precision = "f32",
    *,
    training: TrainingFlags,
) -> None:
    """Time each layer and each kernel, on random inputs.

    Example: graphc profile net.dsl --dim N=32 --train --trace trace.json
    """
    from graphc.driver.api import planner
    from graphc.driver.arguments import CompileArguments
    from graphc.driver.compiling.capacity import check_available
    from graphc.driver.compiling.proving import proven
    from graphc.driver.loading import library_paths
    from graphc.driver.stored.tuned_files import load_if_tuned
    from graphc.driver.tuned_program import tuned_settings
    from graphc.driver.verification import random_feeds
    from graphc.plan.peak import layer_of, source_of
    from graphc.runtime.profiler import measure_limits, time_kernels
    from graphc.runtime.sessions import quiet

    quiet()
    if trace:
        check_output(trace, source, weights, contents="JSON")
    if tuned := load_if_tuned(source, threads):
        given = {
            "weights": weights,
            "dim": dim,
            "set": sets,
            "train": train,
            "disable": disable,
            "kernels": kernels != "auto",
            "precision": precision != "f32",
        }
        flags.refuse_for_tuned(source, **given, memory_budget=memory_budget)
        plan, settings = tuned.plan, tuned_settings(tuned, source, CompileArguments(device=device, threads=threads))
    else:
        model = flags.load_model(source, weights, flags.sizes(dim), sets, 0, custom_ops)
        arguments = CompileArguments(
            device=device,
            threads=threads,
            memory_budget=memory_budget,
            train=training.if_wanted(train, model.outputs),
            disable=flags.disabled(disable, inplace=True, reuse=True),
            kernels=kernels,
            precision=precision,
        )
        settings = arguments.settings()
        plan = planner(model, arguments, arguments.options_on(settings.device)).plan()
    if show_kernel is not None:
        say_lines(_source(plan, show_kernel))
        return
    settings = dataclasses.replace(settings, custom_ops=library_paths(custom_ops or ()))
    check_available(plan, settings.device)
    plan = proven(plan, settings)
    defaults = {name: plan.graph.weights[name].load() for name in plan.graph.inputs.keys() & plan.graph.weights.keys()}
    timings = time_kernels(plan, settings, defaults | random_feeds(plan.graph), runs)
    layers = _totals(timings, lambda node: {"layer": layer_of(node), "source": source_of(node)})
    ops, total = _totals(timings, lambda node: {"op": _kind(node)}), sum(row["ms"] for row in layers)
    if trace:
        write_text(trace, json.dumps(_chrome_trace(timings)))
    each, limits = _kernel_rows(timings), measure_limits(settings) if settings.device.is_host else None
    if as_json:
        found = {"device": str(settings.device), "ms": total, "layers": layers, "ops": ops, "kernels": each}
        say_lines(json.dumps(found | {"limits": limits and limits._asdict()}, indent=2))
        return
    say(f"{len(timings)} kernels on {settings.device}: {total:.3f} ms, with the profiler's few microseconds for each")
    if not settings.device.is_host:
        output.note("on CUDA these are the times to launch the kernels, which run behind")
    _print("layer", layers, top)
    _print("kind of kernel", ops, top)
    if limits:
        _print_kernels(each, limits, top)
    if trace:
        say()
        say(f"wrote {trace}")
