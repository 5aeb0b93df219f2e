"""The interface of an imported file, shape arithmetic, and files that must be refused."""

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, cli, f32, normal, run_stock
from tests.onnx_import.models import write

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture(autouse=True)
def in_folder(folder):
    return folder


def both(source, **arguments):
    """The model compiled, and its portable file on stock onnxruntime, as functions of the feeds."""
    model = gc.load(source, **arguments)
    gc.export(model, "out.onnx")
    onnx.checker.check_model("out.onnx", full_check=True)
    return gc.compile(model).run, lambda feeds: run_stock("out.onnx", feeds)


def test_a_default_can_be_overridden():
    text = "g (float[1] x, float[1] w) => (float[1] y) { one = Constant<value_float = 1.0>() v = Add(w, one) y = Mul(x, v) }"
    for run in both(write(text, w=f32(2))):
        assert run({"x": f32(1)})["y"] == 3
        assert run({"x": f32(1), "w": f32(5)})["y"] == 6
        assert run({"x": f32(1)})["y"] == 3
    assert list(
        gc.load(write(text.replace("one = Constant<value_float = 1.0>()", ""), 7, 3, w=f32(2), one=f32(1))).inputs
    ) == ["x"]


def test_shape_arithmetic_keeps_the_batch():
    text = """g (float[N, 2, 3] x) => (float[N, 6] y, int64 count) {
        s = Shape(x)  n = Gather(s, zero)  shape = Concat<axis = 0>(n, rest)  y = Reshape(x, shape)  count = Size(x)
    }"""
    source = write(text, zero=np.array([0]), rest=np.array([-1]))
    assert gc.load(source).outputs["y"] == gc.f32["N", 6]
    for run in both(source):
        for batch in 1, 3, 8:
            assert_same(run({"x": normal(batch, 2, 3)}), {"y": normal(batch, 6), "count": np.array(6 * batch)})


def test_a_node_that_needs_a_size_is_opaque_unless_that_is_given(capsys):
    source = write(
        "g (float[batch, 1, length] x) => (float[batch, 1, ?] y) { y = Resize(x, , scales) }", scales=f32(1, 1, 1.1)
    )
    for run in both(source):
        for feeds in {"x": normal(4, 1, 11)}, {"x": normal(1, 1, 30)}:
            assert_close(run(feeds), run_stock(source, feeds))
    with pytest.raises(gc.GraphcError, match=r"(?s)no gradient.*needs the size of length.*--dim length=<size>"):
        gc.compile(gc.load(source), train=gc.Train(lambda y: y.sum(), gradients=["x"]))
    for run in both(source, dims={"length": 11}):
        assert_close(run({"x": normal(4, 1, 11)}), run_stock(source, {"x": normal(4, 1, 11)}))
    assert gc.compile(gc.load(source, dims={"length": 11})).report.outside == ()
    assert "only at length=11" in cli(capsys, "compile", source, "--dim", "length=11").err


def test_a_size_that_the_exporter_wrote_out_works():
    source = write("g (float[N, 2, 3] x) => (float[?, 6] y) { y = Reshape(x, shape) }", shape=np.array([2, 6]))
    for dims in {}, {"N": 2}:
        program = gc.compile(gc.load(source, dims))
        assert_same(program.run({"x": normal(2, 2, 3)}), {"y": normal(2, 6)})
        with pytest.raises(gc.GraphcError, match="eshape"):
            program.run({"x": normal(3, 2, 3)})


def test_names_order_types_metadata_and_keys_survive():
    text = """g (int32[2] unused, float[batch, 40] x, bool[1] flag) => (float[batch, 40] b, float[batch, 40] a, float[batch, 40] x) {
        a = Mul(x, weight)  b = Identity(a)
    }"""
    source = onnx.load(write(text, weight=normal(40)))
    onnx.helper.set_model_props(source, {"licence": "mine", "classes": "a,b"})
    onnx.save(source, "net.onnx")
    both("net.onnx")
    result = onnx.load("out.onnx")
    for part in "input", "output":
        assert list(getattr(result.graph, part)) == list(getattr(source.graph, part))
    assert list(result.metadata_props) == list(source.metadata_props)
    assert [tensor.name for tensor in result.graph.initializer] == list(gc.load("net.onnx").state_dict()) == ["weight"]


def test_local_functions_and_unsorted_nodes():
    text = """g (float[2] x) => (float[2] y) { y = mine.twice(t)  t = Neg(x) }
    <domain: "mine", opset_import: ["" : 18]> twice (a) => (b) { b = Add(a, a) }"""
    assert_same(gc.open(write(text)).run({"x": f32(1, 2)}), {"y": f32(-2, -4)})


