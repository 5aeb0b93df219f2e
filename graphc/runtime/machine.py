"""Executes plans over one arena and one copy of the weights and variables."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakValueDictionary

from graphc.backend.segments import Segment, cut
from graphc.errors import GraphcError
from graphc.ir import Array, Node, Weight
from graphc.ir.keys import CHECK
from graphc.ops.collectives import Collective
from graphc.plan import Plan
from graphc.runtime.checks import IndexChecks, check
from graphc.runtime.host import collector_paused, release_free_memory
from graphc.runtime.memory import Block, Slot, upload
from graphc.runtime.messages import Messages
from graphc.runtime.sessions import Settings, open_segment
from graphc.runtime.world import world

LOADED_PLANS = 16  # each holds sessions and their threads; the least recently used one goes


@dataclass
class _Loaded:
    """A plan's sessions, and their bindings to one arena."""

    segments: list[Segment]
    sessions: list[Any]
    checks: IndexChecks
    bindings: list[Any] = field(default_factory=list)
    collectives: list[list[tuple[Collective, Slot, Slot]]] = field(default_factory=list)  # after each session
    inputs: dict[str, Slot] | None = None  # None until bound
    outputs: dict[str, Slot] = field(default_factory=dict)
    captured: bool = False  # as a CUDA graph


class Machine:
    """The memory and the sessions of one program. One thread at a time may use it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._messages = Messages(world()) if settings.among_ranks else None
        self.variables: dict[str, Slot] = {}
        self.weights: dict[str, Slot] = {}
        self.arena: Block | None = None
        self.loaded: dict[Plan, _Loaded] = {}
        self._sessions: WeakValueDictionary[object, Any] = WeakValueDictionary()
        # onnxruntime captures a CUDA graph for each calling thread, and runs the model thrice to do so.
        self._replayer = ThreadPoolExecutor(1) if settings.cuda_graph and settings.device.kind == "cuda" else None

    def load(self, plan: Plan) -> _Loaded:
        """Make a verified plan ready to run."""
        loaded = self.loaded.pop(plan, None) or self._open(plan)
        self.loaded[plan] = loaded
        if len(self.loaded) > LOADED_PLANS:
            del self.loaded[next(iter(self.loaded))]
        if self.arena is None or self.arena.size < plan.arena_bytes:
            self._grow(plan)
        if loaded.inputs is None:
            self._bind(plan, loaded)
            release_free_memory()
        return loaded

    def held_bytes(self) -> int:
        slots = (*self.variables.values(), *self.weights.values())
        return sum(slot.type.nbytes for slot in slots) + (self.arena.size if self.arena else 0)

    def run(self, plan: Plan, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """`feeds` must have the plan's input types, and have passed its checks."""
        if self._replayer:
            return self._replayer.submit(self._replay, plan, feeds).result()
        return self._run(self.load(plan), feeds)

    def _run(self, loaded: _Loaded, feeds: Mapping[str, Array]) -> dict[str, Array]:
        assert loaded.inputs is not None
        for name, slot in loaded.inputs.items():
            slot.write(feeds[name])
        try:
            for session, binding, then in zip(loaded.sessions, loaded.bindings, loaded.collectives, strict=True):
                if session:
                    session.run_with_iobinding(binding)
                if self._messages:
                    self._messages.poll()
                    for op, x, y in then:
                        self._messages.run(op, x, y)
        except Exception as error:
            if self._messages:  # the other ranks are in the middle of this step
                self._messages.world.fail(f"the model failed while running: {error}")
            raise GraphcError(f"the model failed while running: {error}") from None
        for name, node in loaded.checks.after_run.items():
            try:
                check(node, loaded.outputs[name].read())
            except GraphcError as error:
                if self._messages:  # the other ranks may have seen nothing wrong
                    self._messages.world.fail(str(error))
                raise
        return {name: slot.read() for name, slot in loaded.outputs.items() if not name.startswith(CHECK)}

    def _replay(self, plan: Plan, feeds: Mapping[str, Array]) -> dict[str, Array]:
        loaded = self.load(plan)
        if not loaded.captured:
            # The capturing call applies three updates and reads inputs that it has overwritten: undo it.
            before = {key: self.variables[key].read() for key in plan.graph.updates}
            try:
                self._run(loaded, feeds)
            finally:
                for key, array in before.items():
                    self.variables[key].write(array)
            loaded.captured = True
        return self._run(loaded, feeds)

    @collector_paused()
    def _open(self, plan: Plan) -> _Loaded:
        try:
            return self._open_segments(plan, packs=self.settings.device.kind == "cpu")
        except OSError:  # there is no room for a temporary file, and unpacked weights are only slower
            return self._open_segments(plan, packs=False)

    def _open_segments(self, plan: Plan, packs: bool) -> _Loaded:
        graph, device = plan.graph, self.settings.device
        # Each session has threads of its own, so with more than one the plan stays in one piece.
        segments = cut(plan, device.kind == "cpu", packs, whole=self.settings.session_threads > 1)
        sessions: list[Any] = []
        for segment in segments:
            if segment.then and not self._messages:
                raise GraphcError("this plan sends messages, so it runs only on several ranks")
            if not segment.kernels:
                sessions.append(None)
                continue
            # On the CPU, batch sizes share a session and so its packed weights. cuDNN plans for one shape.
            key = (segment.model, tuple(segment.packed.values())) if device.kind == "cpu" else object()
            session = self._sessions.get(key) or open_segment(segment, graph.weights, self.settings, len(segments) > 1)
            sessions.append(self._sessions.setdefault(key, session))
            if segment.packed:
                release_free_memory()
        bound = [
            port.node.op.key for segment in segments for port in segment.inputs if isinstance(port.node.op, Weight)
        ]
        for store, keys in (self.weights, bound), (self.variables, graph.variables):
            store.update(upload(device, {key: graph.weights[key] for key in keys if key not in store}))
        return _Loaded(segments, sessions, IndexChecks(graph))

    def _grow(self, plan: Plan) -> None:
        """Replace the arena with one that fits `plan`. The old one goes first, so that both never exist."""
        self.arena = None
        for other, loaded in list(self.loaded.items()):
            loaded.bindings, loaded.collectives, loaded.inputs, loaded.outputs = [], [], None, {}
            if loaded.captured:  # its addresses are recorded for good
                del self.loaded[other]
        self.arena = Block(self.settings.device, plan.arena_bytes)

    def _locate(self, plan: Plan, node: Node) -> tuple[Block, int]:
        if isinstance(node.op, Weight):
            return self.weights[node.op.key].block, self.weights[node.op.key].offset
        variable, offset = plan.address(node)
        if variable is None:
            assert self.arena is not None
            return self.arena, offset
        return self.variables[variable].block, self.variables[variable].offset + offset

    def _bind(self, plan: Plan, loaded: _Loaded) -> None:
        bindings = [session and session.io_binding() for session in loaded.sessions]
        for segment, binding in zip(loaded.segments, bindings, strict=True):
            for ports, is_output in (segment.inputs, False), (segment.outputs, True):
                for port in ports:
                    block, offset = self._locate(plan, port.node)
                    block.bind(binding, port.name, offset, port.type, is_output)
        loaded.bindings = bindings

        def slot(node: Node) -> Slot:
            return Slot(*self._locate(plan, node), node.type)

        loaded.collectives = [
            [(cast(Collective, n.op), slot(n.inputs[0]), slot(n)) for n in s.then] for s in loaded.segments
        ]
        loaded.outputs, loaded.inputs = (
            {name: slot(node) for name, node in nodes.items()} for nodes in (plan.graph.outputs, plan.graph.inputs)
        )
