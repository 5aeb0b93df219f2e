"""Random ONNX models that mix graphc's ops with opaque nodes, islands and stages, against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx

import graphc as gc
from graphc.driver.verification import relative_error
from tools.fuzz.oracle import never_refused, stock_runner

# Each makes $y from $a and $b, all float[N, 4, 6]. Other names with a $ are its own.
NATIVE = [
    "$y = Relu($a)",
    "$y = Tanh($a)",
    "$y = Add($a, $b)",
    "$t = Sigmoid($b) $y = Mul($a, $t)",
    "$y = MatMul($a, matrix)",
    "$y = Softmax<axis = 1>($a)",
    "$y = Conv<pads = [1, 1]>($a, filter)",
    "$t = Flatten($a) $s = Shape($b) $y = Reshape($t, $s)",
    "$y = Identity($a)",
]
OPAQUE = [
    "$y = Atan($a)",
    "$y = Asinh($a)",
    "$y = Shrink($a)",
    "$y = Mish($a)",
    "$y = Hardmax(x)",
    "$t = Atan(matrix) $y = MatMul($a, $t)",
    '$y = Einsum<equation = "nij,nkj,nkl->nil">($a, x, $b)',
    "$q = QuantizeLinear(x, scale) $t = DequantizeLinear($q, scale) $y = Sub($t, $a)",
    "$q, $s, $z = DynamicQuantizeLinear(x) $t = DequantizeLinear($q, $s, $z) $y = Add($t, $a)",
    """$s = ReduceSum<keepdims = 0>(x) $c = Greater($s, zero)
    $y = If<then_branch = $p () => (float[N, 4, 6] $u) { $u = Sub($a, $b) },
            else_branch = $q () => (float[N, 4, 6] $v) { $v = Cos($b) }>($c)""",
    """$y = Loop<body = $p (int64 $i, bool $c, float[N, 4, 6] $u) => (bool $d, float[N, 4, 6] $w) {
      $d = Identity($c) $v = Sin($u) $w = Add($v, $b) }>(turns, "", $a)""",
    """$last, $y = Scan<num_scan_inputs = 1, body = $p (float[6] $s, float[4, 6] $u) => (float[6] $t, float[4, 6] $v) {
      $t = Cos($s) $v = Mul($u, $t) }>(row, $a)""",
    "$c = Greater(x, rare) $n = NonZero($c) $i = Transpose($n) $g = GatherND($a, $i) $u = Tanh($g) $y = ScatterND($b, $i, $u)",  # noqa: E501
    """$m = ReduceMax<keepdims = 0>(x, inner) $c = Greater($m, rare) $k = Compress<axis = 0>($a, $c)
    $t = MatMul($k, matrix) $s = ReduceSum($t, first) $y = Add($b, $s)""",
    "$r = Round(x) $u = Unique($r) $t = Exp($u) $s = ReduceMean($t) $y = Div($a, $s)",
    "$s = SplitToSequence<axis = 1>($a) $t = ConcatFromSequence<axis = 1>($s) $y = Sub($t, $b)",
    "$s = SequenceConstruct($a, $b, x) $y = SequenceAt($s, turns)",
    "$r = Round(x) $s = Cast<to = 8>($r) $t = Cast<to = 1>($s) $y = Add($t, $a)",
    "$o = Optional($a) $y = OptionalGetElement($o)",
]
CONSTANTS = {
    "scale": np.float32(0.125),
    "zero": np.float32(0),
    "rare": np.float32(2),
    "turns": np.int64(2),
    "inner": np.array([1, 2]),
    "first": np.array([0]),
}


def _random_model(rng, draw):
    names, steps = ["x"], []
    for index in range(rng.randint(2, 7)):
        step = rng.choice(rng.choice([NATIVE, OPAQUE])).replace("$a", names[-1]).replace("$b", rng.choice(names))
        steps.append(step.replace("$", f"v{index}_"))
        names.append(f"v{index}_y")
    outputs = ", ".join(f"float[N, 4, 6] {name}" for name in dict.fromkeys([names[-1], rng.choice(names[1:])]))
    header = f'<ir_version: 10, opset_import: ["": {rng.choice([18, 21])}]>'
    Path("net.txt").write_text(text := "\n".join([f"{header} net (float[N, 4, 6] x) => ({outputs}) {{", *steps, "}"]))
    shapes = {"matrix": (6, 6), "filter": (4, 4, 3), "row": (6,)}
    tensors = CONSTANTS | {name: draw.normal(0, 0.4, shape).astype("f") for name, shape in shapes.items()}
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in tensors.items())
    onnx.save(model, "net.onnx")


def fuzz_opaque():
    def case(rng):
        _random_model(rng, draw := np.random.default_rng(rng.getrandbits(32)))
        model, source = gc.load("net.onnx", rng.choice([{}, {"N": 3}])), stock_runner("net.onnx")
        gc.export(model, "portable.onnx")
        options = rng.choice([{"kernels": "generated"}, {"kernels": "stock"}, {"kernels": "stock"}, {"target": "cuda"}])
        runners = {"portable": stock_runner("portable.onnx"), str(options): gc.compile(model, "cpu", 1, **options).run}
        for batch in 3, rng.choice([1, 2, 5]), 3:
            expected = source(feeds := {"x": draw.normal(size=(batch, 4, 6)).astype("f")})
            for route, run in runners.items():
                results = run(feeds)
                error = relative_error([results[name] for name in expected], list(expected.values()))
                assert error < 1e-4, f"{route} is off by {error:.1e} at N={batch}"
        return "agreed"

    return never_refused(case)
