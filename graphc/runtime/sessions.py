"""This module opens onnxruntime sessions, above all those that run a segment's nodes exactly as they are written.

The memory plan holds only if each node runs as one kernel, in the planned order. So a segment's session has
optimization off and takes the nodes in file order. Only an island's session may optimize.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from graphc.backend.inference import session_options
from graphc.backend.segments import PACKED_FILE, Segment
from graphc.backend.writer import Writer
from graphc.ir import Array, Lazy
from graphc.runtime.device import Device, Queue
from graphc.runtime.libraries import libraries
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError, listing
from graphc.targets.portable import PORTABLE

# By default onnxruntime optimizes a quantized graph into one that computes something else.
EXACT_QUANTIZATION = {
    "session.qdq_matmulnbits_accuracy_level": "1",  # else the input of a product with 4-bit weights is quantized too
    "session.disable_double_qdq_remover": "1",  # else two quantizations in a row become one
    "optimization.disable_specified_optimizers": "WeightBiasQuantization",  # it would quantize weights that are floats
}

# How long an idle thread waits for the next run before it sleeps. Waking it takes longer than a small network's run,
# and while it waits it takes a core from any other session.
SPIN_MICROSECONDS = 60

_open_sessions: WeakSet[Any] = WeakSet()


def quiet() -> None:
    """Keep onnxruntime's process-wide warnings off stderr. Only a program that owns the process may call this."""
    ort.set_default_logger_severity(3)


def _common_options(settings: Settings, custom_ops: Sequence[str] = ()) -> Any:
    """Return the session options that segments and islands share: the threads, their spinning, and determinism.

    `custom_ops` holds the paths of the user's libraries of ops, which are registered with the options.
    """
    options = session_options(custom_ops)
    options.enable_mem_pattern = False
    options.use_deterministic_compute = settings.deterministic
    options.intra_op_num_threads = settings.session_threads  # left at 0, it pins them to cores that may be forbidden
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
    return options


def _options(settings: Settings) -> Any:
    """Return the options of a session that runs its nodes as written: unoptimized, in file order, on one device."""
    options = _common_options(settings)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    # This is file order. The default order differs, and then gives wrong numbers without any error.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not settings.device.is_host:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if settings.profile:
        options.enable_profiling, options.profile_file_prefix = True, settings.profile
    return options


def _open(model: bytes, options: Any, settings: Settings, queue: Queue | None = None) -> Any:
    """Open a session on the device, with no fallback to another provider. Its kernels go on `queue`, if there
    is one.
    """
    provider = settings.device.provider_options(settings.tf32, settings.cuda_graph, settings.deterministic)
    provider |= queue.provider_options if queue else {}
    session = ort.InferenceSession(model, options, [(settings.device.provider, provider)], enable_fallback=False)
    _open_sessions.add(session)
    return session


def _let_forked_child_end() -> None:
    """Keep a forked child from hanging at its exit, where it would wait for onnxruntime's threads, which it lacks.

    Closing a session would wait, so all sessions stay open. So would onnxruntime's C exit handler, for its telemetry
    thread: the child therefore leaves once Python has shut down, before the handlers that it inherited.
    """
    for session in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_forked_child_end)


@cache
def _register_shared_scratch() -> None:
    """Register one allocator for the whole process, from which sessions on the CPU can take their scratch."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with contextlib.suppress(RuntimeError):  # the host program has registered one, which serves as well
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))


def open_segment(
    segment: Segment, weights: Mapping[str, Lazy], settings: Settings, share_scratch: bool, queue: Queue | None = None
) -> Any:
    """Return a session for a segment, or raise an error if onnxruntime would not run it node for node.

    The nodes that onnxruntime assigned to the device are compared with those written, since any difference breaks the
    memory plan. With `share_scratch`, the session takes its scratch from an allocator that sessions share. It raises
    OSError if the temporary folder cannot take the weights that are to be packed. The session's kernels go on `queue`,
    if there is one.
    """
    options = _options(settings)
    if segment.generated:
        options.register_custom_ops_library(libraries(segment.cpu).shim(bool(segment.cpu), settings.device.provider))
    if share_scratch:
        _share_scratch(options, settings)
    session = _open_with_weights(segment.model, segment.packed, weights, options, settings, queue)
    assigned = {
        (node.name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == settings.device.provider
        for node in part.get_nodes()
    }
    if different := assigned.symmetric_difference(segment.kernels):
        ours = sorted(f"{op_type} '{name}'" for name, op_type in different.intersection(segment.kernels) or different)
        note = "it would replace, add or move kernels, which breaks the memory plan"
        raise GraphcError(f"onnxruntime would not run {listing(ours)} as written on {settings.device}", notes=[note])
    return session


def open_island(model: bytes, packed: Mapping[int, str], weights: Mapping[str, Lazy], settings: Settings) -> Any:
    """Return a session for an island's model, which onnxruntime may optimize.

    `packed` holds the keys in `weights` of the model's external initializers, by their offsets in `PACKED_FILE`. It
    raises OSError if the temporary folder cannot take that file. On CUDA, nodes that have no kernel there run on the
    CPU.
    """
    options = _common_options(settings, settings.custom_ops)
    for key, value in EXACT_QUANTIZATION.items():
        options.add_session_config_entry(key, value)
    _share_scratch(options, settings)
    return _open_with_weights(model, packed, weights, options, settings)


def _share_scratch(options: Any, settings: Settings) -> None:
    """Make a session on the CPU take its scratch from the process's shared allocator, unless it is profiled."""
    if settings.device.is_host and not settings.profile:  # a profile wants its own counts
        _register_shared_scratch()
        options.add_session_config_entry("session.use_env_allocators", "1")


def _open_with_weights(
    model: bytes,
    packed: Mapping[int, str],
    weights: Mapping[str, Lazy],
    options: Any,
    settings: Settings,
    queue: Queue | None = None,
) -> Any:
    """Open a session, after writing the model's external initializers to a temporary file from which it reads them.

    `packed` holds the keys of those weights, by their offsets in `PACKED_FILE`.
    """
    with contextlib.ExitStack() as stack:
        if packed:
            # onnxruntime maps each weight, packs it and lets it go. Given arrays, it would hold three copies of all.
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            with Path(folder, PACKED_FILE).open("wb") as file:
                for offset, key in packed.items():
                    file.seek(offset)
                    file.writelines(weights[key].byte_pieces())
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            return _open(model, options, settings, queue)
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise GraphcError(f"onnxruntime cannot load this model on {settings.device}: {error}") from None


def open_plain(model: bytes, settings: Settings) -> Any:
    """Return a session that runs a model with no external weights as it is written."""
    return _open(model, _options(settings), settings)


def one_node_session(device: Device, op_type: str, operands: int, threads: int = 1) -> Any:
    """Return a session of one float32 op, with the inputs `x0`, `x1`, ... and the output `y`."""
    writer, names = Writer(PORTABLE), [f"x{i}" for i in range(operands)]
    writer.add(op_type, names, "y")
    writer.graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    writer.graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, None))
    return open_plain(writer.model("probe").SerializeToString(), Settings(device, threads))


def run_one_node(device: Device, op_type: str, *operands: Array) -> Array:
    """Run one float32 ONNX op on a device, and return its result."""
    session = one_node_session(device, op_type, len(operands))
    return np.asarray(session.run(None, {f"x{i}": np.ascontiguousarray(x) for i, x in enumerate(operands)})[0])
