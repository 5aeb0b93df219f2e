"""The transformers of the benchmarks, in PyTorch. Each is the same in every process, and only `bert` has dropout."""

import warnings

import numpy as np
import torch
import transformers
from transformers import DistilBertForSequenceClassification, ViTForImageClassification

from tools import real_models, torch_models


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model(*tensors).logits


def network(name, length=512):
    """`small_vit` has DeiT-Tiny's sizes: 12 blocks of width 192 with 3 heads, over 197 tokens.

    `fine_vit` has 6 blocks of width 256 with 8 heads, over 257 tokens. It played no part in tuning.
    `bert` has 6 blocks of width 512 with 8 heads, over 256 tokens of which a quarter are padding.
    """
    torch.manual_seed(0)
    if name == "gpt":
        return torch_models.gpt(length).eval()
    if name == "distilbert":
        transformers.logging.disable_progress_bar()
        return Logits(DistilBertForSequenceClassification.from_pretrained(real_models.SENTIMENT)).eval()
    if name == "bert":
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}
        return Logits(transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))).train()
    if name == "fine_vit":
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 8}
        return Logits(ViTForImageClassification(transformers.ViTConfig(**sizes, patch_size=14, num_labels=10))).eval()
    config = transformers.ViTConfig(hidden_size=192, intermediate_size=768, num_attention_heads=3, num_labels=10)
    return Logits(ViTForImageClassification(config)).eval()


def feeds_for(name, batch, length=512):
    """With the labels last. Only `bert` has padded rows, in which the CPU's kernels skip keys."""
    rng = np.random.default_rng(0)
    if name == "gpt":
        return {name: rng.integers(0, 8192, (batch, length)) for name in ("tokens", "label")}
    if name == "bert":
        mask = (np.arange(256) < rng.integers(128, 257, (batch, 1))).astype(np.int64)
        tokens = rng.integers(1000, 20000, mask.shape) * mask
        return {"input_ids": tokens, "attention_mask": mask, "label": rng.integers(0, 2, batch)}
    if name == "distilbert":
        tokens = rng.integers(1000, 20000, (batch, 128))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "label": rng.integers(0, 2, batch)}
    return {"image": rng.standard_normal((batch, 3, 224, 224), np.float32), "label": rng.integers(0, 10, batch)}


def export(name, path, batch, length=512):
    """Write the network as an ONNX file for these sizes."""
    *inputs, _ = feeds_for(name, batch, length).items()
    with warnings.catch_warnings(action="ignore"):
        tensors, names = tuple(torch.from_numpy(x) for _, x in inputs), [name for name, _ in inputs]
        torch.onnx.export(
            network(name, length), tensors, path, input_names=names, output_names=["logits"], dynamo=False
        )
