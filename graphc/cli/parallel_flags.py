"""Declares the flags that choose how ranks share the work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from typer import BadParameter, Option

from graphc.support.units import parse_bytes

if TYPE_CHECKING:
    from graphc.driver.ranks.modes import Parallel

Mode = Annotated[
    Literal["data", "shard-optimizer", "semi-auto", "auto"] | None,
    Option(
        metavar="MODE",
        help="How to split the work: data, the default; shard-optimizer, which is data with the optimizer's state "
        "split too; semi-auto; or auto.",
    ),
]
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
    """Return the parallel mode that `--parallel` names, by default data parallelism. `latency` is in microseconds."""
    from graphc.driver.ranks.modes import Auto, DataParallel, SemiAuto

    if name in (None, "data", "shard-optimizer"):
        return DataParallel(sync_bn, grad_reduce, shard_optimizer=name == "shard-optimizer")
    if grad_reduce != "mean":
        raise BadParameter("it applies only to data parallelism", param_hint="--grad-reduce")
    return SemiAuto() if name == "semi-auto" else Auto(parse_bytes(bandwidth), latency * 1e-6)
