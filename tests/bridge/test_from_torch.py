"""What `gc.from_torch` keeps of a module, and what it refuses."""

import copy
import inspect
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphc as gc
from graphc.frontend.model import definition_of
from tests.bridge.eager import Function, check_both_routes
from tests.helpers import assert_close, assert_same, run_stock

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head, self.unused = nn.Embedding(9, 6, padding_idx=2), nn.Linear(6, 9), nn.Linear(2, 2)
        self.head.weight = self.words.weight
        self.other = nn.Embedding(9, 6, padding_idx=-1)
        self.norms = nn.Sequential(*(nn.BatchNorm1d(5, momentum=each) for each in (0.3, None, 0.1, 0.1)))
        self.norms[2].eval()
        self.norms[3].requires_grad_(False)
        self.mix = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.register_buffer("level", torch.zeros(6))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.full((6,), 0.5), persistent=False)
        self.shift = torch.ones(6)

    def forward(self, tokens):
        x = self.mix(self.norms((self.words(tokens) + self.other(tokens)).tanh()))
        if self.training:
            self.level.lerp_(x.detach().mean((0, 1)), 0.5)
            self.calls = self.calls + 1
        return self.head((x - self.level) * self.scale + self.shift)


def test_weights_buffers_and_frozen_parts_train_as_in_pytorch():
    tokens = torch.arange(20).reshape(4, 5) % 9
    check_both_routes(Mixed(), {"tokens": tokens}, tokens.flip(0))


def test_the_module_stays_as_it_was_and_later_changes_do_not_reach_the_model():
    net, tokens = Mixed(), torch.arange(20).reshape(4, 5) % 9
    before, random_state = copy.deepcopy(net), torch.get_rng_state()
    model = gc.from_torch(net, {"tokens": tokens})

    def flags(module):
        own = [(x.training, getattr(x, "momentum", 0), len(x._forward_hooks)) for x in module.modules()]
        return own, [x.requires_grad for x in module.parameters()]

    assert flags(net) == flags(before) and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    net.double().head.bias.data += 1
    assert_same(model.state_dict(), {key: x.numpy() for key, x in before.state_dict().items()})
    loss = gc.compile(model, "cpu", train=gc.Train()).run({"tokens": tokens, "label": tokens})["loss"]
    assert loss == pytest.approx(F.cross_entropy(before(tokens).mT, tokens).item(), rel=1e-5)


def test_checkpoints_and_exports(folder):
    net, batch = Mixed(), dict.fromkeys(["tokens", "label"], torch.arange(20).reshape(4, 5) % 9)
    model = gc.from_torch(net, batch["tokens"])
    step, resumed = (gc.compile(model, "cpu", train=gc.Train(optimizer=gc.Adam())) for _ in range(2))
    step.run(batch)
    step.save_checkpoint("net.safetensors")
    resumed.load_checkpoint("net.safetensors")
    assert_same(resumed.run(batch), step.run(batch))
    gc.export(step.model(), "net.onnx")
    net.load_state_dict({key: torch.from_numpy(x) for key, x in step.state_dict().items()})
    tokens = batch["tokens"][:1]
    assert_close(run_stock("net.onnx", {"tokens": tokens.numpy()})["output"], net.eval()(tokens).detach().numpy())


def test_a_module_in_eval_mode_trains_with_its_dropout():
    model, ones = (
        gc.from_torch(nn.Sequential(nn.PReLU(), nn.Dropout(0.25)).eval(), torch.ones(1, 4000)),
        np.ones((2, 4000)),
    )
    assert (gc.compile(model, "cpu").run({"input": ones})["output"] == 1).all()
    dropped = gc.compile(model, "cpu", train=gc.Train(gc.MSE())).run({"input": ones, "label": ones})["output"]
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)


def test_arguments_and_outputs_by_name():
    class Net(nn.Module):
        def forward(self, x, pair, doubles=False, mask=None):
            return {"sum": (x + pair[0] @ pair[1]) * (1 + doubles), "more": [x.sum(1), None], "cache": object()}

    example = {"x": np.ones((2, 3), "f4"), "pair": (torch.ones(2, 5), torch.ones(5, 3)), "doubles": True}
    model = gc.from_torch(Net(), example)
    assert model.inputs == {"x": gc.f32["N", 3], "pair0": gc.f32["N", 5], "pair1": gc.f32[5, 3]}
    results = gc.compile(model, "cpu").run({"x": np.ones((1, 3)), "pair0": np.ones((1, 5)), "pair1": np.ones((5, 3))})
    assert_close(results, {"sum": np.full((1, 3), 12.0), "more0": np.array([3.0])})


