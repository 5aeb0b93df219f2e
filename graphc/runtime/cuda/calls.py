"""This module fills the table that tells the custom op what to launch on CUDA.

Each kernel or library call is prepared as a list of C calls, which the custom op makes on the program's stream with no
Python in between. Once the sizes have stayed for a few runs, a CUDA graph replaces each row of kernels.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Sequence

import numpy as np

from graphc.backend.segments import ENTRY_HEAD
from graphc.ir import Node, Sizes
from graphc.plan import Plan
from graphc.runtime.calls import Addresses, CallTable
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.capture import CudaGraph, Work
from graphc.runtime.cuda.cudnn import Engine
from graphc.runtime.cuda.cudnn_operations import problem_of
from graphc.runtime.cuda.engines import OWN_KERNEL, Engines, NoEngineError
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.cuda.verdicts import CAPTURE, key_of, verdicts_on
from graphc.runtime.device import Block
from graphc.runtime.host import compiling
from graphc.runtime.settings import Settings
from graphc.support.errors import require
from graphc.targets.cuda.library_ops import LibraryOp

MOST_ARGUMENTS = 24  # of a call, as in shim.c
RUNS_BEFORE_CAPTURE = 2  # at the same sizes; a capture takes as long as several runs
LEAST_CAPTURED = 3  # kernels in a row; fewer launch as fast without a CUDA graph
THE_LIBRARIES = 0, 1  # memory that no tensor has. Each library call "writes" it, since their handles have state


class Handles:
    """Holds what one program's generated kernels need of its GPU: the stream, the engines and the trial's verdicts.

    `verdicts` is None if the program runs its kernels without a trial.
    """

    def __init__(self, settings: Settings, stream: Stream) -> None:
        self.settings, self.stream, self.gpu = settings, stream, stream.gpu
        self.engines = Engines(settings, self.gpu)
        self.verdicts = verdicts_on(self.gpu) if settings.tries_kernels else None

    @property
    def captures(self) -> bool:
        """Whether graphc records CUDA graphs of its own, which must have passed the trial.

        It does not in a profile, or with `cuda_graph`, where onnxruntime records the whole run.
        """
        is_proven = self.verdicts is not None and self.verdicts.has_passed(CAPTURE)
        return is_proven and not self.settings.cuda_graph and not self.settings.profile


class UntriedSizeError(NoEngineError):
    """The engines that passed the trial at a range's bounds do not take a library call at some sizes in it."""


