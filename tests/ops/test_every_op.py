"""Each op's rules against each other: type, NumPy, onnxruntime, text form and finite differences."""

import contextlib
import dataclasses
import math

import numpy as np
import pytest

import graphc.ops  # noqa: F401
from graphc.driver.verification import relative_error
from graphc.ir import (
    OPS,
    Assign,
    DType,
    Emitter,
    Leaf,
    Op,
    Result,
    Samples,
    TensorType,
    Value,
    bf16,
    f16,
    f32,
    f64,
    register,
)
from graphc.ir.interpreter import interpret
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.ops.indexing import CheckIndices
from graphc.ops.opaque import Opaque
from graphc.ops.pause import Pause
from graphc.ops.quantization import Scaling
from graphc.ops.random import RandomBits
from graphc.passes.lower.expand import expand
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import autodiff, pulled_back
from graphc.support.errors import GraphcError
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.channels_last import ChannelMoments, ChannelTotals
from graphc.targets.fusion.expansion import DefinedByExpansion
from graphc.targets.portable import PORTABLE
from tests.helpers import assert_close, graph_of, plan_of, run_plan

# An opaque op has no rules of its own: tests/onnx_import checks it, and tests/bridge the pause.
COMPUTED = [cls for cls in OPS.values() if not issubclass(cls, Leaf | Assign | Result | Opaque | Pause)]
# Collectives have no kernels, and gradients only across ranks: tests/parallel checks both.
LOCAL = [cls for cls in COMPUTED if not cls.communicates]
PLAIN = [
    cls for cls in LOCAL if not issubclass(cls, DefinedByExpansion | ChannelMoments | ChannelTotals | AttendingLast)
]


def each(classes):
    return pytest.mark.parametrize("cls", classes, ids=lambda cls: cls.name)


def check_on_runtime(graph, feeds, device, disabled=()):
    expected, _ = interpret(graph, feeds)
    actual, _ = run_plan(plan_of(graph, device, disabled), feeds, device)
    assert all(actual[name].dtype == node.type.dtype.numpy for name, node in graph.outputs.items())
    assert_close(actual, expected)


@each(COMPUTED)
def test_type_expansion_and_text(cls):
    examples = list(cls.examples(Samples()))
    assert examples
    for op, *arrays in examples:
        graph, feeds = graph_of(op, arrays)
        assert TensorType.of(np.asarray(op.evaluate(*arrays))).shape == graph.outputs["y"].type.shape
        assert_close(interpret(expand(graph, PassLog(), PORTABLE), feeds)[0], interpret(graph, feeds)[0], 1e-6)
        assert parse_graph(format_graph(graph)).outputs["y"].op == op


@each(PLAIN)
def test_kernel(cls, device):
    for op, *arrays in cls.examples(Samples()):
        check_on_runtime(*graph_of(op, arrays), device, disabled=["simplify", "fold-constants"])


# A unit in the last place, and some room. Kernels take their attributes, and a resize its positions, as float32.
TOLERANCES = {f16: 2e-3, bf16: 2e-2, f32: 1e-5, f64: 1e-12}
FLOAT32_SETTINGS = ("batch_norm", "layer_norm", "resize")


def tolerance_of(op, dtype):
    if getattr(op, "mode", "") == "cubic":  # on each of two axes, four weights that are float32 polynomials
        return max(TOLERANCES.get(dtype, 0), 8e-7)
    return max(TOLERANCES.get(dtype, 0), 1e-7 * (op.name in FLOAT32_SETTINGS))


def examples_in_each_dtype(cls):
    """Each example, with its data in every type of the same kind that the op admits."""
    for op, *arrays in cls.examples(Samples()):
        data = [
            i
            for i, x in enumerate(arrays)
            if cls.operands[min(i, len(cls.operands) - 1)] not in ("indices", "condition")
            and not (issubclass(cls, Scaling) and i == 1)  # a scale is always f32
        ]
        for dtype in DType if data else ():
            converted = list(arrays)
            for i in data:
                x = abs(arrays[i]) if dtype.numpy.kind == "u" and arrays[i].dtype != bool else arrays[i]
                keeps_values = dtype.is_float or arrays[i].dtype.kind != "f"
                converted[i] = np.asarray(x if keeps_values else np.where(abs(x) < 1, 1, x)).astype(dtype.numpy)
            with contextlib.suppress(GraphcError):
                op.infer(*map(TensorType.of, converted))
                yield op, dtype, converted


