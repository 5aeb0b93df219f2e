"""The template for scans against the interpreter: recurrent layers and their gradients."""

import dataclasses

import numpy as np
import pytest

import graphc as gc
from graphc.ir import f32, f64, i32
from graphc.ir.dims import named
from graphc.ir.interpreter import interpret
from graphc.ops.activations import Sigmoid, Tanh
from graphc.ops.cells import GRU, LSTM, RNN
from graphc.ops.scan import scan
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import autodiff
from tests.helpers import assert_close, assert_same, normal, run_stock
from tests.kernels.harness import WIDTHS, graph_of, lowered, run_guarded

CELLS = {
    "lstm": LSTM(),
    "gru": GRU(),
    "gru resetting before": GRU(resets_after=False),
    "tanh": RNN(),
    "relu": RNN(activation="Relu"),
}


def layer(op, steps, batch, hidden, lengths=None, dims=None, width=5, dtype=f32):
    """Return the graph of one layer, which gives its results and a loss, and feeds for it."""
    ways, rows = len(op.reversals), op.gates * hidden

    def shapes(steps, batch):
        weights = {"w": (ways, rows, width), "r": (ways, rows, hidden), "bias": (ways, 2 * rows)}
        states = {f"state{i}": (ways, batch, hidden) for i in range(op.states)}
        return {"x": (steps, batch, width)} | weights | states | ({} if lengths is None else {"lengths": (batch,)})

    def build(*operands):
        operands = [x.astype(dtype) for x in operands]
        operands = operands if lengths is None else (*operands[:-1], operands[-1].astype(i32))
        results = operands[0].emitter.emit_all(op, *operands)
        return [sum((y * (y + 1)).sum() for y in results), *results]

    feeds = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes(steps, batch).items())}
    feeds["r"] /= np.float32(hidden**0.5)
    graph = graph_of(build, **shapes(*dims or (steps, batch)))
    outputs = {"loss" if name == "y0" else name: y for name, y in graph.outputs.items()}
    return dataclasses.replace(graph, outputs=outputs), feeds | (
        {} if lengths is None else {"lengths": np.float32(lengths)}
    )


def check_scans(graph, feeds, width=16, sizes=None):
    kernels = lowered(graph)
    names = {node.op.name for node in kernels.nodes}
    assert "packed_scan" in names and names.isdisjoint(["lstm", "gru", "rnn", "opaque"])
    results = run_guarded(kernels, feeds, width, sizes)
    assert_close(results, interpret(graph, feeds)[0], 1e-5)
    return results


@pytest.mark.parametrize(
    ("cell", "direction", "batch", "hidden", "has_lengths", "is_open", "width"),
    [
        ("lstm", "reverse", 7, 19, True, True, 8),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("lstm", "forward", 1, 1, False, False, 4),
                ("gru", "bidirectional", 1, 37, False, True, 16),
                ("gru resetting before", "reverse", 20, 16, True, False, 4),
                ("tanh", "forward", 2, 80, False, False, 16),
                ("relu", "bidirectional", 8, 3, True, True, 8),
            ]
        ),
    ],
)
def test_a_layer_and_its_gradients(cell, direction, batch, hidden, has_lengths, is_open, width):
    op, lengths = dataclasses.replace(CELLS[cell], direction=direction), np.arange(batch) % 6 if has_lengths else None
    graph, feeds = layer(op, 5, batch, hidden, lengths, (named("T"), named("N")) if is_open else None)
    graph = autodiff(graph, PassLog(), inputs=[name for name in feeds if name != "lengths"])
    check_scans(graph, feeds, width, {"T": 5, "N": batch} if is_open else None)


@pytest.mark.parametrize(
    ("cell", "batch", "hidden"),
    [("lstm", 1, 171), pytest.param("gru resetting before", 95, 270, marks=pytest.mark.sweep)],
)
def test_threads_that_share_rows_give_the_same_bits(cell, batch, hidden):
    check_scans(*layer(CELLS[cell], 3, batch, hidden))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("cell", "batch", "hidden", "width"), [("lstm", 8, 19, 8), ("gru resetting before", 5, 130, 4)]
)
def test_a_layer_in_float64(cell, batch, hidden, width):
    graph, feeds = layer(CELLS[cell], 4, batch, hidden, np.arange(batch) % 5, dtype=f64)
    assert_close(check_scans(graph, feeds, width), interpret(graph, feeds)[0], 1e-12)
    check_scans(autodiff(graph, PassLog(), inputs=["x", "r"]), feeds, width)


@pytest.mark.sweep
def test_what_lies_past_a_length_reaches_no_result():
    graph, feeds = layer(LSTM("bidirectional"), 4, 3, 5, [4, 2, 0])
    feeds["x"][2:, 1], feeds["x"][:, 2] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert all(np.isfinite(y).all() for y in check_scans(graph, feeds).values())


@pytest.mark.sweep
@pytest.mark.parametrize("width", WIDTHS)
def test_the_activations_of_a_cell(width):
    def step(state, x):
        return [state, Tanh()(x), Sigmoid()(x)]

    x = np.float32([np.nan, np.inf, -np.inf, 0, 1e-30, *np.linspace(-20, 20, 40_000)]).reshape(1, 1, -1)
    graph = graph_of(lambda x: list(scan(step, [x[0]], [x])[1:]), x=x.shape)
    tanh, sigmoid = run_guarded(lowered(graph), {"x": x}, width).values()
    np.testing.assert_allclose(tanh, np.tanh(x.astype(float)), rtol=4e-7)
    np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-x.astype(float))), rtol=0, atol=4e-7)
    assert list(tanh[0, 0, 1:4]) == [1, -1, 0] and list(sigmoid[0, 0, 1:4]) == [1, 0, 0.5]


def test_a_tuned_file_runs_with_and_without_its_plan(folder):
    (folder / "net.dsl").write_text("model m(x: f32[2, 6, 5]) -> h {\n y, h, c = lstm(x, 9)\n return h\n}\n")
    program, feeds = gc.compile(gc.load("net.dsl"), device="cpu"), {"x": normal(2, 6, 5)}
    program.save("net.onnx")
    expected = gc.compile(gc.load("net.dsl"), device="cpu", kernels="stock").run(feeds)
    assert_close(program.run(feeds), expected)
    assert_same(gc.open("net.onnx").run(feeds), program.run(feeds))
    assert_close(run_stock("net.onnx", feeds), expected)
