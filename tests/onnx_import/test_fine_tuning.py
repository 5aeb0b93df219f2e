"""Fine-tuning a file trains the parameters of the model that it came from, and nothing else."""

import copy
import warnings

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, f32, normal

pytestmark = pytest.mark.usefixtures("folder", "quick_compiler")
nn = gc.nn
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


def step_of(path="net.onnx", **options):
    return gc.compile(gc.load(path), "cpu", kernels="stock", train=gc.Train(gc.MSE(), gc.SGD(0.1), **options))


def assert_trains_alike(step, other, x):
    label = normal(*step.evaluate({"x": x})["y"].shape)
    for _ in range(3):
        assert_close(step.run({"x": x, "label": label})["loss"], other({"x": x, "label": label}), 1e-4)


def test_a_file_of_graphc_says_what_is_a_parameter():
    def net(b):
        table = b.param("table", gc.f32[10, 4], gc.init.normal())
        x = nn.layer_norm(nn.embedding(b.input("x", gc.i64["N", 5]), 10, 4, table), affine=False)
        x = nn.tanh(x @ b.state("projection", gc.f32[4, 4], normal(4, 4))) * nn.tensor(f32(1, 0, 2, 3))
        x = x + nn.embedding(nn.tensor(np.array([0, 0, 1, 0, 1])), 2, 4, name="segments")
        x = nn.sin(x) * b.param("gain", gc.f32[5], 2.0)[:, None] * b.param("one", gc.f32[()], 0.5)
        return {"y": nn.linear(nn.tanh(x), 10, weight=table)}

    source = gc.compile(gc.load(net), "cpu", kernels="stock", train=gc.Train(gc.MSE(), gc.SGD(0.1)))
    gc.export(gc.load(net), "first.onnx")
    gc.export(gc.load("first.onnx"), "net.onnx")
    assert_trains_alike(step_of(), lambda feeds: source.run(feeds)["loss"], TOKENS)


@pytest.mark.parametrize("masked", [False, True])
def test_a_folded_batch_norm_trains_but_a_folded_mask_needs_a_decision(masked):
    def net(b):
        y = nn.batch_norm(nn.linear(b.input("x", gc.f32["N", 4]), 3, name="fc"))
        return {"y": y * b.state("mask", gc.f32[3], f32(1, 0, 1)) if masked else y}

    gc.export(gc.load(net), "net.onnx")
    if masked:
        with pytest.raises(gc.GraphcError, match=r"whether fc.weight@\w+, fc.bias@\w+ should be trained"):
            step_of()
    step = step_of(trainable=["*"] if masked else None)
    before = step.state_dict()
    step.run({"x": normal(2, 4), "label": normal(2, 3)})
    assert len(before) == 2 and all((x != before[key]).any() for key, x in step.state_dict().items())


def test_a_folded_function_of_a_parameter_needs_a_decision():
    gc.export(gc.load(lambda b: b.input("x", gc.f32[2]) * nn.exp(b.param("log_gain", gc.f32[2], 1.0))), "net.onnx")
    with pytest.raises(gc.GraphcError, match="whether log_gain@"):
        step_of()


def write(text, **tensors):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in tensors.items())
    onnx.save(model, "net.onnx")


