"""Converts ONNX's LSTM, GRU and RNN nodes."""

from __future__ import annotations

from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Value
from graphc.ops.cells import GRU, LSTM, RNN
from graphc.ops.recurrent import Direction, Recurrent
from graphc.support.errors import NoNativeFormError, require

USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


@converts("LSTM", "GRU", "RNN", outputs=3, whole=True)
def recurrent(
    n: OnnxNode,
    *,
    activations: tuple[str, ...] = (),
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    op: Recurrent = LSTM(direction) if n.op_type == "LSTM" else GRU(direction, bool(linear_before_reset))
    usual = USUAL_ACTIVATIONS[n.op_type] * len(op.reversals)
    if n.op_type == "RNN":
        op = RNN(direction, "Relu" if set(activations) == {"Relu"} else "Tanh")
        activations = () if set(activations) in ({"Relu"}, {"Tanh"}) else activations
    if activations not in ((), usual) or input_forget or n.has(7):
        raise NoNativeFormError("graphc's own op lacks peepholes, coupled gates and other activations")
    x, w, r = n.input(), n.input(1), n.input(2)
    require(x.rank == r.rank == 3 and hidden_size in (0, r.shape[2]), f"it cannot take {x.type} and {r.type}")
    x = x.swap_axes(0, 1) if layout else x
    bias = n.input(3) if n.has(3) else n.b.full(x.dtype[r.shape[0], 2 * r.shape[1]], 0)
    firsts = []
    for port in range(5, 5 + op.states):
        if n.has(port):
            firsts.append(n.input(port).swap_axes(0, 1) if layout else n.input(port))
        else:
            firsts.append(n.b.full(x.dtype[r.shape[0], x.shape[1], r.shape[2]], 0))
    y, *lasts = n.b.emit_all(op, x, w, r, bias, *firsts, *([n.input(4)] if n.has(4) else []))
    return [y.transpose(2, 0, 1, 3), *(last.swap_axes(0, 1) for last in lasts)] if layout else [y, *lasts]
