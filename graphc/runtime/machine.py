"""This module runs a program's plans over one arena and one copy of its weights and variables.

Loading a plan cuts it into segments, opens an onnxruntime session for each segment, compiles the generated kernels, and
binds every tensor to its planned address. A run launches the segments in order, and runs the collectives and islands
between them.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, cast
from weakref import WeakValueDictionary

import numpy as np

from graphc.backend.segments import PACKED_BYTES, Segment, cut
from graphc.ir import Array, Graph, Node, Sizes, TensorType, Weight
from graphc.ops.collectives import AllReduceStart, AllReduceWait, Collective, GatherUpdates
from graphc.ops.indexing import Gather
from graphc.ops.opaque import Island
from graphc.ops.pause import Pause
from graphc.plan import Plan
from graphc.runtime.bindings import Bindings
from graphc.runtime.calls import Addresses, CallTable, CpuCallTable
from graphc.runtime.checks import IndexChecks, RefusedDataError
from graphc.runtime.cpu import Cpu
from graphc.runtime.cuda.calls import GpuCallTable, Handles, handles_for
from graphc.runtime.cuda.device import stream_of
from graphc.runtime.device import Block, Queue, Slot
from graphc.runtime.host import compiling, release_free_memory
from graphc.runtime.islands import IslandSession
from graphc.runtime.libraries import libraries
from graphc.runtime.memory import map_table, upload
from graphc.runtime.messages import Messages
from graphc.runtime.sessions import open_segment
from graphc.runtime.settings import Settings
from graphc.runtime.world import world
from graphc.support.errors import GraphcError
from graphc.support.signals import held, released

NO_SIZES: Sizes = {}  # for a plan that has no open sizes
NO_ARRAYS: Mapping[str, Array] = {}
ALL = slice(None)
Meanwhile = Callable[[], None]
MANY_NODES, MANY_BYTES = 100, 1 << 20  # compiling a plan with fewer leaves little memory behind
LOADED_PLANS = 16  # the most that stay loaded, since each holds sessions and their threads
PLANS_OF_A_STAGE = 6  # so many more stay loaded for each further stage of a program


@dataclass
class LoadedPlan:
    """Holds what a machine needs to run one plan: its segments, their sessions, and their bindings to the arena.

    A segment with no kernels has None for a session. `bindings` is None until the plan is bound, and again after the
    memory that it was bound to has been replaced.
    """

    segments: list[Segment]
    sessions: list[Any]
    islands: dict[Node, IslandSession]
    checks: IndexChecks
    make_calls: Callable[[Addresses, Block], CallTable] | None  # None if the plan has no generated kernels
    replays: bool  # whether onnxruntime is to capture the plan as a CUDA graph
    bindings: Bindings | None = None
    captured: bool = False  # whether onnxruntime has done so


class _Running:
    """Surrounds the work on a queue: it activates the queue on entry, and waits for the device on exit.

    Any failure in between is raised as a `GraphcError`. On several ranks a failure aborts all of them.
    """

    def __init__(self, queue: Queue, messages: Messages | None) -> None:
        self._queue, self._messages = queue, messages

    def __enter__(self) -> None:
        try:
            self._queue.activate()
        except Exception as error:
            self._fail(error)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._queue.synchronize()
        except Exception as later:
            if error is None:  # else the first failure says more
                self._fail(later)
        if isinstance(error, Exception):
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        message = f"the model failed while running: {error}"
        if self._messages:  # the other ranks are in the middle of this step
            self._messages.world.fail(message)
        raise (RefusedDataError if isinstance(error, RefusedDataError) else GraphcError)(message) from None


class Machine:
    """Holds the arena, the weights, the variables and the sessions of one program, and runs its plans.

    All plans use the one arena, which grows to fit the largest. The machine reaches its device only through the
    interface in `device.py`. On CUDA its state stays on the GPU, and its copies and kernels all go on one stream.
    Programs that share variables have the same slots in their machines. One thread at a time may use a machine.
    """

    def __init__(self, settings: Settings, stages: int = 1) -> None:
        self.settings = settings
        self._most_loaded = LOADED_PLANS + PLANS_OF_A_STAGE * (stages - 1)
        self.queue = settings.device.new_queue(settings.threads)
        self._messages = Messages(world(), stream_of(self.queue)) if settings.among_ranks else None
        self._running = _Running(self.queue, self._messages)
        self.skips_buckets = False  # set for a run whose summed gradients nothing reads
        self.variables: dict[str, Slot] = {}
        self.weights: dict[str, Slot] = {}
        self.arena: Block | None = None
        self._scratch = Cpu().allocate(0)  # of generated kernels
        self.loaded: OrderedDict[Plan, LoadedPlan] = OrderedDict()  # the last was used most recently
        self._sessions: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._handles: Handles | None = None  # None until a plan has generated CUDA kernels
        # onnxruntime captures a CUDA graph for each calling thread, so one thread makes all such calls.
        self._runner = ThreadPoolExecutor(1)

    def load(self, plan: Plan, sizes: Sizes = NO_SIZES) -> LoadedPlan:
        """Make a verified plan ready to run at sizes that it admits, opening and binding it only where that is needed.

        The plan must have been verified, since onnxruntime checks neither overlaps nor bounds. Loading may unload the
        least recently used plan, and may replace the arena with a larger one, which loses its contents.
        """
        loaded = self.loaded.get(plan)
        if loaded is None:
            with released():
                loaded = self.loaded[plan] = self._open(plan)
        self.loaded.move_to_end(plan)
        if not loaded.bindings or loaded.bindings.sizes != sizes:
            with held():  # an interrupt halfway would leave bindings to memory that is gone
                self._bind(plan, loaded, sizes)
        return loaded

    def _bind(self, plan: Plan, loaded: LoadedPlan, sizes: Sizes) -> None:
        """Bind a loaded plan at these sizes, after growing the arena and the scratch to fit it.

        If too many plans are loaded, the least recently used is unloaded first.
        """
        if len(self.loaded) > self._most_loaded:
            self.unload(next(iter(self.loaded)))
        if self.arena is None or self.arena.size < plan.arena_bytes:
            self._grow(plan)
        needed = max(map(plan.generated_scratch_bytes, (sizes, plan.graph.bounds)))
        # At least one byte, since the table of calls puts the kernels' constants on the scratch's device.
        self._make_scratch(max(needed, 1) if plan.generated else 0)
        if loaded.bindings is None:
            addresses = self._addresses(plan)
            calls = loaded.make_calls(addresses, self._scratch) if loaded.make_calls else None
            loaded.bindings = Bindings(plan, loaded.segments, loaded.sessions, addresses, calls)
            if len(plan.graph.nodes) >= MANY_NODES or self.held_bytes() >= MANY_BYTES:
                release_free_memory()  # not for small plans, since it walks the whole process's heap
        loaded.checks.bind(sizes)
        loaded.bindings.resize(sizes)

    def _make_scratch(self, size: int) -> None:
        """Grow the scratch of the generated kernels to at least `size` bytes. Growing it unbinds every plan."""
        if self._scratch.size < size:
            self._unbind_all()
            self._scratch = Cpu().allocate(0)  # so that the old one and the new never both exist
            self._scratch = self.settings.device.allocate(size)

    def unload(self, plan: Plan) -> None:
        """Drop a plan's sessions, and the weights that no other loaded plan reads."""
        if self.loaded.pop(plan, None):
            read = {key for loaded in self.loaded.values() for key in _bound_weights(loaded.segments)}
            self.weights = {key: slot for key, slot in self.weights.items() if key in read}
            if not self.loaded:  # its sessions' packed weights must be gone before the next plan loads its own
                release_free_memory()

    def checks_after_a_run(self, plan: Plan) -> bool:
        """Say whether this loaded plan has a check that only its run can answer."""
        return bool(self.loaded[plan].checks.after_run)

    def held_bytes(self) -> int:
        """Return the bytes of the variables, the bound weights, the arena and the scratch of the generated kernels."""
        slots = (*self.variables.values(), *self.weights.values())
        return sum(slot.type.nbytes for slot in slots) + (self.arena.size if self.arena else 0) + self._scratch.size

    def run(
        self, plan: Plan, feeds: Mapping[str, Array], sizes: Sizes = NO_SIZES, meanwhile: Meanwhile | None = None
    ) -> dict[str, Array]:
        """Run a plan and return its outputs. `feeds` must have the plan's input types, and have passed its checks.

        The plan is loaded if need be, and its updates change the machine's variables. A bad index that only the run
        computes raises `RefusedDataError`. `meanwhile` is called once on this thread, after the feeds have been read
        and while another thread runs the kernels.
        """
        loaded = self.load(plan, sizes)
        assert loaded.bindings
        if loaded.replays and not loaded.captured:
            self._capture(plan, loaded, feeds)
        if loaded.bindings.large_outputs:
            with loaded.bindings.writing_outputs_apart() as apart:
                results = self._compute(loaded, feeds, meanwhile, apart)
        else:
            results = self._compute(loaded, feeds, meanwhile, NO_ARRAYS)
        if loaded.checks.after_run:
            self._check_indices(loaded, loaded.checks.after_run)
        return results

    def run_in_place(self, plan: Plan) -> dict[str, Slot]:
        """Run a plan that has no inputs, and return the slots of its outputs, which are valid until the next run.

        Unlike `run`, it checks none of the indices that the plan computes.
        """
        loaded = self.load(plan)
        assert loaded.bindings
        with self._running:
            self._run_segments(loaded, loaded.bindings)
        return loaded.bindings.outputs

    def _capture(self, plan: Plan, loaded: LoadedPlan, feeds: Mapping[str, Array]) -> None:
        """Have onnxruntime capture the plan as a CUDA graph, and leave the variables as they were.

        The capture runs the model three times, so it applies three updates and reads inputs that it has overwritten.
        Its results are therefore dropped, and the variables are restored.
        """
        before = {key: self.variables[key].read() for key in plan.graph.updates}
        try:
            self._compute(loaded, feeds, None, NO_ARRAYS)
        finally:
            for key, array in before.items():
                self.variables[key].write(array)
        loaded.captured = True

    def _compute(
        self, loaded: LoadedPlan, feeds: Mapping[str, Array], meanwhile: Meanwhile | None, apart: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Send the feeds, run the kernels of a bound plan, and return all of its outputs by name.

        `meanwhile`, if given, is called once with no arguments, after the feeds have been read and while another thread
        runs the kernels. `apart` holds, by name, the arrays that the kernels are already bound to write outputs into.
        Those are returned as they are, and the other outputs are copied into new arrays.
        """
        bindings, queue, results = loaded.bindings, self.queue, {}
        assert bindings
        with self._running:
            for name, slot in bindings.inputs.items():
                queue.send(slot, feeds[name])
            if loaded.replays or meanwhile:
                self._run_on_another_thread(loaded, bindings, meanwhile)
            else:
                self._run_segments(loaded, bindings)
            for name, slot in bindings.outputs.items():
                results[name] = apart[name] if name in apart else queue.receive(slot)
        return results

    def _check_indices(self, loaded: LoadedPlan, names: Iterable[str]) -> None:
        """Apply the named checks to the indices that the run has computed. A bad index raises `RefusedDataError`."""
        assert loaded.bindings
        for name in names:
            loaded.checks.check_slot(loaded.checks.after_run[name], loaded.bindings.checked[name])

    def _run_segments(self, loaded: LoadedPlan, bindings: Bindings, part: slice = ALL) -> None:
        """Launch this part of the plan's segments in order, each followed by its collectives and islands.

        Messages in flight are polled after each segment. The failure of an opaque node raises `RefusedDataError`.
        """
        if not part.start:
            bindings.before_run()
        for segment, session, binding in bindings.segments[part]:
            try:
                if session:
                    self.queue.launch(session, binding)
            except Exception as error:  # onnxruntime stops at the kernel that fails, and names it
                if any(f"Name:'{name}'" in str(error) for name in segment.opaque):
                    raise RefusedDataError(str(error)) from None
                raise
            if self._messages:
                self._messages.poll()
            for node in segment.then:
                self._run_between(loaded, node, bindings.operands[node], bindings.results[node])

    def _run_between(self, loaded: LoadedPlan, node: Node, operands: list[Slot], results: Mapping[int, Slot]) -> None:
        """Run a collective or an island that stands between two segments. For a pause, do nothing.

        `results` holds the slots of the node's results, by their indices. While `skips_buckets` is set, the collectives
        that sum buckets of gradients or gather updates are skipped.
        """
        if self.skips_buckets and isinstance(node.op, AllReduceStart | AllReduceWait | GatherUpdates):
            return
        if isinstance(node.op, Collective):
            assert self._messages
            self._messages.run(node.op, operands[0], results[0])
        elif isinstance(node.op, Island):
            self.queue.synchronize()
            _run_island(loaded.islands[node], operands, results)

    def _run_on_another_thread(self, loaded: LoadedPlan, bindings: Bindings, meanwhile: Meanwhile | None) -> None:
        """Run the segments on the machine's own thread, call `meanwhile` on this thread, and wait for both."""

        def run_there() -> None:
            self.queue.activate()
            self._run_segments(loaded, bindings)

        if meanwhile:  # it may write the next feeds where these lie, so their copies must have ended
            self.queue.synchronize()
        running = self._runner.submit(run_there)
        try:
            if meanwhile:
                meanwhile()
        finally:
            running.result()

    @compiling()
    def _open(self, plan: Plan) -> LoadedPlan:
        """Open a plan, with packed weights if the device packs them and the temporary folder has room."""
        try:
            return self._open_segments(plan, packs=self.settings.device.packs_weights)
        except OSError:  # there is no room for a temporary file, and unpacked weights are only slower
            return self._open_segments(plan, packs=False)

    def _open_segments(self, plan: Plan, packs: bool) -> LoadedPlan:
        """Cut a plan into segments, compile its kernels, open its sessions, and load the weights and variables it
        lacks.

        Each session has a pool of threads, so on several CPU threads a plan is cut only where it must be. Segments
        state no sizes, so on the CPU plans whose segments are equal share a session. With `packs`, constant matrices
        that only stock kernels read are initializers, which onnxruntime packs for its products, and large tables are
        mapped from a file. All other weights are uploaded, and bound as inputs.
        """
        graph, device = plan.graph, self.settings.device
        # Each session has threads of its own, so with more than one thread the plan is not cut for its length.
        segments = cut(
            plan, device.is_host, packs, whole=self.settings.session_threads > 1, joins=not self.settings.profile
        )
        # The runs of a capture compute with wrong values, on which an island could fail.
        replays = self.settings.cuda_graph and device.records_runs and not graph.has(Island)
        settings = replace(self.settings, cuda_graph=replays)
        make_calls = self._compile(plan, segments) if plan.generated else None
        sessions: list[Any] = []
        for segment in segments:
            if not self._messages and any(isinstance(node.op, Collective) for node in segment.then):
                raise GraphcError("this plan sends messages, so it runs only on several ranks")
            if not segment.kernels:
                sessions.append(None)
                continue
            key = (segment.model, tuple(segment.packed.values())) if device.shares_sessions else object()
            session = self._sessions.get(key) or open_segment(
                segment, graph.weights, settings, len(segments) > 1, self.queue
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
        return LoadedPlan(segments, sessions, islands, IndexChecks(graph), make_calls, replays)

    def _compile(self, plan: Plan, segments: list[Segment]) -> Callable[[Addresses, Block], CallTable]:
        """Compile a plan's generated kernels, and return a function that makes their table of calls.

        That function takes the addresses of the plan's values, and the block of scratch.
        """
        if plan.target.on_cpu:
            sources = (kernel.source for kernel in plan.generated.values())
            return partial(CpuCallTable, plan, libraries(plan.target.hardware).addresses(sources))
        self._handles = self._handles or handles_for(self.settings, stream_of(self.queue))
        self._handles.gpu.load(plan.generated.values())
        return partial(GpuCallTable, plan, self._handles, [row for segment in segments for row in segment.rows])

    def island(self, node: Node, graph: Graph) -> IslandSession:
        """Return the session for an island. Plans with equal islands share it, and it is freed with the last."""
        settings = replace(self.settings, cuda_graph=False)
        key = (cast(Island, node.op).fragment, *(x.op if x.is_constant else None for x in node.inputs))
        session: IslandSession = self._sessions.get(key) or IslandSession(node, graph.weights, settings)
        self._sessions[key] = session
        return session

    def hold_variables(self, graph: Graph) -> None:
        """Upload the first value of each of the graph's variables that the machine does not hold yet."""
        new = {key: graph.weights[key] for key in graph.variables if key not in self.variables}
        self.variables.update(upload(self.settings.device, new))

    def _grow(self, plan: Plan) -> None:
        """Replace the arena with one that fits `plan`. The old arena is freed first, so that both never exist
        at once.
        """
        self.arena = None
        self._unbind_all()
        self.arena = self.settings.device.allocate(plan.arena_bytes)

    def _unbind_all(self) -> None:
        """Drop the bindings of every loaded plan, because some memory has moved. A captured plan is dropped whole."""
        for plan, loaded in list(self.loaded.items()):
            loaded.bindings = None
            if loaded.captured:  # its addresses are recorded for good
                del self.loaded[plan]

    def _addresses(self, plan: Plan) -> Addresses:
        """Return the block and the offset of each value that lies in the arena, in a variable or in a bound weight."""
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


def _run_island(island: IslandSession, operands: list[Slot], results: Mapping[int, Slot]) -> None:
    """Run an island on the contents of its operands' slots, and copy its results into their slots.

    `results` holds those slots by the result's index. A failure, or a result of another shape than planned, raises
    `RefusedDataError`.
    """
    try:
        arrays = island.run([slot.view if isinstance(slot.view, np.ndarray) else slot.read() for slot in operands])
    except GraphcError as error:
        raise RefusedDataError(error.message) from None
    for index, slot in results.items():
        if arrays[index].shape != slot.type.shape:
            raise RefusedDataError(f"an island gave {TensorType.of(arrays[index])} for {slot.type}")
        slot.write(arrays[index])


def _large_tables(plan: Plan) -> set[str]:
    """Return the keys of the large weights that only gathers read, such as an embedding's. A run touches few rows."""
    reads = [(x, isinstance(node.op, Gather)) for node in plan.kernels for x in node.inputs if isinstance(x.op, Weight)]
    tables = {x for x, _ in reads if x.type.nbytes > PACKED_BYTES} - {x for x, picks in reads if not picks}
    return {cast(Weight, x.op).key for x in tables}


def _bound_weights(segments: Iterable[Segment]) -> list[str]:
    """Return the keys of the weights that these segments read by address, rather than as packed initializers."""
    read: list[Node] = []
    for segment in segments:
        read += [*(port.node for port in segment.inputs), *(x for node in segment.generated for x in node.inputs)]
        read += [x for node in segment.then if isinstance(node.op, Pause) for x in node.inputs]
    return [node.op.key for node in read if isinstance(node.op, Weight)]
