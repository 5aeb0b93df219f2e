"""The Python around a module's tensors: what `gc.from_torch` copies, what it refuses, and what it leaves alone."""

import collections
import copy
import dataclasses
import datetime
import functools
import gc as collector
import itertools
import random
import subprocess
import sys
import threading
import time
import types
import weakref
from random import random as drawn

import numpy as np
import pytest
import torch
from torch import nn

import graphc as gc
from graphc.frontend.model import definition_of
from graphc.ir.interpreter import interpret
from tests.bridge.eager import Function
from tests.helpers import assert_close

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]
X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])
OPEN = {"x": {0: "N", 1: "T"}}
SETTINGS = types.SimpleNamespace(gain=2.0, unread=0)
VISITS, TOTAL, RNG = [], torch.zeros(3), np.random.default_rng(0)


def module(forward, **attributes):
    """Unlike in `Function`, a tensor is a plain attribute."""
    net = Function(forward)
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


def computed(model, x):
    """The model's output in NumPy, which takes no compilation."""
    graph = definition_of(model).weighted(
        definition_of(model).inference.at(dict(zip(map(str, model.inputs["x"].shape), x.shape, strict=True)))
    )
    return interpret(graph, {"x": x.numpy()})[0]["output"]


def for_training(net, *example, **options):
    return definition_of(gc.from_torch(net, *(example or [X]), **options)).traces(training=True)


def warm_up(self, x):
    self.steps += 1
    return x * min(1, 2 if self.steps < 1000 else 0)


def first_is_special(self, x):
    gain, self.is_first = 3 if self.is_first else 1, False
    return x * gain


def centred_on_the_first_batch(self, x):
    if self.centre is None:
        self.centre = x.mean()
    return x - self.centre


def projected_at_random(self, x):
    if self.matrix is None:
        self.matrix = torch.randn(3, 3)
    return x @ self.matrix


def delayed(self, x):
    y, self.older, self.old = self.older, self.old, x.sum()
    return x + y


def differenced(self, x):
    y = x if self.last is None else x - self.last
    self.last = x
    return y


def windowed(self, x):
    self.window.append(x)
    return sum(self.window)


def summed_in_place(self, x):
    return x + self.memory["total"].add_(x.sum(0))


def counted_in_numpy(self, x):
    self.counts += 1
    return x * float(self.counts[0])


def counted_in_a_closure():
    count = 0

    def forward(_, x):
        nonlocal count
        count += 1
        return x * count

    return forward


def started_from_the_data(self, x):
    if not self.is_ready:
        self.scale.data.copy_(x.std(0))
        self.is_ready = True
    return x * self.scale


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("steps", lambda: module(warm_up, steps=0)),
        ("is_first", lambda: module(first_is_special, is_first=True)),
        ("centre", lambda: module(centred_on_the_first_batch, centre=None)),
        ("matrix", lambda: module(projected_at_random, matrix=None)),
        ("older", lambda: module(delayed, **dict.fromkeys(["old", "older"], torch.zeros(())))),
        ("last", lambda: module(differenced, last=None)),
        ("window", lambda: module(windowed, window=collections.deque(maxlen=3))),
        ("memory.total", lambda: module(summed_in_place, memory={"total": torch.zeros(3)})),
        ("counts", lambda: module(counted_in_numpy, counts=np.zeros(2))),
        ("function.count", lambda: module(counted_in_a_closure())),
        ("gains", lambda: module(lambda self, x: x * next(self.gains), gains=itertools.cycle([1, 2]))),
        ("rng", lambda: module(lambda self, x: x * (self.rng.random() < 0.999), rng=np.random.default_rng(1))),
        ("is_ready", lambda: module(started_from_the_data, is_ready=False, scale=nn.Parameter(torch.ones(3)))),
        ("1.steps", lambda: nn.Sequential(nn.ReLU(), module(warm_up, steps=0))),
    ],
)
def test_state_in_python_is_refused_by_name_and_stays_as_it_was(name, make):
    net, untouched = make(), make()
    with pytest.raises(
        gc.GraphcError, match=rf"keeps state from call to call in {name}\b(.|\n)*assume_constant=\['{name}"
    ):
        gc.from_torch(net, X)
    for x in X, X + 1:
        assert_close(*((torch.manual_seed(1), each(x).detach().numpy())[1] for each in (net, untouched)))


