"""Reads a node of PyTorch's trace: its op, its arguments, its source line and its decomposition."""

from __future__ import annotations

import contextlib
import linecache
import re
import traceback
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from graphc.ir import Origin
from graphc.support.errors import Location
from graphc.torch import autocast

LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
WRAPPED = "wrapped"  # the attribute under which the user's module is exported
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Core ops that the table lacks, and that PyTorch can also decompose.
FURTHER_DECOMPOSED = ("im2col", "col2im", "pixel_shuffle", "pixel_unshuffle", "unbind_copy")
# The decompositions of ops whose names start so count their rows in the scores' type, which float16 cannot hold.
COUNTING_LOSSES = ("cross_entropy_loss", "nll_loss")


def fake_arguments(node: Node) -> Any:
    """Return a node's `(args, kwargs)`, with the trace's fake value in place of each node among them."""
    return map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))


def without_out(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in kwargs.items() if name != "out"}


def in_order(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return all of the op's arguments in its schema's order, with defaults for those that were left out."""
    return [*args, *(kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :])]


class Form(NamedTuple):
    """Describes an op as a functional op, which writes nothing, and the argument that then gets its result."""

    name: str  # in the table
    op: Any  # None if PyTorch has no such op
    written: int | None  # the position of the argument that is written, or None if the op writes no values


@cache
def functional_form(op: Any) -> Form:
    """Return the op's functional form: `add` for `add_` and for `add` with `out=`, and `__or__` for `__ior__`.

    An op such as `unsqueeze_` only makes a view, so its form names no argument as written.
    """
    spelled = str(op._opname)
    name = re.sub(r"^__i", "__", spelled) if spelled.startswith("__") else spelled.removesuffix("_")
    packet: Any = getattr(getattr(torch.ops, op.namespace), name, None)
    overload = op._overloadname
    written = 0 if name != spelled and torch.Tag.inplace_view not in op.tags else None
    if [each.name for each in op._schema.arguments[-1:]] == ["out"]:
        overloads = (each for each in packet.overloads() if _signature(getattr(packet, each)) == _signature(op)[:-1])
        overload, written = next(overloads, overload), len(op._schema.arguments) - 1
    full = name if op.namespace == "aten" else op._schema.name
    return Form(f"{full}.{overload}".removesuffix(".default"), getattr(packet, overload, None), written)


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments]


def origin_of(node: Node) -> Origin:
    """Return a node's origin: its innermost module, and its innermost line outside of PyTorch if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path.startswith(f"{WRAPPED}.")]
    scope = paths[-1].removeprefix(f"{WRAPPED}.") if paths else ""
    return Origin(place(frames[-1][0], int(frames[-1][1])) if frames else None, scope)


def users_line(frames: Sequence[traceback.FrameSummary]) -> Location | None:
    """Return the innermost of these lines that is neither PyTorch's nor the bridge's, or None if there is none."""
    own = [frame for frame in frames if not frame.filename.startswith((*LIBRARIES, "<", contextlib.__file__))]
    return place(own[-1].filename, own[-1].lineno or 0) if own else None


def place(file: str, line: int) -> Location:
    return Location(file, line, text=linecache.getline(file, line))


@cache
def _decompositions() -> dict[Any, Any]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in FURTHER_DECOMPOSED])
    return {**core_aten_decompositions(), **further}


def decomposition(node: Node) -> GraphModule | None:
    """Return the op's functional form as a graph of simpler ops, or None if PyTorch cannot decompose it.

    The graph takes the tensors and symbolic numbers among the node's arguments, and includes autocast's casts. It is
    cached in the node.
    """
    if "decomposition" not in node.meta:
        node.meta["decomposition"] = _decomposed(node)
    return node.meta["decomposition"]


def _decomposed(node: Node) -> GraphModule | None:
    """Trace the node's op under PyTorch's decompositions. Return None if that fails or leaves the op in the graph."""
    op, (args, kwargs) = functional_form(node.target).op, fake_arguments(node)
    leaves, structure = tree_flatten((args, without_out(kwargs)))
    traced = [index for index, x in enumerate(leaves) if isinstance(x, (torch.Tensor, *NUMBERS))]

    def call(*operands: Any) -> Any:
        given = dict(zip(traced, operands, strict=True))
        args, kwargs = tree_unflatten([given.get(index, x) for index, x in enumerate(leaves)], structure)
        if op._opname.startswith(COUNTING_LOSSES) and tree_leaves(node.meta["val"])[0].dtype is torch.float16:
            args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
            return tree_map_only(torch.Tensor, lambda y: y.half(), op(*args, **kwargs))
        return op(*args, **kwargs)

    if op is None:
        return None
    with (
        (mode := detect_fake_mode([leaves, node.meta["val"]])),
        mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext(),
        enable_python_dispatcher(),
        torch.no_grad(),
        autocast.as_for(node),
    ):
        # One tensor that is passed twice must be two operands.
        operands = [leaves[i].detach() if isinstance(leaves[i], torch.Tensor) else leaves[i] for i in traced]
        try:
            module = make_fx(call, _decompositions())(*operands)
        except RuntimeError:  # as where the decomposition branches on the data
            return None
    return None if any(each.target is op for each in module.graph.nodes) else module


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() else x
