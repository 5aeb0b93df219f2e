"""Assembles the `graphc` command from its subcommands."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

import graphc
from graphc.cli import (
    build_command,
    cache_command,
    compile_command,
    doctor_command,
    opt_command,
    plan_command,
    profile_command,
    quantize_command,
    run_command,
    summary_command,
    train_command,
)
from graphc.cli.launching import fail
from graphc.cli.output import note, say
from graphc.support.errors import GraphcError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile_command.compile_model)
app.command("run")(run_command.run)
app.command("train")(train_command.train)
app.command("quantize")(quantize_command.quantize)
app.command("build")(build_command.build)
app.command("summary")(summary_command.summary)
app.command("plan")(plan_command.plan)
app.command("profile")(profile_command.profile)
app.command("opt")(opt_command.opt)
app.command("cache")(cache_command.cache)
app.command("doctor")(doctor_command.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"graphc {graphc.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A static graph compiler for neural networks."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, by default on `sys.argv`, and exit the process with the command's status.

    Warnings print as notes, and a `GraphcError` prints without a traceback.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: note(str(message))
            app(arguments, prog_name="graphc", obj=arguments)
    except GraphcError as error:
        fail(str(error))
    except MemoryError as error:  # a plan is checked beforehand, so this is data or a weight on its way in
        fail(f"out of memory outside the plan: {str(error) or 'Python could not allocate'}")
