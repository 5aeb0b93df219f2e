"""A model whose sizes train different parameters gives PyTorch's results."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphc as gc
from graphc.ir import Lazy, Variable
from graphc.ir.interpreter import interpret
from graphc.ops.scan import scan
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.idle_parameters import idle_keys
from tests.helpers import assert_close, assert_same, f32, normal
from tests.kernels.harness import graph_of

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler", "folder")]
LENGTHS = [3, 3, 3, 9, 3, 3, 9, 9, 9, 3, 3, 3]


def module():
    import torch
    from torch import nn

    class ByLength(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.short, self.long, self.never = (nn.Linear(2, 2) for _ in range(4))

        def forward(self, x):
            return (self.long if x.shape[1] > 5 else self.short)(self.always(x).tanh())

    torch.manual_seed(0)
    return ByLength()


def batch(index):
    return {"x": normal(2, LENGTHS[index], 2, seed=index), "label": normal(2, LENGTHS[index], 2, seed=99 - index)}


def step_for(net, optimizer, **train):
    model = gc.from_torch(net, {"x": batch(0)["x"]}, dynamic={"x": {1: "T"}})
    return gc.compile(model, "cpu", train=gc.Train(gc.MSE(), optimizer, **train))


OPTIMIZERS = {"AdamW": {"lr": 0.05, "weight_decay": 0.1}, "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}}


@pytest.mark.parametrize(("name", "count"), [("AdamW", 1), ("AdamW", 2), ("SGD", 3)])
def test_counts_sums_averages_and_checkpoints(name, count):
    import torch

    net = module()
    step, resumed = (step_for(net, getattr(gc, name)(**OPTIMIZERS[name]), accumulate=count, ema=0.7) for _ in range(2))
    twin = copy.deepcopy(net).double()
    optimizer = getattr(torch.optim, name)(twin.parameters(), **OPTIMIZERS[name])
    averaged = torch.optim.swa_utils.AveragedModel(twin, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    step.evaluate(batch(3))
    for index in range(len(LENGTHS)):
        step.run(batch(index))
        step.save_checkpoint(f"after{index}")
        x, label = (torch.from_numpy(each).double() for each in batch(index).values())
        ((twin(x) - label).square().sum() / (4 * sum(LENGTHS[index - index % count :][:count]))).backward()
        if (index + 1) % count == 0:
            optimizer.step(), optimizer.zero_grad(), averaged.update_parameters(twin)
    for ema, expected in (False, twin), (True, averaged.module):
        assert_close(step.state_dict(ema=ema), {key: x.numpy() for key, x in expected.state_dict().items()})
        y = expected(torch.from_numpy(batch(3)["x"]).double()).detach().numpy()
        assert_close(step.evaluate({"x": batch(3)["x"]}, ema=ema)["output"], y)
    for last in 6, 2:  # written after the first long input, and before it
        resumed.load_checkpoint(f"after{last}")
        for index in range(last + 1, len(LENGTHS)):
            resumed.run(batch(index))
        resumed.save_checkpoint("resumed")
        assert_same(load_file("resumed"), load_file(f"after{index}"))


def test_adapters_of_a_layer_that_only_long_inputs_use():
    step, resumed = (step_for(module(), gc.Adam(0.1), lora=gc.LoRA(["*"], rank=1)) for _ in range(2))
    step.run(batch(0)), step.run(batch(3)), step.save_checkpoint("ck"), resumed.load_checkpoint("ck")
    assert_same(resumed.run(batch(6)), step.run(batch(6)))
    assert [bool(step.state_dict()[f"{name}.lora_B.weight"].any()) for name in ("long", "never")] == [True, False]


def test_plain_sgd_needs_no_second_compilation():
    step = step_for(net := module(), gc.SGD(0.1))
    compiler = step._executor.plans
    step.run(batch(3))
    assert step._executor.plans is compiler
    assert not np.array_equal(step.state_dict()["long.bias"], net.long.bias.detach())


def test_a_parameter_behind_a_loop_is_not_idle_and_an_infinite_one_spoils_no_loss():
    def build(x):
        w, _ = (x.emitter.emit(Variable(gc.f32[2], key, trainable=True)) for key in ("w", "mask"))
        count = x.emitter.full(gc.i64[()], 0)
        return scan(lambda count, row, w: [count + 1, row * w], [count], [x], [w])[1].sum()

    weights = {"w": Lazy.of(f32(1, 2)), "mask": Lazy.of(f32(-np.inf, 0))}
    graph = Pipeline().apply(replace(graph_of(build, x=(3, 2)), weights=weights), "keep-idle-parameters", loss="y0")
    assert idle_keys(graph) == {"mask"}
    assert interpret(graph, {"x": np.ones((3, 2), "f")})[0]["y0"] == 9
