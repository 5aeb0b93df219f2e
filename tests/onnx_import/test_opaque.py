"""Nodes that graphc has no op for: planned kernels, islands, and the stages that follow data-dependent sizes."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import graphc as gc
from graphc import limits
from tests.helpers import assert_close, assert_same, cli, f32, normal, op_types, poison, run_stock
from tests.onnx_import.models import agrees_with_onnxruntime, write

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.usefixtures("quick_compiler")]
NORM = {"w": normal(4, 3, 3, 3), "s": normal(4), "b": normal(4, seed=1), "m": normal(4, seed=2), "v": f32(1, 2, 3, 4)}
CONV_AND_NORM = "c = Conv(x, w)  n = BatchNormalization(c, s, b, m, v)"


def batches(*shape, sizes=(2, 5, 1, 7)):
    return [{"x": normal(size, *shape, seed=size)} for size in sizes]


@pytest.mark.parametrize(
    ("node", "outside"),
    [("y = Softsign(n)", "scratch of the kernel Softsign"), ("y = com.microsoft.QuickGelu(n)", "kernel com.microsoft"),
     ("y = Mish(n)", "an island that allocates for itself: Mish")],
)  # fmt: skip
def test_the_rest_is_still_optimized_and_planned(node, outside, device):
    source = write(
        f"g (float[N, 3, 6, 6] x) => (float[N, 4, 4, 4] z) {{ {CONV_AND_NORM}  {node}  z = Add(y, n) }}", **NORM
    )
    program = agrees_with_onnxruntime(source, *batches(3, 6, 6), device=device)
    assert "BatchNormalization" not in op_types("out.onnx") and not program._executor.plans.stages()
    (line,) = gc.compile(gc.load(source), "cpu").report.outside
    assert outside in line
    program.save("tuned.onnx")
    assert_same(
        gc.open("tuned.onnx", device).run(*batches(3, 6, 6, sizes=[1])), program.run(*batches(3, 6, 6, sizes=[1]))
    )


def test_each_result_of_a_kernel_has_its_own_place():
    text = """g (float[N, 8] x) => (float[N, 8] y, uint8[N, 8] q) {
        a = Exp(x)  q, scale, zero = DynamicQuantizeLinear(a)  b = Neg(x)  c = Mul(b, b)  d = Add(c, a)
        z = Cast<to = 1>(zero)  e = Mul(d, scale)  y = Add(e, z)
    }"""
    program = agrees_with_onnxruntime(write(text), *batches(8))
    poison(program._executor.machine)
    assert_close(program.run({"x": normal(6, 8)}), run_stock("net.onnx", {"x": normal(6, 8)}))


def test_random_nodes_are_not_merged_or_folded():
    text = """g (float[64] x) => (float[64] y, float[64] z) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)  c = RandomUniform<shape = [64]>()  z = Neg(c)
    }"""
    program = gc.compile(gc.load(write(text)), "cpu")
    first, second = (program.run({"x": normal(64)}) for _ in range(2))
    assert first["y"].std() > 0.5 and (first["z"] != second["z"]).all()


def test_an_old_node_keeps_its_meaning_beside_new_kernels():
    source = write("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { a = Neg(x)  y = Hardmax<axis = 1>(a) }", opset=11)
    program = agrees_with_onnxruntime(source, {"x": normal(2, 3, 4)})
    assert program.run({"x": normal(2, 3, 4)})["y"].sum() == 2
    gc.export(gc.load(source), "new.onnx", opset=12)
    assert_same(run_stock("new.onnx", {"x": normal(2, 3, 4)}), run_stock(source, {"x": normal(2, 3, 4)}))
    with pytest.raises(gc.GraphcError, match="Hardmax cannot be written at opset 13"):
        gc.export(gc.load(source), "new.onnx", opset=13)


CONTROL_FLOW = {
    "if": """s = ReduceSum<keepdims = 0>(h)  c = Greater(s, zero)
        r = If(c) <then_branch = t () => (float[] a) { a = Mul(h, w) }, else_branch = e () => (float[] a) { a = Sub(x, w) }>""",
    "loop": """r = Loop(three, , h) <body = l (int64 i, bool go, float[] s) => (bool more, float[] n) {
        more = Identity(go)  p = Mul(s, w)  n = Add(p, x) }>""",
    "scan": """last, r = Scan(w, h) <num_scan_inputs = 1, body = l (float[4] s, float[4] row) => (float[4] n, float[4] o) {
        n = Add(s, row)  o = Mul(n, w) }>""",
    "growing loop": """r = Loop(three, , h) <body = l (int64 i, bool go, float[] s) => (bool more, float[] n) {
        more = Identity(go)  n = Concat<axis = 0>(s, x) }>""",
    "branches of two ranks": """s = ReduceSum<keepdims = 0>(h)  c = Greater(s, zero)
        r = If(c) <then_branch = t () => (float[] a) { a = Neg(h) }, else_branch = e () => (float[] a) { a = Neg(w) }>""",
    "sequence": "parts = SplitToSequence(h)  more = SequenceInsert(parts, x)  r = ConcatFromSequence<axis = 0>(more)",
}  # fmt: skip


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_reads_captured_values(name, device):
    text = f"g (float[N, 4] x) => (float[] y) {{ h = Tanh(x)  {CONTROL_FLOW[name]}  t = Sigmoid(r)  y = Add(t, w) }}"
    source = write(text, w=normal(4), zero=np.float32(0), three=3)
    program = agrees_with_onnxruntime(
        source, *batches(4), {"x": -abs(normal(2, 4))}, {"x": abs(normal(2, 4))}, device=device
    )
    assert (program._executor.plans.stages() is None) == (name in ("if", "loop", "scan"))


def test_a_branch_that_is_known_at_compile_time_is_taken():
    text = """g (float[N, 1] x) => (float[N] y) { s = Shape<start = 1>(x)  c = Equal(s, one)
        y = If(c) <then_branch = t () => (float[] a) { a = Squeeze(x, one) }, else_branch = e () => (float[] a) { a = Neg(x) }>
    }"""  # fmt: skip
    assert agrees_with_onnxruntime(write(text, one=[1]), *batches(1)).report.outside == ()


def test_subgraphs_nest_up_to_the_limit():
    def nested(depth):
        body = "y0 = Neg(x)"
        for level in range(depth):
            other = f"e () => (float[2] o{level}) {{ o{level} = Abs(x) }}"
            body = (
                f"y{level + 1} = If(c) <then_branch = t () => (float[2] y{level}) {{ {body} }}, else_branch = {other}>"
            )
        return write(f"g (float[2] x, bool c) => (float[2] y{depth}) {{ {body} }}")

    agrees_with_onnxruntime(nested(limits.SUBGRAPH_DEPTH), {"x": f32(1, 2), "c": np.array(True)})
    with pytest.raises(gc.GraphcError, match="too many subgraphs inside one another at the node 'y1': the limit is 16"):
        gc.load(nested(limits.SUBGRAPH_DEPTH + 1))


SELECTING = """g (float[N, 3] x) => (float[?, 2] y, float total, int64[?] count, float[N, 3] early) {
    early = Mul(x, x)  m = ReduceMax<keepdims = 0>(x, one)  keep = Greater(m, limit)  at = NonZero(keep)  t = Transpose(at)
    rows = GatherND(early, t)  h = MatMul(rows, w)  y = Tanh(h)  total = ReduceSum<keepdims = 0>(y)
    s = Shape<start = 1>(at)  n = Squeeze(s)  count = Range(zero, n, step)
}"""


def selecting():
    return write(SELECTING, one=[1], limit=np.float32(0.5), w=normal(3, 2), zero=0, step=1)


def test_what_follows_a_data_dependent_size_is_planned(device):
    feeds = [*batches(3, sizes=range(1, 30)), {"x": np.zeros((4, 3), np.float32)}]
    program = agrees_with_onnxruntime(selecting(), *feeds, device=device)
    assert program.run(feeds[-1])["y"].shape == (0, 2)
    first, last = program._executor.plans.stages().stages
    assert first.island.op.label == "NonZero" and "gemm" in [node.op.name for node in last.graph.nodes]
    assert len(program._executor.machine.loaded) <= 8  # ranges serve the sizes, not a plan for each


def test_the_commands_say_what_lies_outside_the_plan(capsys):
    source = selecting()
    for command in ["plan"], ["compile", "--verify"]:
        printed = cli(capsys, *command, source).out
        assert "outside the plan" in printed and "NonZero" in printed and "1 of the 2 stages" in printed
    assert len(json.loads(cli(capsys, "plan", source, "--json").out)["outside"]) == 3
    np.save("x.npy", normal(5, 3))
    assert cli(capsys, "run", source, "-i", "x=x.npy", "-o", "y.npz").status == 0
    assert_close(dict(np.load("y.npz")), run_stock(source, {"x": normal(5, 3)}))
    for words in ["compile", "--target", "cpu"], ["profile"], ["plan", "--max-batch", "--memory-budget", "1MiB"]:
        assert "only a run tells the sizes of NonZero at at" in cli(capsys, *words, source).err


def test_two_sizes_from_the_data_may_broadcast():
    text = """g (float[4] x, bool[4] a, bool[4] b) => (float[?] y) {
        p = Compress(x, a)  q = Compress(x, b)  s = Add(p, q)  y = Neg(s)
    }"""
    masks = np.array([[1, 1, 0, 1], [0, 1, 0, 0], [1, 1, 1, 0]], bool)
    agrees_with_onnxruntime(write(text), *({"x": normal(4), "a": a, "b": b} for a in masks for b in masks))


def test_a_step_trains_through_selected_rows_and_a_failed_one_changes_nothing():
    step = gc.compile(gc.load(selecting()), "cpu", train=gc.Train("total", gc.SGD(0.1, momentum=0.5)))
    step.save_checkpoint("start")
    w, velocity = normal(3, 2).astype(float), 0
    for feeds in batches(3, sizes=(9, 4, 12)):
        rows = feeds["x"][feeds["x"].max(1) > 0.5] ** 2
        velocity = 0.5 * velocity + rows.T @ (1 - np.tanh(rows @ w) ** 2)
        assert_close(step.run(feeds)["loss"], np.tanh(rows @ w).sum())
        w = w - 0.1 * velocity
        with pytest.raises(gc.GraphcError, match="has shape"):
            step.run({"x": normal(2, 4)})
    assert_close(step.state_dict()["w"], w)
    assert_close(step.evaluate(feeds)["total"], np.tanh(rows @ w).sum())
    gc.export(step.model(), "step.onnx", gc.Train("total", gc.SGD(0.1)))
    assert_close(run_stock("step.onnx", feeds)["w.next"], w - 0.1 * rows.T @ (1 - np.tanh(rows @ w) ** 2))
    step.load_checkpoint("start")
    assert_same(step.state_dict(), {"w": normal(3, 2)})


def test_training_lists_every_node_without_a_gradient_and_works_once_they_are_frozen():
    text = """g (float[N, 4] x) => (float[N, 2] y) {
        h = MatMul(x, body)  [first] a = Atan(h)  [second] b = Atan(a)  [third] c = Mish(b)
        [fourth] q = QuantizeLinear(c, scale)  [fifth] d = DequantizeLinear(q, scale)  y = MatMul(d, head)
    }"""
    model = gc.load(write(text, body=normal(4, 4), head=normal(4, 2), scale=np.float32(0.01)))
    with pytest.raises(gc.GraphcError) as caught:
        gc.compile(model, "cpu", train=gc.Train())
    assert caught.value.notes == [
        "Atan (2): first, second", "Mish (1): third", "quantize (1): quantize at fourth", "dequantize (1): dequantize at fifth",
        "freeze what comes before them, or use stop_gradient: body",
    ]  # fmt: skip
    step = gc.compile(model, "cpu", train=gc.Train(optimizer=gc.SGD(0.5), freeze=["body"]), memory_budget="1MiB")
    losses = [step.run({"x": normal(16, 4), "label": np.arange(16) % 2})["loss"] for _ in range(5)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


def test_strings_sequences_maps_and_optionals_go_in_and_out(capsys):
    text = """g (string[N] words, seq(float[?]) parts, optional(float[2]) maybe) =>
        (seq(map(string, float)) scores, string[N] same, seq(float[?]) more, bool has) {
        numbers = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [1.0, 2.0]>(words)
        column = Reshape(numbers, shape)  logits = Mul(column, w)  p = Softmax(logits)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(p)
        same = Identity(words)  more = SequenceInsert(parts, numbers)  has = OptionalHasElement(maybe)
    }"""
    source = write(text, shape=[-1, 1], w=f32(1, -1))
    feeds = {"words": np.array(["b", "a", "?"], object), "parts": [f32(1), f32(2, 3)], "maybe": f32(1, 2)}
    program = agrees_with_onnxruntime(source, feeds, feeds | {"maybe": None, "parts": []})
    assert program.run(feeds | {"words": ["a"]})["same"].tolist() == ["a"]
    with pytest.raises(gc.GraphcError, match=r"'words'.*takes strings"):
        program.run(feeds | {"words": [1.5]})
    source = write("g (string[N] x) => (string[N] y) { y = StringConcat(x, x) }", opset=20, ir_version=9)
    np.save("x.npy", np.array(["é", "b"]))
    assert cli(capsys, "run", source, "-i", "x=x.npy", "-o", "y.npy").status == 0
    assert np.load("y.npy").tolist() == ["éé", "bb"]


def test_an_input_may_have_any_rank():
    agrees_with_onnxruntime(
        write("g (float[] x) => (float[] y) { y = Relu(x) }"), {"x": normal(3)}, {"x": normal(2, 2)}
    )


def test_types_that_graphc_lacks_pass_through():
    text = """g (float[N, 3] x) => (float[N, 3] y, float8e4m3fn[N, 3] small) {
        w = DequantizeLinear(q, scale)  a = Mul(x, w)  small = Cast<to = 17>(a)  b = Cast<to = 1>(small)  y = Neg(b)
    }"""
    source = write(text, 21, 10, q=np.array([-8, 1, 7], ml_dtypes.int4), scale=np.float32(0.5))
    expected = (normal(2, 3) * f32(-4, 0.5, 3.5)).astype(ml_dtypes.float8_e4m3fn)
    gc.export(gc.load(source), "out.onnx")
    for path in source, "out.onnx":
        assert_same(
            gc.open(path, "cpu").run({"x": normal(2, 3)}), {"y": -expected.astype(np.float32), "small": expected}
        )


def test_an_op_that_onnxruntime_lacks_stays_in_a_portable_file(capsys):
    text = f'g (float[N, 3, 6, 6] x) => (float[N, 4] y) {{ {CONV_AND_NORM}  [odd] o = mine.Magic<k = "v">(n)  y = Relu(o) }}'
    assert cli(capsys, "compile", write(text, **NORM), "-o", "out.onnx").status == 0
    assert op_types("out.onnx") == ["Conv", "Magic", "Relu"]
    assert onnx.load("out.onnx").graph.node[1].attribute == onnx.load("net.onnx").graph.node[2].attribute
    with pytest.raises(gc.GraphcError, match=r"(?s)mine:Magic.*not a registered.*at odd.*--custom-ops"):
        gc.open("out.onnx")


@pytest.mark.peers
def test_a_library_of_custom_ops_is_loaded_only_when_it_is_named(capsys):
    from onnxruntime_extensions import get_library_path

    text = """<ir_version: 8, opset_import: ["" : 18, "ai.onnx.contrib" : 1]> g (float[N] x) => (float[N] y) {
        a = Neg(x)  negative, positive = ai.onnx.contrib.NegPos(a)  y = Add(positive, x)
    }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    with pytest.raises(gc.GraphcError, match="custom_ops"):
        gc.open("net.onnx")
    assert_same(gc.open("net.onnx", custom_ops=get_library_path()).run({"x": f32(-1, 2)}), {"y": f32(0, 2)})
    assert "verified" in cli(capsys, "compile", "net.onnx", "--verify", "--custom-ops", get_library_path()).out
    with pytest.raises(gc.GraphcError, match=r"cannot load the custom ops in .*net.onnx"):
        gc.open("net.onnx", custom_ops=["net.onnx"])


