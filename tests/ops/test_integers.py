"""Every integer op against NumPy, at the edges of its type."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphc as gc
import graphc.ops
from graphc.ir import OPS, DType, Leaf, Samples
from graphc.ops.attention import Attending
from graphc.ops.quantization import Scaling, UnpackNibbles
from graphc.ops.recurrent import Recurrent
from graphc.targets.cpu.integer_products import IntegerAnchor
from tests.helpers import assert_same, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
DTYPES = pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_integer], ids=str)


def edges(dtype):
    limits = np.iinfo(dtype.numpy)
    near = {
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (1, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
    }
    return sorted(x for x in {*near, 0, 3_000_000_000, -3_000_000_000} if limits.min <= x <= limits.max)


def truncated(a, b):
    """In Python's integers, which cannot overflow."""
    quotients = [
        abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
        for x, y in zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
    ]
    return np.array([x % 2**64 for x in quotients], np.uint64).astype(a.dtype).reshape(a.shape)


# By op: its use on two matrices, and the same in NumPy. `b` holds no 0.
CASES = {
    "neg": (lambda a, b: -a,) * 2,
    "abs": (lambda a, b: abs(a),) * 2,
    "sign": (lambda a, b: nn.sign(a), lambda a, b: np.sign(a)),
    "add": (lambda a, b: a + b,) * 2,
    "sub": (lambda a, b: a - b,) * 2,
    "mul": (lambda a, b: a * b,) * 2,
    "div": (nn.div, truncated),
    "div by -1": (lambda a, b: nn.div(a, -1) + nn.div(a, 7), lambda a, b: -a + truncated(a, b * 0 + 7)),
    "matmul": (lambda a, b: a @ b.transpose(),) * 2,
    "mod": (lambda a, b: a % b,) * 2,
    "mod by -1": (lambda a, b: a % -1,) * 2,
    "fmod": (nn.fmod, lambda a, b: a - truncated(a, b) * b),
    "maximum": (nn.maximum, np.maximum),
    "minimum": (nn.minimum, np.minimum),
    "maximum with a scalar": (lambda a, b: nn.maximum(a, 5), lambda a, b: np.maximum(a, 5)),
    "less": (lambda a, b: a < b,) * 2,
    "less_equal": (lambda a, b: a <= b,) * 2,
    "equal": (lambda a, b: a == b,) * 2,
    "where": (lambda a, b: nn.where(a < b, a, b), np.minimum),
    "cast": (lambda a, b: a.astype(gc.i32).astype(gc.i64), lambda a, b: a.astype(np.int32).astype(np.int64)),
    "cast to float": (lambda a, b: a.astype(gc.f32), lambda a, b: a.astype(np.float32)),
    "cast to bool": (lambda a, b: a.astype(gc.boolean), lambda a, b: a != 0),
    "pad": (lambda a, b: nn.pad(a, [1], [2], value=7), lambda a, b: np.pad(a, [(0, 0), (1, 2)], constant_values=7)),
    "update_slice": (lambda a, b: nn.update_slice(a, b[:, 3:], 3, 1), lambda a, b: np.hstack([a[:, :3], b[:, 3:]])),
    "cumsum": (lambda a, b: nn.cumsum(a), lambda a, b: a.cumsum(1, a.dtype if a.itemsize > 2 else int)),
    "top_k": (lambda a, b: nn.top_k(a, 5)[0], lambda a, b: np.sort(a)[:, :-6:-1]),
    "top_k of the smallest": (
        lambda a, b: nn.top_k(a, 5, largest=False)[1],
        lambda a, b: a.argsort(stable=True)[:, :5],
    ),
    "scatter_nd": (lambda a, b: nn.scatter_nd(a, nn.tensor([0]), b[0]), lambda a, b: np.concatenate([b[:1], a[1:]])),
    "broadcast": (lambda a, b: nn.tile(a, [1, 2]), lambda a, b: np.tile(a, (1, 2))),
}
for axes in 0, 1, None:
    CASES[f"reduce_sum {axes}"] = (
        lambda a, b, x=axes: a.sum(x),
        lambda a, b, x=axes: a.sum(x, a.dtype if a.itemsize > 2 else int),
    )
    CASES[f"reduce_max {axes}"] = (lambda a, b, x=axes: nn.max(a, x), lambda a, b, x=axes: a.max(x))
    CASES[f"reduce_min {axes}"] = (
        lambda a, b, x=axes: nn.min(a, x, True),
        lambda a, b, x=axes: a.min(x, keepdims=True),
    )
    CASES[f"argmax {axes}"] = (lambda a, b, x=axes: nn.argmax(a, x or 0), lambda a, b, x=axes: a.argmax(x or 0))
COLUMNS = 17  # enough for the kernels' vector loops and for what is left after them


def cases(dtype):
    return [(name, case) for name, case in CASES.items() if dtype.kind == "i" or not name.endswith("-1")]


def model_of(dtype):
    def net(b):
        operands = [b.input(name, dtype["N", COLUMNS]) for name in "ab"]
        return {name: ours(*operands) for name, (ours, _) in cases(dtype.numpy)}

    return gc.load(net)


