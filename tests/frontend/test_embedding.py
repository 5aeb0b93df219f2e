"""A token that names no row of an embedding is refused, wherever the model runs."""

import numpy as np
import onnx.reference
import pytest

import graphc as gc
from tests.helpers import assert_close, load_text, op_types, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.parametrize("dtype", ["i64", "i32", "i8"])
def test_a_negative_token_is_refused(dtype, tmp_path):
    model = load_text(tmp_path, f"model net(t: {dtype}[2]) -> y {{ return embedding(t, 9, 2) as table }}")
    gc.export(model, path := tmp_path / "net.onnx")
    gc.export(gc.load(path), again := tmp_path / "again.onnx")
    assert op_types(again) == op_types(path)
    good, bad = ({"t": np.array(tokens, getattr(gc, dtype).numpy)} for tokens in ([8, 0], [2, -3]))
    rows = model.state_dict()["table.weight"][[8, 0]]
    for program in gc.compile(model), gc.open(path):
        assert_close(program.run(good)["y"], rows)
        with pytest.raises(gc.GraphcError, match=r"-3 at \[1\], out of the range 0 to 8"):
            program.run(bad)
    assert_close(run_stock(path, good)["y"], rows)
    with pytest.raises(Exception, match="out of data bounds"):
        run_stock(path, bad)
    with pytest.raises(IndexError):
        onnx.reference.ReferenceEvaluator(str(path)).run(None, bad)


def test_a_constant_negative_token_is_refused():
    def net(b):
        return b.input("x", gc.f32[2]) + gc.nn.embedding(gc.nn.tensor(np.array([-1])), 9, 2)

    with pytest.raises(gc.GraphcError, match="-1"):
        gc.compile(gc.load(net))


def test_gather_still_counts_from_the_end(tmp_path):
    model = gc.load(lambda b: {"y": gc.nn.gather(b.input("x", gc.f32[3]), b.input("i", gc.i64[1]))})
    gc.export(model, path := tmp_path / "net.onnx")
    assert gc.open(path).run({"x": [1.0, 2.0, 3.0], "i": [-1]})["y"].tolist() == [3]
