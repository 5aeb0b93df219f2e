"""Summaries, watched layers, `print`, and the first op that gave a NaN."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, cli
from tests.recipes.small import SOURCE, batch

pytestmark = pytest.mark.usefixtures("quick_compiler", "folder")


def test_summary(capsys):
    Path("net.dsl").write_text(SOURCE)
    found = json.loads(cli(capsys, "summary", "net.dsl", "--dim", "N=2", "--json").out)
    assert [list(row.values()) for row in found["layers"]] == [
        ["body.fc", "f32[2, 6]", 30, 120, 120],
        ["body.bn", "f32[2, 6]", 12, 0, 96],
        ["act", "f32[2, 6]", 0, 0, 0],
        ["head", "f32[2, 3]", 21, 72, 84],
    ]
    assert cli(capsys, "summary", "net.dsl", "--depth", "1").out.splitlines()[2].split()[:4] == [
        "body",
        "f32[1,",
        "6]",
        "42",
    ]


@pytest.mark.parametrize("freeze", [[], ["body.fc", "body.bn.weight"]])
def test_a_layers_result_and_its_gradient(freeze):
    Path("net.dsl").write_text(SOURCE)
    model, feeds = gc.load("net.dsl").watching("body.fc", "body", "act"), batch(0, 6)
    w = model.state_dict()
    assert_close(gc.compile(model, "cpu").run({"x": feeds["x"]})["body.fc"], feeds["x"] @ w["body.fc.weight"].T)
    y = gc.compile(model, "cpu", train=gc.Train(freeze=freeze, gradients=["act", "body"])).run(feeds)
    scores = np.exp(y["logits"]) / np.exp(y["logits"]).sum(1, keepdims=True)
    assert_close(y["act"], np.tanh(y["body"]))
    assert_close(y["act.grad"], (scores - np.eye(3)[feeds["label"]]) / 6 @ w["head.weight"])
    assert_close(y["body.grad"], y["act.grad"] * (1 - y["act"] ** 2))
    assert abs(y["body.fc.grad"]).max() > 1e-3
    with pytest.raises(gc.GraphcError, match=r"unknown layer 'hed'(.|\n)*head"):
        model.watching("hed")


def test_print(capsys):
    Path("p.dsl").write_text(
        'model m[N](x: f32[N]) -> y {\n print("shape", x.shape, 1 + 2)\n return x * 2 |> print("twice") |> neg() }'
    )
    model = gc.load("p.dsl", {"N": 2})
    program = gc.compile(model, "cpu")
    gc.export(model, "p.onnx")
    assert capsys.readouterr().err == "p.dsl:2: shape [N] 3\np.dsl:3: f32[N] twice\n"
    assert_close(program.run({"x": [1.0, 2.0]}), {"y": np.array([-2.0, -4.0])})
    assert capsys.readouterr().err == "p.dsl:3: twice [2. 4.]\n"
    assert list(model.outputs) == [output.name for output in onnx.load("p.onnx").graph.output] == ["y"]


FALLING = """model m[N](x: f32[N, 2]) -> loss {
  param w: f32[] = 2.5
  masked = softmax(where(x > 1, -inf, x))
  root = sqrt(%s)
  return mean(masked) + w + root * 0
}"""


@pytest.mark.parametrize(
    ("operand", "step", "cause"),
    [("w", 4, "sqrt.* was the first to give a NaN"), ("w - 0.5 + 0 * exp(w)", 4, "m.dsl:4.* was the first to give")],
    ids=["forward", "the update before"],
)
def test_the_first_op_to_give_a_nan_is_found_with_the_weights_of_its_step(operand, step, cause):
    Path("m.dsl").write_text(FALLING % operand)
    program = gc.compile(gc.load("m.dsl"), "cpu", train=gc.Train("loss", gc.SGD(1.0)))
    with pytest.raises(gc.GraphcError, match=f"not finite at step {step}(.|\n)*root = sqrt(.|\n)*{cause}"):
        gc.fit(program, {"x": np.tile([0.0, 2.0], (20, 1))}, batch_size=2)


def test_a_nan_in_a_loaders_batch_is_blamed_on_its_input():
    Path("net.dsl").write_text(SOURCE)
    batches = (batch(n) | {"x": batch(n)["x"] * (np.nan if n == 2 else 1)} for n in range(5))
    with pytest.raises(gc.GraphcError, match="the input 'x' holds a NaN"):
        gc.fit(gc.compile(gc.load("net.dsl"), "cpu", train=gc.Train()), batches)
