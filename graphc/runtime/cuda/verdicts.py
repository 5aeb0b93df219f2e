"""This module remembers what the trial has found out about each kernel, engine and library call on a GPU.

The verdicts are kept in the user's cache, so a second process runs no trial until the driver or a library changes.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import onnxruntime as ort

from graphc.ir import Node, Sizes
from graphc.ir.target import GeneratedKernel
from graphc.plan import Plan
from graphc.runtime import cache as user_cache
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn import Engine
from graphc.runtime.cuda.cudnn_operations import problem_of
from graphc.runtime.cuda.gpu import Gpu, gpu_at
from graphc.runtime.kernel_cache import taking_turns
from graphc.runtime.settings import Settings
from graphc.targets.cuda.gemm import gemm_kernel
from graphc.targets.cuda.generate import header

KIND = "verdicts"
EDITION = 1  # of the trial; a stricter one must not take over the verdicts of this one
STREAM, CAPTURE = "stream", "capture"  # the keys of the verdicts on a whole step: as launches, and as CUDA graphs


class Verdict(NamedTuple):
    """Says how a kernel, an engine, a library call or the whole step fared in the trial. An empty `fault` is a pass."""

    fault: str = ""
    engines: tuple[Engine, ...] = ()  # for a library call, the engines that passed, from the fastest on
    microseconds: float = 0
    lasts: bool = True  # if not, as when the GPU was short of memory, only this process remembers it

    @staticmethod
    def from_json(fields: list[Any]) -> Verdict:
        fault, engines, *rest = fields
        return Verdict(fault, tuple(Engine(number, tuple(map(tuple, knobs))) for number, knobs in engines), *rest)


def key_of(plan: Plan, node: Node, sizes: Sizes, settings: Settings) -> str:
    """Return the key of a node's verdict.

    A generated kernel has one key for all sizes, the hash of its source. A library call has a key for each size.
    """
    if (kernel := plan.generated[node]).launches:
        return _key_of_generated(kernel)
    problem, is_open = problem_of(node, sizes, sizes), bool(plan.graph.bounds)
    own = None if is_open else gemm_kernel(*problem, gpu_at(settings.device.index).processors)
    return _digest(repr([problem, is_open, own and own.source, settings.tf32, settings.deterministic]))


@lru_cache(4096)
def _key_of_generated(kernel: GeneratedKernel) -> str:
    return _digest(kernel.source)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class Verdicts(dict[str, Verdict]):
    """Holds the verdicts by key, for one kind of GPU with one version of its driver and of each library."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.setup = {"gpu": gpu.name, "onnxruntime": ort.__version__, **nvidia.versions()}
        self._entry = _digest(repr([self.setup, gpu.processors, nvidia.NVRTC_FLAGS, header(), EDITION]))
        self.reload()

    def has_passed(self, key: str) -> bool:
        return key in self and not self[key].fault

    def reload(self) -> None:
        """Add the verdicts that other processes have stored. This process's own stay, since its programs rest
        on them.
        """
        for key, fields in self._stored().items():
            self.setdefault(key, Verdict.from_json(fields))

    def keep(self, new: Mapping[str, Verdict]) -> None:
        """Add these verdicts, and store those that last in the user's cache."""
        self.update(new)
        with taking_turns(self._entry):
            stored = self._stored() | {key: verdict for key, verdict in new.items() if verdict.lasts}
            user_cache.write(KIND, self._entry, json.dumps(stored).encode())

    def _stored(self) -> dict[str, Any]:
        return dict(json.loads(user_cache.read(KIND, self._entry) or "{}"))


@cache
def verdicts_on(gpu: Gpu) -> Verdicts:
    return Verdicts(gpu)
