"""Chooses the slower kernels that an exact plan may take when the usual kernels do not fit its budget."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from graphc.driver.compiling.options import Options
from graphc.ir import Graph
from graphc.ops.convolution import Convolution
from graphc.plan import Plan
from graphc.targets.cuda.library_ops import Workspace
from graphc.targets.cuda.target import STOCK_CUDA

WINOGRAD_PASS = "select-algorithms"


class Fallback(NamedTuple):
    """Holds the options with which a plan that exceeds its budget is made again."""

    options: Options
    reason: str  # what the budget has no room for, and what the user loses
    lasts: bool  # whether the program's later plans take these options too


def without_workspaces(plan: Plan, options: Options) -> Fallback | None:
    """Return the fallback to stock CUDA kernels, or None if the plan holds no workspace of NVIDIA's libraries."""
    if not plan.graph.has(Workspace):
        return None
    reason = "the workspaces of cuDNN and cuBLAS; stock kernels take longer, and their workspaces lie outside the plan"
    return Fallback(dataclasses.replace(options, target=STOCK_CUDA), reason, lasts=False)


def without_winograd(graph: Graph, options: Options) -> Fallback | None:
    """Return the fallback to direct convolutions, or None if nothing in this optimized graph can get Winograd's larger
    filters.
    """
    if WINOGRAD_PASS not in options.target.passes or WINOGRAD_PASS in options.disabled or not graph.has(Convolution):
        return None
    reason = "the filters of Winograd's convolutions; direct ones take longer and round differently"
    return Fallback(dataclasses.replace(options, disabled=[*options.disabled, WINOGRAD_PASS]), reason, lasts=True)
