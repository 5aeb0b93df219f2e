"""Golden tests: each file under golden/ holds passes to run, their input, and the whole expected output."""

from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.ir import Graph
from graphc.ir.interpreter import interpret
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.passes.pipelines import Pipeline
from graphc.passes.registry import PASSES, register_pass
from tests.helpers import ROOT, assert_close, graph_feeds, in_lockstep, run_plan

GOLDEN = Path(__file__).parent / "golden"
MARK = "# ---- expected\n"


def check_numbers(before, result, passes):
    """So that a wrong result cannot be recorded."""
    after = result if isinstance(result, Graph) else result.graph
    assert format_graph(parse_graph(format_graph(after))) == format_graph(after)
    sizes = dict.fromkeys(before.dim_names, 3)
    before, after = before.bind(sizes), after.bind(sizes)
    feeds = graph_feeds(before)
    outputs, updates = interpret(before, feeds)
    if passes[0] in ("partition", "replicate"):
        check_ranks(before, passes[0], feeds, outputs)
        return
    new_outputs, new_updates = interpret(after, feeds) if isinstance(result, Graph) else run_plan(result, feeds)
    if "autodiff" in passes:
        check_gradients(before, new_outputs, feeds)
    if {"autodiff", "apply-updates"} & set(passes):
        outputs = {name: array for name, array in outputs.items() if not name.endswith(".grad")}
        new_outputs, new_updates = {name: new_outputs[name] for name in outputs}, updates
    assert_close(new_outputs, outputs)
    assert_close(new_updates, {} if "drop-writes" in passes else updates)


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
        up, down = (interpret(forward, feeds | {key: start + s})[0]["loss"].sum() for s in (h, -h))
        assert results[f"{key}.grad"].sum() == pytest.approx((up - down) / (2 * h), rel=1e-5)


def output_of_passes(path, text):
    passes = [name.strip() for name in text.partition("\n")[0].removeprefix("# run:").split(",")]
    pipeline = Pipeline()
    try:
        graph = parse_graph(text, path.name)
        *_, (_, result) = pipeline.by_name(graph, passes)
    except gc.GraphcError as error:
        return f"error: {error}\n"
    check_numbers(graph, result, passes)
    printed = format_graph(result) if isinstance(result, Graph) else result.format()
    declined = "".join(f"# declined: {reason}\n" for log in pipeline.logs for reason in log.declined)
    return ("unchanged\n" if printed == format_graph(graph) else printed) + declined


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


def test_every_pass_has_cases():
    assert PASSES.keys() <= {path.name for path in GOLDEN.iterdir()}


def test_every_pass_runs_somewhere():
    callers = [ROOT / "passes/pipelines.py", *ROOT.glob("graphc/driver/**/*.py")]
    text = "".join(path.read_text("utf-8") for path in callers)
    assert not [name for name, each in PASSES.items() if each.optimize_at is None and f'"{name}"' not in text]


def test_a_name_is_registered_once():
    with pytest.raises(TypeError, match="'cse' is registered twice"):
        register_pass()(PASSES["cse"].function)
