"""A small model for each kind of code that a plain trace cannot hold, beside one step of eager PyTorch in float64."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

import graphc as gc
from graphc.torch.span_masks import span_mask
from tests.bridge.eager import Function, assert_moved_alike, nothing_left_to_pytorch, wide
from tests.helpers import assert_close

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]
RATE = 0.05
SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def loss_of(result):
    return result["loss"] if isinstance(result, dict) else result


def in_float64(net):
    for each in net.parameters():
        each.data = each.data.to(torch.complex128 if each.is_complex() else torch.float64)
    return net.double()


def real(state):
    return {key: torch.view_as_real(x) if x.is_complex() else x for key, x in state.items()}


def check_steps(net, *batches, dynamic=None, as_wide=in_float64):
    """Take a step on each batch, from a trace of the first."""
    before, reference = copy.deepcopy(net.state_dict()), as_wide(copy.deepcopy(net))
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    model = gc.from_torch(net, batches[0], dynamic)
    name = "loss" if "loss" in model.outputs else "output"
    step = gc.compile(model, "cpu", train=gc.Train(name, gc.SGD(RATE)))
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(reference(**copy.deepcopy(wide(batch) if as_wide is in_float64 else batch)))
        loss.backward()
        optimizer.step()
        assert_close(step.run(batch)["loss"], loss.detach().numpy(), 1e-4)
    net.load_state_dict(step.state_dict())
    assert_moved_alike(real(net.state_dict()), real(reference.state_dict()), real(before))
    return step


def rows(*shapes):
    return [{"x": torch.randn(shape)} for shape in shapes]


def tokens(labels=None):
    ids = torch.randint(3, 40, (3, 7))
    return {"input_ids": ids, "labels": ids if labels is None else labels}


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def test_a_check_on_values_holds_in_each_run():
    def forward(self, x):
        if (x > 10).any():
            raise ValueError("x is out of range")
        assert x.sum().item() < 25
        return self.net(x).square().mean()

    step = check_steps(Function(forward, net=mlp()), *rows((3, 4), (5, 4)))
    before = step.state_dict()
    for value, cause in (11, "ValueError: x is out of range, at .*test_blockers.py"), (9, "AssertionError"):
        with pytest.raises(gc.GraphcError, match=cause):
            step.run({"x": np.full((1, 4), value, np.float32)})
    assert_close(step.state_dict(), before, 0)


def test_distributions_check_their_arguments(monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # any use of Dynamo turns it off for good

    def forward(self, x):
        mean, spread = self.net(x).chunk(2, 1)
        posterior, policy = distributions.Normal(mean, spread.exp()), distributions.Categorical(logits=mean)
        prior = distributions.Normal(torch.zeros_like(mean), torch.ones_like(mean))
        terms = distributions.kl_divergence(posterior, prior) - posterior.log_prob(x)
        return terms.mean() - (policy.log_prob(x.argmax(1)) + policy.entropy()).mean()

    step = check_steps(Function(forward, net=mlp(4, 8)), *rows((3, 4), (5, 4)))
    with pytest.raises(gc.GraphcError, match="ValueError: Expected parameter"):
        step.run({"x": np.full((1, 4), np.nan, np.float32)})


def choose_in_python(self, x):
    y = self.net(x)
    if x.mean() > 0:  # the other side is NaN, as is its slope
        self.count += 1
        y = (y.square() * x.mean()).sqrt()
    elif x.min().item() < -3:
        y = y * x.min().item()
    return y.mean()


def choose_with_cond(self, x):
    y = torch.cond(x.mean() > 0, lambda y: (y.square() * x.mean()).sqrt(), lambda y: y * 2, (self.net(x),))
    return y.mean()


@pytest.mark.parametrize("forward", [choose_in_python, choose_with_cond])
def test_each_side_of_a_branch_on_data(forward):
    x = torch.rand(3, 4)
    check_steps(Function(forward, net=mlp(), count=torch.zeros(())), {"x": x}, {"x": -x}, {"x": -x * 9}, {"x": x[:1]})


def test_branches_that_no_trace_can_hold_say_where_and_what_to_do():
    def loop(_, x):
        while x.norm() > 1:
            x = x / 2
        return x

    for forward, cause in [
        (loop, "branches on a tensor's value over 64 times"),
        (lambda _, x: x[:1] if x.sum() > 0 else x, r"f32\[1\] on one side of a branch"),
        (lambda _, x: sum(x * each for each in range(int(x.sum()))), "needs a tensor's value in Python"),
        (lambda _, x: torch.as_tensor(x.numpy()), "needs a tensor's value in Python"),
    ]:
        with pytest.raises(gc.GraphcError, match=cause) as caught:
            gc.from_torch(Function(forward), torch.ones(3), dynamic={})
        assert "one side" in cause or ("test_blockers.py" in str(caught.value) and "torch.compile" in str(caught.value))


def test_sizes_that_depend_on_the_data():
    def forward(self, x):
        y = self.net(x)
        chosen, (kinds, places) = y[x[:, 0] > 0], torch.unique((x[:, 1] > 0).long(), return_inverse=True)
        y = y.clone()
        y[x[:, 0] > 0] = chosen.sin()
        y = y.repeat_interleave(kinds[places] + 1, 0)
        return chosen.square().sum() + y[: (x > 0).sum().item()].sum() + y[y[:, 0].nonzero()[:, 0]].mean()

    check_steps(Function(forward, net=mlp(4, 2)), *rows((6, 4), (6, 4), (9, 4)), {"x": -torch.rand(2, 4)})


def test_a_size_that_no_result_needs_makes_no_stage():
    model = gc.from_torch(Function(lambda _, x: [x[x > 0].mean(), x.unique(), x + 1][-1]), torch.ones(2, 3))
    assert not gc.compile(model, "cpu").report.outside


def test_selections_that_must_fit_together_are_checked():
    program = gc.compile(gc.from_torch(Function(lambda _, x: x[x > 0] - x[x < 0]), torch.ones(4)), "cpu")
    assert program.run({"x": [1.0, -2, 3, -4]})["output"].tolist() == [3, 7]
    with pytest.raises(gc.GraphcError):
        program.run({"x": [1.0, 2, 3, -4, -5]})


def penalty(self, x):
    x = x.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
    return (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def wave_equation(self, x):
    unfollowed = x.sin()[:, :1]
    x.requires_grad = True
    u = self.net(x) * unfollowed
    (first,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return (second[:, 0] + u[:, 0]).square().mean()


def critic():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"), nn.Flatten(), nn.Linear(64, 1))


SECOND_ORDER = [(penalty, critic, (3, 2, 4, 4)), (wave_equation, mlp, (5, 4))]


@pytest.mark.parametrize(("forward", "net", "shape"), SECOND_ORDER)
def test_gradients_inside_forward(forward, net, shape):
    module, (batch,) = Function(forward, net=net()), rows(shape)
    result = gc.compile(gc.from_torch(module, batch), "cpu").run(batch)["output"]
    assert_close(result, module(batch["x"].clone()).detach().numpy(), 1e-4)
    check_steps(module, batch)


@pytest.mark.parametrize(("forward", "net", "shape"), SECOND_ORDER)
def test_gradients_of_gradients_through_the_backend(forward, net, shape):
    x, ours = torch.randn(shape), net()
    reference = Function(forward, net=copy.deepcopy(ours).double())
    reference(x.double()).backward()
    with nothing_left_to_pytorch():
        Function(forward, net=torch.compile(ours, backend="graphc"))(x).backward()
    for actual, expected in zip(ours.parameters(), reference.parameters(), strict=True):
        if expected.grad is None or expected.grad.abs().max() < 1e-12:
            assert actual.grad is None or actual.grad.abs().max() < 1e-6
        else:
            assert_close(actual.grad.numpy(), expected.grad.numpy(), 1e-4)


def test_a_second_backward_pass_has_the_masks_of_the_first_and_notices_a_write():
    compiled, x = torch.compile(lambda x: F.dropout(x * x), backend="graphc"), torch.rand(99).requires_grad_()
    y = compiled(x)
    (slopes,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(slopes.sum(), x)[0], 4.0 * (y != 0))
    y = compiled(z := x * 2)
    z += 1
    with pytest.raises(gc.GraphcError, match="has been written"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


class Clipped(torch.autograd.Function):
    """Its gradient is neither that of its value, nor linear."""

    @staticmethod
    def forward(ctx, x, scale, bound):
        y = (x * scale).round()
        ctx.save_for_backward(x, y)
        ctx.bound = bound
        return y, x.argmax()

    @staticmethod
    def backward(ctx, dy, _):
        x, y = ctx.saved_tensors
        return (dy * y).clamp(-ctx.bound, ctx.bound), (dy * x).sum() if ctx.needs_input_grad[1] else None, None


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        ctx.total.add_(dy.sum())
        return dy, None


def test_a_function_with_its_own_backward():
    clipped = Clipped.apply
    net = Function(
        lambda self, x: (clipped(self.net(x), self.scale, 0.05)[0] * x).mean(),
        net=mlp(4, 4),
        scale=nn.Parameter(torch.tensor(7.0)),
    )
    check_steps(net, *rows((3, 4), (5, 4)))
    net = Function(lambda self, x: Counting.apply(self.net(x), self.total).sum(), net=mlp(), total=torch.zeros(()))
    with pytest.raises(gc.GraphcError, match=r"Counting .*writes one that it did not make"):
        check_steps(net, *rows((3, 4)))


def fourier_operator(self, x):
    spectrum = torch.fft.rfft2(x)
    kept = torch.zeros(x.shape[0], 3, *spectrum.shape[2:], dtype=spectrum.dtype)
    kept[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], self.modes)
    return (torch.fft.irfft2(kept, s=x.shape[2:]) - x[:, :1]).square().mean()


def spectrogram(self, x):
    frames = torch.stft(x * self.gain, 200, 50, window=torch.hann_window(200, dtype=x.dtype), return_complex=True)
    return frames.abs().log1p().mean() + (frames * frames.conj()).real.mean() / 50


def test_fourier_transforms_and_complex_weights():
    net = Function(fourier_operator, modes=nn.Parameter(torch.randn(2, 3, 2, 2, dtype=torch.cfloat)))
    step = check_steps(net, *rows((2, 2, 6, 7), (3, 2, 6, 7)))
    step.load_state_dict({"modes": np.full((2, 3, 2, 2), 1 + 2j, np.complex64)})
    assert (step.state_dict()["modes"] == 1 + 2j).all()
    check_steps(Function(spectrogram, gain=nn.Parameter(torch.rand(500))), *rows((2, 500)))


def graph_attention(self, x):
    sources, targets = torch.triu_indices(x.shape[0], x.shape[0], 1)
    scores = self.net(torch.cat([x[sources], x[targets]], 1))[:, 0]
    top = scores.new_zeros(x.shape[0]).scatter_reduce(0, targets, scores, "amax", include_self=False)
    return (scores - top[targets]).exp().sum() + top.square().sum()


def gaussian_process(self, x):
    features = self.net(x)
    covariance = features @ features.T + torch.eye(x.shape[0])
    return -distributions.MultivariateNormal(x[:, 1], covariance).log_prob(x[:, 0]) + torch.linalg.inv(covariance).sum()


@pytest.mark.parametrize(("forward", "sizes"), [(graph_attention, (8, 1)), (gaussian_process, (4, 3))])
def test_scatters_that_reduce_and_small_systems(forward, sizes):
    check_steps(Function(forward, net=mlp(*sizes)), *rows((5, 4)))


class Recognizer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(4, 5, 2, batch_first=True, bidirectional=True), nn.Linear(10, 6)

    def forward(self, x, lengths, words):
        y, last = self.layers(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        y, lengths = rnn.pad_packed_sequence(y)
        loss = F.ctc_loss(self.head(y).log_softmax(-1), words, lengths, (words > 0).sum(1), zero_infinity=True)
        return loss + (last[0] * lengths[:, None]).mean()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_and_ctc(kind):
    words = torch.tensor([[1, 1, 3], [2, 0, 0], [5, 4, 4]])
    check_steps(
        Recognizer(kind),
        *({"x": torch.randn(3, 8, 4), "lengths": torch.tensor(n), "words": words} for n in ([5, 7, 3], [8, 2, 6])),
    )


def test_deberta_checks_its_labels():
    config = transformers.DebertaV2Config(
        **SMALL, pooler_hidden_size=16, num_labels=3, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    check_steps(
        transformers.DebertaV2ForSequenceClassification(config),
        tokens(torch.tensor([0, 2, 1])),
        tokens(torch.tensor([1, -1, 1])),
    )


def test_bloom_has_a_backward_of_its_own():
    config = transformers.BloomConfig(vocab_size=40, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3)
    check_steps(transformers.BloomForCausalLM(config), tokens())


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_a_mixture_of_experts(family):
    experts = {"num_local_experts": 6, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = getattr(transformers, f"{family}Config")(**SMALL, **experts, num_key_value_heads=1, initializer_range=0.3)
    one_token = {name: x[:1, :2] for name, x in tokens().items()}
    axes = {name: {0: "N", 1: "T"} for name in one_token}
    check_steps(
        getattr(transformers, f"{family}ForCausalLM")(config),
        tokens(),
        one_token,
        dynamic=axes,
        as_wide=lambda net: net,
    )


def speech(**changes):
    rates = dict.fromkeys(
        (
            "hidden_dropout",
            "attention_dropout",
            "activation_dropout",
            "final_dropout",
            "feat_proj_dropout",
            "layerdrop",
            "mask_time_prob",
        ),
        0.0,
    )
    sizes = {
        "conv_dim": (8, 8),
        "conv_stride": (4, 2),
        "conv_kernel": (4, 2),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    }
    config = transformers.Wav2Vec2Config(**{**SMALL, **rates, **sizes, **changes}, ctc_loss_reduction="mean")
    return transformers.Wav2Vec2ForCTC(config), {
        "input_values": torch.randn(2, 96),
        "labels": torch.tensor([[3, 9, 9], [7, -100, -100]]),
    }


@pytest.mark.parametrize("layerdrop", [0.0, 1.0])
def test_wav2vec2_with_ctc(layerdrop):
    check_steps(*speech(layerdrop=layerdrop))


def test_wav2vec2_with_masked_spans():
    """A span as long as a row leaves nothing to chance."""
    check_steps(*speech(mask_time_prob=0.5, mask_time_length=12))
    net, batch = speech(mask_time_prob=0.05, mask_time_length=2, mask_feature_prob=0.1, layerdrop=0.1)
    batch["attention_mask"] = (torch.arange(96) < torch.tensor([[96], [70]])).long()
    axes = {0: "N", 1: "T"}
    model = gc.from_torch(net, batch, {"input_values": axes, "attention_mask": axes, "labels": {0: "N"}})
    step = gc.compile(model, "cpu", train=gc.Train(optimizer=gc.SGD(0)))
    assert len({step.run(batch)["loss"].item() for _ in range(4)}) == 4


@pytest.mark.parametrize(("probability", "least"), [(0.5, 0), (0.1, 0), (0.05, 2), (2, 0)])
def test_masked_spans_have_the_librarys_distribution(probability, least):
    arguments = (4, 13), probability, 3, torch.arange(13) < torch.tensor([[13], [8], [3], [2]]), least
    np.random.seed(0)
    theirs, ours = (np.array([f(*arguments) for _ in range(2500)]) for f in (_compute_mask_indices, span_mask))
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=0.06)
    assert ours.sum(2).std(0) == pytest.approx(theirs.sum(2).std(0), abs=0.12)


def test_layer_drop_skips_a_layer_as_often_as_it_says():
    def forward(self, x):
        for factor in 2, 3:
            x = x if torch.rand([]) < 0.25 else x * factor
        return x

    program = gc.compile(gc.from_torch(Function(forward), torch.ones(1)), "cpu")
    results = np.concatenate([program.run({"x": np.ones(1, np.float32)})["output"] for _ in range(2000)])
    assert [np.mean(results == each) for each in (1, 2, 3, 6)] == pytest.approx(
        [1 / 16, 3 / 16, 3 / 16, 9 / 16], abs=0.04
    )


def test_an_example_of_size_one_keeps_its_axis_open(monkeypatch):
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, initializer_range=0.3))
    model = gc.from_torch(net, {"input_ids": torch.ones(1, 1, dtype=int)}, {"input_ids": {0: "N", 1: "T"}})
    program = gc.compile(model, "cpu")
    monkeypatch.delattr(torch.export, "export")
    for shape in (1, 1), (2, 5), (3, 9):
        ids = torch.randint(40, shape)
        assert_close(program.run({"input_ids": ids})["logits"], net(ids).logits.detach().numpy(), 1e-4)


def test_an_exported_program_keeps_its_open_axes_and_their_bounds():
    net = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU()).eval()
    exported = torch.export.export(net, (torch.randn(2, 2, 9),), dynamic_shapes=({0: torch.export.Dim("n", max=8)},))
    model, x = gc.from_torch(exported), torch.randn(5, 2, 9)
    program = gc.compile(model, "cpu")
    assert_close(program.run({"input": x})["output"], net(x).detach().numpy())
    assert list(model.state_dict()) == list(net.state_dict())
    with pytest.raises(gc.GraphcError, match="but the model takes"):
        program.run({"input": torch.randn(5, 2, 8)})
    with pytest.raises(gc.GraphcError, match="8"):
        program.run({"input": torch.randn(9, 2, 9)})
    step = gc.compile(model, "cpu", train=gc.Train(gc.MSE()))
    assert np.diff([step.run({"input": x, "label": np.zeros((5, 3, 7))})["loss"] for _ in range(2)]) < 0


def test_a_buffer_under_a_second_name():
    def forward(self, x):
        self.cache["total"].add_(x)
        self.cache["count"] += 1
        return self.total / self.count

    net = Function(forward, total=torch.zeros(3), count=torch.zeros(()))
    net.cache = {"total": net.total, "count": net.count}
    program = gc.compile(gc.from_torch(net, torch.ones(3), dynamic={}), "cpu")
    assert [program.run({"x": np.full(3, n, np.float32)})["output"][0] for n in (2, 4, 9)] == [2, 3, 5]
    assert not net.total.any()


def test_a_wrong_shape_suggests_an_open_axis():
    program = gc.compile(gc.from_torch(nn.Linear(4, 2), torch.ones(2, 3, 4)), "cpu")
    with pytest.raises(gc.GraphcError, match="dynamic="):
        program.run({"input": np.ones((2, 5, 4), np.float32)})
