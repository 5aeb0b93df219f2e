"""Small ONNX models from text, and their results beside onnxruntime's."""

import numpy as np
import onnx
from onnx import numpy_helper

import graphc as gc
from graphc.driver.verification import relative_error
from tests.helpers import run_stock

DOMAINS = '"mine" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3'


def write(text, opset=18, ir_version=8, name="net.onnx", **tensors):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}, {DOMAINS}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), key) for key, array in tensors.items())
    onnx.save(model, name)
    return name


def opset_of(path):
    return next(entry.version for entry in onnx.load(path).opset_import if not entry.domain)


def agrees_with_onnxruntime(source, *all_feeds, tolerance=1e-5, device="cpu"):
    """Run for the device's target and for CUDA's, and as a portable file. Returns the first program."""
    model = gc.load(source)
    gc.export(model, "out.onnx")
    assert opset_of("out.onnx") == opset_of(source)
    programs = [gc.compile(model, device), gc.compile(model, device, target="cuda")]
    for feeds in all_feeds:
        expected = run_stock(source, feeds)
        for actual in (*(program.run(feeds) for program in programs), run_stock("out.onnx", feeds)):
            assert list(actual) == list(expected)
            for name, value in expected.items():
                assert getattr(actual[name], "dtype", None) == getattr(value, "dtype", None), name
                assert relative_error(actual[name], value) <= tolerance, (name, actual[name], value)
    return programs[0]
