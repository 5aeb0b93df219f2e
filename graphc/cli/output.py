"""Prints the commands' messages and tables. Names come from users' files, so nothing here is read as markup."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graphc.support.errors import GraphcError, printable
from graphc.support.units import format_bytes

if TYPE_CHECKING:
    from graphc.frontend.model import Model
    from graphc.passes.rewrite import PassLog
    from graphc.plan import Plan, Report

muted = False  # on every rank but the first


def say(line: str = "", error: bool = False) -> None:
    """Print one line, to stderr if `error` is set. A line end in it, as in a name from a file, is escaped."""
    say_lines(printable(line), error)


def say_lines(text: str, error: bool = False) -> None:
    """Print a text of several lines, in which any name is already quoted: JSON, a graph or an error.

    With `error` it goes to stderr, where a failure to write is ignored; on stdout that raises a `GraphcError`. Nothing
    is printed on any rank but the first.
    """
    if muted:
        return
    try:
        print("\n".join(map(printable, text.split("\n"))), file=sys.stderr if error else sys.stdout, flush=True)
    except OSError as problem:
        if not error:  # a note that cannot be shown is no reason to stop
            raise GraphcError(f"cannot write to stdout: {problem.strerror}") from None


def note(text: str) -> None:
    say(f"note: {text}", error=True)


def note_seeded(model: Model) -> None:
    """Tell the user if the model's weights come only from its initializers, because none were given."""
    from graphc.frontend.model import definition_of

    if (definition := definition_of(model)).is_seeded:
        note(f"no weights were given, so they are seeded (seed {definition.seed}); pass --weights to load trained ones")


def table(rows: Sequence[tuple[str, ...]]) -> None:
    """Print rows of cells in columns that are aligned to the left."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))] if rows else []
    for row in rows:
        say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def passes_json(logs: list[PassLog]) -> list[dict[str, Any]]:
    return [vars(log) | {"applied": dict(log.applied)} for log in logs]


def print_passes(logs: list[PassLog], explain: bool) -> None:
    """Print one row for each pass that changed something, summed over its runs. With `explain`, say why rules
    declined.
    """
    changes: dict[str, int] = {}
    applied: dict[str, Counter[str]] = {}
    for log in logs:
        changes[log.name] = changes.get(log.name, 0) + log.nodes_after - log.nodes_before
        applied[log.name] = applied.get(log.name, Counter()) + log.applied
    rows: list[tuple[str, ...]] = []
    for name, change in changes.items():
        what = ", ".join(f"{count} {rule}" for rule, count in applied[name].items())
        if what or change:
            rows.append((name, what or f"{abs(change)} nodes {'added' if change > 0 else 'removed'}"))
    say("passes")
    table(rows or [("nothing to rewrite",)])
    declined = list(dict.fromkeys(f"{log.name}: {reason}" for log in logs for reason in log.declined))
    if explain:
        say("declined")
        table([(line,) for line in declined or ["nothing"]])
    elif declined:
        say(f"  {len(declined)} declined: --explain says why")


def print_timings(logs: list[PassLog]) -> None:
    """Print the time of each pass, summed over its runs, with the slowest first."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for log in logs:
        seconds[log.name] += log.seconds
    rows = [*sorted(seconds.items(), key=lambda item: -item[1]), ("total", sum(seconds.values()))]
    say("time of each pass")
    table([(name, f"{time * 1000:9.1f} ms") for name, time in rows])


def memory_json(report: Report, plan: Plan) -> dict[str, Any]:
    return report.as_dict() | {"kernels": len(plan.kernels), "outside": list(report.outside)}


def print_memory(report: Report, plan: Plan, target: str, sizes: dict[str, int]) -> None:
    """Print a table of the memory that a plan takes, and then list what lies outside the plan."""

    say(
        f"memory on {target}"
        + "".join(f", {name}={size}" for name, size in sizes.items())
        + f" ({len(plan.kernels)} kernels)"
    )
    sizes_and_notes = {
        "arena": (report.arena_bytes, f"{format_bytes(report.no_reuse_bytes)} without planning"),
        "live peak": (report.live_peak_bytes, ""),
        "weights and state": (report.state_bytes, ""),
        "kernel scratch": (report.scratch_bytes, "without cuDNN's workspace" if plan.target.name == "cuda" else ""),
        "total": (report.total_bytes, ""),
    }
    table([(name, format_bytes(size).rjust(11), remark) for name, (size, remark) in sizes_and_notes.items()])
    if report.outside:
        say("outside the plan")
        table([(line,) for line in report.outside])