class Visiting(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        VISITS.append(x)
        return x + TOTAL.add_(1) + float(RNG.random())


def test_globals_and_class_attributes_are_state_too_and_are_put_back():
    state = copy.deepcopy(RNG.bit_generator.state)
    with pytest.raises(gc.GraphcError, match="keeps state") as caught:
        gc.from_torch(Visiting(), X)
    assert all(name in caught.value.message for name in ("Visiting.calls", "VISITS", "TOTAL", "RNG"))
    assert (Visiting.calls, VISITS, TOTAL.tolist(), RNG.bit_generator.state) == (0, [], [0, 0, 0], state)


def with_a_table(self, x):
    if self.table is None or self.table.shape[0] < x.shape[1]:
        self.table = torch.zeros(x.shape[1]).type_as(x)
        self.table[:] = torch.arange(x.shape[1]) * self.step
    return x + self.table[: x.shape[1]]


def showing_its_work(self, x):
    self.seen, self.size = {"softmax": x.softmax(1)}, x.shape
    return self.seen["softmax"] * 2


@functools.cache
def ramp(length):
    return torch.arange(length)


def timed(self, x):
    start = time.perf_counter()
    y = x * 2
    self.report = f"{(time.perf_counter() - start) * 1000:.1f} ms"
    return y


def seeded(_, x):
    np.random.seed(5)
    return x * np.random.rand() + np.random.default_rng(3).random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Function(with_a_table, table=None, step=torch.tensor(0.5)),
        lambda: module(showing_its_work),
        lambda: module(lambda _, x: x + ramp(3)),
        lambda: module(timed),
        lambda: module(seeded),
        lambda: module(lambda _, x: x + torch.inference_mode()(lambda: (x * 2).relu_())()),
        lambda: module(lambda _, x: x * random.Random(1).random() * (np.random.uniform(size=2) >= 0).sum().item()),
        lambda: torch.fx.symbolic_trace(module(lambda _, x: x * 2)),
        lambda: module(lambda _, x: -x if random.random() < 0.0 or drawn() > 1 or np.random.uniform(2, 3) < 1 else x),
        lambda: module(lambda _, x: -x if torch.rand([]) < 0.0 else x * random.uniform(1.5, 1.5)),
        lambda: module(lambda self, x: x * 2, lock=threading.Lock(), unused=iter([1]), rng=random.Random(0)),
    ],
)
def test_python_that_cannot_change_a_later_result_is_accepted(make):
    net, states = make(), (random.getstate(), np.random.get_state()[1:3], torch.get_rng_state())
    attributes = dict(vars(net))
    model = gc.from_torch(net, X)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states[:2])
    assert torch.equal(torch.get_rng_state(), states[2]) and vars(net) == attributes
    assert definition_of(model).traces(training=True).first.outputs.keys() == {"output"}
    assert_close(computed(model, X + 1), net(X + 1).numpy())


def caught_draw(_, x):
    try:
        return x * random.choice([1, 2])
    except Exception:
        return x


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("random.random", lambda _, x: x if random.random() < 0.001 else -x),
        ("random.random", lambda _, x: x * drawn()),
        ("random.uniform", lambda _, x: x.clamp(max=random.uniform(0, 1))),
        ("random.choice", caught_draw),
        ("np.random.beta", lambda _, x: x * np.random.beta(1, 1)),
        ("np.random.permutation", lambda _, x: x[:, np.random.permutation(3)]),
        ("os.urandom", lambda _, x: x * np.random.default_rng().random()),
        ("random.Random", lambda _, x: x * random.Random().random()),
        ("np.random.rand", lambda _, x: x * torch.from_numpy(np.random.rand(3))),
        ("time.time", lambda _, x: x if time.time() > 1e9 else -x),
        ("datetime.now", lambda _, x: x * datetime.datetime.now().year),
        ("torch.manual_seed", lambda _, x: (torch.manual_seed(3), x + torch.randn_like(x))[1]),
        ("torch.random.manual_seed", lambda _, x: (torch.random.manual_seed(3), x + torch.randn_like(x))[1]),
    ],
)
def test_values_from_outside_are_refused_by_the_call(name, forward):
    states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()
    with pytest.raises(gc.GraphcError, match=rf"depends on {name}\(\)(.|\n)*test_python_in_forward.py"):
        gc.from_torch(module(forward), X)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()), states)


