"""A step in eval mode differentiates the model as it runs in inference."""

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.helpers import assert_close, assert_same, load_text, normal
from tests.recipes.small import SOURCE, batch, net

pytestmark = pytest.mark.usefixtures("quick_compiler", "folder")
WEIGHTS = {
    "body.fc.weight": normal(6, 5), "body.bn.weight": normal(6, seed=1), "body.bn.bias": normal(6, seed=2),
    "body.bn.running_mean": normal(6, seed=3), "body.bn.running_var": abs(normal(6, seed=4)) + 1,
    "head.weight": normal(3, 6, seed=5), "head.bias": normal(3, seed=6),
}  # fmt: skip
SALIENCY = gc.Train(lambda logits: logits[:, 1].sum(), None, gradients=["x"], eval_mode=True)


def as_onnx():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[N, 5] x) => (float[N, 3] logits) <float ratio = {0.5}> {
            h = Gemm<transB = 1>(x, fc)  n = BatchNormalization(h, scale, shift, mean, variance)
            t = Tanh(n)  d = Dropout(t, ratio)  logits = Gemm<transB = 1>(d, head, bias) }""")
    names = ["fc", "scale", "shift", "mean", "variance", "head", "bias"]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, WEIGHTS.values(), names))
    return model


@pytest.mark.parametrize("source", ["language", "builder", "onnx"])
def test_a_saliency_map_is_that_of_inference(folder, source):
    model = {
        "language": lambda: load_text(folder, SOURCE, options={"p": 0.5}, weights=WEIGHTS),
        "builder": lambda: gc.load(net, options={"p": 0.5}, weights=WEIGHTS),
        "onnx": lambda: gc.load(as_onnx()),
    }[source]()
    fc, scale, shift, mean, variance, head, _ = (x.astype(float) for x in WEIGHTS.values())
    step, gain = gc.compile(model, "cpu", train=SALIENCY), scale / np.sqrt(variance + 1e-5)
    for rows in 1, 7:
        x = normal(rows, 5)
        slope = 1 - np.tanh((x @ fc.T - mean) * gain + shift) ** 2
        assert_close(step.run({"x": x})["x.grad"], (head[1] * slope * gain) @ fc)
    assert_same(step.state_dict(), model.state_dict())


def test_the_model_s_own_code_sees_inference():
    model = gc.load(lambda b: {"logits": b.input("x", gc.f32["N", 2]) * (2 if b.training else 3)})
    assert gc.compile(model, "cpu", train=SALIENCY).run({"x": [[1.0, 1.0]]})["x.grad"].tolist() == [[0, 3]]


def test_a_run_in_eval_mode_trains_all_parameters_and_resumes_only_with_a_warning_outside_it():
    model = gc.load(net, weights=WEIGHTS)
    step = gc.compile(model, "cpu", train=gc.Train(eval_mode=True))
    gc.fit(step, batch(0), checkpoint="ck")
    unchanged = {key for key, x in step.state_dict().items() if np.array_equal(x, WEIGHTS[key])}
    assert unchanged == {"body.bn.running_mean", "body.bn.running_var"}
    with pytest.warns(UserWarning, match="eval_mode was True, and is now False"):
        gc.fit(gc.compile(model, "cpu", train=gc.Train()), batch(0), 2, checkpoint="ck", resume=True)


@pytest.mark.peers
@pytest.mark.parametrize("is_training", [True, False])
def test_a_module_keeps_its_own_gradients_in_eval_mode(is_training):
    import torch

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, dy: -2 * dy)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.norm = torch.nn.Embedding(4, 8, padding_idx=0), torch.nn.BatchNorm1d(3)
            self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True)
            self.norm.running_mean.normal_()

        def forward(self, x, ids):
            h = self.layer(self.norm(Reversed.apply(x) + self.words(ids)))
            return {"loss": (h * x.detach()).sum() * (1 + self.training)}

    torch.manual_seed(0)
    module, ids = Net().train(is_training), torch.arange(15).view(5, 3) % 4
    model = gc.from_torch(module, (torch.randn(2, 3, 8), ids[:2]))
    step = gc.compile(model, "cpu", train=gc.Train("loss", None, gradients=["x", "words"], eval_mode=True))
    for rows in 1, 5:
        x = torch.randn(rows, 3, 8, requires_grad=True)
        expected = torch.autograd.grad(module.eval()(x, ids[:rows])["loss"], [x, module.words.weight])
        actual = step.run({"x": x.detach(), "ids": ids[:rows]})
        assert_close(actual["x.grad"], expected[0].numpy())
        assert_close(actual["words.weight.grad"], expected[1].numpy())
