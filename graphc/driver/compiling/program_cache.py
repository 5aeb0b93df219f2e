"""Keeps lowered graphs and plans on disk, from one process to the next. It stands between a `Compiler` and its
pipeline.

An entry's key covers the optimized graph, the options, the versions and the CPU. The graph is stored as the flat table
of `graphc/ir/encoding.py`, without weights: a derived weight is a call of a `@recipe` function on the model's own. The
entry holds a digest of each weight that a pass read, and is used only if those weights are the same.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import platform
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from graphc.ir import Array, Graph, Lazy
from graphc.ir.encoding import Encoder, NotEncodableError, decode
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import PassLog
from graphc.plan import Plan
from graphc.plan.verify import verify_plan
from graphc.runtime import cache
from graphc.support.errors import GraphcError

KIND = "programs"
Made = TypeVar("Made", Graph, Plan)


def _digest_of_graphc() -> str:
    """Return a hash of graphc's source files, since a version number would not tell one commit from the next."""
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    # In a checkout `passes` is a symbolic link, which a search does not enter.
    sources = {*package.rglob("*.py"), *(package / "passes").rglob("*.py"), *package.glob("targets/*/templates/*")}
    for path in sorted(sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken at import, so that it is that of the code that runs, even if graphc is upgraded meanwhile.
VERSIONS = (_digest_of_graphc(), sys.version, *(each.__version__ for each in (ml_dtypes, np, onnx, ort)))


def lowered(pipeline: Pipeline, graph: Graph) -> Graph:
    """Return the lowered form of an optimized graph, from the cache if it is there."""
    return _cached(pipeline, graph, ["lowered"], pipeline.lower)


def planned(pipeline: Pipeline, graph: Graph, trains: bool, budget: int | None) -> Plan:
    """Return the plan of a lowered graph, from the cache if it is there.

    With a `budget` it is the fastest plan that fits, or else the smallest. A plan that `trains` recomputes cheap values
    even without a budget.
    """
    return _cached(pipeline, graph, ["planned", trains, budget], lambda graph: pipeline.plan(graph, trains, budget))


def lowered_and_planned(
    pipeline: Pipeline, graph: Graph, trains: bool, budget: int | None, without: Collection[str] = ()
) -> Plan:
    """Return the plan of an optimized graph, from the cache if it is there. Lowering skips the passes in `without`.

    `trains` and `budget` are as in `planned`.
    """

    def make(graph: Graph) -> Plan:
        return pipeline.plan(pipeline.lower(graph, without), trains, budget)

    return _cached(pipeline, graph, ["lowered and planned", trains, budget, sorted(without)], make)


def _cached(pipeline: Pipeline, graph: Graph, arguments: list[Any], make: Callable[[Graph], Made]) -> Made:
    """Return `make(graph)` from the cache, or compute and store it.

    `arguments` holds what else the result depends on.
    """
    if not cache.folder_for(KIND):
        return make(graph)
    try:
        key = _key(pipeline, graph, arguments)
    except NotEncodableError:  # the body of a node holds very large tables
        return make(graph)
    if (stored := cache.read(KIND, key)) and (found := _restored(stored, pipeline, graph.weights)):
        return cast(Made, found)
    read: set[str] = set()
    watched = {name: _watched(data, name, read) for name, data in graph.weights.items()}
    first_log = len(pipeline.logs)
    made = make(dataclasses.replace(graph, weights=watched))
    encoder = Encoder(watched)
    try:
        entry: dict[str, Any] = {"graph": encoder.add(made.graph if isinstance(made, Plan) else made)}
    except NotEncodableError:  # it has very large tables
        return made
    entry |= {
        "rows": encoder.rows,
        "plan": made.to_json() if isinstance(made, Plan) else None,
        "digests": {name: _digest(graph.weights[name]) for name in sorted(read)},
        "logs": [vars(log) for log in pipeline.logs[first_log:]],
    }
    cache.write(KIND, key, zlib.compress(json.dumps(entry).encode(), 1))
    return made


def _key(pipeline: Pipeline, graph: Graph, arguments: list[Any]) -> str:
    encoder, target = Encoder({}), pipeline.target
    encoder.add(dataclasses.replace(graph, weights={}))  # their keys and types are in the nodes
    options = [target.name, target.passes, str(target.hardware), sorted(pipeline.disabled), pipeline.precision.name]
    machine = [platform.machine(), ort.get_available_providers()]
    return hashlib.sha256(json.dumps([VERSIONS, machine, options, arguments, encoder.rows]).encode()).hexdigest()


def _restored(stored: bytes, pipeline: Pipeline, weights: Mapping[str, Lazy]) -> Graph | Plan | None:
    """Return the graph or the plan in a cache entry, or None if the entry is for other weights or fails the verifier.

    On success, the entry's logs are added to the pipeline's.
    """
    entry = json.loads(zlib.decompress(stored))
    if any(_digest(weights[name]) != digest for name, digest in entry["digests"].items()):
        return None
    made: Graph | Plan = decode(entry["rows"], weights)[entry["graph"]]
    if entry["plan"]:
        try:
            verify_plan(made := Plan.from_json(cast(Graph, made), pipeline.target, entry["plan"]))
        except GraphcError:
            return None
    pipeline.logs += [PassLog(**log | {"applied": Counter(log["applied"])}) for log in entry["logs"]]
    return made


def _watched(data: Lazy, name: str, read: set[str]) -> Lazy:
    """Return the same data, wrapped so that reading it adds `name` to `read`."""

    def load() -> Array:
        read.add(name)
        return data.load()

    def stream(rows: int) -> Iterator[Array]:
        read.add(name)
        return data.pieces(rows)

    return Lazy(data.type, load, stream)


def _digest(data: Lazy) -> str:
    digest = hashlib.sha256()
    for piece in data.byte_pieces():
        digest.update(piece)
    return digest.hexdigest()
