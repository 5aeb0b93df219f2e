"""ONNX's own node tests. graphc passes each that onnxruntime passes, and none gives a wrong answer or a traceback."""

import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from filelock import FileLock
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import graphc as gc
from graphc.backend.inference import runnable
from graphc.frontend.model import definition_of
from graphc.frontend.onnx_import.registry import CONVERTERS
from graphc.ops.opaque import Opaque
from graphc.support.errors import require

PASSING = Path(__file__).with_name("passing_node_cases.txt")  # --update-golden rewrites it
PARTS = 16
pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]  # two thousand cases take minutes


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_value(value):
    if isinstance(value, list):
        return list(map(as_value, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def feeds_of(case):
    return {value.name: as_value(x) for value, x in zip(case.model.graph.input, case.data_sets[0][0], strict=False)}


def with_constant_shapes(case):
    """The model and its feeds, with shape and axis inputs turned into initializers, so that graphc's own ops serve."""
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), feeds_of(case)
    graph = model.graph
    known = [node for node in graph.node if node.op_type in CONVERTERS]
    fixed = {name for node in known for i, name in enumerate(node.input) if i in CONVERTERS[node.op_type].fixed}
    for value in [value for value in graph.input if value.name in fixed]:
        graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
        graph.input.remove(value)
    return model, feeds


def agree(actual, expected, rtol):
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(agree(*pair, rtol) for pair in zip(actual, expected, strict=True))
    if expected is None or actual is None:
        return actual is expected
    if expected.dtype.kind in "OU":
        return np.array_equal(actual, expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "iub":
        return np.array_equal(actual, expected)
    rtol = 2**-6 if expected.dtype == gc.bf16.numpy else rtol  # as ONNX's own runner: two units in the last place
    return np.allclose(actual.astype(float), expected.astype(float), rtol, 1e-6, equal_nan=True)


def run_stock(model, feeds):
    """None if onnxruntime refuses the model."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(runnable(model).SerializeToString(), options, ["CPUExecutionProvider"])
        return session.run(None, feeds)
    except Exception:
        return None


def check(case, model, feeds, device):
    """Whether graphc passes it, and what is wrong."""
    if re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", case.name):
        return False, None  # their floats lie outside the integers' range, where the standard leaves the result open
    expected, stock = as_value(list(case.data_sets[0][1])), run_stock(model, feeds)
    stock_passes = stock is not None and agree(stock, expected, case.rtol)
    try:
        loaded = gc.load(model)
        program = gc.compile(loaded, device, threads=1)
        gc.export(loaded, "portable.onnx")
    except gc.GraphcError as error:
        return False, f"refused: {error}" if stock_passes else None
    try:
        actual = list(program.run(feeds).values())
    except gc.GraphcError as error:  # this may follow from wrong numbers, as an index out of range does
        return False, f"failed: {error}" if stock_passes else None
    if not agree(actual, expected, case.rtol):
        # An opaque node gives what onnxruntime gives, which may be random, or another reading of the standard.
        is_opaque = any(isinstance(node.op, Opaque) for node in definition_of(loaded).inference.first.nodes)
        is_random = is_opaque and not stock_passes and stock is not None and is_drawn(model)
        is_as_stock = stock is not None and agree(actual, stock, case.rtol)
        return False, None if is_as_stock or is_random else f"wrong: {actual} for {expected}"
    ported = run_stock(onnx.load("portable.onnx"), feeds) if stock_passes else None
    if stock_passes and (ported is None or not agree(ported, expected, case.rtol)):
        return False, f"its portable file gives {ported}"
    return True, None


def is_drawn(model):
    return any(word in node.op_type for node in model.graph.node for word in ("Random", "Bernoulli", "Dropout"))


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part, cases, folder, device, request):
    passed, faults, own = set(), [], {case.name for case in cases[part::PARTS]}
    for case in cases[part::PARTS]:
        forms = [(case.model, feeds_of(case))]
        if (constant := with_constant_shapes(case))[1].keys() != forms[0][1].keys():
            forms.append(constant)
        results = [check(case, *form, device) for form in forms]
        faults += [f"{case.name}: {fault[:400]}" for _, fault in results if fault]
        if results[-1][0]:
            passed.add(case.name)
    refused = [fault for fault in faults if ": refused: " in fault]
    require(not refused, "\n".join(refused))  # no assertion, so that it also fails a rehearsal for the GPU
    assert not faults, "\n".join(faults)
    if request.config.getoption("--update-golden"):
        with FileLock(Path(tempfile.gettempdir(), f"{PASSING.name}.lock")):  # the parts may run side by side
            PASSING.write_text("".join(f"{name}\n" for name in sorted(passing() - own | passed)))
    assert passing() & own <= passed


def passing():
    return set(PASSING.read_text().split())


def test_the_passing_cases_cover_every_converter(cases):
    """A later onnx package may add cases or drop some."""
    listed = passing()
    known = [case for case in cases if case.name in listed]
    covered = {node.op_type for case in known for node in case.model.graph.node}
    assert len(known) > 1500
    assert covered >= set(CONVERTERS)
