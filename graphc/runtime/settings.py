"""This module holds the settings that say where and how a program runs."""

from dataclasses import dataclass, field
from functools import cached_property

from graphc.runtime.cpu import Cpu
from graphc.runtime.device import Device
from graphc.runtime.host import usable_cores


@dataclass(frozen=True)
class Settings:
    """Says where and how a program runs: on which device, on how many threads, and with which options of the
    runtime.
    """

    device: Device = field(default_factory=Cpu)
    threads: int | None = None
    tf32: bool = False
    cuda_graph: bool = False
    deterministic: bool = False
    tries_kernels: bool = False  # generated CUDA kernels and cuDNN's engines must have passed the trial
    among_ranks: bool = False
    custom_ops: tuple[str, ...] = ()  # the user's libraries, for islands
    profile: str | None = None  # the path prefix for onnxruntime's traces

    @cached_property
    def session_threads(self) -> int:
        """The number of threads in each session: on the CPU `threads`, or else all usable cores, and on a GPU 1."""
        return self.threads or usable_cores() if self.device.is_host else 1
