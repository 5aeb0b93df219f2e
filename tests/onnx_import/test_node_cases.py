"""ONNX's own node tests: each one passes or is refused. None may give a wrong answer or crash."""

import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import graphc as gc
from graphc.frontend.onnx_import.registry import CONVERTERS

PASSING = Path(__file__).with_name("passing_node_cases.txt")  # --update-golden rewrites it


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_constant_shapes(case):
    """The model and its feeds, with shape and axis inputs turned into initializers."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    feeds = {value.name: as_array(x) for value, x in zip(graph.input, case.data_sets[0][0], strict=False)}
    known = [node for node in graph.node if node.op_type in CONVERTERS]
    fixed = {name for node in known for i, name in enumerate(node.input) if i in CONVERTERS[node.op_type].fixed}
    for value in [value for value in graph.input if value.name in fixed]:
        graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(value.name)), value.name))
        graph.input.remove(value)
    return model, feeds


def test_node_cases(folder, device, request):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    passed, wrong, covered = [], [], set()
    for case in cases:
        model, feeds = with_constant_shapes(case)
        onnx.save(model, "case.onnx")
        try:
            loaded = gc.load("case.onnx")
        except gc.GraphcError:
            continue
        try:
            results = gc.compile(loaded, device, threads=1).run(feeds)
            for value, expected in zip(model.graph.output, case.data_sets[0][1], strict=True):
                actual, expected, rtol = results[value.name], as_array(expected), case.rtol
                if actual.dtype == expected.dtype == gc.bf16.numpy:  # as ONNX's own runner: two units in the last place
                    actual, expected, rtol = actual.astype(float), expected.astype(float), 2**-6
                np.testing.assert_allclose(actual, expected, rtol, 1e-6, strict=True)
        except (AssertionError, gc.GraphcError) as error:
            wrong.append(f"{case.name}: {str(error)[:300]}")
        else:
            passed.append(case.name)
            covered |= {node.op_type for node in model.graph.node}
    assert not wrong, "\n".join(wrong)
    if request.config.getoption("--update-golden"):
        PASSING.write_text("".join(f"{name}\n" for name in sorted(passed)))
    # A later onnx package may add cases or drop some.
    expected = set(PASSING.read_text().split()) & {case.name for case in cases}
    assert len(expected) > 800 and expected - set(passed) == set()
    assert covered >= set(CONVERTERS)