def test_a_tensor_in_no_role_is_an_error_until_a_pattern_covers_it():
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        a = Sub(x, centre)  b = Gemm(a, w, c)  open = Greater(x, least)  y = Where(open, b, x)
    }"""
    write(text, centre=normal(3), w=normal(3, 3), c=normal(3), least=f32(-9, -8, -7))
    with pytest.raises(gc.GraphcError, match=r"whether centre should be trained(.|\n)*freeze=\['centre'\]"):
        step_of()
    for options, trained in ({"freeze": ["centre"]}, {"w", "c"}), ({"trainable": ["*"]}, {"w", "c", "centre"}):
        before = (step := step_of(**options)).state_dict()
        step.run({"x": normal(2, 3), "label": normal(2, 3)})
        assert {key for key, x in step.state_dict().items() if (x != before[key]).any()} == trained
    gc.compile(gc.load("net.onnx"), "cpu", kernels="stock", train=gc.Train(gc.MSE(), None, gradients=["x"]))
    gc.export(gc.load("net.onnx"), "again.onnx")
    with pytest.raises(gc.GraphcError, match="should be trained"):
        step_of("again.onnx")


def test_class_tokens_positions_gains_and_layer_scales_need_no_names():
    text = """g (float[1, 2, 4] x) => (float[1, 3, 4] y) {
        h = MatMul(x, t0)  i = Concat<axis = 1>(t1, h)  j = Add(i, t2)
        s = Mul(j, j)  m = ReduceMean(s, last)  r = Sqrt(m)  k = Div(j, r)  l = Mul(t3, k)  n = Add(l, t4)
        o = MatMul(n, t5)  p = Add(o, t6)  q = Mul(p, t7)  y = Add(j, q)
    }"""
    shapes = [(4, 4), (1, 1, 4), (1, 3, 4), (4,), (4,), (4, 4), (4,), (4,)]
    write(text, last=np.array([-1]), **{f"t{i}": normal(*shape, seed=i) for i, shape in enumerate(shapes)})
    results = step_of(gradients=["t*"]).run({"x": normal(1, 2, 4), "label": normal(1, 3, 4)})
    assert all(results[f"t{i}.grad"].any() for i in range(len(shapes)))


def exported(layers, forward, dynamo, buffers=()):
    """Write the default export of a module of these layers, and return a function that trains it by one step."""
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            return forward(self, self.tokens(x))

    net = Net()
    for name, layer in layers.items():
        net.add_module(name, layer)
    for name, tensor in dict(buffers).items():
        net.register_buffer(name, tensor)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(net.eval(), (torch.tensor(TOKENS),), "net.onnx", dynamo=dynamo, verbose=False, **names)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def train(feeds):
        loss = torch.nn.functional.mse_loss(net(torch.tensor(feeds["x"])), torch.tensor(feeds["label"]))
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.item()

    return train


@pytest.mark.peers
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_ties_hold_and_clones_part(dynamo):
    import torch

    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(4, 4) for name in ("a", "tied", "c")}
    layers |= {"tokens": torch.nn.Embedding(10, 4), "head": torch.nn.Linear(4, 10, False)}
    layers |= {"clone": copy.deepcopy(layers["c"]), "twice": torch.nn.Linear(4, 4, False)}
    layers |= {"wide": torch.nn.Linear(4, 300), "narrow": torch.nn.Linear(300, 4)}
    layers |= {"plain": torch.nn.LayerNorm(4, elementwise_affine=False), "norm": torch.nn.LayerNorm(4)}
    layers |= {"group": torch.nn.GroupNorm(1, 5), "other": torch.nn.GroupNorm(5, 5)}
    layers["tied"].weight, layers["head"].weight = layers["a"].weight, layers["tokens"].weight

    def forward(m, x):
        for layer in m.a, m.tied, m.plain, m.c, m.group, m.clone, m.twice, m.twice, m.norm, m.other:
            x = x + layer(x).tanh()
        for _ in range(2):
            x = m.narrow(m.wide(x).tanh())
        return m.head(x)

    train = exported(layers, forward, dynamo)
    assert_trains_alike(step_of(), train, TOKENS)


@pytest.mark.peers
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_buffers_stay_in_whatever_role(dynamo):
    import torch

    torch.manual_seed(0)
    angles = torch.arange(5.0)[:, None] / torch.tensor([1.0, 10.0])
    buffers = {"pos_embedding": torch.cat([angles.sin(), angles.cos()], 1), "ones": torch.ones(4)}
    buffers |= {"blur": torch.tensor([0.25, 0.5, 0.25]).repeat(5, 1, 1), "scale": torch.tensor(0.7)}
    layers = {"tokens": torch.nn.Embedding(10, 4), "norm": torch.nn.LayerNorm(4)}

    def forward(m, x):
        x = torch.nn.functional.conv1d(x + m.pos_embedding, m.blur, padding=1, groups=5)
        return (m.norm(x).sin() * m.ones).sin() * m.scale

    train = exported(layers, forward, dynamo, buffers)
    if not dynamo:
        with pytest.raises(gc.GraphcError, match="buffers or literals: pos_embedding, blur, ones, scale\n"):
            step_of()
    assert_trains_alike(step_of(freeze=[] if dynamo else list(buffers)), train, TOKENS)


@pytest.mark.peers
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_a_weight_that_the_exporter_multiplied_by_a_mask_needs_a_decision(dynamo):
    import torch

    layers = {"tokens": torch.nn.Embedding(10, 4), "fc": torch.nn.Linear(4, 4)}
    exported(layers, lambda m, x: x @ (m.fc.weight * m.mask), dynamo, {"mask": torch.ones(4, 4).tril(-1)})
    with pytest.raises(gc.GraphcError, match="computed these from parameters" if dynamo else "may be buffers"):
        step_of()


@pytest.mark.peers
def test_rows_that_the_exporter_looked_up_ahead_of_time_stay_one():
    import torch

    layers = {"tokens": torch.nn.Embedding(10, 4), "segments": torch.nn.Embedding(2, 4)}
    train = exported(layers, lambda m, x: x + m.segments(m.ids), True, {"ids": torch.tensor([0, 0, 1, 0, 1])})
    assert_trains_alike(step_of(), train, TOKENS)


@pytest.mark.peers
def test_a_new_encoder_has_cloned_layers_and_biases_of_zeros():
    import torch

    torch.manual_seed(0)
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)
    layers = {"tokens": torch.nn.Embedding(10, 4), "encoder": encoder, "up": torch.nn.ConvTranspose1d(5, 3, 2)}
    torch.nn.init.zeros_(layers["up"].bias)
    train = exported(layers, lambda m, x: m.up(m.encoder(x)), True)
    assert_trains_alike(step_of(), train, TOKENS)
