"""Brings the tuned files of earlier releases up to date."""

from __future__ import annotations

import re

from graphc.backend.tuned import StoredTuned
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.onnx_import.reader import read_onnx
from graphc.ir import Graph, Input, Node, Value
from graphc.ir.parser import parse_graph
from graphc.migrations.blocked_ops import blocked_converters
from graphc.migrations.cudnn_attention import with_own_attention
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.plan.plan import Buffer, end_of_arena


def with_present_attributes(stored: StoredTuned) -> StoredTuned:
    """Return the file's contents without the attributes that the ops in its graph no longer have."""
    text = stored.document["graph"].replace(", keeps_zeros=true", "")  # every convolution keeps them
    text = re.sub(r"(?m)^  }, pieces=\[[\d, ]*], own_pieces=\[[\d, ]*]", "  }", text)  # they only ordered a sum
    text = text.replace(', algorithm="plain"', "") if stored.document["format"] == 1 else text
    return stored._replace(document=stored.document | {"graph": text})


def graph_to_plan_again(stored: StoredTuned) -> tuple[Graph, int] | None:
    """Return the graph and the arena's bytes of a file whose plan holds ops that are gone, or None for any other file.

    The CPU's files of format 1 hold onnxruntime's blocked kernels, and are imported from their ONNX graph. CUDA's files
    with cuDNN's attention are read from their IR text.
    """
    if stored.document.get("block"):
        return _without_blocked_kernels(stored), _arena_bytes(stored)
    with stored.blamed():
        if not re.search(r"(?m)^  %\d+ = cudnn_attention", stored.document["graph"]):
            return None
        graph = with_own_attention(stored.document["graph"], stored.weights)
    return graph, _arena_bytes(stored)


def _arena_bytes(stored: StoredTuned) -> int:
    with stored.blamed():
        return end_of_arena(Buffer(*buffer) for buffer in stored.document["plan"]["buffers"])


def _without_blocked_kernels(stored: StoredTuned) -> Graph:
    """Import the file's ONNX graph with plain ops for the blocked kernels.

    Its inputs keep the ranges of their indices.
    """
    with stored.blamed():
        lines = [line for line in stored.document["graph"].split("\n") if re.match(r"  %\d+ = input\(", line)]
        lines = ['graph "" {', *lines, "%none = constant(value=0.0) : f32[]", 'output "" = %none', "}"]
        inputs = parse_graph("\n".join(lines), "its graph", stored.weights).inputs  # with the ranges of their indices
    source = read_onnx(stored.path, converters=blocked_converters(stored.document["block"]))
    model = ModelDefinition(source, {}, 0, None, "")

    def with_ranges(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Input):
            return None
        r.nodes.pop()  # inputs are never pruned, so the old one has to go here
        return r.emit(inputs[node.op.key].op)

    return rewrite(model.weighted(model.inference.first), with_ranges)