def test_a_seed_is_refused_in_the_first_trace_of_a_process():
    script = """
import torch, graphc as gc
class Seeding(torch.nn.Module):
    def forward(self, x): return torch.manual_seed(5) and x + torch.rand_like(x)
gc.from_torch(Seeding(), torch.ones(2, 2))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "depends on torch.manual_seed()" in result.stderr


def test_a_draw_that_only_training_makes_stops_only_training():
    model = gc.from_torch(module(lambda self, x: x * random.randint(1, 2) if self.training else x * 3), X)
    assert_close(computed(model, X), X.numpy() * 3)
    with pytest.raises(gc.GraphcError, match=r"random.randint"):
        gc.compile(model, "cpu", train=gc.Train(gc.MSE()))


def test_what_is_assumed_constant_is_as_in_the_first_call_at_every_size():
    def forward(self, x):
        self.calls += 1
        return with_a_table(self, x.mul_(self.calls) * random.random()) * (2 if x.shape[1] > 3 else 1)

    net = module(forward, calls=1, table=None, step=1)
    random.seed(4)
    model = gc.from_torch(net, X, OPEN, assume_constant=["calls", "x", "random.*"])
    gain = random.random()
    assert_close(computed(model, X), X.numpy() * 2 * gain + np.arange(3))
    assert_close(computed(model, torch.ones(1, 5)), (np.full((1, 5), 2 * gain) + np.arange(5)) * 2)


@dataclasses.dataclass
class Memory:
    rows: object = None


class Taking(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, extra):
        return self.function(x, extra)


def remembering(x, extra):
    extra.rows = x if extra.rows is None else torch.cat([extra.rows, x])
    return extra.rows.sum(0)


@pytest.mark.parametrize(
    ("function", "extra", "message"),
    [
        (lambda x, extra: x + extra[:, 0].zero_()[:, None], X.clone(), "writes to its input 'extra'"),
        (lambda x, extra: x + extra[0].data.add_(1), [X.clone()], "writes to its input 'extra0'"),
        (lambda x, extra: extra.update(k=extra["k"] + x) or extra["k"], {"k": X.clone()}, "state .* extra.k"),
        (lambda x, extra: extra.append(x) or sum(extra), [], "state .* extra"),
        (lambda x, extra: x * extra.rows, Memory(X.clone()), "reads the tensor 'extra.rows' out of an object"),
        (remembering, Memory(), "state .* extra.rows"),
    ],
)
def test_arguments_that_carry_state_are_refused_and_untouched(function, extra, message):
    before = repr(extra)
    with pytest.raises(gc.GraphcError, match=message):
        gc.from_torch(Taking(function), {"x": X, "extra": extra})
    assert repr(extra) == before


def test_a_mapping_may_collect_results():
    net = Taking(lambda x, extra: extra.update(sum=x + extra["k"]) or {"y": extra["sum"]})
    assert list(gc.from_torch(net, {"x": X, "extra": {"k": X}}).outputs) == ["y"]


class BySize(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.options, self.offsets = nn.Linear(1, 1), {"power": 2}, torch.ones(1)

    def forward(self, x):
        y = self.fc(x[..., None])[..., 0] ** self.options["power"] + self.offsets + torch.full([1], 0.1)
        return y * SETTINGS.gain if x.shape[1] % 2 == 0 else y


def test_later_changes_reach_no_new_size_and_the_module_is_not_kept():
    net, x, shift, seen = BySize(), torch.randn(2, 4), [1.0], {}
    net.fc.register_forward_hook(lambda _, __, y: seen.update(y=y) or y + shift[0])
    model = gc.from_torch(net, X, OPEN)
    assert not seen
    expected, weight = net(x).detach().numpy(), weakref.ref(net.fc.weight)
    net.options["power"], shift[0], net.fc, SETTINGS.unread = 3, 5.0, nn.Identity(), 1
    net.offsets += 1
    seen.clear(), collector.collect()
    assert weight() is None
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            assert_close(computed(model, x), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_global_that_changed_is_an_error_at_a_new_size(monkeypatch):
    model = gc.from_torch(BySize(), X, OPEN)
    monkeypatch.setattr(SETTINGS, "gain", 7.0)
    computed(model, X)
    with pytest.raises(gc.GraphcError, match=r"SETTINGS.gain changed after the model was made"):
        computed(model, torch.ones(2, 4))


def test_threads_trace_new_sizes_and_few_traces_are_kept():
    net, results = module(lambda _, x: x * sum(range(x.shape[1]))), {}
    model = gc.from_torch(net, X, OPEN)

    def run(lengths):
        results.update({length: computed(model, torch.ones(1, length))[0, 0] for length in lengths})

    threads = [threading.Thread(target=run, args=[range(start, 10, 2)]) for start in (4, 5)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert results == {length: sum(range(length)) for length in range(4, 10)}
    assert len(definition_of(model).source.function.__self__._later) < 6


def test_a_train_method_that_changes_weights_is_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += -1 if mode else 1
            return super().train(mode)

    net = Merging(3, 3)
    before = net.weight.detach().clone()
    with pytest.raises(gc.GraphcError, match=r"Merging.train\(False\) changes the weight 'weight'"):
        gc.from_torch(net, X)
    assert torch.equal(net.weight, before)


def limited(self, x):
    self.fc.weight.data = self.fc.weight.data.clamp(-0.1, 0.1)
    self.fc.bias.data *= 0.5
    return self.fc(x)


def test_assigning_data_trains_as_in_pytorch():
    net = Function(limited, fc=nn.Linear(3, 3))
    step = gc.compile(gc.from_torch(net, X), "cpu", kernels="stock", train=gc.Train(gc.MSE(), gc.SGD(0.1)))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        step.run({"x": X, "label": X})
        optimizer.zero_grad(), nn.functional.mse_loss(net(X), X).backward(), optimizer.step()
    assert_close(step.state_dict(), {key: x.numpy() for key, x in net.state_dict().items()})


def with_an_earlier_view(self, x):
    old = self.fc.weight.detach()[0]
    self.fc.weight.data = self.fc.weight.data * 2
    return self.fc(x) + old


def with_a_later_write(self, x):
    self.fc.bias.data = (new := torch.ones(3))
    new += 1
    return self.fc(x)


def tying(self, x):
    self.fc.weight.data = self.other.weight.data
    return self.fc(x)


@pytest.mark.parametrize("forward", [with_an_earlier_view, with_a_later_write, tying])
def test_assigning_data_is_refused_where_a_copy_would_differ(forward):
    with pytest.raises(gc.GraphcError, match=r"assigns `\.data`(.|\n)*\.data = "):
        gc.from_torch(Function(forward, fc=nn.Linear(3, 3), other=nn.Linear(3, 3)), X)


def hooking_its_node(self, x):
    (y := self.fc(x)).grad_fn.register_prehook(lambda dy: (-dy[0],))
    return y


def test_backward_hooks_stop_training():
    with pytest.raises(gc.GraphcError, match=r"a hook on a grad_fn .*test_python_in_forward.py"):
        for_training(Function(hooking_its_node, fc=nn.Linear(3, 3)))
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    with (
        net[1].register_full_backward_pre_hook(lambda *_: None),
        pytest.raises(gc.GraphcError, match=r"backward hook.*: 1"),
    ):
        for_training(net)
    node = torch.autograd.graph.get_gradient_edge(net[0].bias).node
    with node.register_hook(lambda *_: None), pytest.raises(gc.GraphcError, match=r"register_hook.*0.bias"):
        for_training(net)
    assert len(for_training(net).first.trainable) == 2


def test_weights_that_share_memory_cannot_be_trained_apart():
    net, flat = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)), torch.randn(3, 6)
    net[0].weight.data, net[1].weight.data = flat[:, :3], flat[:, 3:]
    assert len(for_training(net).first.trainable) == 2
    net[1].weight.data = net[0].weight.data.t()
    with pytest.raises(gc.GraphcError, match=r"'1.weight' and '0.weight' share memory"):
        for_training(net)
    assert not for_training(net.requires_grad_(False)).first.trainable
    viewing = module(lambda self, x: self.fc(x) @ self.back, fc=(fc := nn.Linear(3, 3)), back=fc.weight.detach())
    with pytest.raises(gc.GraphcError, match=r"'fc.weight' and 'back' share memory"):
        for_training(viewing)


def test_requires_grad_that_forward_switches_counts():
    def forward(self, x):
        self.critic.requires_grad_(False)
        y = self.critic(self.fc(x))
        self.critic.requires_grad_(True)
        return y * self.fc.weight.gain

    net = Function(forward, fc=nn.Linear(3, 3), critic=nn.Linear(3, 3))
    net.fc.weight.gain = 3.0
    step = gc.compile(gc.from_torch(net, X), "cpu", kernels="stock", train=gc.Train(gc.MSE(), gc.SGD(0.1)))
    step.run({"x": X, "label": X})
    nn.functional.mse_loss(net(X), X).backward(), torch.optim.SGD(net.parameters(), 0.1).step()
    assert_close(step.state_dict(), {key: x.numpy() for key, x in net.state_dict().items()})


@pytest.mark.parametrize("start", [None, torch.zeros(())])
def test_what_training_leaves_for_inference_is_state(start):
    def forward(self, x):
        if self.training:
            self.level = x.mean()
        return x if self.level is None else x - self.level

    with pytest.raises(gc.GraphcError, match="keeps state from call to call in level"):
        for_training(module(forward, level=start))


def test_what_eval_computes_from_the_weights_follows_them():
    class Fused(nn.Linear):
        def train(self, mode=True):
            self.doubled = None if mode else self.weight.detach() * 2
            return super().train(mode)

        def forward(self, x):
            return x @ (self.weight * 2 if self.training else self.doubled)

    model = gc.from_torch(Fused(3, 3, bias=False), X)
    step = gc.compile(model, "cpu", kernels="stock", train=gc.Train(gc.MSE(), gc.SGD(0.1)))
    step.run({"x": X, "label": X})
    assert_close(computed(step.model(), X), X.numpy() @ step.state_dict()["weight"] * 2)


def test_a_weights_strides_decide_what_is_a_view():
    def forward(self, x):
        flat = (y := self.weight * 1).flatten()
        y.neg_()
        return flat + x.sum()

    net = module(forward, weight=nn.Parameter(torch.randn(3, 2).t()))
    assert_close(computed(gc.from_torch(net, X), X), net(X).detach().numpy())


@pytest.mark.parametrize(
    ("first", "is_taken"), [("ReLU", True), ("ReLU6", True), ("LeakyReLU", False), ("SiLU", False)]
)
def test_a_first_layer_in_place_is_taken_if_a_second_call_would_change_nothing(first, is_taken):
    import torch

    net, x = torch.nn.Sequential(getattr(torch.nn, first)(inplace=True), torch.nn.Linear(3, 2)), torch.randn(4, 3) * 9
    if not is_taken:
        with pytest.raises(gc.GraphcError, match="writes to its input"):
            gc.from_torch(net, [x])
        return
    y = gc.compile(gc.from_torch(net, [x]), "cpu", kernels="stock").run({"input": x})["output"]
    assert x.min() < 0
    assert_close(y, net(x).detach().numpy())
