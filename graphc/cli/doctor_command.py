"""`graphc doctor` checks this machine's setup, and writes a report."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from graphc.cli import flags
from graphc.cli.output import say


def doctor(
    device: flags.Device = "auto",
    report: Annotated[Path, Option("--output", "-o", help="Where to write the report.")] = Path("graphc-doctor.txt"),
) -> None:
    """Show what graphc finds on this machine, try its kernels here, and write a report to attach to a bug.

    It exits with the status 1 if anything fails.

    Example: graphc doctor
    """
    from graphc.runtime.devices import choose_device, target_on
    from graphc.runtime.sessions import quiet
    from graphc.support.files import check_output, write_text
    from graphc.trial.checkup import machine_lines, trial_lines

    quiet()
    check_output(report, contents="a report")
    chosen, texts, faults = choose_device(device), [], 0
    tries_gpu = bool(target_on(chosen, "cuda").generators)
    for line in itertools.chain(machine_lines(chosen), trial_lines(chosen, tries_gpu)):
        texts.append(f"{line.topic:28}{'FAILED: ' * line.is_fault}{line.text}")
        faults += line.is_fault
        say(texts[-1])
    write_text(report, "\n".join(texts) + "\n")
    say()
    say(f"{f'{faults} failed' if faults else 'all is well'}; wrote {report}")
    raise typer.Exit(bool(faults))