def test_a_subgraph_reads_no_data_outside_the_models_folder(folder):
    branch = "t () => (float[2] a) <float[2] inner = {1, 2}> { a = Add(x, inner) }"
    text = f"g (float[2] x, bool c) => (float[2] y) {{ y = If(c) <then_branch = {branch}, else_branch = {branch}> }}"
    model = onnx.load(write(text))
    (folder / "models").mkdir()
    for place in "models/w.bin", "w.bin":
        f32(10, 20).tofile(place)
    tensor = model.graph.node[0].attribute[0].g.initializer[0]
    tensor.CopyFrom(helper.make_tensor("inner", 1, [2], b"\0" * 8, raw=True))
    onnx.external_data_helper.set_external_data(tensor, "w.bin")
    tensor.ClearField("raw_data")
    (folder / "models/net.onnx").write_bytes(model.SerializeToString())
    assert_same(gc.open("models/net.onnx").run({"x": f32(1, 1), "c": True}), {"y": f32(11, 21)})
    with pytest.raises(gc.GraphcError, match="is in a file: load the model with its external data"):
        gc.load(model)
    tensor.external_data[0].value = "../w.bin"
    (folder / "models/net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(gc.GraphcError, match="outside the model's folder"):
        gc.load("models/net.onnx")


def test_a_taken_branch_may_hide_an_outer_name():
    branch = "t () => (float[2] a) <float[2] w = {10, 20}> { a = Add(x, w) }"
    text = f"g (float[2] x) => (float[2] y) {{ r = If(yes) <then_branch = {branch}, else_branch = {branch}>  y = Mul(r, w) }}"
    assert_same(gc.open(write(text, yes=True, w=f32(2, 3))).run({"x": f32(1, 1)}), {"y": f32(22, 63)})


def test_a_profile_times_an_island(capsys):
    source = write("g (float[N, 4] x) => (float[N, 4] y) { a = Mish(x)  b = Atan(a)  y = Mish(b) }")
    rows = json.loads(cli(capsys, "profile", source, "--json", "--device", "cpu").out)["ops"]
    assert {row["op"]: row["kernels"] for row in rows} == {"island": 2, "opaque": 1}


def test_fit_takes_a_model_with_stages():
    text = """g (string[N] word) => (float[N, 2] y) {
        id = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [0, 1]>(word)  y = Gather(table, id)
    }"""
    step = gc.compile(gc.load(write(text, table=normal(2, 2))), "cpu", train=gc.Train(optimizer=gc.SGD(1.0)))
    batches = [{"word": np.array(["a", "b", "b"]), "label": np.array([1, 0, 0])}] * 10
    assert gc.fit(step, batches, epochs=3)[-1]["loss"] < 0.1
    assert gc.fit(step, batches[0], batch_size=2)[-1]["loss"] < 0.1
    with pytest.raises(gc.GraphcError, match="at the sizes that this data gives"):
        step.run(batches[0] | {"label": np.array([1, 0])})


def test_a_head_trains_behind_a_node_whose_rank_only_the_file_states():
    text = """g (float[N, 4] x, bool c) => (float[N, 2] y) <float[N, 4] r> {
        r = If(c) <then_branch = t () => (float[] a) { a = Neg(x) }, else_branch = e () => (float[] a) { a = Identity(c2) }>
        y = MatMul(r, head)
    }"""  # fmt: skip
    step = gc.compile(gc.load(write(text, head=normal(4, 2), c2=np.float32(1))), "cpu", train=gc.Train(gc.MSE(), None))
    x, label = normal(3, 4), normal(3, 2)
    assert_close(step.run({"x": x, "c": True, "label": label})["head.grad"], -x.T @ (-x @ normal(4, 2) - label) / 3)
    with pytest.raises(gc.GraphcError, match=r"r gave f32\[\]"):
        step.run({"x": x, "c": False, "label": label})


def test_a_mean_of_no_selected_elements_is_onnxruntimes():
    text = "g (float[3] x, bool[3] keep) => (float y) { s = Compress(x, keep)  y = ReduceMean<keepdims = 0>(s) }"
    agrees_with_onnxruntime(write(text), *({"x": f32(1, 2, 6), "keep": np.array([k, False, k])} for k in (True, False)))


def test_a_function_may_take_a_graph_but_not_return_its_input():
    text = '<ir_version: 10, opset_import: ["": 21, "l": 1]> g (bool c) => (float[2] y) {%s}\n<domain: "l", opset_import: ["": 21]> %s'
    call = "y = l.F<branch = t () => (float[2] r) { r = Constant<value = float[2] {1, 2}>() }>(c)"
    function = "F <branch> (a) => (b) { b = If<then_branch: graph = @branch, else_branch: graph = @branch>(a) }"
    program = gc.compile(gc.load(onnx.parser.parse_model(text % (call, function))), "cpu")
    assert program.run({"c": np.array(True)})["y"].tolist() == [1, 2]
    with pytest.raises(gc.GraphcError, match="the function F returns its own input"):
        gc.load(onnx.parser.parse_model(text % ("y = l.F(c)", "F (a) => (a) { t = Not(a) }")))
