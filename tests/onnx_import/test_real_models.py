"""Pretrained models and other people's files, against onnxruntime: run by graphc, and as portable files."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphc as gc
from graphc.driver.verification import relative_error
from tests.helpers import ROOT, assert_all_generated, normal, run_stock
from tools import real_models

pytestmark = pytest.mark.peers
# One activation that rounds the other way grows through the layers. onnxruntime differs from itself by 0.09, with its
# optimization on and off.
QUANTIZED = 0.1
OTHERS = Path(os.environ.get("GRAPHC_MODELS", ROOT.parent / "shared/data/models"))


def interface(path):
    model = onnx.load(path, load_external_data=False)
    opset = {entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")}
    fed = [value for value in model.graph.input if value.name not in {x.name for x in model.graph.initializer}]
    return opset, [(value.name, value.type) for value in fed], [value.name for value in model.graph.output]


def assert_agrees(actual, expected, tolerance):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert getattr(actual[name], "dtype", None) == getattr(value, "dtype", None), name
        assert relative_error(actual[name], value) <= tolerance, name


@pytest.mark.parametrize("name", real_models.MODELS)
def test_a_pretrained_model_at_two_sizes(name, folder, device):
    source = real_models.path_of(name)
    model = gc.load(source)
    gc.export(model, "portable.onnx")
    assert interface("portable.onnx") == interface(source)
    program = gc.compile(model, device)
    sessions = [
        ort.InferenceSession(str(path), providers=["CPUExecutionProvider"]) for path in (source, "portable.onnx")
    ]
    for feeds in map(real_models.MODELS[name].feeds, (0, 1)):
        expected, ported = (dict(zip(model.outputs, each.run(None, feeds), strict=True)) for each in sessions)
        for actual in program.run(feeds), ported:
            assert_agrees(actual, expected, QUANTIZED if name == "minilm-int8" else 1e-3)
    if name != "piper":  # it has opaque nodes
        assert_all_generated(program)


def seeded_feeds(session):
    rng, feeds = np.random.default_rng(0), {}
    for value in session.get_inputs():
        shape = [size if isinstance(size, int) else 3 for size in value.shape]
        name = value.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype({"float": "float32"}.get(name, name))
        feeds[value.name] = np.asarray(
            rng.normal(size=shape) if dtype.kind == "f" else rng.integers(1, 3, shape), dtype
        )
    return feeds


def test_other_peoples_files(folder, device):
    paths, agreed = sorted(OTHERS.glob("*/*.onnx")), 0
    assert paths, f"there are no models in {OTHERS}: set GRAPHC_MODELS"
    for path in (path for path in paths if path.name != "silero_vad.onnx"):
        try:
            feeds = seeded_feeds(ort.InferenceSession(path, providers=["CPUExecutionProvider"]))
            expected = run_stock(path, feeds, optimize=False)
        except Exception:
            continue  # onnxruntime does not run it
        model = gc.load(path)
        gc.export(model, "portable.onnx")
        for actual in gc.compile(model, device).run(feeds), run_stock("portable.onnx", feeds, optimize=False):
            assert_agrees(actual, expected, 1e-5)
        agreed += 1
    assert agreed >= 59


@pytest.mark.parametrize(("rate", "width"), [(16000, 576), (8000, 288)])
def test_a_voice_detector_over_a_stream(rate, width, folder, device):
    source = OTHERS / "silero-vad/silero_vad.onnx"
    gc.export(model := gc.load(source), "portable.onnx")
    sessions = [ort.InferenceSession(path, providers=["CPUExecutionProvider"]) for path in (source, "portable.onnx")]
    program = gc.compile(model, device)
    engines = [*(lambda feeds, s=s: s.run(None, feeds) for s in sessions), lambda feeds: program.run(feeds).values()]
    heard = []
    for engine in engines:
        state, chances = np.zeros((2, 2, 128), np.float32), []
        for step in range(20):
            sound = normal(2, width, seed=step) * 0.02 + np.sin(np.arange(width, dtype=np.float32) * 0.01 * step) * 0.3
            chance, state = engine({"input": sound, "state": state, "sr": np.array(rate)})
            chances.append(chance)
        heard.append({"chances": np.stack(chances), "state": state})
    for actual in heard[1:]:
        assert_agrees(actual, heard[0], 1e-4)