@pytest.mark.parametrize(
    ("opset", "nodes", "tensors"),
    [
        (7, "y = Softmax(x)", {}),
        (7, "y = Clip<min = -0.5, max = 0.25>(x)", {}),
        (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)', {}),
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 3]>(x)", {}),
        (9, "y = Pad<pads = [0, 0, 1, 0, 0, 0, -1, 2], value = 3.0>(x)", {}),
        (9, "y, mask = Dropout<ratio = 0.3>(x)", {}),
        (10, "y = Resize(x, s)", {"s": f32(1, 1, 0.6, 1.7)}),
        (
            11,
            "a, b = Split<axis = 2, split = [1, 3]>(x)  u = Unsqueeze<axes = [-1]>(b)  y = Squeeze<axes = [4]>(u)",
            {},
        ),
        (11, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)", {}),
        (
            13,
            "y = Slice(x, a, b, c, d)",
            {"a": np.array([-9]), "b": np.array([-99]), "c": np.array([2]), "d": np.array([-1])},
        ),
        (13, 'y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w)', {"w": normal(3, 2, 3, 4)}),
        (13, "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)", {}),
    ],
)
def test_older_forms_match_onnxruntime(opset, nodes, tensors):
    source, feeds = (
        write(f"g (float[2, 3, 4, 6] x) => (float[] y) {{ {nodes} }}", opset, **tensors),
        {"x": normal(2, 3, 4, 6)},
    )
    for run in both(source):
        assert_close(run(feeds), run_stock(source, feeds))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[one] a = Add(x, b)  [two] b = Neg(a)  y = Neg(b)", "cycle through (one, two|two, one)"),
        ("y = Neg(ghost)", "nothing defines the value 'ghost'"),
        ("y = Neg(x)  y = Abs(x)", "defined twice"),
        ("y = Add(x)", "takes the operands"),
        ("[leaky] y = Relu<slope = 1>(x)", "(?s:Unrecognized attribute: slope.*Relu node 'leaky')"),
        ("i = Cast<to = 7>(x)  [arc] y = Acos(i)", "(?s:unsupported type: tensor.int64.*Acos node 'arc')"),
        ("[odd] y = other.Magic(x)", "(?s:does not import its domain 'other'.*'odd')"),
    ],
)
def test_invalid_graphs(nodes, message):
    with pytest.raises(gc.GraphcError, match=f"net.onnx: .*{message}"):
        gc.load(write(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_external_data(capsys, folder):
    (folder / "models").mkdir()
    model = onnx.load(write("g (float[1, 300] x) => (float[1, 300] y) { y = Mul(x, w) }", w=normal(300)))
    onnx.save(model, "models/net.onnx", save_as_external_data=True, location="w.bin")
    data = (folder / "models/w.bin").read_bytes()
    assert_close(gc.open("models/net.onnx").run({"x": normal(1, 300)})["y"], normal(1, 300) ** 2)
    for target in "models/net.onnx", "models/w.bin":
        assert "would overwrite an input" in cli(capsys, "compile", "models/net.onnx", "-o", target).err
    assert cli(capsys, "compile", "net.onnx", "--verify").status == 0 and (folder / "net.portable.onnx").exists()

    (folder / "outside.bin").write_bytes(data)
    (folder / "models/link.bin").symlink_to("../outside.bin")
    (folder / "models/short.bin").write_bytes(data[:-1])
    outside = dict.fromkeys(["../outside.bin", str(folder / "outside.bin"), "link.bin"], "outside the model's folder")
    for location, message in (outside | {"gone.bin": "missing", "short.bin": "runs past the end"}).items():
        model.graph.initializer[0].external_data[0].value = location
        (folder / "models/net.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(gc.GraphcError, match=message):
            gc.load("models/net.onnx")


def test_what_becomes_a_parameter():
    text = """g (float[N, 2] x) => (float[N, 1] y) {
        copy = Identity(w)
        a = Gemm(x, w)  b = BatchNormalization(a, ones, zeros, zeros, ones)  c = Gemm(b, copy)
        d = BatchNormalization(c, ones, zeros, zeros, ones)  e = Mul(d, half)  f = Reshape(e, shape)  y = Gemm(f, last, bias)
    }"""
    tensors = {
        "w": normal(2, 2),
        "ones": f32(1, 1),
        "zeros": f32(0, 0),
        "half": f32(0.5),
        "last": normal(2, 1),
        "bias": f32(0),
    }
    model = gc.load(write(text, shape=np.array([-1, 2]), **tensors))
    step = gc.compile(model, train=gc.Train(gc.MSE(), gc.SGD(0.1), gradients=["*"]))
    results = step.run({"x": normal(8, 2), "label": normal(8, 1, seed=1)})
    trained = {name.removesuffix(".grad") for name in results if name.endswith(".grad")} - {"x", "label"}
    assert trained == {"w", "copy", "ones", "ones#3", "zeros", "zeros#3", "last", "bias"}
    state = step.state_dict()
    assert set(state) - trained == {"ones#2", "ones#4", "zeros#2", "zeros#4"}
    assert len({array.tobytes() for array in state.values()}) == len(state)


def test_a_dense_layer_of_one_element_trains_and_copies_freeze_with_their_source():
    text = """g (float[N, 1] x) => (float[N, 1] y) {
        a = PRelu(x, slope)  b = PRelu(a, slope)  c = MatMul(b, w)  d = Add(c, bias)  y = Add(d, literal)
    }"""
    model = gc.load(write(text, slope=f32(0.25), w=f32([2]), bias=f32(0), literal=f32(1)))
    step = gc.compile(model, train=gc.Train(gc.MSE(), None, freeze=["slope"]))
    assert set(step.run({"x": normal(4, 1), "label": normal(4, 1)})) == {"loss", "y", "w.grad", "bias.grad"}


def test_a_batch_norm_on_the_batchs_statistics_exports_with_a_named_batch():
    text = """g (float[N, 2, 3] x) => (float[N, 2, 3] y) {
        y, mean, variance = BatchNormalization<training_mode = 1>(x, s, b, m, v)
    }"""
    x = normal(40, 2, 3)
    for run in both(write(text, s=f32(1, 1), b=f32(0, 0), m=f32(0, 0), v=f32(1, 1))):
        assert_close(
            run({"x": x})["y"], (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
        )
