"""Refuses to train a tensor of an ONNX file that may not be a parameter."""

from __future__ import annotations

from collections import defaultdict

from graphc.frontend.traces import Traces
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import GRAD, autodiff
from graphc.support.errors import GraphcError, listing


def refuse_undecided(traces: Traces, loss: str) -> None:
    """Raise if the output `loss` has a gradient for an unfrozen tensor that an ONNX file leaves undecided.

    A tensor is undecided if the file does not tell whether it is a parameter.
    """
    undecided = traces.builder.undecided
    if undecided.keys().isdisjoint(traces.first.trainable):
        return
    gradients = autodiff(traces.first, PassLog(), loss).outputs
    if not (keys := [key for key in undecided if key + GRAD in gradients]):
        return
    by_doubt = defaultdict(list)
    for key in keys:
        by_doubt[undecided[key]].append(key)
    notes = [f"{doubt}: {listing(names, 20)}" for doubt, names in by_doubt.items()]
    notes.append(f"keep such tensors as they are with freeze=['{keys[0]}'{', ...' * (len(keys) > 1)}], or --freeze")
    notes.append("or name all that is to be trained with trainable=[...], or --trainable; '*' names everything")
    raise GraphcError(f"the ONNX file does not tell whether {listing(keys, 3)} should be trained", notes=notes)
