"""Implements `graphc compile --verify`, which runs the source and the result on the same random inputs."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from graphc.backend.dataflow import to_onnx
from graphc.backend.inference import session_options
from graphc.backend.onnx_files import write_model
from graphc.driver.compiling.compiler import Compiler
from graphc.driver.program import Program
from graphc.ir import Array, DType, ForeignType, Graph, Input, bf16, f16, static
from graphc.passes.lower.unsigned_weights import make_weights_unsigned
from graphc.passes.pipelines import OPTIONAL, Pipeline
from graphc.runtime.devices import choose_device, has_gpu
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError, require
from graphc.targets import target_named

TOLERANCE = 1e-4
TOLERANCES = {f16: 1e-2, bf16: 5e-2}  # for a model with 16-bit values, which two runtimes round at different places


def verify_compilation(compiler: Compiler, portable: bool, opset: int | None = None) -> dict[str, Any]:
    """Run the compiled model, or with `portable` its portable file, and compare it with the source on onnxruntime.

    Return the `error`, the `tolerance` and a description of the `reference`, or raise if the error exceeds the
    tolerance. The error is the largest of any output, relative to that output's largest value. `opset` is that of the
    portable file.
    """
    staged, libraries = compiler.stages(), tuple(compiler.traces.builder.custom_ops)
    feeds = random_feeds(staged.graph.bind(compiler.first_sizes) if staged else compiler.plan().graph)
    source = compiler.model.source
    with tempfile.TemporaryDirectory() as folder:
        if source.has_weights and source.path and not compiler.trains:
            reference, expected = "the source file on onnxruntime", _run_stock(source.path, feeds, libraries)
        else:
            bare = Pipeline(OPTIONAL)
            plain = bare.export(compiler.optimize(bare, compiler.source_graph(compiler.first_sizes)))
            write_model(*to_onnx(plain), Path(folder, "source.onnx"))
            reference, expected = (
                "the unoptimized model on onnxruntime",
                _run_stock(Path(folder, "source.onnx"), feeds, libraries),
            )
        if portable:
            compiler.write_portable(Path(folder, "result.onnx"), opset)
            actual = _run_stock(Path(folder, "result.onnx"), feeds, libraries)
        else:
            device = choose_device("cpu" if compiler.target.name == "cpu" else "auto")
            if compiler.target.name == "cuda" and not has_gpu(device):  # the CPU provider has its stock kernels too
                compiler = compiler.with_options(target=target_named("cuda"))
            actual = Program(compiler, Settings(device, tries_kernels=True, custom_ops=libraries)).run(feeds)
    errors = {name: relative_error(array, expected[name]) for name, array in actual.items()}
    worst = max(errors, key=errors.__getitem__)
    dtypes = {DType[compiler.options.precision], *(node.type.dtype for node in compiler.graph.nodes)}
    tolerance = max(TOLERANCES.get(dtype, TOLERANCE) for dtype in dtypes)
    if errors[worst] > tolerance:
        message = f"verification failed: '{worst}' has relative error {errors[worst]:.1e}, tolerance {tolerance:.0e}"
        raise GraphcError(
            message, notes=[f"compared with {reference}; nothing was written", "find the pass with --disable"]
        )
    return {"error": errors[worst], "tolerance": tolerance, "reference": reference}


def relative_error(actual: Any, expected: Any) -> float:
    """Return the largest difference, relative to the largest expected magnitude.

    It is infinite if the shapes, any strings, or the values that are not finite differ.
    """
    if isinstance(expected, dict):
        is_alike = isinstance(actual, dict) and list(actual) == list(expected)
        return (
            relative_error(np.array(list(actual.values())), np.array(list(expected.values()))) if is_alike else np.inf
        )
    if isinstance(expected, list) and isinstance(actual, list):
        return max(map(relative_error, actual, expected), default=0.0) if len(actual) == len(expected) else np.inf
    if np.asarray(expected).dtype == object:
        return 0.0 if np.array_equal(actual, expected) else np.inf
    a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(b)
    if (
        a.shape != b.shape
        or not np.array_equal(a[~finite], b[~finite], equal_nan=True)
        or not np.isfinite(a[finite]).all()
    ):
        return np.inf
    return float(np.abs(a[finite] - b[finite]).max(initial=0) / max(np.abs(b[finite]).max(initial=0), 1e-30))


def random_feeds(graph: Graph) -> dict[str, Array]:
    """Return a seeded random array for each input without a default.

    Floats are normal, indices lie within their bounds, and other integers are 0 or 1.
    """
    rng, feeds = np.random.default_rng(0), {}
    for name, node in graph.inputs.items():
        assert isinstance(node.op, Input)
        require(not isinstance(node.type, ForeignType), f"cannot make up a value of {node.type} for '{name}'")
        if not node.op.has_default:
            shape, high = static(node.type.shape), int(node.op.bounds[1]) if node.op.bounds else 2
            values = rng.standard_normal(shape) if node.type.dtype.is_float else rng.integers(0, high, shape)
            feeds[name] = np.asarray(values, node.type.dtype.numpy)
    return feeds


def _run_stock(path: str | Path, feeds: Mapping[str, Array], libraries: Sequence[str]) -> dict[str, Array]:
    """Run an ONNX file on onnxruntime's CPU provider, with optimization off, and return its outputs by name.

    Its integer products get unsigned weights, with which onnxruntime's sums are exact on every CPU.
    """
    options = session_options(libraries)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(Path(path).parent))
        source = model.SerializeToString() if make_weights_unsigned(model) else str(path)
        del model
        session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
        return dict(zip((value.name for value in session.get_outputs()), session.run(None, dict(feeds)), strict=True))
    except Exception as error:
        raise GraphcError(f"cannot verify: onnxruntime does not run {path}: {error}") from None
