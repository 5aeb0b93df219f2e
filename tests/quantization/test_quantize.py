"""`gc.quantize` as users call it: what it returns, what it prints, and what it refuses."""

import re

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc import nn
from tests.helpers import (
    ROOT,
    assert_all_generated,
    assert_close,
    assert_same,
    cli,
    kernels_of,
    normal,
    op_types,
    run_stock,
)

pytestmark = pytest.mark.usefixtures("quick_compiler")
IMAGES = {"image": normal(20, 3, 12, 12)}
TOKENS = {"tokens": np.random.default_rng(0).integers(0, 300, (12, 9))}


def convnet(b):
    x = nn.max_pool(
        nn.relu(nn.batch_norm(nn.conv2d(b.input("image", gc.f32["N", 3, 12, 12]), 16, 3, pad=1, name="stem"))), 2
    )
    y = nn.relu(nn.conv2d(x, 16, 3, pad=1, groups=16, name="depthwise"))
    x = nn.relu(x + nn.conv2d(y, 16, 3, pad=1, name="block"))
    return {"logits": nn.linear(nn.flatten(x), 10, name="fc")}


def language_model(b):
    table = b.param("words.weight", gc.f32[1040, 64], gc.init.normal(std=1))
    x = nn.embedding(b.input("tokens", gc.i64["N", "T"]), 1040, 64, weight=table)
    x = x + nn.linear(nn.gelu(nn.linear(nn.layer_norm(x), 320, name="up")), 64, name="down")
    return {"logits": nn.linear(x, 1040, bias=False, weight=table)}


def two_layers(width=64, **weights):
    def net(b):
        return {"y": nn.linear(nn.linear(b.input("x", gc.f32["N", width]), width, name="first"), 10, name="second")}

    return gc.load(net, weights=gc.load(net).state_dict() | {f"{name}.weight": w for name, w in weights.items()})


def error_of(model, source, feeds):
    (actual,), (expected,) = (gc.compile(each, "cpu").run(feeds).values() for each in (model, source))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("net", "feeds", "calibrates", "weights", "most", "products"),
    [
        (convnet, IMAGES, True, "int8", 0.03, {"integer_conv"}),
        (convnet, IMAGES, False, "int8", 0.03, {"integer_conv", "block_product"}),
        (language_model, TOKENS, True, "int8", 0.03, {"integer_conv"}),
        (language_model, TOKENS, False, "int8", 0.01, {"block_product"}),
        (language_model, TOKENS, False, "int4", 0.05, {"block_product"}),
    ],
)
def test_a_model_is_near_its_source_in_integers_and_in_standard_onnx(
    net, feeds, calibrates, weights, most, products, folder
):
    source = gc.load(net)
    model = gc.quantize(source, feeds if calibrates else None, weights)
    assert 0 < error_of(model, source, feeds) < most
    program = gc.compile(model, "cpu")
    assert products <= set(kernels_of(program))
    assert_all_generated(program)
    gc.export(source, "float.onnx"), gc.export(model, "small.onnx")
    assert (folder / "small.onnx").stat().st_size < 0.4 * (folder / "float.onnx").stat().st_size
    onnx.checker.check_model("small.onnx", full_check=True)
    assert {"QuantizeLinear", "DequantizeLinear"} <= set(op_types("small.onnx"))
    assert not any(node.domain for node in onnx.load("small.onnx").graph.node)
    results, again = program.run(feeds), gc.open("small.onnx", "cpu")
    assert kernels_of(again).count("block_product") == kernels_of(program).count("block_product")
    assert kernels_of(again).count("integer_conv") == kernels_of(program).count("integer_conv")
    # A sum that is added up in another order may round to the next integer.
    for other in (
        again.run(feeds),
        run_stock("small.onnx", feeds, optimize=False),
        gc.compile(model, "cpu", kernels="stock").run(feeds),
    ):
        assert_close(other, results, 3e-3)
    assert_close(run_stock("small.onnx", feeds), results, 2 * most)  # optimizing, it quantizes more by itself


@pytest.mark.parametrize(("net", "feeds"), [(convnet, IMAGES), (language_model, TOKENS)])
def test_run_time_scales_keep_the_samples_of_a_batch_apart(net, feeds):
    program = gc.compile(gc.quantize(gc.load(net)), "cpu")
    alone = program.run({name: x[3:4] for name, x in feeds.items()})["logits"]
    assert_close(alone, program.run(feeds)["logits"][3:4], 1e-6)


