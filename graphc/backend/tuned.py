"""The tuned file: ONNX in planned order, with the lowered graph and its plan in the metadata."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping

import onnx

from graphc.backend.dataflow import to_onnx
from graphc.backend.onnx_files import ModelFile, properties, tensor_data, write_model
from graphc.backend.opsets import OLDEST_OPSET, OPSET, at_lowest_opset
from graphc.errors import GraphcError
from graphc.files import PathLike, as_path, check_format, reading, shareable_name
from graphc.ir import Graph, Lazy
from graphc.ir.keys import CHECK
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.plan import Plan
from graphc.plan.plan import Buffer, end_of_arena
from graphc.plan.verify import verify_plan
from graphc.targets import target_named

FORMAT = 2
PLAN_PROPERTY, DIGEST_PROPERTY = "graphc.plan", "graphc.sha256"


@dataclasses.dataclass(frozen=True)
class Tuned:
    plan: Plan
    rebuild: str  # the command that makes the file again


@dataclasses.dataclass(frozen=True)
class BlockedFile:
    """A file of format 1 for onnxruntime's blocked kernels. graphc has no such ops, so it compiles the ONNX graph."""

    block: int  # the channels in a block, which differ by CPU
    inputs: Graph  # with the ranges of those that hold indices
    arena_bytes: int
    rebuild: str


def is_tuned(model: onnx.ModelProto) -> bool:
    return not {PLAN_PROPERTY, DIGEST_PROPERTY}.isdisjoint(properties(model))


def write_tuned(tuned: Tuned, stock: Graph, state: Mapping[str, Lazy], path: PathLike, folder: PathLike | None) -> None:
    """`stock` is the plan's graph with stock kernels for generated ones, and `state` today's values of the variables.

    Source files are named relative to the model's `folder`.
    """
    graph = dataclasses.replace(tuned.plan.graph, weights={**tuned.plan.graph.weights, **state})
    results = {name: node for name, node in stock.outputs.items() if not name.startswith(CHECK)}
    stock = dataclasses.replace(stock, outputs=results, weights={**stock.weights, **graph.weights})
    model, weights = at_lowest_opset(functools.partial(to_onnx, stock, tuned.plan.target), OPSET, OLDEST_OPSET)
    # The ONNX graph leaves out what only orders other nodes, and renames a weight that shares an output's name.
    names = {id(data): name for name, data in weights.items()}
    for key, data in graph.weights.items():
        if id(data) not in names:
            names[id(data)] = f"{key}@unused"
            weights[f"{key}@unused"] = data
    document = {
        "format": FORMAT,
        "target": tuned.plan.target.name,
        "rebuild": tuned.rebuild,
        "graph": format_graph(
            graph, origins=True, file_name=functools.cache(lambda file: shareable_name(file, folder))
        ),
        "initializers": {key: names[id(data)] for key, data in graph.weights.items()},
        "plan": tuned.plan.to_json(),
    }
    model.metadata_props.add(key=PLAN_PROPERTY, value=json.dumps(document))
    literals = {tensor.name: tensor_data(tensor, path) for tensor in model.graph.initializer}
    model.metadata_props.add(key=DIGEST_PROPERTY, value=digest(model, literals | weights))
    write_model(model, weights, path)


def read_if_tuned(path: PathLike, threads: int = 1) -> Tuned | BlockedFile | None:
    """The plan of a tuned file, once its checksum matches and the verifier has passed it; None for other files."""
    if as_path(path).suffix.lower() == ".dsl" or not is_tuned((file := ModelFile(path)).model):
        return None
    file.detach()
    model = file.model
    found = properties(model)
    with reading(path, "a file that graphc compiled"):
        document = json.loads(found[PLAN_PROPERTY])
        check_format(path, document["format"], FORMAT)
        notes = [f"rebuild it with: {document['rebuild']}"]
        tensors = {tensor.name: file.initializer(tensor) for tensor in model.graph.initializer}
        if digest(model, tensors) != found.get(DIGEST_PROPERTY):
            raise GraphcError(f"{path} is damaged or was edited: its checksum does not match", notes=notes)
        try:
            weights = {key: tensors[name] for key, name in document["initializers"].items()}
            text = document["graph"].replace(", keeps_zeros=true", "")  # every convolution keeps them now
            text = text.replace(', algorithm="plain"', "") if document["format"] == 1 else text
            if document.get("block"):
                inputs = [line for line in text.split("\n") if re.match(r"  %\d+ = input\(", line)]
                lines = ['graph "" {', *inputs, "%none = constant(value=0.0) : f32[]", 'output "" = %none', "}"]
                interface = parse_graph("\n".join(lines), "its graph", weights)
                arena = end_of_arena(Buffer(*buffer) for buffer in document["plan"]["buffers"])
                return BlockedFile(document["block"], interface, arena, document["rebuild"])
            target = target_named(document["target"], threads)
            plan = Plan.from_json(parse_graph(text, "its graph", weights), target, document["plan"])
            verify_plan(plan)
            plan.generated_scratch_bytes({})  # it refuses a body that fits no template
        except GraphcError as error:
            raise GraphcError(f"{path} is damaged or was edited: {error.message}", notes=notes) from None
        return Tuned(plan, document["rebuild"])


def digest(model: onnx.ModelProto, tensors: Mapping[str, Lazy]) -> str:
    """A checksum of the plan, the nodes, the interface and the tensors, wherever those are stored."""
    total = hashlib.sha256(properties(model)[PLAN_PROPERTY].encode())
    for part in (*model.opset_import, *model.graph.node, *model.graph.input, *model.graph.output):
        total.update(part.SerializeToString(deterministic=True))
    for name, data in sorted(tensors.items()):
        total.update(f"{name}:{data.type}".encode())
        for piece in data.byte_pieces():
            total.update(piece)
    return total.hexdigest()
