"""Golden tests: each file under golden/ holds passes to run, their input, and the whole expected output."""

import re
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.backend.dataflow import to_onnx
from graphc.backend.onnx_files import write_model
from graphc.driver.api import compiler_for
from graphc.driver.compiling.options import Options
from graphc.driver.ranks.api import rank_compiler
from graphc.driver.ranks.compiler import Rank
from graphc.frontend.model import definition_of
from graphc.ir import Graph
from graphc.ir.interpreter import interpret
from graphc.ir.keys import ACCUMULATED, CHECK, PENDING, SCALING
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.ops.opaque import Opaque
from graphc.passes.memory.assign_buffers import assign_buffers
from graphc.passes.pipelines import Pipeline
from graphc.passes.registry import PASSES, register_pass
from graphc.passes.train.loss_scaling import FINITE
from graphc.targets import target_named
from tests.helpers import EXAMPLES, assert_close, graph_feeds, in_lockstep, run_plan, run_stock

GOLDEN = Path(__file__).parent / "golden"
MARK = "# ---- expected\n"


def check_numbers(before, result, passes):
    """So that a wrong result cannot be recorded."""
    after = result if isinstance(result, Graph) else result.graph
    assert format_graph(parse_graph(format_graph(after))) == format_graph(after)
    sizes = dict.fromkeys(before.dim_names, 3)
    before, after = before.bind(sizes), after.bind(sizes)
    feeds = graph_feeds(before)
    if any(isinstance(node.op, Opaque) for node in after.nodes):  # the interpreter cannot compute one
        expected = on_onnxruntime(before, feeds) if "lower-scans" not in passes else interpret(before, feeds)[0]
        assert_close(on_onnxruntime(after, feeds), expected)
        return
    outputs, updates = interpret(before, feeds | ({"w": np.zeros(2)} if "read-averages" in passes else {}))
    if passes[0] in ("partition", "replicate"):
        check_ranks(before, passes[0], feeds, outputs)
        return
    new_outputs, new_updates = interpret(after, feeds) if isinstance(result, Graph) else run_plan(result, feeds)
    if "autodiff" in passes:
        check_gradients(before, new_outputs, feeds)
        new_outputs = {name: new_outputs[name] for name in outputs}
    if "skip-overflows" in passes and not outputs.get(FINITE, True):
        updates = {key: before.weights[key].load() for key in updates}
    if "accumulate-gradients" in passes:  # the first run of its group
        updates = {"w": before.weights["w"].load(), PENDING: np.array(1.0), f"{ACCUMULATED}w": outputs.pop("w.grad")}
        new_updates = {key: new_updates[key] for key in updates}
    if "apply-updates" in passes:  # by default, plain SGD
        for name in [name for name in outputs if name.endswith(".grad")]:
            key = name.removesuffix(".grad")
            updates[key] = before.weights[key].load() - gc.SGD().lr * outputs.pop(name)
    tolerance = 2e-2 if "mixed-precision" in passes else 1e-5  # which rounds to the 8 bits of a bfloat16
    assert_close(without_own(new_outputs), without_own(outputs), tolerance)
    assert_close(without_own(new_updates), {} if "drop-writes" in passes else without_own(updates), tolerance)


def without_own(values):
    """Passes add checks of indices, and the state of loss scaling."""
    return {name: x for name, x in values.items() if not name.startswith((CHECK, FINITE, *SCALING))}


def on_onnxruntime(graph, feeds):
    write_model(*to_onnx(graph), "graph.onnx")
    return run_stock("graph.onnx", feeds, optimize=False)


def check_ranks(graph, name, feeds, expected):
    """The case shows rank 0 of 2. Replicas follow rank 0, whatever the other is fed."""
    graphs = [Pipeline().apply(graph, name, rank=rank) for rank in (0, 1)]
    halves = [
        {key: np.split(x, 2)[rank] if name == "partition" else x + rank for key, x in feeds.items()} for rank in (0, 1)
    ]
    for outputs, _ in in_lockstep(graphs, halves):
        assert_close(outputs, expected)