@pytest.mark.parametrize(
    ("calibration", "to", "dtype", "width"), [(None, "int4", "i1", 32), (TOKENS, "int8", "u1", 64)]
)
def test_a_table_that_the_last_layer_shares_is_stored_once_in_8_bits(calibration, to, dtype, width):
    model = gc.quantize(gc.load(language_model), calibration, to)
    weights = model.state_dict()
    assert (weights["words.weight"].shape, weights["up.weight"].shape) == ((1040, 64), (320, width))
    assert weights["words.weight"].dtype == dtype
    assert gc.compile(model, "cpu").report.state_bytes < sum(x.nbytes for x in weights.values()) + 1040 * 64 / 8


@pytest.mark.parametrize("calibrates", [True, False])
def test_an_exported_file_has_no_products_that_saturate_on_onnxruntime(calibrates, folder):
    """Without VNNI, it adds pairs of products of unsigned and signed bytes in 16 bits. These are the largest."""

    def net(b):
        return {"y": nn.linear(nn.relu(b.input("x", gc.f32[1, 40])), 10, bias=False, name="fc")}

    feeds = {"x": np.ones((1, 40), np.float32)}
    model = gc.quantize(gc.load(net, weights={"fc.weight": np.ones((10, 40))}), feeds if calibrates else None)
    gc.export(model, "net.onnx")
    assert onnx.TensorProto.INT8 not in {x.data_type for x in onnx.load("net.onnx").graph.initializer}
    assert_close(run_stock("net.onnx", feeds)["y"], np.full((1, 10), 40))


def test_rows_with_outliers_get_scales_at_run_time(capsys):
    x = normal(64, 64)
    x[::16] *= 3000
    source = two_layers()
    model = gc.quantize(source, {"x": x})
    assert re.search(r"first .* by row", capsys.readouterr().out)
    assert error_of(model, source, {"x": x[1:16]}) < 0.02


def test_the_layer_that_does_most_harm_stays_in_floats(capsys):
    """Two large columns of the first layer cancel, since their inputs are equal, and leave no bits to the others."""
    x, first = normal(32, 64), normal(64, 64, seed=1)
    x[:, 1], first[:, :2] = x[:, 0], [500, -500]
    source = two_layers(first=first)
    assert error_of(gc.quantize(source), source, {"x": x}) > 0.3
    assert "not measured" in capsys.readouterr().out
    model = gc.quantize(source, [{"x": x}])
    assert capsys.readouterr().out.endswith("are kept in floats: first\n")
    assert error_of(model, source, {"x": x}) < 0.05
    assert {key: w.dtype.name for key, w in model.state_dict().items() if key.endswith("weight")} == {
        "first.weight": "float32",
        "second.weight": "uint8",
    }


def test_weights_of_4_bits_that_do_harm_get_8(capsys):
    source, feeds = two_layers(), {"x": normal(32, 64)}
    assert error_of(gc.quantize(source, feeds, "int4", max_error=0.03), source, feeds) < 0.03
    assert "are kept in 8 bits" in capsys.readouterr().out


def test_kept_layers_and_quantizing_twice(capsys):
    source = two_layers()
    model = gc.quantize(source, keep=["sec*"])
    assert re.search(
        r"first +int8 by block +0\.\d\d%.*\nsecond +floats: kept.*\nweights: .* before", capsys.readouterr().out
    )
    np.testing.assert_array_equal(model.state_dict()["second.weight"], source.state_dict()["second.weight"])
    assert_same(gc.quantize(model, {"x": normal(4, 64)}, "int4").state_dict(), model.state_dict())
    with pytest.raises(gc.GraphcError, match="the keep pattern 'thrid' matches no key"):
        gc.quantize(source, keep=["thrid"])


def test_a_kept_layer_may_have_the_name_that_the_summary_lists(capsys, folder):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[N, 64] x) => (float[N, 64] y) { [node_1] h = MatMul(x, a)  [node_2] y = MatMul(h, b) }""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(normal(64, 64, seed=ord(key)), key) for key in "ab")
    onnx.save(model, "net.onnx")
    assert "node_2" in cli(capsys, "summary", "net.onnx").out
    weights = gc.quantize(gc.load("net.onnx"), keep=["node_2"]).state_dict()
    np.testing.assert_array_equal(weights["b"], normal(64, 64, seed=ord("b")))
    assert any(x.dtype.kind in "iu" for x in weights.values())


