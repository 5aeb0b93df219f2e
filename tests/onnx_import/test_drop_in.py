"""A portable file takes the place of its source, and a run gives what onnxruntime gives."""

import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import graphc as gc
from graphc.backend import onnx_files
from graphc.backend.dataflow import to_onnx
from graphc.backend.opsets import NEWEST_RUNNABLE, OLDEST_OPSET, OpsetError
from graphc.ir import OPS, Samples
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import Pipeline
from graphc.targets.portable import portable_file
from tests.helpers import EXAMPLES, assert_close, assert_same, cli, f32, graph_of, normal, op_types, run_stock
from tests.onnx_import.models import agrees_with_onnxruntime, opset_of, write
from tests.ops.test_every_op import PLAIN

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.usefixtures("quick_compiler")]


def fused_op_types(path):
    """What onnxruntime makes of the file."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return sorted(op_types("fused.onnx"))


@pytest.mark.sweep
@pytest.mark.parametrize("opset", [OLDEST_OPSET, 9, 10, 11, 12, 13, 16, 21, NEWEST_RUNNABLE])
def test_each_op_is_right_at_an_opset_or_refused(opset):
    written = 0
    for cls in (cls for cls in PLAIN if cls.__module__.startswith("graphc.ops")):
        for op, *arrays in cls.examples(Samples()):
            graph, feeds = graph_of(op, arrays)
            try:
                lowered = Pipeline(["simplify", "fold-constants"]).export(graph, opset)
                onnx_files.write_model(*to_onnx(lowered, portable_file(opset), opset), "op.onnx")
            except OpsetError:
                assert opset < 16, op
                continue
            onnx.checker.check_model("op.onnx", full_check=True)
            assert_close(run_stock("op.onnx", feeds), interpret(graph, feeds)[0])
            written += 1
    assert written > len(OPS)


def test_the_opset_is_the_sources_or_the_one_asked_for(capsys):
    gc.export(model := gc.load(EXAMPLES / "fashion.dsl"), "net.onnx")
    assert opset_of("net.onnx") == 18
    feeds = {"image": normal(3, 1, 28, 28)}
    for opset in 11, 23:
        assert cli(capsys, "compile", "net.onnx", "--opset", opset, "-o", "other.onnx", "--verify").status == 0
        assert opset_of("other.onnx") == opset
        agrees_with_onnxruntime("other.onnx", feeds)
    with pytest.raises(gc.GraphcError, match="cannot be written at opset 11"):
        gc.export(model, "step.onnx", gc.Train(), opset=11)
    with pytest.raises(gc.GraphcError, match=r"writes the opsets 7 to \d+, not 3"):
        gc.export(model, "net.onnx", opset=3)
    assert cli(capsys, "compile", "net.onnx", "--opset", 13, "--target", "cpu").status == 2


def test_the_interface_is_kept_as_it_was_declared():
    source = onnx.load(write("g (float[N, ?] x) => (float[rows, columns] y) { y = Relu(x) }"))
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch size"
    source.doc_string, source.model_version, source.domain, source.graph.doc_string = "about", 7, "org.me", "graph"
    model = gc.load(source)
    source.graph.node[0].op_type = "Neg"  # the loaded model has its own copy
    gc.export(model, "out.onnx")
    result = onnx.load("out.onnx")
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)
    assert (result.doc_string, result.model_version, result.domain) == ("about", 7, "org.me")
    assert result.graph.doc_string == "graph" and op_types("out.onnx") == ["Relu"]


LAYER_NORM = """m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean<axes = [-1]>(p)
    e = Add(v, eps)  s = Sqrt(e)  u = Div(c, s)  k = Mul(u, w)  y = Add(k, b)"""
PATTERNS = {
    "layer norm": (11, LAYER_NORM),
    "RMS norm": (13, "p = Pow(x, two)  v = ReduceMean<axes = [-1]>(p)  e = Add(v, eps)  s = Sqrt(e)  u = Div(x, s)  y = Mul(u, w)"),
    "gelu": (11, "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)"),
    "gelu's kernel": (20, "y = Gelu(x)"),
    "instance norm": (13, "y = InstanceNormalization(x, w, b)"),
    "lrn": (13, "y = LRN<size = 3>(x)"),
    "norm": (13, "y = ReduceL2<axes = [1]>(x)"),
    "split": (13, "a, c = Split<axis = 1>(x)  y = Mul(a, c)"),
    "reflection": (13, 'y = Pad<mode = "reflect">(x, pads)'),
    "batch norm": (13, "r = Relu(x)  y = BatchNormalization<epsilon = 1e-5>(r, w, b, b, variance)"),
    "resize": (13, 'a = Conv(x, filter)  r = Resize<mode = "linear">(a, , scales)  y = Conv(r, filter)'),
    "squeeze and excite": (13, "a = Conv(x, filter)  p = GlobalAveragePool(a)  q = Conv(p, filter)  y = Mul(a, q)"),
}  # fmt: skip


@pytest.mark.parametrize("name", PATTERNS)
def test_what_onnxruntime_fuses_or_has_a_kernel_for_is_not_left_in_pieces(name):
    opset, nodes = PATTERNS[name]
    numbers = {
        "two": 2,
        "eps": 1e-5,
        "root": 2**0.5,
        "one": 1,
        "half": 0.5,
        "scales": [1, 1, 2, 2],
        "variance": [2] * 16,
    }
    tensors = {key: np.array(x, np.float32) for key, x in numbers.items()} | {"pads": [0, 0, 1, 2] * 2}
    tensors |= {"w": normal(16), "b": normal(16, seed=1), "filter": normal(16, 16, 1, 1)}
    tensors = {key: x for key, x in tensors.items() if f" {key})" in nodes or f" {key}," in nodes}
    source = write(f"g (float[N, 16, 16, 16] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", opset, 9, **tensors)
    agrees_with_onnxruntime(source, {"x": normal(2, 16, 16, 16)})
    assert fused_op_types("out.onnx") == fused_op_types(source)


def test_a_tied_table_is_stored_once():
    text = "g (int64[N, T] x) => (float[N, T, 500] y) { e = Gather(w, x)  t = Transpose(w)  y = MatMul(e, t) }"
    program = agrees_with_onnxruntime(write(text, w=normal(500, 64)), {"x": np.array([[1, 499]])})
    assert program.report.state_bytes <= 512 * 64 * 4 + 64 * 8  # in whole panels, with where a row's words lie
    assert sum(len(tensor.raw_data) for tensor in onnx.load("out.onnx").graph.initializer) < 1.01 * 500 * 64 * 4


def test_a_float16_file_gains_no_casts():
    text = """g (float16[N, 4, 8] x) => (float16[N, 4, 8] y) {
        a = MatMul(x, w)  n = LayerNormalization(a, s, s)  e = Erf(n)  m = ReduceMean(e, last)  d = Sub(e, m)  y = Softmax(d)
    }"""
    source = write(text, w=normal(8, 8).astype("f2"), s=normal(8).astype("f2"), last=[-1])
    agrees_with_onnxruntime(source, {"x": normal(2, 4, 8).astype("f2")}, tolerance=4e-3)
    assert op_types("out.onnx") == op_types(source)


@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator"])
def test_a_quantized_file_keeps_its_weights_and_its_fusions(kind):
    from onnxruntime import quantization

    text = """g (float[N, 3, H, W] x) => (float[N, 1, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(a)  c = Conv(r, v)  s = Add(c, r)  p = GlobalAveragePool(s)
        f = Reshape(p, shape)  m = MatMul(f, head)  y = Add(m, bias)
    }"""
    weights = {"w": normal(16, 3, 3, 3), "b": normal(16), "v": normal(16, 16, 1, 1), "head": normal(16, 5)}
    write(text, 13, name="float.onnx", shape=[0, 1, 16], bias=normal(5), **weights)
    feeds = [{"x": normal(n, 3, 6 + n, 8, seed=n)} for n in (1, 3, 2)]
    if kind == "dynamic":
        quantization.quantize_dynamic("float.onnx", "net.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        samples = iter(feeds)
        reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
        # With weights of 7 bits, onnxruntime's own sums are exact without VNNI too.
        quantization.quantize_static(
            "float.onnx", "net.onnx", reader, quantization.QuantFormat[kind], reduce_range=True
        )
    program = agrees_with_onnxruntime("net.onnx", *feeds)
    assert fused_op_types("out.onnx") == fused_op_types("net.onnx")
    assert program.report.state_bytes < sum(x.nbytes for x in weights.values()) / 2
    assert program._executor.plans.stages() is None


FAULTS = {
    "a default of a function": (
        """g (float[N, 7] x) => (float[N, 7] y) { a = mine.leak(x)  y = mine.leak<slope = 0.25>(a) }
        <domain: "mine", opset_import: ["" : 18]> leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
        {},
    ),
    "a domain that only a function imports": (
        """g (float[N, 7] x) => (float[N, 7] y) { y = mine.f(x) }
        <domain: "mine", opset_import: ["" : 17, "com.microsoft" : 1]> f (a) => (b) { c = Tanh(a)  b = com.microsoft.Gelu(c) }""",
        {},
    ),
    "integer division of sizes": (
        "g (float[N, 7] x) => (int64[2] y) { s = Shape(x)  m = Mul(s, a)  y = Div(m, b) }", {"a": [1, -1], "b": [1, 2]},
    ),
    "a double constant": (
        "g (float[N, 7] x) => (float[N, 7] y) { c = Constant<value = double {-1}>()  l = CastLike(c, x)  y = Clip(x, l) }", {},
    ),
    "batch norm of rank 1": (
        "g (float[N, 7] x) => (float[?] y) { f = Reshape(x, flat)  y = BatchNormalization(f, s, s, s, s) }",
        {"flat": [-1], "s": f32(2)},
    ),
    "smaller indices": (
        "g (float[N, 7] x) => (float[N, 7] y) { y = ScatterElements<axis = 1, reduction = \"add\">(x, i, u) }",
        {"i": [[1, 3]], "u": f32([5, 6])},
    ),
    "an integer to a float's power": (
        "g (float[N, 7] x) => (int32[N, 7] y) { a = Abs(x)  y = Pow(i, a) }", {"i": np.arange(7, dtype=np.int32)},
    ),
    "resizing by 1.1": (
        'g (float[N, 7] x) => (float[N, 7] y) { y = Resize<mode = "linear">(x, , s) }', {"s": f32(1, 1.1)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_form_that_is_easy_to_get_wrong(name):
    text, tensors = FAULTS[name]
    agrees_with_onnxruntime(write(text, **tensors), {"x": normal(2, 7)}, {"x": normal(5, 7)})


def test_batch_norm_with_a_statistic_for_each_element():
    text = "g (float[N, 2, 3] x) => (float[N, 2, 3] y) { y = BatchNormalization<spatial = 0>(x, s, s, s, v) }"
    agrees_with_onnxruntime(write(text, 7, s=normal(2, 3), v=abs(normal(2, 3))), {"x": normal(4, 2, 3)})


def test_a_function_means_its_own_opset():
    text = """g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = mine.f(x) }
    <domain: "mine", opset_import: ["" : 11]> f (a) => (b) { b = Softmax<axis = 1>(a) }"""
    assert_close(gc.open(write(text)).run({"x": normal(2, 3, 4)})["y"].sum((1, 2)), np.ones(2))


def test_functions_that_never_end_are_refused():
    head = '<domain: "mine", opset_import: ["" : 18, "mine" : 1]>'
    with pytest.raises(gc.GraphcError, match=r"the function mine.f calls itself"):
        gc.load(write(f"g (float x) => (float y) {{ y = mine.f(x) }} {head} f (a) => (b) {{ b = mine.f(a) }}"))
    doubling = [f"{head} f{i} (a) => (b) {{ c = mine.f{i + 1}(a)  b = mine.f{i + 1}(c) }}" for i in range(40)]
    with pytest.raises(gc.GraphcError, match="too many nodes once the functions are inlined"):
        gc.load(write(f"g (float x) => (float y) {{ y = mine.f0(x) }} {' '.join(doubling)}"))


@pytest.mark.parametrize(("first", "second"), [("unk__6", "unk__7"), ("?", "?")])
def test_batches_with_other_names_meet(first, second):
    source = write(f"g (float[{first}, 2] a, float[{second}, 1] b) => (float[?, 3] y) {{ y = Concat<axis = 1>(a, b) }}")
    agrees_with_onnxruntime(source, *({"a": normal(n, 2), "b": normal(n, 1)} for n in (1, 4, 3)))


def test_inputs_without_names_for_their_sizes_may_differ():
    text = "g (float[?, 2] a, float[?, 2] b) => (float[?, ?] y) { t = Transpose(b)  y = MatMul(a, t) }"
    agrees_with_onnxruntime(write(text), *({"a": normal(n, 2), "b": normal(m, 2)} for n, m in [(2, 2), (3, 5), (1, 4)]))


def test_a_cache_may_start_empty():
    text = """g (float[N, P, 2] past, float[N, T, 2] x) => (float[N, ?, 2] present, int64[?] places) {
        present = Concat<axis = 1>(past, x)  s = Shape(past)  p = Gather(s, one)  t = Shape(present)  e = Gather(t, one)
        places = Range(p, e, one)
    }"""
    agrees_with_onnxruntime(write(text, one=1), *({"past": normal(2, p, 2), "x": normal(2, 3, 2)} for p in (0, 3, 0)))


def test_a_sparse_initializer():
    model = onnx.load(write("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }"))
    parts = numpy_helper.from_array(f32(5, 7), "w"), numpy_helper.from_array(np.array([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert_same(gc.compile(gc.load(model)).run({"x": np.zeros((2, 2))}), {"y": f32([0, 5], [7, 0])})


def test_stale_data_files_go_unless_a_copy_needs_them(folder, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_LIMIT", 100)
    model, feeds = gc.load(EXAMPLES / "mlp.dsl"), {"image": normal(2, 784)}
    (folder / "net.onnx.mine.data").write_text("not graphc's")
    for count in range(4):
        gc.export(model, "net.onnx")
        if count == 1:
            shutil.copy("net.onnx", "backup")
    assert len(list(folder.glob("*.data"))) == 3
    assert_same(run_stock("backup", feeds), run_stock("net.onnx", feeds))


def test_moving_channels_to_pixels_keeps_sizes_known():
    text = """g (float[N, 8, H, W] x) => (float[N, 8, H, W] y) {
        a = DepthToSpace<blocksize = 2>(x)  b = Relu(a)  c = SpaceToDepth<blocksize = 2>(b)  y = Add(c, x)
    }"""
    program = agrees_with_onnxruntime(write(text), {"x": normal(2, 8, 3, 5)}, {"x": normal(1, 8, 4, 2)})
    assert program._executor.plans.stages() is None


def test_a_kept_node_reads_its_own_trained_copy_of_a_shared_initializer():
    text = """g (float[N, 2, 3] x) => (float[N, 2, 3] y) {
        a = InstanceNormalization(x, ones, ones)  y = InstanceNormalization(a, ones, ones)
    }"""
    source, feeds = write(text, ones=f32(1, 1)), {"x": normal(4, 2, 3)}
    trained = {key: normal(2, seed=seed) for seed, key in enumerate(gc.load(source).state_dict())}
    gc.export(model := gc.load(source, weights=trained), "out.onnx")
    assert len(trained) == 4 and op_types("out.onnx") == ["InstanceNormalization"] * 2
    assert_close(run_stock("out.onnx", feeds), gc.compile(model).run(feeds))


def test_two_named_sizes_may_broadcast_either_way():
    text = """g (float[A, 2] a, float[B, 2] b) => (float[?, 2] y, int64[2] shape) {
        s = Add(a, b)  shape = Shape(s)  ones = ConstantOfShape(shape)  y = Concat<axis = 0>(s, ones)
    }"""
    agrees_with_onnxruntime(write(text), *({"a": normal(n, 2), "b": normal(m, 2)} for n, m in [(3, 3), (1, 4), (4, 1)]))
