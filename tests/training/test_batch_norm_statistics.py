"""When a batch norm uses the batch, and when it moves its stored statistics."""

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, normal, run_stock

pytestmark = pytest.mark.usefixtures("folder", "quick_compiler")
START = {"bn.running_mean": np.zeros(3), "bn.running_var": np.ones(3)}


def from_builder(affine=True):
    def net(b):
        x = gc.nn.batch_norm(b.input("x", gc.f32["N", 3]), affine=affine, name="bn")
        return {"y": gc.nn.linear(x, 3, name="fc")}

    return gc.load(net)


def from_onnx():
    import onnx

    text = """<ir_version: 8, opset_import: ["" : 18], producer_name: "pytorch"> g (float[N, 3] x) => (float[N, 3] y)
        <float[3] s = {1, 2, 3}, float[3] t = {0, 1, 0}, float[3] m = {0, 0, 0}, float[3] v = {1, 1, 1}>
        { y = BatchNormalization(x, s, t, m, v) }"""
    model = onnx.parser.parse_model(text)
    for index, (tensor, name) in enumerate(zip(model.graph.initializer, ["bn.weight", "bn.bias", *START], strict=True)):
        tensor.name = model.graph.node[0].input[index + 1] = name
    return gc.load(model)


def from_torch():
    import torch

    net = torch.nn.Sequential()
    net.add_module("bn", torch.nn.BatchNorm1d(3))
    return gc.from_torch(net, [torch.ones(4, 3)])


FRONT_ENDS = [from_builder, from_onnx, pytest.param(from_torch, marks=pytest.mark.peers)]


def statistics_after(model, batches, **options):
    step = gc.compile(model, "cpu", kernels="stock", train=gc.Train(gc.MSE(), gc.SGD(0.0), **options))
    for x in batches:
        step.run({next(iter(model.inputs)): x, "label": x})
    return {key: step.state_dict()[key] for key in START}


def moved_by(x):
    return {"bn.running_mean": 0.1 * x.mean(0), "bn.running_var": 0.9 + 0.1 * x.var(0, ddof=1)}


@pytest.mark.parametrize("load", [*FRONT_ENDS, lambda: from_builder(affine=False)])
def test_only_parameters_decide_whether_it_is_frozen(load):
    x = normal(5, 3) + 2
    assert_close(statistics_after(load(), [x], trainable=["*.weight", "*.bias"]), moved_by(x))
    assert_close(statistics_after(load(), [x], freeze=["*.running_*"]), START)


def test_it_stays_frozen_where_trainable_leaves_its_parameters_out():
    assert_close(statistics_after(from_builder(), [normal(5, 3)], trainable=["fc"]), START)


@pytest.mark.parametrize("load", FRONT_ENDS)
def test_a_batch_of_one_row_leaves_the_statistics(load):
    x, row = normal(5, 3) + 2, normal(1, 3) + 7
    assert_close(statistics_after(load(), [row, x, row]), moved_by(x))


def test_an_exported_step_leaves_them_too():
    gc.export(from_builder(), "step.onnx", gc.Train(gc.MSE()))
    for x, expected in (normal(1, 3), START), (normal(2, 3), moved_by(normal(2, 3))):
        results = run_stock("step.onnx", {"x": x, "label": x})
        assert_close({key: results[f"{key}.next"] for key in START}, expected)
