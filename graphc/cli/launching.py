"""Starting a command on several ranks, and behaving as one of them."""

from __future__ import annotations

import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from typer import BadParameter, Option

from graphc.cli import output
from graphc.errors import GraphcError

if TYPE_CHECKING:
    from graphc.driver.ranks.modes import Parallel

Mode = Annotated[Literal["data", "semi-auto", "auto"] | None, Option(help="How to split the work. By default, data.")]
SyncBn = Annotated[bool, Option("--sync-bn", help="With data parallelism, take statistics over all ranks.")]
GradReduce = Annotated[
    Literal["mean", "sum"], Option(help="With data parallelism, how the ranks' gradients are joined.")
]
Bandwidth = Annotated[str, Option(metavar="SIZE", help="What one rank can send in a second.")]
Latency = Annotated[float, Option(min=0, metavar="MICROSECONDS", help="The time of an empty message.")]
BANDWIDTH, LATENCY = "2GB", 20.0


def mode_of(
    name: str | None, sync_bn: bool, grad_reduce: Literal["mean", "sum"], bandwidth: str, latency: float
) -> Parallel:
    from graphc.driver.ranks.modes import Auto, DataParallel, SemiAuto
    from graphc.plan.report import parse_bytes

    if name in (None, "data"):
        return DataParallel(sync_bn, grad_reduce)
    if grad_reduce != "mean":
        raise BadParameter("it applies only to data parallelism", param_hint="--grad-reduce")
    return SemiAuto() if name == "semi-auto" else Auto(parse_bytes(bandwidth), latency * 1e-6)


def join_ranks(wanted: int | None, arguments: list[str]) -> int:
    """The number of ranks, once this process is one of them. If none have been started, it becomes their launcher."""
    from graphc.runtime.world import launched_ranks, world

    if launched_ranks() > 1:
        ranks = world()
        output.muted = ranks.rank > 0
        if wanted not in (None, ranks.size):
            raise GraphcError(f"--ranks is {wanted}, but {ranks.size} ranks were started", notes=["leave out --ranks"])
        return ranks.size
    if wanted and wanted > 1:
        _launch(wanted, arguments)
    return 1


def _launch(ranks: int, arguments: list[str]) -> NoReturn:
    import importlib.util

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
    os.execve(mpiexec, command, os.environ | {"GRAPHC_LAUNCHED": "1"})


def fail(message: str) -> NoReturn:
    """End the run. An error that all ranks meet is printed once, since rank 0 ends the others before they print."""
    module = sys.modules.get("graphc.runtime.world")
    ranks = module.world() if module and module.world.cache_info().currsize else None
    if ranks and ranks.rank:
        time.sleep(3)
        output.muted, message = False, f"on rank {ranks.rank}: {message}"
    output.say(f"error: {message}", error=True)
    if ranks and ranks.size > 1:
        ranks.abort(1)
    sys.exit(1)