def check_gradients(forward, results, feeds, h=1e-6):
    for key in (name.removesuffix(".grad") for name in results if name.endswith(".grad")):
        start = forward.weights[key].load().astype(float)
        expected = np.empty_like(start)
        for index in np.ndindex(start.shape):
            nudge = np.zeros_like(start)
            nudge[index] = h
            up, down = (interpret(forward, feeds | {key: start + s})[0]["loss"].sum() for s in (nudge, -nudge))
            expected[index] = (up - down) / (2 * h)
        assert_close(results[f"{key}.grad"], expected)


def output_of_passes(path, text):
    passes = [name.strip() for name in text.partition("\n")[0].removeprefix("# run:").split(",")]
    target = re.search(r"^# target: (\w+)", text, re.MULTILINE)
    cpu = (re.findall(r"^# cpu: (\w+)", text, re.MULTILINE) or ["haswell"])[0]
    pipeline = Pipeline(target=target_named(target[1] if target else "cpu", generating_threads=2, cpu_name=cpu))
    try:
        graph = parse_graph(text, path.name)
        *_, (_, result) = pipeline.by_name(graph, passes)
    except gc.GraphcError as error:
        return f"error: {error}\n"
    check_numbers(graph, result, passes)
    printed = format_graph(result) if isinstance(result, Graph) else result.format()
    declined = "".join(f"# declined: {reason}\n" for log in pipeline.logs for reason in log.declined)
    untouched = format_graph(graph) if isinstance(result, Graph) else assign_buffers(graph, result.target).format()
    return ("unchanged\n" if printed == untouched else printed) + declined


def error_of_source(folder, text):
    (folder / "net.dsl").write_text(text, "utf-8")
    with pytest.raises(gc.GraphcError) as caught:
        gc.load("net.dsl")
    return f"error: {caught.value}\n"


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*/*")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_golden(path, folder, request):
    text, _, expected = path.read_text("utf-8").partition(MARK)
    actual = error_of_source(folder, text) if path.suffix == ".dsl" else output_of_passes(path, text)
    if request.config.getoption("--update-golden"):
        path.write_text(text + MARK + actual, "utf-8")
    else:
        assert actual == expected


# These turn any graph into another kind of graph, so there is none that they leave alone.
ALWAYS_FIRE = {"accumulate-gradients", "apply-updates", "draw-anew", "partition", "replicate", "scale-loss"}


@pytest.mark.parametrize("name", PASSES)
def test_every_pass_has_a_case_where_it_fires_and_one_where_it_must_not(name):
    results = [path.read_text("utf-8").partition(MARK)[2] for path in (GOLDEN / name).iterdir()]
    unchanged = [result.startswith("unchanged") for result in results if not result.startswith("error")]
    assert not all(unchanged) and any(unchanged) == (name not in ALWAYS_FIRE)


def test_every_pass_runs_in_some_compilation(folder, monkeypatch):
    seen, run = set(), Pipeline._run
    monkeypatch.setattr(Pipeline, "_run", lambda self, name, *a, **k: seen.add(name) or run(self, name, *a, **k))
    model, train = gc.load(EXAMPLES / "mlp.dsl", {"N": 4}), gc.Train()
    gc.export(model, "net.onnx")
    step, feeds = gc.compile(model, "cpu", train=gc.Train(ema=0.5), target="cuda"), {"image": np.ones((4, 784))}
    step.run(feeds | {"label": np.arange(4)}), step.evaluate(feeds, ema=True)
    compiler_for(model, "cpu", train=train).with_options(per_parameter=True)
    compiler_for(model, "cuda", train=gc.Train(accumulate=2), kernels="generated", precision="f16").plan()
    for mode in gc.DataParallel(), gc.Auto():
        rank_compiler(definition_of(model), train, Options(target_named("cpu", 8)), mode, Rank(0, 2)).plan()
    compiler_for(model, "cpu", train=train).make_plan({"N": 4}, budget=0)
    compiler_for(model, "cpu", kernels="stock").plan()
    assert seen == PASSES.keys()


def test_a_name_is_registered_once():
    with pytest.raises(TypeError, match="'cse' is registered twice"):
        register_pass()(PASSES["cse"].function)