@pytest.mark.parametrize("target", ["own", pytest.param("portable", marks=pytest.mark.sweep)])
@each([cls for cls in PLAIN if cls.operands and not issubclass(cls, CheckIndices | RandomBits)])
def test_kernel_in_each_dtype(cls, target, device):
    cases = list(examples_in_each_dtype(cls))
    assert cases
    for op, dtype, arrays in cases:
        graph, feeds = graph_of(op, arrays)
        plan = plan_of(graph, device if target == "own" else target, ["simplify", "fold-constants"])
        actual, expected = run_plan(plan, feeds, device if target == "own" else "cpu")[0], interpret(graph, feeds)[0]
        for name, node in graph.outputs.items():
            assert actual[name].dtype == node.type.dtype.numpy
            assert relative_error(actual[name], expected[name]) <= tolerance_of(op, node.type.dtype), (op, dtype)


NEVER_SPLIT = ("write_gate", "max_pool_indices", "pack_filter", "block_product")  # though they inherit a rule


@each(COMPUTED)
def test_every_split_gives_the_whole(cls):
    stated = checked = 0
    for op, *arrays in cls.examples(Samples()):
        whole = np.asarray(op.evaluate(*arrays))
        result = op.infer(*map(TensorType.of, arrays))
        for split in op.splits(result, *map(TensorType.of, arrays)):
            axes = (*split.operands, split.result)
            count = math.gcd(
                *(x.shape[axis] for x, axis in zip((*arrays, whole), axes, strict=True) if axis is not None)
            )
            stated += 1
            if whole.size and count > 1:
                checked += 1
                part = (
                    op
                    if split.result is None
                    else op.part(result.with_dim(split.result, result.shape[split.result] // count))
                )
                pieces = [
                    [x] * count if axis is None else np.split(x, count, axis)
                    for x, axis in zip(arrays, split.operands, strict=True)
                ]
                parts = [part.evaluate(*each) for each in zip(*pieces, strict=True)]
                assert_close(sum(parts) if split.result is None else np.concatenate(parts, split.result), whole)
    assert checked or not stated, "no example has a size that a split can divide"
    assert stated or cls.splits is Op.splits or cls.name in NEVER_SPLIT, "no example has a split"


def gradient_cases(cls):
    for op, *arrays in cls.examples(Samples()):
        floats = [f"x{i}" for i, array in enumerate(arrays) if array.dtype.kind == "f"]
        floats = floats[:1] if cls.name == "resize_grad" else floats  # its places follow from sizes
        if floats and op.infer(*map(TensorType.of, arrays)).dtype is f32:
            forward, feeds = graph_of(op, arrays, weigh=True)
            yield forward, autodiff(forward, PassLog(), inputs=floats), feeds, floats


# The first three state a gradient that is not their value's, and autodiff itself has the rules of the last two.
OTHER_GRADIENTS = ("stop_gradient", "channel_centre", "with_gradient")
DIFFERENTIABLE = [
    cls
    for cls in LOCAL
    if (cls.differentiable and cls.name not in OTHER_GRADIENTS) or cls.name in ("scan", "attention_grad")
]


@each(DIFFERENTIABLE)
def test_gradient_matches_finite_differences(cls):
    cases, rng, h = list(gradient_cases(cls)), np.random.default_rng(0), 1e-6
    assert cases
    for forward, backward, feeds, floats in cases:
        gradients, _ = interpret(backward, feeds)
        for name in floats:
            for _ in range(4):
                direction = rng.standard_normal(feeds[name].shape)
                up, down = (interpret(forward, feeds | {name: feeds[name] + s * direction})[0]["loss"] for s in (h, -h))
                slope = (gradients[f"{name}.grad"] * direction).sum()
                assert slope == pytest.approx((up - down) / (2 * h), rel=1e-5, abs=1e-6), (forward.nodes, name)


@each([cls for cls in DIFFERENTIABLE if cls in PLAIN and cls.name not in ("scale_gradient", "with_slope")])
def test_second_derivatives_match_finite_differences(cls):
    rng, h = np.random.default_rng(0), 1e-6
    for forward, _, feeds, floats in gradient_cases(cls):
        emitter = Emitter.extending(forward)
        loss, xs = Value(emitter, forward.outputs["loss"]), [Value(emitter, forward.inputs[name]) for name in floats]
        dxs = [dx for dx in pulled_back([loss * loss], [emitter.full(loss.type, 1)], xs) if dx is not None]
        total = sum(((dx * rng.standard_normal(dx.shape)).sum() for dx in dxs), emitter.full(loss.type, 0))
        first = emitter.finish("first", {"loss": total.node})
        gradients, _ = interpret(autodiff(first, PassLog(), inputs=floats), feeds)
        for name in floats:
            direction = rng.standard_normal(feeds[name].shape)
            up, down = (interpret(first, feeds | {name: feeds[name] + s * direction})[0]["loss"] for s in (h, -h))
            slope = (gradients[f"{name}.grad"] * direction).sum()
            assert slope == pytest.approx((up - down) / (2 * h), rel=1e-5, abs=1e-6), (forward.nodes, name)


@each(DIFFERENTIABLE)
def test_gradient_kernels(cls, device):
    for _, backward, feeds, _ in gradient_cases(cls):
        check_on_runtime(
            dataclasses.replace(backward, outputs={k: v for k, v in backward.outputs.items() if k != "loss"}),
            feeds,
            device,
        )


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [f16, bf16, f64], ids=str)
@each([cls for cls in DIFFERENTIABLE if cls.name not in ("cast", "scan")])  # those state their types
def test_gradient_kernels_in_each_float_type(cls, dtype, device):
    for op, *arrays in cls.examples(Samples()):
        floats = [f"x{i}" for i, array in enumerate(arrays) if array.dtype.kind == "f"]
        if floats:
            forward, feeds = graph_of(op, [x.astype(dtype.numpy) if x.dtype.kind == "f" else x for x in arrays], True)
            backward = autodiff(forward, PassLog(), inputs=floats)
            actual, expected = run_plan(plan_of(backward, device), feeds, device)[0], interpret(backward, feeds)[0]
            for name in (f"{name}.grad" for name in floats):
                assert actual[name].dtype == dtype.numpy
                tolerance = max(4 * TOLERANCES[dtype], 1e-6 * (op.name in FLOAT32_SETTINGS))
                assert relative_error(actual[name], expected[name]) <= tolerance, (op, name)


@each([cls for cls in PLAIN if cls.in_place])
def test_in_place_is_safe_at_sizes_that_use_threads(cls, device):
    op, *small = next(iter(cls.examples(Samples())))
    for index in (index for index in cls.in_place if index < len(small)):
        arrays = [
            np.concatenate([x] * 40_000) if len(x) == len(small[index]) and x.ndim == small[index].ndim else x
            for x in small
        ]
        graph, feeds = graph_of(op, arrays)
        others = {f"kept{i}": node for i, node in enumerate(graph.inputs.values()) if i != index}
        graph = dataclasses.replace(graph, outputs=graph.outputs | others)
        plan = plan_of(graph, device)
        if len(plan.kernels) == 1:
            assert plan.address(plan.graph.outputs["y"]) == plan.address(plan.graph.inputs[f"x{index}"])
        apart = run_plan(plan_of(graph, device, ["in-place"]), feeds, device)[0]["y"]
        assert_close(run_plan(plan, feeds, device)[0]["y"], apart, 1e-6 if device == "cuda" else 0)


def test_an_op_that_lacks_a_rule_fails_when_it_is_defined():
    with pytest.raises(TypeError, match=r"lacks infer, evaluate, examples, gradient .*, kernel or expand"):

        @register
        class Half(Op):
            name = "half"
