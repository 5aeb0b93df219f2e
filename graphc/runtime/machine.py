"""Executes plans over one arena and one copy of the weights and variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from graphc.backend.segments import PACKED_BYTES, Segment, cut
from graphc.ir import Array, Graph, Node, Sizes, TensorType, Weight
from graphc.ir.keys import CHECK
from graphc.ops.collectives import AllReduceStart, AllReduceWait, Collective, GatherUpdates
from graphc.ops.indexing import Gather
from graphc.ops.opaque import Island
from graphc.ops.pause import Pause
from graphc.plan import Plan
from graphc.runtime.bindings import Bindings
from graphc.runtime.calls import Addresses, CallTable, CpuCallTable
from graphc.runtime.checks import IndexChecks, RefusedDataError
from graphc.runtime.cuda.calls import GpuCallTable, Handles, handles_for
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.cuda.transfers import Transfers
from graphc.runtime.host import compiling, release_free_memory, usable_cores
from graphc.runtime.islands import IslandSession
from graphc.runtime.libraries import libraries
from graphc.runtime.memory import Block, Slot, map_table, upload
from graphc.runtime.messages import Messages
from graphc.runtime.sessions import open_segment, without_waiting
from graphc.runtime.settings import Device, Settings
from graphc.runtime.world import world
from graphc.support.errors import GraphcError
from graphc.support.signals import held, released

NO_SIZES: Sizes = {}  # for a plan that leaves none open
ALL = slice(None)
Meanwhile = Callable[[], None]
MANY_NODES, MANY_BYTES = 100, 1 << 20  # compiling a plan with fewer leaves little memory behind
LOADED_PLANS = 16  # each holds sessions and their threads; the least recently used one goes
PLANS_OF_A_STAGE = 6  # more, for each further stage of a program


@dataclass
class _Loaded:
    """A plan's sessions, and their bindings to one arena."""

    segments: list[Segment]
    sessions: list[Any]
    islands: dict[Node, IslandSession]
    checks: IndexChecks
    make_calls: Callable[[Addresses, Block], CallTable] | None  # if it has generated kernels
    replays: bool  # whether onnxruntime is to capture it
    bindings: Bindings | None = None
    captured: bool = False  # by onnxruntime, as a CUDA graph


