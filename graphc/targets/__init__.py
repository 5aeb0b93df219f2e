"""Defines the targets that a graph is lowered for. Each has its lowerings, element types, costs and private ops."""

from graphc.ir.target import Target
from graphc.support.errors import unknown
from graphc.targets.cpu.cpus import cpu_named, this_cpu
from graphc.targets.cpu.target import STOCK_CPU, generating_cpu
from graphc.targets.cuda.target import GENERATING_CUDA, STOCK_CUDA
from graphc.targets.portable import PORTABLE


def target_named(name: str, generating_threads: int = 0, cpu_name: str = "") -> Target:
    """Return the target called `portable`, `cpu` or `cuda`.

    `generating_threads` is how many of the host's threads will run or launch generated kernels; 0 asks for stock
    kernels. The CPU's generated kernels are for the kind of CPU that `cpu_name` names, or else for this machine.
    """
    cpu = STOCK_CPU
    if generating_threads and name == "cpu":
        cpu = generating_cpu(cpu_named(cpu_name, generating_threads) if cpu_name else this_cpu(generating_threads))
    targets = {"portable": PORTABLE, "cpu": cpu, "cuda": GENERATING_CUDA if generating_threads else STOCK_CUDA}
    if name not in targets:
        raise unknown("target", name, targets)
    return targets[name]