class GpuCallTable(CallTable):
    """Holds the table of calls to CUDA kernels and to NVIDIA's libraries.

    An entry starts with the address of its prepared calls, the entry's length, and the number of those calls. The rest
    is what a launch is given: the address of the kernel's one parameter, and then that parameter, which is the
    scratch's address followed by the kernel's arguments.
    """

    def __init__(
        self, plan: Plan, handles: Handles, rows: Sequence[Sequence[Node]], addresses: Addresses, scratch: Block
    ) -> None:
        """Each of the `rows` holds generated kernels that the custom op launches with nothing in between."""
        super().__init__(plan, addresses, scratch)
        self._handles, self._rows, self._runs = handles, rows, 0
        self.calls: dict[Node, list[nvidia.Call]] = {}
        self._held: list[object] = []  # all that the table points to

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        self._handles.gpu.make_current()
        self._held, self._sizes, self._runs = [], sizes, 0
        proven = {node: self._proven_engines(node) for node in self.entries if isinstance(node.op, LibraryOp)}
        own = (problem_of(node, {}, {}) for node, engines in proven.items() if engines and engines[0] == OWN_KERNEL)
        self._handles.gpu.load(filter(None, map(self._handles.engines.own_kernel, own)))  # together, which is faster
        for node, entry in self.entries.items():
            self.array[entry.start + 3 : entry.start + ENTRY_HEAD] = (
                self._address(entry.start + 4),
                self.scratch.address,
            )
            self.calls[node] = self._library_calls(node, proven[node]) if node in proven else self._launches(node)
            self._enter(entry, self.calls[node], node.describe())

    def before_run(self) -> None:
        """Count a run. Once the sizes have stayed for a few runs, replace each row of kernels with one CUDA graph.

        That happens only if the handles allow captures. A row whose capture fails keeps its launches, with no error.
        """
        self._runs += 1
        if self._runs != RUNS_BEFORE_CAPTURE + 1 or not self._handles.captures:
            return
        for row in self._rows:
            # A capture fails if another thread waits for the whole GPU meanwhile. The launches then stay.
            with contextlib.suppress(nvidia.StatusError), compiling():
                self._capture(row)

    def _capture(self, row: Sequence[Node]) -> None:
        """Record a row that has enough kernels as a CUDA graph, and make its first entry launch that and span
        the row.
        """
        if len(nodes := [node for node in row if self.calls[node]]) >= LEAST_CAPTURED:
            graph = CudaGraph(self._handles.stream, [self._work(node) for node in nodes])
            self._held.append(graph)
            entries = range(self.entries[row[0]].start, self.entries[row[-1]].stop)
            self._enter(entries, [graph.launch], f"{len(nodes)} kernels from {nodes[0].describe()} on")

    def _enter(self, entry: range, calls: Iterable[nvidia.Call], purpose: str) -> None:
        """Write the start of an entry, so that the custom op makes these calls. `purpose` names them in an error."""
        prepared = np.array([self._prepared(call, purpose) for call in calls], np.int64)
        self._held.append(prepared)
        self.array[entry.start : entry.start + 3] = prepared.ctypes.data, len(entry), len(prepared)

    def _address(self, slot: int) -> int:
        return int(self.array.ctypes.data) + slot * self.array.itemsize

    def _tensor_addresses(self, node: Node) -> list[int]:
        """Return the addresses of a kernel's operands, and then those of its results."""
        first = self.entries[node].start + ENTRY_HEAD
        return list(self.array[first : first + len(node.inputs) + len(node.types)].tolist())

    def _work(self, node: Node) -> Work:
        """Return a kernel's calls with the memory that they read and write, from which a CUDA graph takes its order."""
        sizes = (type.bind(self._sizes).nbytes for type in (*node.input_types, *node.types))
        spans = list(zip(self._tensor_addresses(node), sizes, strict=True))
        reads, writes = spans[: len(node.inputs)], spans[len(node.inputs) :]
        if isinstance(node.op, LibraryOp):
            workspace, _ = reads.pop()  # an engine may write all the workspace that the plan has at its bounds
            writes += [(workspace, self.plan.graph.nbytes(node.inputs[-1])), THE_LIBRARIES]
        if self.plan.generated[node].shared_floats != 0:
            writes.append((self.scratch.address, self.scratch.size))
        return Work(self.calls[node], reads, writes)

    def _launches(self, node: Node) -> list[nvidia.Call]:
        kernel, parameters = self.plan.generated[node], self._address(self.entries[node].start + 3)
        return self._handles.gpu.launches(kernel, self._sizes, parameters) if kernel.launches else []

    def _library_calls(self, node: Node, proven: list[Engine] | None) -> list[nvidia.Call]:
        """Return the calls of the first engine that takes a library's node at the present sizes.

        The engines are those in `proven`, or for None all of NVIDIA's. If no proven engine takes these sizes, it raises
        `UntriedSizeError`.
        """
        first, second, workspace, result = self._tensor_addresses(node)
        problem, engines = problem_of(node, self._sizes, self.plan.graph.bounds), self._handles.engines
        allowed = engines.of_libraries(problem) if proven is None else proven
        try:
            prepared = engines.prepare_first(problem, allowed, (first, second, result), workspace)
        except NoEngineError as error:
            raise (error if proven is None else UntriedSizeError(error.message, notes=error.notes)) from None
        self._held.append(prepared.held)
        return prepared.calls

    def _proven_engines(self, node: Node) -> list[Engine] | None:
        """Return the engines that passed the trial for a node: those for the plan's bounds, then those for these sizes.

        Return None if the program runs without a trial, so that any engine will do.
        """
        if (verdicts := self._handles.verdicts) is None:
            return None
        keys = (
            key_of(self.plan, node, sizes, self._handles.settings) for sizes in (self.plan.graph.bounds, self._sizes)
        )
        return [engine for key in dict.fromkeys(keys) if key in verdicts for engine in verdicts[key].engines]

    def _prepared(self, call: nvidia.Call, purpose: str) -> list[int]:
        """Return a call as the numbers of shim.c's `Prepared`.

        Those are the function's address, the address of its name for an error, the index of the argument that is the
        stream or else -1, and the arguments.
        """
        name = ctypes.create_string_buffer(f"{call.name} for {purpose}".encode("ascii", "replace")[:300])
        self._held.append(name)
        function = ctypes.cast(getattr(call.library, call.name), ctypes.c_void_p).value or 0
        stream_at = call.arguments.index(None) if None in call.arguments else -1
        arguments = [x or 0 for x in call.arguments] + [0] * (MOST_ARGUMENTS - len(call.arguments))
        return [function, ctypes.addressof(name), stream_at, *arguments]


def handles_for(settings: Settings, stream: Stream | None) -> Handles:
    """Return new `Handles` on this stream. Raise an error if there is no stream, since the device is then no GPU."""
    require(stream, f"generated CUDA kernels do not run on {settings.device}")
    assert stream
    return Handles(settings, stream)