def test_a_choice_by_a_size_is_made_again_at_other_sizes():
    def choose(_, x):
        y = x * 2 if x.shape[1] > 5 else x - 1
        return (y + 7 if x.shape[1] % 2 else y).sum(1).squeeze() / x.shape[1] ** 0.5

    net = Function(choose)
    program = gc.compile(gc.from_torch(net, torch.ones(2, 4), {"x": {0: "N", -1: "T"}}), "cpu", kernels="stock")
    for shape in (2, 4), (3, 2), (1, 4), (2, 5), (3, 8), (1, 1):
        x = torch.randn(shape)
        assert_close(program.run({"x": x})["output"], net(x).numpy())


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(3, 4, bias=False),
        lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
    ],
)
def test_recurrent_layers_keep_their_length_open(layer):
    net = Function(lambda self, x: self.layer(x), layer=layer())
    model, x = gc.from_torch(net, torch.ones(2, 5, 3), {"x": {0: "A", 1: "B"}}), torch.randn(3, 7, 3)
    assert (
        set(model.outputs["output0"].shape[:2]) == set(model.inputs["x"].shape[:2])
        and not definition_of(model).inference.bound
    )
    results = gc.compile(model, "cpu").run({"x": x})
    for ours, theirs in zip(results.values(), torch.utils._pytree.tree_leaves(net(x)), strict=True):
        assert_close(ours, theirs.detach().numpy())


class Odd(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x)


def test_all_unsupported_ops_are_listed_with_their_modules_and_lines():
    def forward(self, x):
        x.matrix_exp()  # nothing needs it
        return self.blocks(x).nextafter(x) + torch.complex(x, x).sin().real

    with pytest.raises(gc.GraphcError) as caught:
        gc.from_torch(Function(forward, blocks=nn.Sequential(nn.ReLU(), Odd(), Odd())), torch.ones(3, 3), {})
    text, line = str(caught.value), inspect.getsourcelines(Odd.forward)[1] + 1
    assert (
        f"aten.special_airy_ai.default: blocks.1 ({__file__}:{line}), blocks.2 (" in text
        and "return torch.special.airy_ai(x)" in text
    )
    assert "nextafter" in text and "only for real numbers" in text and "matrix_exp" not in text


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -dy


class ThroughNumPy(Reversed):
    @staticmethod
    def backward(ctx, dy):
        return torch.from_numpy(-dy.numpy())


def hooked(self, x):
    (y := self.fc(x)).register_hook(lambda dy: -dy)
    return y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: ThroughNumPy.apply(self.fc(x)), "ThroughNumPy .its backward raises.*test_from_torch.py"),
        (hooked, "register_hook .*test_from_torch.py"),
        (lambda self, x: self.loose[0](self.fc(x)), "not registered in the module"),
    ],
)
def test_a_gradient_that_would_be_lost_stops_training_but_not_inference(forward, message):
    model = gc.from_torch(Function(forward, fc=nn.Linear(3, 3), loose=[nn.Linear(3, 3)]), torch.ones(2, 3))
    assert model.outputs == {"output": gc.f32["N", 3]}
    with pytest.raises(gc.GraphcError, match=message):
        gc.compile(model, "cpu", train=gc.Train())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((len, torch.ones(2, 3)), "expected a torch.nn.Module"),
        ((nn.Linear(3, 3), {"inpt": torch.ones(2, 3)}), "no argument 'inpt'(.|\n)*input"),
        ((nn.Linear(3, 3), torch.ones(2, 3), {"x": {0: "N"}}), "unknown input 'x'"),
        ((nn.Linear(3, 3), torch.ones(2, 3), {"input": {0: "N", 1: "N"}}), "is 3, but N is 2"),
        ((nn.Linear(3, 3), torch.ones(2, 3), {"input": [0]}), "dynamic names axes by input"),
        ((nn.Linear(3, 3), torch.ones(2, 4)), "cannot trace Linear"),
        ((nn.LazyLinear(3), torch.ones(2, 4)), "call the module once"),
        ((Function(lambda _, x: x * len(str(int(x.sum())))), torch.ones(2)), "tensor's value(.|\n)*x.sum"),
    ],
)
def test_bad_input(arguments, message, capfd):
    with pytest.raises(gc.GraphcError, match=message):
        gc.from_torch(*arguments)
    assert capfd.readouterr() == ("", "")


