"""Setting, sharing and reusing weights."""

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same
from tests.recipes.small import SOURCE, batch, net, step_for

pytestmark = pytest.mark.usefixtures("quick_compiler")
X = {"x": batch(0)["x"]}


def test_loading_reaches_live_and_folded_weights_and_keeps_the_optimizers_state():
    other = gc.load(net, {"N": 8}, seed=5)
    program, step = gc.compile(gc.load(net), "cpu"), step_for(optimizer=gc.SGD(0.1, momentum=1), freeze=["body.fc"])
    before = step.state_dict()["head.bias"]
    step.run(batch(0))
    velocity = step.state_dict()["head.bias"] - before
    for each in program, step:
        assert not any(each.load_state_dict(other.state_dict()))
        assert_same(each.state_dict(), other.state_dict())
    expected = gc.compile(other, "cpu").run(X)
    assert_close(program.run(X), expected)
    assert_close(step.evaluate(X), expected)
    step.run(batch(0) | {"label": np.full(8, -100)})  # no gradient, so only the momentum moves it
    assert_close(step.state_dict()["head.bias"] - other.state_dict()["head.bias"], velocity)


def test_loading_changes_all_or_nothing():
    step, other = step_for(), gc.load(net, options={"classes": 4}, seed=5).state_dict()
    before = step.state_dict()
    with pytest.raises(gc.GraphcError, match=r"wrong shape.*head.weight"):
        step.load_state_dict(other)
    assert_same(step.state_dict(), before)
    other["extra"] = other.pop("body.bn.bias")
    assert step.load_state_dict(other, strict=False) == (["body.bn.bias"], ["extra"], ["head.weight", "head.bias"])
    assert_same(step.state_dict(), before | {"body.fc.weight": other["body.fc.weight"]})


def test_another_head_from_a_checkpoint(folder):
    (step := step_for(optimizer=gc.Adam())).run(batch(0))
    step.save_checkpoint("run.safetensors")
    with pytest.warns(UserWarning, match="skipped; of another shape: head.bias.* head.weight"):
        model = gc.load(net, weights="run.safetensors", options={"classes": 4}, strict=False)
    fresh = gc.load(net, options={"classes": 4}).state_dict()
    assert_same(model.state_dict(), step.state_dict() | {key: fresh[key] for key in ("head.weight", "head.bias")})


def test_shared_programs_see_each_others_updates_even_where_they_froze_a_weight(device):
    model = gc.load(net, {"N": 8})
    viewer = gc.compile(model, device)
    head = gc.compile(model, device, train=gc.Train(optimizer=gc.SGD(0.1), freeze=["body"]), share=viewer)
    body = gc.compile(gc.load(net, seed=9), device, train=gc.Train(optimizer=gc.SGD(0.1), freeze=["head"]), share=head)
    for run, step in enumerate([head, body, head]):
        alone = gc.compile(gc.load(net, weights=viewer.state_dict()), device, train=step.train)
        assert_close(step.run(batch(run)), alone.run(batch(run)))
        assert_close(viewer.run(X), alone.evaluate(X))
    viewer.load_state_dict(model.state_dict())
    assert_same(body.state_dict(), model.state_dict())
    with pytest.raises(gc.GraphcError, match=r"'head.weight' is f32\[4, 6\] here"):
        gc.compile(gc.load(net, options={"classes": 4}), device, share=head)


def test_a_block_that_is_used_twice(folder):
    (folder / "twice.dsl").write_text("""def block(x) { return x |> linear(5) |> tanh() |> dropout(0.5) }
        model m[N](x: f32[N, 5]) -> (a, b) { return block(x) as one, block(x) as &one |> linear(5) as &one.linear_0 }""")

    def built(b):
        x, ys = b.input("x", gc.f32["N", 5]), []
        for _ in range(2):
            with b.scope("one", reuse=True):
                ys.append(gc.nn.dropout(gc.nn.tanh(gc.nn.linear(x, 5)), 0.5))
        return ys

    w, bias = (model := gc.load("twice.dsl")).state_dict().values()
    a, b = gc.compile(model, "cpu").run(X).values()
    assert_close(b, np.tanh(X["x"] @ w.T + bias) @ w.T + bias)
    assert_same(gc.load(built).state_dict(), model.state_dict())
    train = gc.Train(lambda outputs: (outputs["output0"] + outputs["output1"]).sum(), None)
    _, first, second, *gradients = (results := gc.compile(gc.load(built), "cpu", train=train).run(X)).values()
    assert ((first == 0) != (second == 0)).any() and len(gradients) == 2
    assert_close(results["one.linear_0.bias.grad"], ((first + second) / a * (1 - a * a)).sum(0), 1e-4)


def test_a_checkpoint_knows_its_models_options(folder):
    (folder / "net.dsl").write_text(SOURCE)
    gc.compile(gc.load("net.dsl", options={"width": 4, "p": 0.5}), "cpu", train=gc.Train()).save_checkpoint(
        "run.safetensors"
    )
    assert gc.load("net.dsl", weights="run.safetensors").state_dict()["head.weight"].shape == (3, 4)
    with pytest.warns(UserWarning, match="p was 0.5, and is now 0.1"):
        gc.load("net.dsl", weights="run.safetensors", options={"p": 0.1})