class Machine:
    """The memory and the sessions of one program. One thread at a time may use it."""

    def __init__(self, settings: Settings, stages: int = 1) -> None:
        self.settings = settings
        self._most_loaded = LOADED_PLANS + PLANS_OF_A_STAGE * (stages - 1)
        self.stream = Stream(gpu_at(settings.device.index)) if settings.device.kind == "cuda" else None
        self._transfers = self.stream and Transfers(self.stream, settings.threads or usable_cores())
        self._messages = Messages(world(), self.stream) if settings.among_ranks else None
        self.skips_buckets = False  # in a run whose summed gradients nothing reads
        self.variables: dict[str, Slot] = {}
        self.weights: dict[str, Slot] = {}
        self.arena: Block | None = None
        self._scratch = Block(Device(), 0)  # of generated kernels
        self.loaded: dict[Plan, _Loaded] = {}
        self._sessions: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._handles: Handles | None = None  # once a plan has generated CUDA kernels
        # onnxruntime captures a CUDA graph for each calling thread, so one thread makes all such calls.
        self._runner = ThreadPoolExecutor(1)

    def load(self, plan: Plan, sizes: Sizes = NO_SIZES) -> _Loaded:
        """Make a verified plan ready to run, at sizes that it admits."""
        loaded = self.loaded.pop(plan, None)
        if loaded is None:
            with released():
                loaded = self._open(plan)
        self.loaded[plan] = loaded
        if not loaded.bindings or loaded.bindings.sizes != sizes:
            with held():  # half of this would leave addresses in memory that is gone
                self._bind(plan, loaded, sizes)
        return loaded

    def _bind(self, plan: Plan, loaded: _Loaded, sizes: Sizes) -> None:
        if len(self.loaded) > self._most_loaded:
            self.unload(next(iter(self.loaded)))
        if self.arena is None or self.arena.size < plan.arena_bytes:
            self._grow(plan)
        needed = max(map(plan.generated_scratch_bytes, (sizes, plan.graph.bounds)))
        self._make_scratch(max(needed, 1) if plan.generated else 0)  # its device is that of the kernels' constants
        if loaded.bindings is None:
            addresses = self._addresses(plan)
            calls = loaded.make_calls(addresses, self._scratch) if loaded.make_calls else None
            loaded.bindings = Bindings(plan, loaded.segments, loaded.sessions, addresses, calls)
            if len(plan.graph.nodes) >= MANY_NODES or self.held_bytes() >= MANY_BYTES:
                release_free_memory()  # it walks the whole process's heap
        loaded.checks.bind(sizes)
        loaded.bindings.resize(sizes)

    def _make_scratch(self, size: int) -> None:
        if self._scratch.size < size:
            self._unbind_all()
            self._scratch = Block(Device(), 0)  # so that the old one and the new never both exist
            self._scratch = Block(self.settings.device, size)

    def unload(self, plan: Plan) -> None:
        """Let go of its sessions, and of the weights that no other plan reads."""
        if self.loaded.pop(plan, None):
            read = {key for loaded in self.loaded.values() for key in _bound_weights(loaded.segments)}
            self.weights = {key: slot for key, slot in self.weights.items() if key in read}
            if not self.loaded:  # its sessions' packed weights must be gone before the next plan loads its own
                release_free_memory()

    def checks_after_a_run(self, plan: Plan) -> bool:
        """Say whether this loaded plan has a check that only its run can answer."""
        return bool(self.loaded[plan].checks.after_run)

    def held_bytes(self) -> int:
        slots = (*self.variables.values(), *self.weights.values())
        return sum(slot.type.nbytes for slot in slots) + (self.arena.size if self.arena else 0) + self._scratch.size

    def run(
        self, plan: Plan, feeds: Mapping[str, Array], sizes: Sizes = NO_SIZES, meanwhile: Meanwhile | None = None
    ) -> dict[str, Array]:
        """`feeds` must have the plan's input types, and have passed its checks.

        `meanwhile` is called on this thread, once the feeds have been read and while another runs the kernels.
        """
        loaded = self.load(plan, sizes)
        if loaded.replays and not loaded.captured:
            # The capturing call applies three updates and reads inputs that it has overwritten: undo it.
            before = {key: self.variables[key].read() for key in plan.graph.updates}
            try:
                self._run(loaded, feeds, checks=False)
            finally:
                for key, array in before.items():
                    self.variables[key].write(array)
            loaded.captured = True
        return self._run(loaded, feeds, meanwhile)

    def run_in_place(self, plan: Plan) -> dict[str, Slot]:
        """Run a plan that has no inputs, and return where its outputs lie until the next run."""
        loaded = self.load(plan)
        assert loaded.bindings
        with self._running():
            self._run_segments(loaded, loaded.bindings)
        return loaded.bindings.outputs

    def _run(
        self, loaded: _Loaded, feeds: Mapping[str, Array], meanwhile: Meanwhile | None = None, checks: bool = True
    ) -> dict[str, Array]:
        bindings = loaded.bindings
        assert bindings
        send, receive = (self._transfers.send, self._transfers.receive) if self._transfers else (Slot.write, Slot.read)
        with self._running(), bindings.writing_outputs_apart() as apart:
            for name, slot in bindings.inputs.items():
                send(slot, feeds[name])
            if loaded.replays or meanwhile:
                self._run_apart(loaded, bindings, meanwhile)
            else:
                self._run_segments(loaded, bindings)
            outputs = ((name, slot) for name, slot in bindings.outputs.items() if not name.startswith(CHECK))
            results = {name: apart[name] if name in apart else receive(slot) for name, slot in outputs}
        self._check_indices(loaded, loaded.checks.after_run if checks else ())
        return results

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Let the block run kernels, and word their failure. When it ends, the GPU has finished all of them."""
        try:
            if self.stream:
                self.stream.gpu.make_current()
            try:
                yield
            except BaseException:
                if self._transfers:
                    with suppress(GraphcError):  # the first failure says more
                        self._transfers.finish()
                raise
            if self._transfers:
                self._transfers.finish()
        except Exception as error:
            if self._messages:  # the other ranks are in the middle of this step
                self._messages.world.fail(f"the model failed while running: {error}")
            kind = RefusedDataError if isinstance(error, RefusedDataError) else GraphcError
            raise kind(f"the model failed while running: {error}") from None

    def _check_indices(self, loaded: _Loaded, names: Iterable[str]) -> None:
        assert loaded.bindings
        for name in names:
            loaded.checks.check_slot(loaded.checks.after_run[name], loaded.bindings.outputs[name])

    def _run_segments(self, loaded: _Loaded, bindings: Bindings, part: slice = ALL) -> None:
        if self.stream:  # this may be another thread
            self.stream.gpu.make_current()
        if not part.start:
            bindings.before_run()
        for segment, session, binding in zip(
            loaded.segments[part], loaded.sessions[part], bindings.of_sessions[part], strict=True
        ):
            if session:
                _run_session(session, binding, segment, self.stream and without_waiting())
            if self._messages:
                self._messages.poll()
            for node in segment.then:
                if self.skips_buckets and isinstance(node.op, AllReduceStart | AllReduceWait | GatherUpdates):
                    continue
                if isinstance(node.op, Collective):
                    assert self._messages
                    self._messages.run(node.op, bindings.operands[node][0], bindings.results[node][0])
                elif isinstance(node.op, Island):
                    if self.stream:
                        self.stream.synchronize()
                    _run_between(loaded.islands[node], bindings.operands[node], bindings.results[node])

    def _run_apart(self, loaded: _Loaded, bindings: Bindings, meanwhile: Meanwhile | None) -> None:
        if self._transfers and meanwhile:  # which may write the next feeds where these lie
            self._transfers.finish()
        running = self._runner.submit(self._run_segments, loaded, bindings)
        try:
            if meanwhile:
                meanwhile()
        finally:
            running.result()

    @compiling()
    def _open(self, plan: Plan) -> _Loaded:
        try:
            return self._open_segments(plan, packs=self.settings.device.kind == "cpu")
        except OSError:  # there is no room for a temporary file, and unpacked weights are only slower
            return self._open_segments(plan, packs=False)

    def _open_segments(self, plan: Plan, packs: bool) -> _Loaded:
        graph, device = plan.graph, self.settings.device
        # Each session has threads of its own, so with more than one the plan stays in one piece.
        segments = cut(
            plan, device.kind == "cpu", packs, whole=self.settings.session_threads > 1, joins=not self.settings.profile
        )
        # The runs that capture go through wrong values, on which an island could fail.
        replays = self.settings.cuda_graph and device.kind == "cuda" and not graph.has(Island)
        settings = replace(self.settings, cuda_graph=replays)
        make_calls = self._compile(plan, segments) if plan.generated else None
        sessions: list[Any] = []
        for segment in segments:
            if not self._messages and any(isinstance(node.op, Collective) for node in segment.then):
                raise GraphcError("this plan sends messages, so it runs only on several ranks")
            if not segment.kernels:
                sessions.append(None)
                continue
            # On the CPU, plans share a session and so its packed weights. cuDNN plans for one shape.
            key = (segment.model, tuple(segment.packed.values())) if device.kind == "cpu" else object()
            session = self._sessions.get(key) or open_segment(
                segment, graph.weights, settings, len(segments) > 1, self.stream
            )
            sessions.append(self._sessions.setdefault(key, session))
            if segment.packed:
                release_free_memory()
        for key in _large_tables(plan) - self.weights.keys() if packs else ():
            self.weights[key] = map_table(graph.weights[key])
        bound = {key: graph.weights[key] for key in _bound_weights(segments) if key not in self.weights}
        self.weights.update(upload(device, bound))
        self.hold_variables(graph)
        islands = {node: self.island(node, graph) for node in plan.kernels if isinstance(node.op, Island)}
        return _Loaded(segments, sessions, islands, IndexChecks(graph), make_calls, replays)

    def _compile(self, plan: Plan, segments: list[Segment]) -> Callable[[Addresses, Block], CallTable]:
        if plan.target.on_cpu:
            return partial(CpuCallTable, plan, libraries().addresses(each.source for each in plan.generated.values()))
        self._handles = self._handles or handles_for(self.settings, self.stream)
        self._handles.gpu.load(plan.generated.values())
        return partial(GpuCallTable, plan, self._handles, [row for segment in segments for row in segment.rows])

    def island(self, node: Node, graph: Graph) -> IslandSession:
        """Plans share one for as long as any holds it."""
        settings = replace(self.settings, cuda_graph=False)
        key = (cast(Island, node.op).fragment, *(x.op if x.is_constant else None for x in node.inputs))
        session: IslandSession = self._sessions.get(key) or IslandSession(node, graph.weights, settings)
        self._sessions[key] = session
        return session

    def hold_variables(self, graph: Graph) -> None:
        new = {key: graph.weights[key] for key in graph.variables if key not in self.variables}
        self.variables.update(upload(self.settings.device, new))

    def _grow(self, plan: Plan) -> None:
        """Replace the arena with one that fits `plan`. The old one goes first, so that both never exist."""
        self.arena = None
        self._unbind_all()
        self.arena = Block(self.settings.device, plan.arena_bytes)

    def _unbind_all(self) -> None:
        for plan, loaded in list(self.loaded.items()):
            loaded.bindings = None
            if loaded.captured:  # its addresses are recorded for good
                del self.loaded[plan]

    def _addresses(self, plan: Plan) -> Addresses:
        assert self.arena is not None
        addresses = {}
        for node in plan.graph.nodes:
            if isinstance(node.op, Weight) and (slot := self.weights.get(node.op.key)):
                addresses[node] = slot.block, slot.offset
            elif node in plan.places:
                variable, offset = plan.address(node)
                home = None if variable is None else self.variables[variable]
                addresses[node] = (home.block, home.offset + offset) if home else (self.arena, offset)
        return addresses


def _run_session(session: Any, binding: Any, segment: Segment, options: Any) -> None:
    try:
        session.run_with_iobinding(binding, options)
    except Exception as error:  # onnxruntime stops at the kernel that fails, and names it
        if any(f"Name:'{name}'" in str(error) for name in segment.opaque):
            raise RefusedDataError(str(error)) from None
        raise


def _run_between(island: IslandSession, operands: list[Slot], results: Mapping[int, Slot]) -> None:
    try:
        arrays = island.run([slot.view if isinstance(slot.view, np.ndarray) else slot.read() for slot in operands])
    except GraphcError as error:
        raise RefusedDataError(error.message) from None
    for index, slot in results.items():
        if arrays[index].shape != slot.type.shape:
            raise RefusedDataError(f"an island gave {TensorType.of(arrays[index])} for {slot.type}")
        slot.write(arrays[index])


def _large_tables(plan: Plan) -> set[str]:
    """The weights of which a run reads only some rows, as of an embedding."""
    reads = [(x, isinstance(node.op, Gather)) for node in plan.kernels for x in node.inputs if isinstance(x.op, Weight)]
    tables = {x for x, _ in reads if x.type.nbytes > PACKED_BYTES} - {x for x, picks in reads if not picks}
    return {cast(Weight, x.op).key for x in tables}


def _bound_weights(segments: Iterable[Segment]) -> list[str]:
    read: list[Node] = []
    for segment in segments:
        read += [*(port.node for port in segment.inputs), *(x for node in segment.generated for x in node.inputs)]
        read += [x for node in segment.then if isinstance(node.op, Pause) for x in node.inputs]
    return [node.op.key for node in read if isinstance(node.op, Weight)]
