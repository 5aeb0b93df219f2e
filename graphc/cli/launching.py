"""Starts a command on several MPI ranks, and makes a process behave as one of those ranks."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import time
from pathlib import Path
from typing import NoReturn

from graphc.cli import output
from graphc.runtime.launchers import check_alone, environment_for_local_ranks, launched_ranks
from graphc.support import progress
from graphc.support.errors import GraphcError


def join_ranks(wanted: int | None, arguments: list[str]) -> int:
    """Join the MPI ranks that this process was started among, and return their number, or 1 if it runs alone.

    If several ranks are `wanted` and none have been started, this never returns: the process becomes their launcher,
    and each rank runs graphc with these `arguments`. It is an error if another number than `wanted` was started, and
    None accepts any. On every rank but the first, it mutes the command's output.
    """
    from graphc.runtime.world import INSTALL, load_mpi, world

    has_mpi = importlib.util.find_spec("mpi4py") is not None
    if launched_ranks() > 1 and has_mpi and load_mpi().COMM_WORLD.size > 1:
        ranks = world()
        output.muted, progress.writes_logs = ranks.rank > 0, ranks.rank == 0
        if wanted not in (None, ranks.size):
            raise GraphcError(f"--ranks is {wanted}, but {ranks.size} ranks were started", notes=["leave out --ranks"])
        return ranks.size
    try:
        check_alone(wanted)
    except GraphcError as error:
        error.notes += [] if has_mpi else [INSTALL]
        raise
    if wanted and wanted > 1:
        _launch(wanted, arguments)
    return 1


def _launch(ranks: int, arguments: list[str]) -> NoReturn:
    """Replace this process by `mpiexec`, which runs graphc with these arguments on this many ranks."""
    from graphc.runtime.world import INSTALL

    # The mpich wheel puts its launcher beside Python, and a launcher must match the library.
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    mpiexec = shutil.which("mpiexec", path=folders)
    if not mpiexec or not importlib.util.find_spec("mpi4py"):
        raise GraphcError("--ranks needs mpi4py and mpiexec", notes=[INSTALL])
    if os.environ.get("GRAPHC_LAUNCHED"):
        raise GraphcError(f"{mpiexec} did not tell its ranks how many they are")
    sys.stdout.flush()
    command = [mpiexec, "-n", str(ranks), sys.executable, "-m", "graphc", *arguments]
    os.execve(mpiexec, command, environment_for_local_ranks() | {"GRAPHC_LAUNCHED": "1"})


def fail(message: str) -> NoReturn:
    """Print an error, and end this process and any other ranks with the status 1.

    An error that all ranks meet is printed once, since the other ranks wait and rank 0 ends them before they print.
    """
    module = sys.modules.get("graphc.runtime.world")
    ranks = module.world() if module and module.world.cache_info().currsize else None
    if ranks and ranks.rank:
        time.sleep(3)
        output.muted, message = False, f"on rank {ranks.rank}: {message}"
    output.say_lines(f"error: {message}", error=True)
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and print a second error
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if ranks and ranks.size > 1:
        ranks.abort(1)
    sys.exit(1)
