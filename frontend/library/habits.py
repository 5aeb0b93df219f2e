"""Refuses calls that are written as for PyTorch, and that would silently mean something else here.

PyTorch's layers take the size of their input first. Here it comes from the input's type, so that number would be taken
for the next argument. Only arguments without a name are judged: with its name, any value is taken as it is.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphc.ir import Value
from graphc.support.errors import GraphcError

MOST_USUAL_LAYERS = 4  # of one recurrent call


def refuse_input_size(function: str, unnamed: Mapping[str, Any]) -> None:
    """Raise if the arguments that a library function got by position seem to start with the size of its input.

    `unnamed` holds those arguments by the name of the parameter that each went to.
    """
    x = unnamed.get("x")
    if isinstance(x, Value) and x.rank >= 2 and (misread := _misread(function, x, unnamed)):
        number = f"{unnamed[misread]:g}"
        note = f"leave out the size of the input; or if you do mean it, write {misread}={number}"
        message = f"{function} takes the size of its input from {x.type}, so {number} would be its {misread}"
        raise GraphcError(message, notes=[note])


def _misread(function: str, x: Value, unnamed: Mapping[str, Any]) -> str | None:
    """Return the name of the parameter that seems to hold a value meant for another, or None if the call
    looks right.
    """
    shape = x.node.type.shape
    match function, unnamed:
        case "batch_norm" | "instance_norm", {"eps": eps} if eps >= 1:
            return "eps"
        case "layer_norm" | "rms_norm", {"axis": axis} if axis == shape[-1] and axis != x.rank - 1:
            return "axis"
        case "lstm" | "gru" | "rnn", {"hidden": hidden, "layers": layers} if hidden == shape[-1]:
            return "layers" if layers > MOST_USUAL_LAYERS else None
        case _, {"channels": channels, "kernel": int(kernel), "stride": int(stride)} if channels == shape[1]:
            # Counts of channels are even and kernels are odd, but a kernel may well be twice its stride.
            return "kernel" if kernel >= 6 and kernel % 2 == 0 and stride % 2 and kernel != 2 * stride else None
    return None
