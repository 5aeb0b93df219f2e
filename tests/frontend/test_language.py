import numpy as np
import pytest

import graphc as gc
from tests.helpers import EXAMPLES, assert_close, assert_same, f32, load_text, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal(3, 4)


def body(text, head="x: f32[N, 4]"):
    return f"model m[N]({head}) -> y {{\n{text}\n}}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("return -x ** 2 + 2 * x / 4 - 1", -(X**2) + X / 2 - 1),
        ("return x + 1 |> relu() |> sum(axes=[1])", np.maximum(X + 1, 0).sum(1)),
        ("return x[:, 1:3] * x[:, ::-2] + x[:, -1, none]", X[:, 1:3] * X[:, ::-2] + X[:, -1, None]),
        ("return where(x > 0 and not x > 1 or x < -1, x, 7)", np.where((X > 0) & ~(X > 1) | (X < -1), X, 7)),
        ("a, b = split(x, 2, axis=1); a += b\nreturn a", X[:, :2] + X[:, 2:]),
        ("return x @ transpose(x) / N", X @ X.T / 3),
        ("return x * (N - 1) + x[0]", X * 2 + X[0]),
        ("for i, k in enumerate([2, 3]) { x = x * k + i }\nreturn x", X * 6 + 1),
        ("if x.rank == 1 { return x }\nelse if training { return x }\nelse { return x * max(2, 7 // 2) }", X * 3),
        ("return x * (2 if x.shape[1:] == [4] else 3) * [1, 2, 3, 4]", X * 2 * [1, 2, 3, 4]),
        ("return reshape(x, [N * 2, -1]) |> flatten(0)", X.ravel()),
        ("return x\n  # a comment\n\n  |> abs() |>\n  clip(\n max=1,\n  )", np.minimum(abs(X), 1)),
        ("return cast(argmax(x), f32) + cast(arange(N), f32)", X.argmax(1) + np.arange(3)),
        ("return pad(x, [1], [2], mode='reflect')", np.pad(X, [(0, 0), (1, 2)], "reflect")),
        ("return variance(tile(x, [1, 2]), 1, unbiased=True)", np.tile(X, 2).var(1, ddof=1)),
    ],
)
def test_expressions(folder, text, expected):
    model = load_text(folder, body(text), dims={"N": 3})
    assert_close(gc.compile(model).run({"x": X})["y"], expected)
    gc.export(model, "net.onnx")
    assert_close(run_stock("net.onnx", {"x": X})["y"], expected)


def test_a_model_that_branches_on_the_batch_size_runs_at_any_but_exports_at_one(folder):
    model = load_text(folder, body("if N > 3 { return x * (N - 1) } else { return x }"))
    program = gc.compile(model)
    for batch, factor in (2, 1), (5, 4):
        assert_close(program.run({"x": normal(batch, 4)})["y"], normal(batch, 4) * factor)
    with pytest.raises(gc.GraphcError, match="--dim N="):
        gc.export(model, "net.onnx")


def test_named_dimensions_survive_in_a_portable_file(folder):
    text = "model m[N, S](x: f32[N, S, 4]) -> y { return linear(x, 2) + full([N, S, 1], 1) / S }"
    model = load_text(folder, text)
    gc.export(model, "net.onnx")
    for shape in (2, 3, 4), (5, 1, 4):
        assert_close(run_stock("net.onnx", {"x": normal(*shape)}), gc.compile(model).run({"x": normal(*shape)}))


def test_state_writes_and_ordering(folder):
    text = """
    def centre(x, momentum = 0.1) {
      param shift: f32[x.shape[1]] = zeros()
      state running: f32[x.shape[1]] = zeros()
      if training {
        mu = mean(x, axes=[0])
        running := running + momentum * (mu - running)
        return x - mu + shift after [running]
      }
      return x - running + shift
    }
    model m[N](x: f32[N, 4]) -> (y, old, new) {
      state calls: i64[] = 5
      before = calls
      calls := calls + 1
      return x |> centre() |> centre(momentum=0.5) as c, before, calls
    }
    """
    step = gc.compile(load_text(folder, text), train=gc.Train(lambda y: y.sum(), gc.SGD(lr=0)))
    outputs = step.run({"x": X})
    assert (outputs["old"], outputs["new"]) == (5, 6)
    assert list(step.state_dict()) == ["calls", "centre_0.shift", "centre_0.running", "c.shift", "c.running"]
    assert_close(step.state_dict()["centre_0.running"], 0.1 * X.mean(0))
    assert_close(step.evaluate({"x": X})["y"], X - 0.1 * X.mean(0))


def test_keys_imports_and_options(folder):
    (folder / "lib").mkdir()
    (folder / "lib/blocks.dsl").write_text("ratio = 2\ndef wide(x, n = ratio) { return linear(x, 4 * n, bias=false) }")
    text = """import "lib/blocks.dsl"
    model m[N, depth = 1, tag = "a"](x: f32[N, 4]) -> y {
      for i in range(depth) { x = wide(x) as stage.{tag}{i + 1} }
      return x |> wide(ratio * 2) |> linear(2, bias=false)
    }"""
    weights = load_text(folder, text, options={"depth": 2, "tag": "b"}).state_dict()
    shapes = {"stage.b1.linear_0.weight": (8, 4), "stage.b2.linear_0.weight": (8, 8), "linear_0.weight": (16, 8)}
    assert {key: array.shape for key, array in weights.items()} == shapes | {"linear_1.weight": (2, 16)}


def test_shared_weights_are_explicit(folder):
    model = load_text(
        folder, body("param w: f32[4, 4] = normal()\nreturn x |> linear(4, false, w) |> linear(4, false, w)")
    )
    (w,) = model.state_dict().values()
    assert_close(gc.compile(model).run({"x": X})["y"], X @ w.T @ w.T)


def test_initializers_are_seeded_by_key(folder):
    one = load_text(folder, body("return linear(x, 4) as fc")).state_dict()
    two = load_text(folder, body("return linear(x, 4) as first |> linear(4) as fc")).state_dict()
    assert_same({key: two[key] for key in one}, one)
    assert (two["first.weight"] != two["fc.weight"]).all()
    assert (
        load_text(folder, body("return linear(x, 4) as fc"), seed=1).state_dict()["fc.bias"] != one["fc.bias"]
    ).all()


def test_numbering_that_differs_between_modes_is_refused(folder):
    model = load_text(folder, body("if training { x = linear(x, 4) }\nreturn linear(x, 4)"))
    with pytest.raises(gc.GraphcError, match="'linear_0' is this layer in training, and another in inference"):
        gc.compile(model, train=gc.Train())


def test_a_long_pipeline_does_not_nest(folder):
    model = load_text(folder, body("return x" + " |> abs()" * 1500 + " |> sum()"))
    assert_close(gc.compile(model, device="cpu").run({"x": f32([1, -2, 3, -4])})["y"], 10)


def test_text_is_no_value_for_a_switch():
    with pytest.raises(gc.GraphcError, match="'bn' takes true or false, not 'no'"):
        gc.load(EXAMPLES / "bn_convnet.dsl", options={"bn": "no"})


def test_a_program_may_define_a_name_that_the_library_has_since_gained(folder):
    text = """def norm(x) { return x * 2 }
    model net(lstm: f32[2]) -> y { gru = norm(lstm) \n return gru + 1 }"""
    assert gc.compile(load_text(folder, text), "cpu").run({"lstm": np.ones(2)})["y"].tolist() == [3, 3]
