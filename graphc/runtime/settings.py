"""Where and how a program runs."""

from dataclasses import dataclass
from functools import cached_property

from graphc.runtime.host import usable_cores


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    @property
    def provider(self) -> str:
        return "CUDAExecutionProvider" if self.kind == "cuda" else "CPUExecutionProvider"


@dataclass(frozen=True)
class Settings:
    device: Device = Device()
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
        return 1 if self.device.kind == "cuda" else self.threads or usable_cores()
