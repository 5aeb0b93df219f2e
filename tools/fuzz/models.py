"""ONNX models, and the files that graphc compiles."""

import contextlib
import json
import random
import warnings
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

import graphc as gc
from graphc.backend.onnx_files import properties, tensor_data
from graphc.backend.tuned import DIGEST_PROPERTY, PLAN_PROPERTY, digest
from graphc.frontend.onnx_import.registry import CONVERTERS
from tools.fuzz.exercise import ROOT, exercise, run_if_small
from tools.fuzz.mutations import integer, mutate_bytes, mutate_json, mutate_message, mutate_text, times
from tools.fuzz.random_programs import random_program

RELEASED = ROOT / "tests/released/v1"


def node_cases():
    """ONNX's own tests, with all inputs but the first as initializers."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        if len(graph.node) < 20:
            with contextlib.suppress(Exception):  # some inputs are no tensors
                pairs = zip(graph.input[1:], case.data_sets[0][0][1:], strict=True)
                graph.initializer.extend([numpy_helper.from_array(array, value.name) for value, array in pairs])
                del graph.input[1:]
                if case.model.ByteSize() < 20_000:
                    yield case.model


def written(write, count):
    """Files made from random programs."""
    for seed in range(count):
        random_program(random.Random(seed), 4)
        with contextlib.suppress(gc.GraphcError):
            write(gc.load("net.dsl", {"N": 2}))
            yield onnx.load("net.onnx")


def mutate_model(rng, model):
    words = [word for node in model.graph.node for word in (*node.input, *node.output)]
    words = rng.choice([words, words, list(CONVERTERS)]) or [""]
    integers = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT64 and len(t.raw_data) >= 8]
    if integers and rng.random() < 0.3:
        tensor = rng.choice(integers)
        data, at = bytearray(tensor.raw_data), 8 * rng.randrange(len(tensor.raw_data) // 8)
        data[at : at + 8] = integer(rng).to_bytes(8, "little", signed=True)
        tensor.raw_data = bytes(data)
    else:
        mutate_message(rng, rng.choice([model, model, *model.graph.node[:4]]), words)


def save(rng, model):
    data = model.SerializeToString()
    Path("net.onnx").write_bytes(mutate_bytes(rng, data) if rng.random() < 0.15 else data)


def fuzz_onnx(official=True):
    own = [
        onnx.load(RELEASED / "net.onnx"),
        *written(lambda model: gc.export(model, "net.onnx"), 40 if official else 4),
    ]
    by_op = {}
    for model in node_cases() if official else ():
        by_op.setdefault(model.graph.node[-1].op_type, []).append(model)

    def case(rng):
        model = onnx.ModelProto()
        model.CopyFrom(rng.choice(own if rng.random() < 0.1 or not by_op else rng.choice(list(by_op.values()))))
        for _ in times(rng):
            mutate_model(rng, model)
        if rng.random() < 0.03:
            state = {"format": 1, "keys": [value.name for value in model.graph.input]}
            helper.set_model_props(model, {"graphc.state": json.dumps(mutate_json(rng, state))})
        save(rng, model)
        exercise(rng, gc.load("net.onnx"))

    return case


def fuzz_compiled(count=30):
    """The checksum stops all damage, so most cases get a new one and try the checks behind it."""
    seeds = [onnx.load(RELEASED / "net.cuda.onnx")]
    seeds += written(lambda model: gc.compile(model, "cpu", 1).save("net.onnx"), count)
    graphs = [json.loads(properties(model)[PLAN_PROPERTY])["graph"] for model in seeds]

    def case(rng):
        model = onnx.ModelProto()
        model.CopyFrom(rng.choice(seeds))
        document, kind = json.loads(properties(model)[PLAN_PROPERTY]), rng.random()
        if kind < 0.35:
            document["graph"] = mutate_text(rng, document["graph"], graphs)
        elif kind < 0.6:
            document["plan"] = mutate_json(rng, document["plan"])
        elif kind < 0.8:
            document = mutate_json(rng, document)
        if kind < 0.8:
            helper.set_model_props(model, {PLAN_PROPERTY: json.dumps(document)})
            tensors = {tensor.name: tensor_data(tensor, "net.onnx") for tensor in model.graph.initializer}
            model.metadata_props.add(key=DIGEST_PROPERTY, value=digest(model, tensors))
        else:
            mutate_model(rng, model)
        save(rng, model)
        program = gc.open("net.onnx", "cpu", 1)
        run_if_small(program)
        program.state_dict()
        program.save("again.onnx")

    return case
