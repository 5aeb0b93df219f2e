"""The targets. Each holds its lowerings, capabilities and costs, with its private ops beside it."""

from graphc.errors import unknown
from graphc.ir.target import Target
from graphc.targets.cpu.target import cpu_target
from graphc.targets.cuda import CUDA
from graphc.targets.portable import PORTABLE


def target_named(name: str, block: int = 0) -> Target:
    """`block` is the CPU's channel block, or 0 for no blocked kernels."""
    targets = {"portable": PORTABLE, "cpu": cpu_target(block), "cuda": CUDA}
    if name not in targets:
        raise unknown("target", name, targets)
    return targets[name]
