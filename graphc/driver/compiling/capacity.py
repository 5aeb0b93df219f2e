"""Finds the largest batch that fits a budget, and checks that a plan fits this machine. Both only make plans."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from functools import cache

from graphc.driver.compiling.compiler import Compiler
from graphc.ir import Sym, Variable, Weight
from graphc.plan import Plan, Report
from graphc.plan.peak import alive_at_peak
from graphc.runtime.device import Device
from graphc.support.errors import GraphcError, TooManyElementsError
from graphc.support.units import format_bytes, parse_bytes

LARGEST = 1 << 30
# On CUDA, the context, the libraries' code and stock kernels' workspaces lie outside the plan.
# They get this much, and this share of the rest.
CUDA_RESERVE, CUDA_SHARE = 768 << 20, 0.1


class NoBatchFitsError(GraphcError):
    pass


def usable_bytes(memory_budget: int | str, target: str) -> int:
    """Return the part of a budget that a plan may take: all of it, but on CUDA less a margin for what lies outside."""
    budget = parse_bytes(memory_budget)
    return max(0, int((budget - CUDA_RESERVE) * (1 - CUDA_SHARE))) if target == "cuda" else budget


def max_batch_of(compiler: Compiler, memory_budget: int | str, recompute: bool) -> int:
    """Do the work of `gc.max_batch` for a compiler. With `recompute`, the answer is right to within 2%."""
    return largest_batch(
        compiler, usable_bytes(memory_budget, compiler.target.name), recompute, 0.02 if recompute else 0
    )


def check_available(plan: Plan, device: Device, held: int = 0, compiler: Compiler | None = None) -> None:
    """Refuse a plan that the system would kill the process for, or that the GPU has no room for.

    `held` counts the bytes that the program has already. With a `compiler`, the error names a batch that would fit.
    Nothing is refused if the device does not tell its free memory.
    """
    free, report = device.free_bytes(), Report.of(plan)
    if free is None or report.total_bytes <= free + held:
        return
    notes = [_what_takes_most(plan, report)]
    if compiler and (name := batch_name(compiler)):
        with contextlib.suppress(GraphcError):
            size = largest_batch(compiler, int(0.9 * (free + held)), recompute=False, tolerance=0.25)
            notes.append(f"{name}={size} would fit")
    if report.arena_bytes < report.state_bytes:
        trains = compiler is not None and compiler.trains
        notes.append(
            "freeze layers, use LoRA, take an optimizer with less state, or split the model over ranks"
            if trains
            else "store the weights in 16 bits, as with the precision bf16"
        )
    elif compiler and compiler.trains:
        notes.append("a memory budget can fit a larger batch, by recomputing; the precision bf16 stores less")
    elif len(notes) == 1:
        notes.append("try smaller inputs; `graphc plan` shows the memory of any size without allocating it")
    needed, where = format_bytes(report.total_bytes), "" if device.is_host else f" on {device}"
    raise GraphcError(f"the plan needs {needed}, and only {format_bytes(free + held)} is available{where}", notes=notes)


def _what_takes_most(plan: Plan, report: Report) -> str:
    """Return a note that names the plan's three largest weights or, if the arena outweighs the state, layers."""
    if report.arena_bytes < report.state_bytes:
        kind, total = "weights and state", report.state_bytes
        sizes = Counter({x.op.key: x.type.nbytes for x in plan.graph.nodes if isinstance(x.op, Variable | Weight)})
    else:
        kind, total, sizes = "inputs and activations", report.arena_bytes, Counter()
        for holder in alive_at_peak(plan):
            sizes[f"{holder.layer} ({holder.source})" if holder.source else holder.layer] += holder.bytes
    largest = ", ".join(f"{format_bytes(size)} for {name}" for name, size in sizes.most_common(3))
    return f"{kind} take {format_bytes(total)}: {largest}"


def batch_name(compiler: Compiler) -> str | None:
    """Return the name of the model's batch dimension, or None if the batch has no named size."""
    dim = compiler.model.batch_dim(compiler.traces)
    return dim.names[0] if isinstance(dim, Sym) else None


def largest_batch(compiler: Compiler, budget: int, recompute: bool, tolerance: float) -> int:
    """Return the largest batch whose plan fits the budget, to within the share `tolerance`.

    With `recompute`, each plan recomputes as much as it can. Raise `NoBatchFitsError` if the smallest batch is too
    large, and a `GraphcError` if the batch has no named size. For a model that refuses a batch of 1, only multiples of
    the first size, or of 2 if that is 1, are tried.
    """
    name = batch_name(compiler)
    if name is None:
        raise GraphcError("the model has no named batch dimension", notes=["give an input a first axis such as N"])

    unit = 1

    @cache
    def total(size: int) -> int:
        try:
            plan = compiler.fit_plan(compiler.first_sizes | {name: size}, 0 if recompute else None)
        except GraphcError as error:
            if isinstance(error, TooManyElementsError) and size > unit:
                return 2 * budget + 1  # it does not fit, whatever memory it would take
            error.notes.append(f"the search for the largest batch tried {name}={size}")
            raise
        return Report.of(plan).total_bytes

    try:
        total(unit)
    except GraphcError:  # the model takes only some sizes, so try multiples of the given one
        unit = max(2, compiler.first_sizes[name])
    if total(unit) > budget:
        needed = f"{format_bytes(total(unit))} ({total(unit)} bytes)"
        raise NoBatchFitsError(f"no batch fits in {format_bytes(budget)}: {name}={unit} needs {needed}")
    return unit * _search(lambda count: total(unit * count), (1, total(unit)), budget, tolerance)


def _search(total: Callable[[int], int], low: tuple[int, int], budget: int, tolerance: float) -> int:
    """Return the largest count whose `total` bytes fit the budget. `low` is a count that fits, and its bytes.

    Memory is nearly linear in the batch, so each guess follows the line through two earlier plans. The answer may be
    short by the share `tolerance`, and is at most `LARGEST`.
    """
    first, high, slow = low, None, 0
    while low[0] < LARGEST:
        (fits, used), step = low, max(1, int(low[0] * tolerance))
        if high and high[0] <= fits + step:
            break
        other = high or first
        slope = (used - other[1]) / (fits - other[0]) if other != low else 0
        guess = fits + int((budget - used) / slope) if slope > 0 else 64 * fits
        if high:  # where the line keeps missing, as at a jump, halve the gap
            guess = (fits + high[0]) // 2 if slow % 3 == 2 else min(guess, high[0] - step)
            slow += 1
        guess = min(max(guess, fits + step), 256 * fits, LARGEST)
        if (needed := total(guess)) <= budget:
            low = guess, needed
        else:
            high = guess, needed
    return low[0]
