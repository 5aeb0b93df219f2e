"""The transformers of the benchmarks, in PyTorch. Each is the same in every process, and runs without dropout."""

import warnings
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn import functional as F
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
    """
    torch.manual_seed(0)
    if name == "gpt":
        return torch_models.gpt(length).eval()
    if name == "distilbert":
        transformers.logging.disable_progress_bar()
        return Logits(DistilBertForSequenceClassification.from_pretrained(real_models.SENTIMENT)).eval()
    if name == "fine_vit":
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 8}
        return Logits(ViTForImageClassification(transformers.ViTConfig(**sizes, patch_size=14, num_labels=10))).eval()
    config = transformers.ViTConfig(hidden_size=192, intermediate_size=768, num_attention_heads=3, num_labels=10)
    return Logits(ViTForImageClassification(config)).eval()


def feeds_for(name, batch, length=512):
    """With the labels last. No row is padded, which would let graphc skip keys."""
    rng = np.random.default_rng(0)
    if name == "gpt":
        return {name: rng.integers(0, 8192, (batch, length)) for name in ("tokens", "label")}
    if name == "distilbert":
        tokens = rng.integers(1000, 20000, (batch, 128))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "label": rng.integers(0, 2, batch)}
    return {"image": rng.standard_normal((batch, 3, 224, 224), np.float32), "label": rng.integers(0, 10, batch)}


def export(name, path, batch, length=512):
    """At these sizes and with the causal mask as a constant, which the first release needs."""
    *inputs, _ = feeds_for(name, batch, length).items()
    attend, mask = F.scaled_dot_product_attention, torch.from_numpy(np.tri(length, dtype=bool))

    def with_a_mask(*args, is_causal=False, **options):
        return attend(*args, **options | ({"attn_mask": mask} if is_causal else {}))

    with warnings.catch_warnings(action="ignore"), mock.patch.object(F, "scaled_dot_product_attention", with_a_mask):
        tensors, names = tuple(torch.from_numpy(x) for _, x in inputs), [name for name, _ in inputs]
        torch.onnx.export(
            network(name, length), tensors, path, input_names=names, output_names=["logits"], dynamo=False
        )
