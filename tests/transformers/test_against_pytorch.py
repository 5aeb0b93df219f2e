"""Exported and pretrained transformers beside PyTorch."""

import copy
import itertools
import warnings
from collections import Counter

import numpy as np
import pytest

import graphc as gc
from tests.helpers import EXAMPLES, assert_close, run_stock

pytestmark = pytest.mark.peers
TOKENS = np.random.default_rng(0).integers(0, 90, (2, 12))
TEXT = {"input_ids": TOKENS, "attention_mask": (np.arange(12) < np.array([[12], [7]])).astype(np.int64)}


def small(name, attention):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    torch.manual_seed(0)
    common = {"vocab_size": 90, "attn_implementation": attention, "initializer_range": 0.2}
    if name == "llama":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, use_cache=False, **common)
        return Logits(transformers.LlamaForCausalLM(config)).eval()
    config = transformers.DistilBertConfig(dim=32, hidden_dim=48, n_layers=2, n_heads=4, pad_token_id=None, **common)
    return Logits(transformers.DistilBertForTokenClassification(config)).eval()


class Adapted:
    """Adds LoRA's branch to a linear layer, by hook, from graphc's first values."""

    def __init__(self, net, weights, scale):
        import torch

        self.weights = {key: torch.tensor(x, requires_grad=True) for key, x in weights.items() if ".lora_" in key}
        for key in (key for key in self.weights if "lora_A" in key):
            a, b = self.weights[key], self.weights[key.replace("lora_A", "lora_B")]
            layer = net.requires_grad_(False).get_submodule(key.removesuffix(".lora_A.weight"))
            layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T * scale)


def losses_in_pytorch(forward, optimizer, label, steps):
    import torch

    for _ in range(steps):
        loss = torch.nn.functional.cross_entropy(forward().flatten(0, 1), torch.from_numpy(label).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(
    ("name", "attention", "exporter"),
    [
        ("llama", "sdpa", {"dynamo": True}),
        ("llama", "sdpa", {"dynamo": True, "opset_version": 23}),
        ("llama", "eager", {"dynamo": False}),
        ("distilbert", "sdpa", {"dynamo": False}),
    ],
    ids=str,
)
def test_exports_are_recognized_and_train_as_in_pytorch(name, attention, exporter, folder):
    import torch

    net, tensors, label = small(name, attention), tuple(map(torch.from_numpy, TEXT.values())), TOKENS % 2
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, tensors, "net.onnx", input_names=list(TEXT), verbose=False, **exporter)
    model = gc.load("net.onnx")
    step = gc.compile(model, "cpu", train=gc.Train(optimizer=gc.SGD(0.1)))
    ops = Counter(node.op.name for node in step._executor.plans.graph.nodes)
    wanted = {"rms_norm": 5} if name == "llama" else {"layer_norm": 5, "gelu": 2}
    assert ops >= Counter(attention=2, attention_grad=2, rotary=8 * (name == "llama"), **wanted) and not ops["softmax"]
    twin = copy.deepcopy(net).double()
    expected = losses_in_pytorch(lambda: twin(*tensors), torch.optim.SGD(twin.parameters(), 0.1), label, 3)
    assert [step.run(TEXT | {"label": label})["loss"] for _ in range(3)] == pytest.approx(list(expected), rel=1e-4)

    lora = gc.LoRA(["*.q_proj", "*.down_proj"] if name == "llama" else ["*.q_lin", "*.lin2"], rank=2, alpha=4)
    step = gc.compile(model, "cpu", train=gc.Train(optimizer=gc.SGD(0.3), lora=lora))
    adapters = Adapted(net, step.state_dict(), 2).weights
    expected = losses_in_pytorch(lambda: net(*tensors), torch.optim.SGD(adapters.values(), 0.3), label, 3)
    assert [step.run(TEXT | {"label": label})["loss"] for _ in range(3)] == pytest.approx(list(expected), rel=1e-4)
    assert len(adapters) == 8
    assert_close(*gc.compile(step.model(), "cpu").run(TEXT).values(), net(*tensors).detach().numpy(), 1e-4)


@pytest.fixture
def smollm2():
    import torch
    from transformers import AutoTokenizer, LlamaForCausalLM

    from tools.smollm2 import REPOSITORY

    return LlamaForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32), AutoTokenizer.from_pretrained(REPOSITORY)


def test_smollm2_writes_pytorchs_tokens(smollm2):
    from tools.smollm2 import greedy_tokens, load_program

    net, tokenizer = smollm2
    prompt = tokenizer("The history of the printing press begins", return_tensors="pt")
    expected = net.generate(**prompt, max_new_tokens=64, do_sample=False)[0, -64:].tolist()
    assert list(itertools.islice(greedy_tokens(load_program(), prompt.input_ids[0].tolist()), 64)) == expected


def test_ten_lora_steps_on_smollm2_follow_pytorch(smollm2, folder):
    import torch
    from huggingface_hub import hf_hub_download

    net, tokenizer = smollm2
    text = tokenizer("A static compiler knows all of a model's memory before the first step runs.", return_tensors="pt")
    feeds = {"tokens": text.input_ids[:, :-1].numpy(), "label": text.input_ids[:, 1:].numpy()}
    weights, dims = hf_hub_download(net.name_or_path, "model.safetensors"), {"N": 1, "T": feeds["tokens"].shape[1]}
    train = gc.Train(optimizer=gc.AdamW(1e-3), lora=gc.LoRA(["*.q_proj", "*.v_proj"], rank=8, alpha=16))
    step = gc.compile(gc.load(EXAMPLES / "llama.dsl", dims, weights, {"context": 0}), "cpu", train=train)
    optimizer = torch.optim.AdamW(Adapted(net, step.state_dict(), 2).weights.values(), 1e-3)
    expected = list(losses_in_pytorch(lambda: net(text.input_ids[:, :-1]).logits, optimizer, feeds["label"], 10))
    assert [step.run(feeds)["loss"] for _ in range(10)] == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0] / 2
    gc.export(step.model(), "merged.onnx")
    feeds = {"tokens": feeds["tokens"], "start": np.array(0)}
    assert_close(run_stock("merged.onnx", feeds), step.evaluate(feeds), 1e-4)
