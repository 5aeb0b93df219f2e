import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

import graphc as gc
from graphc.cli.main import main
from graphc.driver.verification import relative_error
from graphc.ir import Emitter, Input, TensorType, static
from graphc.ir.dims import dim_names
from graphc.passes.pipelines import Pipeline
from graphc.runtime.devices import choose_device
from graphc.runtime.machine import Machine
from graphc.runtime.profiler import kernel_events
from graphc.runtime.settings import Settings
from graphc.targets import target_named

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
IMAGE_EXAMPLES = sorted(path.stem for path in EXAMPLES.glob("*.dsl") if path.stem != "llama")
FASHION = Path(os.environ.get("GRAPHC_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SWITCHES = [(inplace, reuse) for inplace in (False, True) for reuse in (False, True)]


def f32(*values):
    return np.array(values, np.float32)


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """The error is measured against the largest expected value."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
    for name in expected if isinstance(expected, dict) else [None]:
        a, b = (actual[name], expected[name]) if name else (actual, expected)
        error = relative_error(a, b)
        assert error <= tolerance, f"{name or 'result'}: relative error {error:.2e}\n{a}\n{b}"


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        a, b = actual[name], expected[name]
        if getattr(a, "dtype", None) == getattr(b, "dtype", None) == gc.bf16.numpy:  # NumPy may not know their NaNs
            a, b = a.astype(np.float32), b.astype(np.float32)
        np.testing.assert_array_equal(a, b, err_msg=name, strict=True)


def random_feeds(inputs, batch=2, classes=2, seed=0):
    """Feeds for a mapping of names to types."""
    rng, feeds = np.random.default_rng(seed), {}
    for name, type in inputs.items():
        shape = type.bind(dict.fromkeys(dim_names(type.shape), batch)).shape
        values = rng.standard_normal(shape) if type.dtype.is_float else rng.integers(0, classes, shape)
        feeds[name] = np.asarray(values, type.dtype.numpy)
    return feeds


def graph_feeds(graph):
    return random_feeds({name: node.type for name, node in graph.inputs.items() if name not in graph.weights})


def trained_looking(source, **arguments):
    """A model whose BN layers are not the identity."""
    weights, rng = gc.load(source, **arguments).state_dict(), np.random.default_rng(1)
    for key, array in weights.items():
        if array.ndim == 1:
            positive = key.endswith(("running_var", "weight"))
            weights[key] = rng.uniform(*((0.5, 1.5) if positive else (-0.3, 0.3)), array.shape).astype(np.float32)
    return gc.load(source, weights=weights, **arguments)


def leave_out_the_trial(patch):
    """Generated CUDA kernels then run unproven, whatever `kernels` says."""
    patch.setattr("graphc.runtime.devices.Settings", lambda *fields: replace(Settings(*fields), tries_kernels=False))


def poison(machine):
    """Fill the arena with bytes that read as NaN, so that a read of anything unwritten shows."""
    type = gc.i32[machine.arena.size // 4]
    machine.arena.slot(0, type).write(np.full(static(type.shape), -1, np.int32))


def run_plan(plan, feeds, device="cpu"):
    """The outputs, and the variables afterwards."""
    machine = Machine(Settings(choose_device(device), threads=2 if plan.generated else 1))
    machine.load(plan)
    poison(machine)
    defaults = {name: plan.graph.weights[name].load() for name in plan.graph.inputs if name not in feeds}
    outputs = machine.run(plan, defaults | feeds)
    return outputs, {key: machine.variables[key].read() for key in plan.graph.updates}


def graph_of(op, arrays, weigh=False):
    """With `weigh`, the one output is a weighted sum of all results."""
    emitter, feeds = Emitter(), {f"x{i}": array for i, array in enumerate(arrays)}
    operands = [emitter.emit(Input(TensorType.of(array), name)) for name, array in feeds.items()]
    ys = emitter.emit_all(op, *operands)
    if weigh:
        outputs = {
            "loss": sum((y * normal(*y.shape, seed=1 + i)).sum() for i, y in enumerate(ys) if y.dtype.is_float).node
        }
    else:
        outputs = {f"y{i or ''}": y.node for i, y in enumerate(ys)}
    return emitter.finish(op.name, outputs), feeds


def allocated_by_kernels(plan, feeds):
    """The most that any kernel takes from onnxruntime's own allocator."""
    events = [event["args"] for (event,) in kernel_events(plan, Settings(threads=2), feeds, 1)]
    return max(int(e["mem_in_use_peak"]) - int(e["mem_bytes_in_use"]) + int(e["mem_in_use_delta"]) for e in events)


def plan_of(graph, device="cpu", disabled=(), generated=False):
    pipeline = Pipeline(disabled, target_named(device, 2 if generated else 0))
    return pipeline.plan(pipeline.lower(graph))


def stock_kernels(plan):
    return [node for node in plan.kernels if node not in plan.generated]


def kernels_of(program):
    """The names of the ops inside its first plan's fused kernels."""
    bodies = (node.op.body.graph for node in program._executor.plans.plan().graph.nodes if node.op.name == "fused")
    return [node.op.name for body in bodies for node in body.nodes]


def assert_all_generated(program):
    """On the CPU, no plan that the program has run has a stock kernel."""
    for plan in program._executor.machine.loaded:
        assert not (plan.target.on_cpu and stock_kernels(plan)), stock_kernels(plan)


def in_lockstep(graphs, given):
    """The outputs and the updates of each rank's graph, in float64, with the collectives in node order."""

    def walk(graph, known):
        values = {}
        for node in graph.nodes:
            op, operands = node.op, [values[x] for x in node.inputs]
            if op.communicates:
                result = yield op, *operands
            elif hasattr(op, "key"):
                result = known[op.key] if op.key in known else graph.weights[op.key].load()
            else:
                result = op.evaluate(*operands)
            values[node] = np.asarray(result, float if node.type.dtype.is_float else node.type.dtype.numpy)
            assert values[node].shape == node.type.shape
        yield None, [{name: values[node] for name, node in part.items()} for part in (graph.outputs, graph.updates)]

    walks, replies = [walk(*pair) for pair in zip(graphs, given, strict=True)], [None] * len(graphs)
    while True:
        ops, sent = zip(*(each.send(reply) for each, reply in zip(walks, replies, strict=True)), strict=True)
        assert len({op and (op.name, op.stride, op.count) for op in ops}) == 1
        if not ops[0]:
            return sent
        replies = [op.combine([sent[i] for i in op.members(rank)], op.index(rank)) for rank, op in enumerate(ops)]


def run_stock(path, feeds, optimize=True):
    """Run a file in a default onnxruntime session on the CPU."""
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return dict(zip([value.name for value in session.get_outputs()], session.run(None, feeds), strict=True))


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def load_text(folder, text, **arguments):
    path = Path(folder, "net.dsl")
    path.write_text(text, "utf-8")
    return gc.load(path, **arguments)


def cli(capsys, *words):
    """Run the command line in this process."""
    try:
        main([str(word) for word in words])
    except SystemExit as exit:
        captured = capsys.readouterr()
        return SimpleNamespace(status=exit.code, out=captured.out, err=captured.err)
    raise AssertionError("the command did not exit")


def environment(root=ROOT):
    """For a new process that is to import graphc from `root`."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))}


def start_cli(*words, **options):
    """Start the command line in a new process."""
    command = [sys.executable, "-m", "graphc", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment(), **pipes, **options)
