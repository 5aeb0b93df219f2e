"""The generator of random bits: its definition, its statistics, and that no plan changes a mask."""

import itertools

import numpy as np
import pytest

import graphc as gc
from graphc.ir import i32, i64
from graphc.ops.random import RandomBits
from graphc.passes.parallel.replicate import RANDOM_STRIDE
from tests.helpers import assert_same, graph_of, op_types, plan_of, run_plan, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
COUNT = 1 << 18
NOISE = 5  # standard errors


def by_definition(counter, site, index):
    """In Python's own integers. Stored files hold this op, so its numbers must never change."""
    high, low = divmod((counter * 0x5851F42D4C957F2D + site) % 2**64, 2**32)
    x = (index * 0x9E3779B9 + low) % 2**32
    for key, constant in zip([high, 0, 0, 0], [0x7FEB352D, 0x846CA68B, 0x21F0AAAD, 0xD35A2D97], strict=True):
        x = x % 2**16 * 2**16 + x // 2**16 + key
        x = x * (2 * x + constant) % 2**32
    return x // 2


def drawn(counter=7, site=3, start=0):
    return RandomBits().evaluate(np.array(counter), np.array(site), np.arange(start, start + COUNT).astype(np.int32))


def deviation(cells, count):
    """Pearson's statistic for equally likely cells, in standard errors."""
    seen = np.bincount(cells, minlength=count)
    return abs(((seen - seen.mean()) ** 2).sum() / seen.mean() - (count - 1)) / np.sqrt(2 * (count - 1))


def dependence(a, b):
    """The largest over the pairs of high bits, of low bits, and the high and low bits of the difference."""
    difference = (a - b) & (2**31 - 1)
    tables = (a >> 26) * 32 + (b >> 26), a % 32 * 32 + b % 32, difference >> 21, difference % 1024
    return max(deviation(cells, 1024) for cells in tables)


@pytest.mark.parametrize(("counter", "site"), [(0, 0), (1, -1), (2**63 - 1, 2**63 - 1), (-(2**63), 2**40 + 5)])
def test_the_interpreter_and_stock_kernels_follow_the_definition(counter, site, device):
    rows, columns = np.int32([[0], [2**16], [2**31 - 1], [-(2**31)]]), np.arange(-3, 30, dtype=np.int32)
    expected = np.int32([[by_definition(counter, site, int(r) + int(c)) for c in columns] for r in rows[:, 0]])
    operands = [np.array(counter), np.array(site), rows, columns]
    for bits in 31, 24, 1:
        graph, feeds = graph_of(RandomBits(bits), operands)
        for y in RandomBits(bits).evaluate(*operands), run_plan(plan_of(graph, device), feeds, device)[0]["y"]:
            assert_same({"y": y}, {"y": expected >> (31 - bits)})


def test_each_bit_is_fair_and_each_rate_is_kept():
    x = drawn()
    assert max(deviation(x >> shift & 1023, 1024) for shift in (0, 7, 14, 21)) < NOISE
    for p in 0.001, 0.1, 0.5, 0.9:
        assert abs((x < p * 2**31).mean() - p) < NOISE * np.sqrt(p * (1 - p) / COUNT)


def test_neighbours_and_rows_are_independent():
    x = drawn()
    assert max(dependence(x, drawn(start=lag)) for lag in (3, 5, 28, 768, 50257, *(2**n for n in range(32)))) < NOISE
    assert deviation(np.packbits(x >= 2**30), 256) < NOISE  # runs of eight


def test_steps_ranks_and_sites_are_independent():
    x, powers = drawn(), [2**n for n in range(63)]
    assert max(dependence(x, drawn(counter=7 + apart)) for apart in (3, 3 * RANDOM_STRIDE, *powers)) < NOISE
    assert max(dependence(x, drawn(site=3 + apart)) for apart in (-(2**63), *powers)) < NOISE


def test_one_element_is_independent_from_step_to_step():
    series = np.array([RandomBits().evaluate(np.array(n), np.array(3), np.int32(0)) for n in range(1 << 14)])
    assert max(dependence(series[:-lag], series[lag:]) for lag in (1, 2, 256)) < NOISE


@pytest.mark.parametrize(
    ("op", "types", "message"),
    [
        (RandomBits(32), [i64[()], i64[()], i32[3]], "from 1 to 31 bits"),
        (RandomBits(), [i64[2], i64[()], i32[2]], "one i64"),
        (RandomBits(), [i64[()], i32[()], i32[2]], "one i64"),
        (RandomBits(), [i64[()], i64[()], i64[2]], "i32 terms"),
        (RandomBits(), [i64[()], i64[()]], "i32 terms"),
    ],
)
def test_other_operands_are_refused(op, types, message):
    with pytest.raises(gc.GraphcError, match=message):
        op.infer(*types)


def images(b):
    """An output is 0 only where it is dropped."""
    x = nn.sigmoid(nn.conv2d(b.input("x", gc.f32["N", 16, 6, 5]), 16, 1))
    return {"a": nn.dropout(x, 0.5), "b": nn.dropout(x, 0.5), "scalar": nn.dropout(x.mean(), 0.5)}


TRAIN = gc.Train(lambda a, b, scalar: a.sum() + b.sum() + scalar, gc.SGD(0))


def masks(run, samples):
    results = run({"x": np.ones((samples, 16, 6, 5), np.float32)})
    return {name: results[name] != 0 for name in ("a", "b", "scalar")}


def test_a_mask_follows_only_from_the_seed_the_step_the_site_and_the_index(device, tmp_path):
    """The reference has a fixed batch. The others run smaller ones, whose masks are its first rows."""
    reference = gc.compile(gc.load(images, {"N": 7}), "cpu", train=TRAIN, kernels="stock")
    expected, model = [masks(reference.run, 7) for _ in range(3)], gc.load(images)
    gc.export(model, tmp_path / "step.onnx", train=TRAIN)
    assert "Mod" not in op_types(tmp_path / "step.onnx")
    steps = [
        gc.compile(model, device, train=TRAIN, kernels="generated"),
        gc.compile(model, device, train=TRAIN, kernels="generated", disable=["fuse"]),
        gc.compile(model, device, train=TRAIN, kernels="stock", target="cuda"),
        gc.open(tmp_path / "step.onnx", device),
    ]
    for step, (whole, samples) in itertools.product(steps, zip(expected, (7, 5, 1), strict=True)):
        assert_same(masks(step.run, samples), {name: y[:samples] if y.ndim else y for name, y in whole.items()})
    other_seed = masks(gc.compile(gc.load(images, {"N": 7}, seed=1), "cpu", train=TRAIN, kernels="stock").run, 7)
    flat = [each[name].ravel() for each in (*expected, other_seed) for name in "ab"]
    assert abs(np.corrcoef(flat) - np.eye(len(flat))).max() < NOISE / np.sqrt(flat[0].size)


@pytest.mark.parametrize("opset", [13, 18, 22])
def test_plain_onnxruntime_runs_the_expansion(opset, tmp_path):
    def net(b):
        return RandomBits()(b.input("counter", i64[()]), b.constant(-9, i64), b.input("index", i32["N"]))

    gc.export(gc.load(net), tmp_path / "net.onnx", opset=opset)
    (y,) = run_stock(tmp_path / "net.onnx", {"counter": np.array(5), "index": np.arange(40, dtype=np.int32)}).values()
    assert y.tolist() == [by_definition(5, -9, index) for index in range(40)]