def test_importing_graphc_does_not_import_pytorch():
    subprocess.run(
        [sys.executable, "-c", "from graphc import *; import sys; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("folds", [False, True])
def test_training_an_export_with_folded_batch_norms_warns_once(dynamo, folds, folder):
    net, options = (
        nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)),
        {"optimize" if dynamo else "do_constant_folding": folds},
    )
    torch.onnx.export(net.eval(), (torch.ones(2, 2, 1, 1),), "net.onnx", dynamo=dynamo, verbose=False, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        gc.export(model := gc.load("net.onnx"), "portable.onnx")
        assert not caught
        for _ in range(2):
            gc.export(model, "step.onnx", gc.Train(gc.MSE()))
    assert ["gc.from_torch" in str(each.message) for each in caught] == [True] * folds


def test_pytorchs_own_transformer_with_masks():
    def forward(self, x):
        masks = {
            "tgt_mask": self.net.generate_square_subsequent_mask(5, dtype=x.dtype),
            "src_key_padding_mask": x[..., 0] > 1,
        }
        return self.net(x, x, **masks)[:, -1]

    net = Function(forward, net=nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True))
    check_both_routes(net, {"x": torch.randn(2, 5, 8)}, torch.tensor([0, 1]), routes=["from_torch"])


def test_an_example_of_one_row_serves_for_training_a_batch_norm():
    net, x, label = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(5, 3), torch.arange(5) % 4
    step = gc.compile(gc.from_torch(net, x[:1]), "cpu", train=gc.Train())
    assert step.run({"input": x, "label": label})["loss"] == pytest.approx(
        F.cross_entropy(net(x), label).item(), rel=1e-5
    )


def test_a_live_step_takes_the_modules_state_dict():
    net, other, tokens = Mixed(), Mixed(), torch.arange(20).reshape(4, 5) % 9
    step = gc.compile(gc.from_torch(net, tokens), "cpu", train=gc.Train())
    step.load_state_dict(other.state_dict())
    assert_close(step.evaluate({"tokens": tokens})["output"], other.eval()(tokens).detach().numpy())


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameter_stops_training_with_an_error_that_crosses_processes(register):
    getattr((net := nn.Linear(3, 3)).weight, register)(lambda _: None)
    with pytest.raises(gc.GraphcError, match="register_hook") as caught:
        gc.compile(gc.from_torch(net, torch.ones(2, 3)), "cpu", train=gc.Train())
    assert str(copy.copy(caught.value)) == str(caught.value)  # it is rebuilt as a pool of workers would


@pytest.mark.parametrize(
    ("forward", "taken", "refused"),
    [
        (lambda _, x: sum(i * y.sum(1) for i, y in enumerate(x.split(4, 1))), [(1, 6), (3, 7)], [(2, 4), (2, 9)]),
        (lambda _, x: (x.flip(1) if x.shape[1] % 3 else x) > 0, [(1, 1), (2, 10)], [(2, 9)]),
        (lambda _, x: x - x.mean(0) if x.shape[0] > 1 else x, [(5, 1)], [(1, 8)]),
        (lambda _, x: x.mT if x.shape[0] == x.shape[1] else x * 2, [(2, 3), (9, 4)], [(3, 3)]),
        (lambda _, x: x.contiguous() * 2 if x.shape[0] > 1 else x * 2, [(1, 4)], []),
    ],
)
def test_a_portable_file_answers_only_for_the_sizes_of_its_trace(forward, taken, refused, folder):
    net = Function(forward)
    gc.export(gc.from_torch(net, torch.ones(2, 8), {"x": {0: "N", 1: "T"}}), "net.onnx")
    for x in map(torch.randn, taken):
        assert_close(run_stock("net.onnx", {"x": x.numpy()})["output"], net(x).numpy())
    for x in map(torch.randn, refused):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run_stock("net.onnx", {"x": x.numpy()})
        with pytest.raises(gc.GraphcError, match="size check"):
            gc.open("net.onnx", "cpu").run({"x": x})


def test_patterns_match_a_tied_weight_by_either_name():
    net, tokens = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5)), torch.tensor([0, 3])
    net[2].weight = net[0].weight
    model, before = gc.from_torch(net, tokens), net.state_dict()

    def step(**options):
        compiled = gc.compile(model, "cpu", kernels="stock", train=gc.Train(**options))
        results = compiled.run({"input": tokens, "label": tokens})
        return results, compiled.state_dict()

    def moved(**options):
        return {key for key, x in step(**options)[1].items() if key not in before or not np.array_equal(x, before[key])}

    assert moved(freeze=["2"]) == {"1.weight", "1.bias"}
    assert moved(trainable=["2.weight"]) == {"0.weight", "2.weight"}
    assert moved(optimizer={"2.w*": gc.SGD(0.0), "*": gc.SGD(0.1)}) == {"1.weight", "1.bias", "2.bias"}
    assert moved(lora=gc.LoRA(["2"], 1)) == {"0.lora_A.weight", "0.lora_B.weight"}
    results, after = step(optimizer=gc.SGD(0.1, weight_decay=1, no_decay=["2.weight"]), gradients=["2.weight"])
    assert_close(after["2.weight"], before["2.weight"].numpy() - 0.1 * results["0.weight.grad"])