@pytest.mark.parametrize("value", [0, 2.5, -1e-20])
@pytest.mark.parametrize("calibrates", [True, False])
def test_constant_activations_and_channels_of_zeros(value, calibrates):
    first = normal(64, 64)
    first[::2] = 0
    source, feeds = two_layers(first=first), {"x": np.full((4, 64), value, np.float32)}
    model = gc.quantize(source, feeds if calibrates else None)
    integers = model.state_dict()["first.weight"]
    assert (integers[::2] == (128 if integers.dtype == np.uint8 else 0)).all()
    assert error_of(model, source, feeds) < 0.03


def test_a_nan_reaches_its_own_row_under_run_time_scales():
    x = normal(3, 64)
    x[1, 5] = np.nan
    y = gc.compile(gc.quantize(two_layers()), "cpu").run({"x": x})["y"]
    assert np.isnan(y).all(1).tolist() == np.isnan(y).any(1).tolist() == [False, True, False]


GOOD = {"x": normal(2, 64)}


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "has no batch"),
        ({"x": normal(0, 64)}, "has no batch"),
        ([GOOD, {"x": normal(0, 64)}], "calibration batch 2: it is empty"),
        ([GOOD, GOOD, {"x": normal(2, 63)}], r"calibration batch 3: .*'x'.*63"),
        ([GOOD, {"x": np.full((2, 64), np.inf)}], "calibration batch 2: the input 'x' holds a NaN or an infinity"),
        ([{"z": normal(2, 64)}], "calibration batch 1: .*'z'"),
        (normal(2, 64), "a mapping of input names to arrays"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(gc.GraphcError, match=message):
        gc.quantize(two_layers(), calibration)


def test_training_data_serves_with_its_labels():
    source, labels = two_layers(), np.zeros(2, int)
    forms = GOOD | {"label": labels}, [(GOOD["x"], labels)], iter([GOOD["x"]])
    first, *others = (gc.compile(gc.quantize(source, data), "cpu").run(GOOD) for data in forms)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize("is_file", [False, True])
def test_lora_trains_on_a_quantized_base_and_nothing_else_does(is_file, folder):
    feeds = {"x": normal(32, 64), "label": np.arange(32) % 10}
    model = gc.quantize(two_layers(), feeds, "int4")
    if is_file:
        gc.export(model, "small.onnx")
        model = gc.load("small.onnx")
    with pytest.raises(gc.GraphcError, match=r"quantized weights cannot be trained: first\.weight"):
        gc.compile(model, "cpu", train=gc.Train())
    step = gc.compile(model, "cpu", train=gc.Train(optimizer=gc.Adam(0.03), lora=gc.LoRA(["first*"], rank=16)))
    losses = [step.run(feeds)["loss"] for _ in range(40)]
    assert losses[-1] < 0.1 * losses[0]
    program = gc.compile(step.model(), "cpu")
    assert (program.run({"x": feeds["x"]})["y"].argmax(1) == feeds["label"]).all()
    assert kernels_of(program).count("block_product") == 2


def test_a_tuned_file_of_a_quantized_model(folder):
    for net, feeds, weights in (convnet, IMAGES, "int8"), (language_model, TOKENS, "int4"):
        model = gc.quantize(gc.load(net, dims={"N": 2} | ({"T": 9} if net is language_model else {})), feeds, weights)
        program, feeds = gc.compile(model, "cpu"), {name: x[:2] for name, x in feeds.items()}
        program.save("tuned.onnx")
        assert_same(gc.open("tuned.onnx", "cpu").run(feeds), program.run(feeds))
        assert_close(run_stock("tuned.onnx", feeds, optimize=False), program.run(feeds), 3e-3)


def test_the_command(folder, capsys):
    images = np.random.default_rng(0).integers(0, 256, (9, 1, 28, 28), np.uint8)
    np.save("images.npy", images)
    source = ROOT / "examples/fashion.dsl"
    done = cli(capsys, "quantize", source, "-i", "image=images.npy", "--scale", "image=1/255", "--keep", "fc")
    assert (done.status, done.out.splitlines()[-1]) == (0, "wrote fashion.int8.onnx")
    assert re.search(r"block2\.conv +int8 by channel +[\d.]+% +fixed scale +[\d.]+%", done.out)
    assert error_of(gc.load("fashion.int8.onnx"), gc.load(source), {"image": images / np.float32(255)}) < 0.05