def expected(a, b):
    with np.errstate(all="ignore"):
        return {name: np.asarray(theirs(a, b)) for name, (_, theirs) in cases(a.dtype)}


@pytest.fixture(scope="module", params=["cpu", "cuda", "portable"])
def target(request):
    return request.param


def runner(model, target, device, folder):
    if target == "portable":
        gc.export(model, folder / "net.onnx")
        return lambda feeds: run_stock(folder / "net.onnx", feeds)
    return gc.compile(model, device if target == "cuda" else "cpu", target=target).run


@pytest.mark.sweep
@DTYPES
def test_every_op_is_exact(dtype, target, device, tmp_path):
    run, limits = runner(model_of(dtype), target, device, tmp_path), np.iinfo(dtype.numpy)

    def check(a, b):
        a, b = (np.resize(np.array(x, dtype.numpy), (-(-len(a) // COLUMNS), COLUMNS)) for x in (a, b))
        b[b == 0] = ~b.dtype.type(0)
        assert_same(run({"a": a, "b": b}), expected(a, b))

    check(*zip(*itertools.product(edges(dtype), repeat=2), strict=True))
    numbers = st.sampled_from(edges(dtype)) | st.integers(limits.min, limits.max) | st.integers(max(-3, limits.min), 3)
    rows = st.lists(numbers, min_size=3 * COLUMNS, max_size=3 * COLUMNS)
    given(rows, rows)(check)()


def test_no_op_that_computes_on_integers_is_left_out():
    def computes_integers(cls):
        lengths = issubclass(cls, Recurrent | Attending)  # they only count steps, or seed the dropout
        firsts = [arrays[0 if lengths else -1] for _, *arrays in cls.examples(Samples()) if arrays]
        return cls.moves == slice(0) and any(x.dtype.kind == "i" for x in firsts)

    ops = [
        cls
        for cls in OPS.values()
        if not issubclass(cls, Leaf | Scaling | UnpackNibbles | IntegerAnchor)  # tests/kernels has their extremes
        and cls.name not in ("assign", "result", "opaque", "island", "pause", "random_bits")
    ]
    assert {cls.name for cls in ops if computes_integers(cls)} <= {name.split()[0] for name in CASES}


def test_a_large_value_among_small_ones(device):
    x = np.array([*range(16), 3_000_000_000])
    model = gc.load(lambda b: [nn.max(fed := b.input("x", gc.i64[17])), nn.argmax(fed)])
    assert list(gc.compile(model, device).run({"x": x}).values()) == [3_000_000_000, 16]


def test_a_long_sum_is_exact(device):
    x = np.full(5_000_000, 2**41 - 1)
    program = gc.compile(gc.load(lambda b: b.input("x", gc.i64["N"]).sum(), {"N": len(x)}), device)
    assert program.run({"x": x})["output"] == x.sum()


BIG, LOWEST = 2**62 + 1, -(2**63)


@pytest.mark.parametrize(
    ("body", "a", "b", "result"),
    [
        ("y = MatMul(a, b)", [2**30 + 1, 3], [2**30 + 1, 1], 1152921506754330628),
        ("y = ReduceMean<keepdims=0>(a)", [BIG, BIG + 3], [0, 0], BIG + 1),
        ("y = ReduceMean<keepdims=0>(a)", [-BIG, -BIG - 3], [0, 0], -BIG - 1),
        ("y = ReduceMean<keepdims=0>(a)", [-7, 4], [0, 0], -1),
        ("y = ReduceProd<keepdims=0>(a)", [2**31 + 1, 2**31 + 3], [0, 0], (2**31 + 1) * (2**31 + 3)),
        ("y = Relu(a)", [3_000_000_000, -3_000_000_000], [0, 0], [3_000_000_000, 0]),
        ("c = Constant<value=int64 {5}>() y = Clip(a, c)", [3_000_000_000, 1], [0, 0], [3_000_000_000, 5]),
        ("y = Div(a, b)", [LOWEST, 7], [-1, -2], [LOWEST, -3]),
        ("y = Mod<fmod=1>(a, b)", [LOWEST, -BIG], [-1, 2], [0, -1]),
        ("y = Pow(a, b)", [3, -1], [39, 3_000_000_001], [3**39, -1]),
    ],
)
def test_imported_ops(folder, body, a, b, result, device):
    text = f'<ir_version: 8, opset_import: ["" : 18]> g (int64[2] a, int64[2] b) => (int64{"[2]" * np.ndim(result)} y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    assert gc.compile(gc.load("net.onnx"), device).run({"a": a, "b": b})["y"].tolist() == result


def test_division_by_zero_is_an_error_on_the_cpu():
    program = gc.compile(gc.load(lambda b: 5 % b.input("x", gc.i32[1])), "cpu")
    with pytest.raises(gc.GraphcError, match="by zero"):
        program.run({"x": [0]})
    assert program.run({"x": [3]})["output"] == 2
