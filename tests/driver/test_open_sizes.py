"""A model with open sizes gives what the same model gives when it is written for each size."""

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, load_text, normal, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn


def up_and_join(x):
    low = nn.resize(nn.conv2d(nn.max_pool(x, 2), 8, 3, pad=1), scale=2, mode="linear")
    spare = [a - b for a, b in zip(x.shape[2:], low.shape[2:], strict=True)]
    return nn.concat([x, nn.pad(low, [n // 2 for n in spare], [n - n // 2 for n in spare])], 1)


def attention(x):
    n, channels, h, w = x.shape
    tokens = x.reshape(n, channels, -1).transpose(0, 2, 1) + nn.embedding(nn.arange(h * w), 400, channels)
    causal = nn.arange(h * w)[:, None] >= nn.arange(h * w)
    scores = nn.softmax(nn.where(causal, tokens @ nn.linear(tokens, channels).swap_axes(1, 2), -1e9))
    return nn.gelu(nn.layer_norm(scores @ tokens))


FORMS = {
    "conv": lambda x: nn.relu(nn.batch_norm(nn.conv2d(x, 20, 3, pad=1))) + nn.conv2d(x, 20, 1),
    "strided": lambda x: nn.conv2d(nn.conv2d(x, 16, (3, 2), (2, 3), 1, (1, 2)), 16, 3, 2, 1, groups=16),
    "same": lambda x: nn.conv2d(x, 4, 4, 3, "same") + nn.conv2d(x, 4, 1, 3, "same_lower"),
    "transposed": lambda x: nn.conv_transpose2d(nn.conv_transpose2d(x, 4, 3, 2, 1, 1), 2, 3, 2, "same"),
    "one axis": lambda x: nn.resize(nn.avg_pool(nn.conv1d(x.sum(2), 3, 3, 2), 2), scale=1.5, mode="linear"),
    "max pool": lambda x: nn.max_pool(nn.max_pool(nn.conv2d(x, 16, 1), 3, 2, "same"), 2, ceil_mode=True),
    "average pool": lambda x: nn.avg_pool(x, 3, 2, "same", count_include_pad=False) * nn.avg_pool(x, 3, 2, 1),
    "ceil mode": lambda x: nn.avg_pool(nn.avg_pool(x, 3, 2, 1, ceil_mode=True), 2, dilation=2, pad=1),
    "global pool": lambda x: (y := nn.conv2d(x, 24, 1)) * nn.global_avg_pool(y, True) + nn.global_max_pool(y, True),
    "skip": up_and_join,
    "resize to a size": lambda x: x + nn.resize(nn.avg_pool(x, 3), x.shape[2:]),
    "corners": lambda x: nn.resize(x, [5, x.shape[3] + 3], mode="linear", align_corners=True),
    "pads": lambda x: nn.pad(nn.pad(x, [2, -1], [1, 3], "reflect"), [0, 1], [-x.shape[2] % 4, 0], "edge"),
    "slices": lambda x: x[:, :, 1:, ::-2] * x[:, :, -1, None, ::2] + x[-1:, :, :-1, 3, None],
    "clamped slice": lambda x: x[:, :, :9, 7:],
    "split": lambda x: nn.concat(nn.split(nn.tile(x, [1, 1, 2, 1]), 2, 2)[::-1], 3),
    "statistics": lambda x: nn.instance_norm(x) * nn.variance(x, [0, 2], True, True) + nn.lrn(x, 3) / x.shape[3],
    "attention": attention,
    "picks": lambda x: nn.gather(nn.gather_elements(x, nn.argmax(x, 2, True), 2), [0, -2], 3),
    "dropout": lambda x: nn.dropout(nn.prelu(x), 0.3),
}
SHAPES = [(2, 3, 9, 8), (3, 3, 7, 11), (1, 3, 12, 7), (5, 3, 8, 13)]
TRAIN = gc.Train(lambda y: (nn.sin(y) * y).sum(), gc.SGD(0.0), gradients=["*"])


def model_of(name, shape=("N", 3, "H", "W"), dims=None):
    return gc.load(lambda b: FORMS[name](b.input("x", gc.f32[shape]) * b.param("w", gc.f32[()], 1.0)), dims)


@pytest.mark.sweep
@pytest.mark.parametrize("train", [None, TRAIN], ids=["inference", "training"])
@pytest.mark.parametrize("name", FORMS)
def test_one_program_and_one_file_serve_every_size(name, train, folder, device):
    model = model_of(name, dims={"N": 2, "H": 9, "W": 8})
    gc.export(model, "open.onnx", train)
    onnx.checker.check_model("open.onnx", full_check=True)
    assert gc.load("open.onnx").inputs["x"] == gc.f32["N", 3, "H", "W"]
    programs = [gc.compile(model, device, train=train, target=target) for target in {device, "cuda"}]
    programs.append(gc.open("open.onnx", device))
    for program in programs if train else ():
        if isinstance(program, gc.Step):
            program.save_checkpoint("first")
    for index, shape in enumerate(SHAPES):
        feeds = {"x": normal(*shape)}
        expected = gc.compile(model_of(name, shape), "cpu", train=train, target="portable").run(feeds)
        results = [run_stock("open.onnx", feeds)]
        for program in programs:
            if isinstance(program, gc.Step):
                program.load_checkpoint("first")
            if name != "dropout" or isinstance(program, gc.Step) or not index:  # its counter moves on
                results.append(program.run(feeds))
        scale = max(abs(x).max(initial=0) for x in expected.values())
        for result in results:
            for key, x in expected.items():
                np.testing.assert_allclose(
                    result[key], x, rtol=0, atol=2e-5 * scale, err_msg=f"{key} {shape}", strict=True
                )
    if name != "dropout" or train:
        assert any(plan.graph.bounds for plan in programs[0]._executor.machine.loaded)


def test_a_step_is_traced_and_differentiated_once(monkeypatch):
    from graphc.passes.registry import PASSES

    calls, autodiff = [], PASSES["autodiff"]
    counted = autodiff._replace(function=lambda *a, **k: calls.append(1) or autodiff.function(*a, **k))
    monkeypatch.setitem(PASSES, "autodiff", counted)
    step = gc.compile(model_of("skip"), "cpu", train=TRAIN)
    for shape in SHAPES:
        step.run({"x": normal(*shape)})
    assert calls == [1]


UNET = """model net[N, H, W](image: f32[N, 1, H, W]) -> y {
  low = image |> max_pool(2) |> max_pool(2)
  up = resize(low, scale=4)
  return concat([image, up], 1)
}"""


def test_a_feed_that_breaks_a_guard_is_told_the_rule_and_the_line(folder):
    program = gc.compile(load_text(folder, UNET), "cpu")
    assert program.run({"image": np.ones((2, 1, 8, 12))})["y"].shape == (2, 2, 8, 12)
    with pytest.raises(gc.GraphcError) as caught:
        program.run({"image": np.ones((2, 1, 8, 10))})
    text = str(caught.value)
    assert text.startswith("the input 'image' has W=10, so the operands of concat do not fit together")
    assert "net.dsl:4" in text and "needs 4*(W//4) == W, which here is 8 == 10" in text
    with pytest.raises(gc.GraphcError, match=r"(?s)'image' has H=3, so the image is too small for max_pool.*net.dsl:2"):
        program.run({"image": np.ones((2, 1, 3, 8))})
    with pytest.raises(gc.GraphcError, match="'image' is empty: H must be at least 1"):
        program.run({"image": np.ones((2, 1, 0, 8))})
    with pytest.raises(gc.GraphcError, match="'image' has H=6"):
        gc.compile(load_text(folder, UNET, dims={"H": 6}), "cpu")


def test_two_names_for_one_size_must_agree_unless_one_broadcasts():
    program = gc.compile(gc.load(lambda b: b.input("a", gc.f32["A"]) + b.input("b", gc.f32["B"])), "cpu")
    for a, b in (3, 3), (1, 4), (5, 1):
        assert_close(program.run({"a": normal(a), "b": normal(b)})["output"], normal(a) + normal(b))
    with pytest.raises(gc.GraphcError, match="the input 'b' has B=2 and the input 'a' has A=3"):
        program.run({"a": normal(3), "b": normal(2)})


def test_a_tensor_that_is_empty_at_some_sizes_gives_what_numpy_gives():
    def net(b):
        rest = b.input("x", gc.f32["T"])[3:]
        return {"rest": rest * 2, "sum": rest.sum(), "largest": nn.max(rest)}

    program = gc.compile(gc.load(net, {"T": 9}), "cpu")
    for x in map(normal, [6, 5, 3, 2, 4]):
        assert_close(
            program.run({"x": x}), {"rest": x[3:] * 2, "sum": x[3:].sum(), "largest": x[3:].max(initial=-np.inf)}
        )


def test_an_index_is_checked_against_an_open_size():
    def net(b):
        x, at = b.input("x", gc.f32["T"]), b.input("at", gc.i64["K"])
        return nn.gather(x, at) + nn.gather(x[1:], at - 1) + nn.gather(x, [4])

    program = gc.compile(gc.load(net, {"T": 20}), "cpu")
    assert program.run({"x": np.arange(7.0), "at": [6, 1]})["output"].tolist() == [16, 6]
    for length, at, message in (7, 7, "holds 7 at"), (7, -6, "is -7 at"), (4, 1, "T=4, so an index lies outside"):
        with pytest.raises(gc.GraphcError, match=message):
            program.run({"x": np.arange(float(length)), "at": [at]})


@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        ("m = Mul(s, signs)  shape = Div(m, halves)", lambda n, t: [n, -(t // 2)]),
        ("m = Sub(s, halves)  shape = Mod<fmod=1>(m, halves)", lambda n, t: [0, (t - 2) % 2]),
        ("m = Min(s, halves)  shape = Neg(m)", lambda n, t: [-1, -2]),
        (
            "f = Cast<to=1>(s)  m = Mul(f, half)  c = Ceil(m)  shape = Cast<to=7>(c)",
            lambda n, t: [(n + 1) // 2, (t + 1) // 2],
        ),
    ],
)
def test_a_files_shape_arithmetic_follows_onnx(arithmetic, expected, folder):
    text = f"""<ir_version: 8, opset_import: ["" : 18]> g (float[N, T] x) => (float[?, ?] y)
    <int64[2] signs = {{1, -1}}, int64[2] halves = {{1, 2}}, float half = {{0.5}}, int64[2] nine = {{9, 9}}>
    {{ s = Shape(x)  {arithmetic}  dims = Add(shape, nine)  y = ConstantOfShape(dims) }}"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    gc.export(model := gc.load("net.onnx"), "out.onnx")
    for n, t in (1, 7), (3, 4):
        feeds, shape = {"x": normal(n, t)}, tuple(9 + size for size in expected(n, t))
        results = gc.compile(model, "cpu").run(feeds), run_stock("out.onnx", feeds), run_stock("net.onnx", feeds)
        assert [result["y"].shape for result in results] == [shape] * 3


@pytest.mark.parametrize("far", [2**63 - 1, 2**255], ids=["the largest int64", "beyond it"])
def test_a_slice_of_an_open_axis_takes_any_whole_numbers(folder, far):
    parts = [np.s_[far:2], np.s_[1:far], np.s_[-far:2], np.s_[far:-far:-1], np.s_[1::far], np.s_[::-far]]

    def sliced(b):
        x = b.input("x", gc.f32["N"])
        return {f"y{index}": x[part] for index, part in enumerate(parts)}

    gc.export(gc.load(sliced), "net.onnx")
    for rows in 2, 5:
        x = normal(rows)
        assert_same(run_stock("net.onnx", {"x": x}), {f"y{index}": x[part] for index, part in enumerate(parts)})
