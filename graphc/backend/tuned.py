"""Reads and writes tuned files: ONNX in planned order, with the lowered graph and its plan in the metadata.

The ONNX graph has stock kernels in the place of generated ones. The metadata `graphc.plan` is JSON with the `format`,
the `target`, the `rebuild` command, the `graph` as IR text, the name of each key's initializer under `initializers`,
and the `plan`. `graphc.sha256` covers that JSON, the nodes, the interface and the tensors. A reader refuses a format
that it does not know.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx

from graphc.backend.dataflow import to_onnx
from graphc.backend.onnx_files import ModelFile, properties, tensor_data, write_model
from graphc.backend.opsets import OLDEST_OPSET, OPSET, at_lowest_opset
from graphc.ir import Graph, Lazy
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.ops.fused import Fused
from graphc.plan import Plan
from graphc.plan.verify import verify_plan
from graphc.support.errors import GraphcError
from graphc.support.files import PathLike, as_path, check_format, reading, shareable_name
from graphc.targets import target_named

FORMAT, KIND = 2, "a file that graphc compiled"
PLAN_PROPERTY, DIGEST_PROPERTY = "graphc.plan", "graphc.sha256"


@dataclasses.dataclass(frozen=True)
class Tuned:
    """Holds the plan of a tuned file."""

    plan: Plan
    rebuild: str  # the command that makes the file again


class StoredTuned(NamedTuple):
    """Holds the contents of a tuned file whose checksum has matched. Its plan has not been read yet."""

    path: PathLike
    document: dict[str, Any]
    weights: Mapping[str, Lazy]

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn any exception in the block into a `GraphcError` that blames the file."""
        with reading(self.path, KIND):
            try:
                yield
            except GraphcError as error:
                message = f"{self.path} is damaged or was edited: {error.message}"
                raise GraphcError(message, notes=[f"rebuild it with: {self.document['rebuild']}"]) from None

    def verified(self, threads: int) -> Tuned:
        """Read the plan, and return it once the verifier has passed it.

        `threads` is how many threads the plan's generated kernels are scheduled for. A plan that cannot be read or
        verified raises a `GraphcError` that calls the file damaged.
        """
        with self.blamed():
            graph = parse_graph(self.document["graph"], "its graph", self.weights)
            target = target_named(self.document["target"], threads)
            plan = Plan.from_json(graph.with_ops(target.scheduled), target, self.document["plan"])
            verify_plan(plan)
            plan.generated_scratch_bytes({})  # it refuses a body that fits no template
            return Tuned(plan, self.document["rebuild"])


def is_tuned(model: onnx.ModelProto) -> bool:
    return not {PLAN_PROPERTY, DIGEST_PROPERTY}.isdisjoint(properties(model))


def write_tuned(tuned: Tuned, stock: Graph, state: Mapping[str, Lazy], path: PathLike, folder: PathLike | None) -> None:
    """Write a plan as a tuned file.

    `stock` is the plan's graph with stock kernels for generated ones, and `state` holds the present values of the
    variables, by key. A source file inside the model's `folder` is named relative to it. Any other, or each if `folder`
    is None, has just its file name.
    """
    # A schedule suits one CPU, so the machine that opens the file chooses its own.
    graph = tuned.plan.graph.with_ops(lambda op: op.without_schedule() if isinstance(op, Fused) else op)
    graph = dataclasses.replace(graph, weights={**tuned.plan.graph.weights, **state})
    results = {name: node for name, node in stock.outputs.items() if name not in stock.checks}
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


def read_if_tuned(path: PathLike) -> StoredTuned | None:
    """Return what a tuned file holds, or None for a `.dsl` file or an ONNX model that is not tuned.

    Any other file is an error, and so is a tuned file with a wrong checksum or an unknown format.
    """
    if as_path(path).suffix.lower() == ".dsl" or not is_tuned((file := ModelFile(path)).model):
        return None
    file.detach()
    model = file.model
    found = properties(model)
    with reading(path, KIND):
        document = json.loads(found[PLAN_PROPERTY])
        check_format(path, document["format"], FORMAT)
        tensors = {tensor.name: file.initializer(tensor) for tensor in model.graph.initializer}
        if digest(model, tensors) != found.get(DIGEST_PROPERTY):
            notes = [f"rebuild it with: {document['rebuild']}"]
            raise GraphcError(f"{path} is damaged or was edited: its checksum does not match", notes=notes)
        return StoredTuned(path, document, {key: tensors[name] for key, name in document["initializers"].items()})


def digest(model: onnx.ModelProto, tensors: Mapping[str, Lazy]) -> str:
    """Return the SHA-256, in hex, of a tuned model's plan, opsets, nodes, interface and tensors.

    `tensors` must hold the data of every initializer by its name in the ONNX graph, whether it is stored inside the
    file or beside it. The model's own initializers are not read.
    """
    total = hashlib.sha256(properties(model)[PLAN_PROPERTY].encode())
    for part in (*model.opset_import, *model.graph.node, *model.graph.input, *model.graph.output):
        total.update(part.SerializeToString(deterministic=True))
    for name, data in sorted(tensors.items()):
        total.update(f"{name}:{data.type}".encode())
        for piece in data.byte_pieces():
            total.update(piece)
    return total.hexdigest()
