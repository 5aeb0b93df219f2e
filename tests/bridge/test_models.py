"""Whole models by both routes. With GRAPHC_ALL_MODELS=1, the benchmarks' twins have their full size."""

import os

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import graphc as gc
from tests.bridge.eager import check_both_routes, wide
from tests.helpers import assert_close, run_stock
from tools import real_models, torch_models

pytestmark = pytest.mark.peers
ALL = bool(os.environ.get("GRAPHC_ALL_MODELS"))
BERT = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
GPT2 = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.fc = nn.Embedding(90, 8, padding_idx=0), nn.Linear(24, 2)
        self.lstm = nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        _, (h, _) = self.lstm(self.words(tokens))
        return self.fc(torch.cat([h[-2], h[-1]], 1))


def text():
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    return {"input_ids": torch.randint(1, 90, (2, 9)) * mask, "attention_mask": mask}


def case(name):
    """The module, its inputs, its labels and the axis of its classes."""
    classes, tokens = torch.tensor([1, 0]), torch.randint(0, 90, (2, 9))
    match name:
        case "resnet":
            config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
            return hf.ResNetForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}, classes
        case "vit":
            sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
            config = hf.ViTConfig(**sizes, image_size=32, initializer_range=0.1)
            return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}, classes
        case "distilbert":
            config = hf.DistilBertConfig(
                vocab_size=90, dim=16, hidden_dim=24, n_layers=1, n_heads=2, initializer_range=0.2, **BERT
            )
            return hf.DistilBertForSequenceClassification(config), text(), classes
        case "gpt2":
            return (
                hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=90, n_embd=16, n_layer=1, n_head=2, **GPT2)),
                text(),
                tokens,
            )
        case "lstm":
            return Classifier(), {"tokens": tokens}, classes
        case "unet":
            net = torch_models.unet() if ALL else torch_models.UNet([4, 8], 10)
            return net, {"x": torch.randn(2, 3, 32, 48)}, torch.randint(0, 10, (2, 32, 48)), 1
        case "gpt":
            return torch_models.gpt(9) if ALL else torch_models.GPT(1, 16, 2, 9, 90), {"tokens": tokens}, tokens.flip(1)
        case "mobilenet_v2":
            return torch_models.mobilenet_v2(), {"input": torch.randn(4, 3, 96, 96)}, classes.repeat(2)
        case "microsoft/resnet-50" | "google/vit-base-patch16-224":
            net = hf.AutoModelForImageClassification.from_pretrained(name)
            return net, {"pixel_values": torch.randn(2, 3, 224, 224)}, classes
        case "distilbert/distilgpt2":
            return hf.AutoModelForCausalLM.from_pretrained(name, **GPT2), text(), tokens
    return hf.AutoModelForSequenceClassification.from_pretrained(name, **BERT), text(), classes


SMALL = ["resnet", "vit", "distilbert", "gpt2", "lstm", "unet", "gpt"]
PRETRAINED = ["microsoft/resnet-50", "google/vit-base-patch16-224", "distilbert/distilgpt2", real_models.SENTIMENT]
LARGE = PRETRAINED + ["mobilenet_v2"] * ALL
# Rounding grows through their BNs. After three steps PyTorch's own float32 is a fifth off, so these run in float64.
CHAOTIC = ["mobilenet_v2", "microsoft/resnet-50"]


@pytest.mark.parametrize("name", SMALL + LARGE)
def test_inference_and_three_steps(name, request):
    if not ALL and name in SMALL:
        request.getfixturevalue("quick_compiler")
    net, inputs, *rest = case(name)
    if name in CHAOTIC:
        net, inputs = net.double(), wide(inputs)
    check_both_routes(net.train(), inputs, *rest, rate=1e-3 if name in LARGE else 0.02)


def family(name):
    """A tiny model with all other settings at their defaults, such as dropout, LayerDrop and the cache."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens, classes, images = torch.randint(3, 90, (2, 9)), torch.tensor([1, 0]), torch.randn(2, 3, 16, 16)
    match name:
        case "bert":
            return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=90, **sizes)), text(), classes
        case "llama":
            return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=90, **sizes)), {"input_ids": tokens}, tokens
        case "gemma":
            config = hf.GemmaConfig(vocab_size=90, **sizes, num_key_value_heads=1, head_dim=8)
            return hf.GemmaForCausalLM(config), text(), tokens
        case "t5":
            config = hf.T5Config(vocab_size=90, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
            return hf.T5ForConditionalGeneration(config), text() | {"decoder_input_ids": tokens}, tokens
        case "whisper":
            parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
            halves = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in parts.items()}
            ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
            config = hf.WhisperConfig(
                vocab_size=90, num_mel_bins=4, d_model=16, max_source_positions=8, **halves, **ids
            )
            inputs = {"input_features": torch.randn(2, 4, 16), "decoder_input_ids": tokens}
            return hf.WhisperForConditionalGeneration(config), inputs, tokens
        case "swin":
            config = hf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
            return hf.SwinForImageClassification(config), {"pixel_values": images}, classes
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return hf.ConvNextForImageClassification(config), {"pixel_values": images}, classes


@pytest.mark.parametrize("name", ["bert", "llama", "gemma", "t5", "whisper", "swin", "convnext"])
def test_transformers_with_their_defaults_export_and_train(name, folder):
    net, inputs, label = family(name)
    model = gc.from_torch(net, inputs)
    gc.export(model, "net.onnx")
    row = {key: x[:1] for key, x in inputs.items()}
    logits = run_stock("net.onnx", {key: x.numpy() for key, x in row.items()})["logits"]
    assert_close(logits, net.eval()(**row).logits.detach().numpy(), 1e-4)
    step = gc.compile(model, "cpu", kernels="stock", train=gc.Train(gc.CrossEntropy(axis=-1), gc.Adam(0.01)))
    losses = [step.run(inputs | {"label": label})["loss"] for _ in range(10)]
    assert np.mean(losses[-3:]) < losses[0]
