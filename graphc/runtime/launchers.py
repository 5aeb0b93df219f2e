"""This module reads from the environment how the process was started: by mpiexec, by srun or by hand."""

from __future__ import annotations

import contextlib
import os

from graphc.support.errors import GraphcError

# Open MPI 4 and 5 would bind each rank to one core, and refuse more ranks than cores.
OPEN_MPI_SETTINGS = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def _number(name: str, default: int = 1) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default


def _by_mpiexec() -> int:
    """Return the number of ranks that mpiexec has started, or 1 if mpiexec did not start this process.

    srun can set `PMI_SIZE` too, so under Slurm it counts only beside a variable that MPICH's own launcher adds.
    """
    is_mpichs = "MPI_LOCALNRANKS" in os.environ or "SLURM_STEP_NUM_TASKS" not in os.environ
    return max(_number("OMPI_COMM_WORLD_SIZE"), _number("PMI_SIZE") if is_mpichs else 1)


def _may_be_slurms_shell() -> bool:
    """Say whether the environment is that of the shell of `srun --pty`, or was inherited from that shell."""
    return _number("SLURM_PROCID", 0) == 0 and "SLURM_PTY_PORT" in os.environ


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb"):
        return True
    return False


def launched_ranks() -> int:
    """Return how many ranks the launcher of this process has started, or 1 if there is no launcher.

    The shell of `srun --pty` has a task's variables, and passes them on to later steps. It is told from those steps by
    its terminal, and counts as no rank.
    """
    if _by_mpiexec() > 1 or (_may_be_slurms_shell() and _has_terminal()):
        return _by_mpiexec()
    return _number("SLURM_STEP_NUM_TASKS")


def check_alone(wanted: int | None = None) -> None:
    """Raise an error if a launcher has started several ranks. Call it only where MPI has not connected them.

    Each such rank would train alone, on the same files. `wanted` is what `--ranks` asks for, or None without that flag.
    Under Slurm there is no error if it is 1, which means a run for each task, nor in the first task if it is more,
    since that task may start more ranks. Nor is there one in the shell of `srun --pty`.
    """
    if _by_mpiexec() > 1:
        cure = "start it with the mpiexec of the MPI library that mpi4py loads"
    elif wanted == 1 or _may_be_slurms_shell() or (wanted and _number("SLURM_PROCID", 0) == 0):
        return
    else:
        cure = "give srun --mpi=pmi2 or --mpi=pmix, or pass --ranks 1 if each task is a run of its own"
    if launched_ranks() > 1:
        raise GraphcError(f"{launched_ranks()} ranks were started, but MPI sees each alone: {cure}")


def environment_for_local_ranks() -> dict[str, str]:
    """Return the environment for an mpiexec that starts ranks on this host, without an outer launcher's variables.

    With Slurm's variables, mpiexec would start the ranks through srun, and they would take themselves for tasks.
    """
    outer = ("SLURM_", "PMI_", "PMIX_")
    return OPEN_MPI_SETTINGS | {name: value for name, value in os.environ.items() if not name.startswith(outer)}


def undo_default_binding() -> None:
    """Let this rank run on all of its launcher's cores, if Open MPI 4 has bound it to fewer without being asked.

    The ranks then share those cores out among themselves.
    """
    asked = (
        "OMPI_MCA_hwloc_base_",
        "OMPI_MCA_rmaps_base_mapping",
        "OMPI_MCA_rmaps_base_cpus",
        "OMPI_MCA_orte_rankfile",
    )
    if "OMPI_MCA_orte_bound_at_launch" in os.environ and not any(name.startswith(asked) for name in os.environ):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
