"""The targets. Each holds its lowerings, capabilities and costs, with its private ops beside it."""

from graphc.ir.target import Target
from graphc.support.errors import unknown
from graphc.targets.cpu.target import STOCK_CPU, generating_cpu
from graphc.targets.cuda.target import GENERATING_CUDA, STOCK_CUDA
from graphc.targets.portable import PORTABLE


def target_named(name: str, generating_threads: int = 0) -> Target:
    """A target has generated kernels if it is told how many of the host's threads will run or launch them."""
    cpu = generating_cpu(generating_threads) if generating_threads else STOCK_CPU
    targets = {"portable": PORTABLE, "cpu": cpu, "cuda": GENERATING_CUDA if generating_threads else STOCK_CUDA}
    if name not in targets:
        raise unknown("target", name, targets)
    return targets[name]
