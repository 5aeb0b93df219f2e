"""Records in a portable file which initializers were parameters, so that fine-tuning the file trains only those."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, get_args

import onnx

from graphc.backend.onnx_files import properties
from graphc.ir import Constant, Graph, Lazy, Node, Variable, Weight, ancestors
from graphc.ops.elementwise import Add, Cast, Div, Mul, Neg, Sub
from graphc.ops.normalization import BatchNorm
from graphc.ops.reductions import ReduceSum

# A "repeated" tensor holds rows of a parameter, some more than once: it was looked up or broadcast ahead of time.
Kind = Literal["parameter", "repeated", "buffer", "constant", "undecided"]
LINEAR = Add | Sub | Mul | Neg | Cast | ReduceSum  # what folding a scale or a shift into a layer takes
KINDS_PROPERTY = "pkg.graphc.kinds"  # of the graph: the model's own properties must stay those of its source


def recorded_kinds(graph: onnx.GraphProto) -> dict[str, Kind]:
    """Return the kind of each initializer that the graph has a record of."""
    names = json.loads(properties(graph).get(KINDS_PROPERTY, "{}"))
    return {name: kind for kind in get_args(Kind) for name in names.get(kind, ())}


def record_kinds(model: onnx.ModelProto, weights: Mapping[str, Lazy], trace: Graph, undecided: Collection[str]) -> None:
    """Record in the model's graph the kinds of its float initializers, and of `weights` that will become such.

    `trace` is the graph before any pass, and `undecided` has the keys of its variables of which it is not known whether
    they are parameters.
    """
    names: dict[Kind, list[str]] = {"constant": [x.name for x in model.graph.initializer if _holds_floats(x)]}
    for name, kind in _kinds(weights, trace, undecided).items():
        names.setdefault(kind, []).append(name)
    model.graph.metadata_props.add(key=KINDS_PROPERTY, value=json.dumps(names, separators=(",", ":")))


def _holds_floats(tensor: onnx.TensorProto) -> bool:
    return any(word in onnx.TensorProto.DataType.Name(tensor.data_type) for word in ("FLOAT", "DOUBLE"))


def _kinds(weights: Mapping[str, Lazy], trace: Graph, undecided: Collection[str]) -> dict[str, Kind]:
    """Return the kind of each float weight, by name.

    A weight that a pass computed is a parameter if nothing but parameters and the statistics of batch norms went into
    it. The keys in `undecided` do not count as parameters. A vector that stands for several equal variables is left
    out.
    """
    parameters = trace.trainable.keys() - set(undecided)
    statistics = {
        x.op.key
        for x in ancestors(x for node in trace.nodes if isinstance(node.op, BatchNorm) for x in node.inputs[3:])
        if isinstance(x.op, Variable)
    }
    origins = {name: _origins(name, data, trace) for name, data in weights.items() if data.type.dtype.is_float}
    sizes = {key: node.type.size for key, node in trace.variables.items()}
    # A parameter that is in the file twice, each time whole, would be untied.
    copies = Counter(key for name, keys in origins.items() for key in keys if sizes.get(key) == weights[name].type.size)
    stored_once = Counter(id(trace.weights[key]) for key in trace.variables if key not in statistics)
    kinds: dict[str, Kind] = {}
    for name, keys in origins.items():
        ours = keys & trace.trainable.keys()
        is_merged = any(stored_once[id(trace.weights[key])] > 1 for key in keys if key in sizes)
        is_untied = any(copies[key] > 1 and trace.variables[key].type.rank > 1 for key in ours)
        if name in sizes and is_merged and weights[name].type.rank <= 1:
            continue  # it stands for several equal vectors, and its uses tell which is what
        if not ours:
            kinds[name] = "buffer" if keys & sizes.keys() else "constant"
        elif is_untied or (name in sizes and is_merged) or not keys <= parameters | statistics:
            kinds[name] = "undecided"
        else:
            has_grown = weights[name].type.size > sum(int(sizes[key]) for key in keys)
            kinds[name] = "repeated" if has_grown else "parameter"
    return kinds


def _origins(key: str, data: Lazy, trace: Graph) -> set[str]:
    """Return the keys of the float tensors that a weight was computed from.

    The key "" stands for anything else that would make the weight train unlike those tensors: a literal array, or a
    function that is not linear.
    """
    match data.made_by:
        case (_, (Node() as result, Mapping() as weights)) if key not in trace.variables:  # constant folding made it
            sources = {name: _origins(name, weight, trace) for name, weight in weights.items()}
        case _:
            return {key} if data.type.dtype.is_float else set()
    found = set[str]().union(*sources.values())
    trained: set[Node] = set()
    for node in ancestors([result]):
        if isinstance(node.op, Weight) and not trace.trainable.keys().isdisjoint(sources[node.op.key]):
            trained.add(node)
        elif not trained.isdisjoint(node.inputs):
            trained.add(node)
            is_numerator = isinstance(node.op, Div) and node.inputs[1] not in trained
            if not (is_numerator or node.inputs[node.op.moves] or isinstance(node.op, LINEAR)):
                found.add("")
        elif _is_literal_array(node):
            found.add("")
    return found


def _is_literal_array(node: Node) -> bool:
    """Say whether the node is a constant of several different floats, such as a mask."""
    return isinstance(node.op, Constant) and node.type.dtype.is_float and len(set(node.op.evaluate().flat)) > 1
