"""Pretrained models as ONNX files, with every size that can vary left open, and feeds of any size for them.

Those without an ONNX file are exported from `transformers` once, and kept in a cache folder.
"""

import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

CACHE = Path(os.environ.get("GRAPHC_MODEL_CACHE", Path(tempfile.gettempdir(), "graphc-models")))


def _tokens(rng, batch, length):
    """Its rows are padded to different lengths."""
    mask = (np.arange(length) < np.linspace(length, 5, batch)[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def _sentences(rng, batch, length):
    return _tokens(rng, batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def _translation(rng, batch, length):
    return _tokens(rng, batch, length) | {"decoder_input_ids": rng.integers(0, 20000, (batch, length // 2))}


def _phonemes(rng, batch, length):
    """These scales turn the noise off."""
    ids, scales = rng.integers(3, 100, (batch, length)), np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.full(batch, length), "scales": scales}


def _speech(rng, batch, length):
    features = rng.standard_normal((batch, 80, 3000), np.float32)
    return {"input_features": features, "decoder_input_ids": rng.integers(0, 20000, (batch, length))}


def _images(rng, batch, side):
    return {"pixel_values": rng.standard_normal((batch, 3, side, side), np.float32)}


class RealModel(NamedTuple):
    repository: str
    origin: str  # a file of the repository, or a class of `transformers`
    make_feeds: Callable
    sizes: tuple[tuple[int, int], tuple[int, int]]  # two batches, each with a length or an image's side
    dynamo: bool = True

    def feeds(self, size=0):
        return self.make_feeds(np.random.default_rng(size), *self.sizes[size])


TEXT = (4, 128), (3, 21)
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CLASSIFIER = "AutoModelForImageClassification"
MODELS = {
    "minilm": RealModel("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _sentences, TEXT),
    "minilm-int8": RealModel("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", _sentences, TEXT),
    "piper": RealModel("rhasspy/piper-voices", VOICE, _phonemes, ((1, 80), (1, 23))),
    "distilbert": RealModel(SENTIMENT, "AutoModelForSequenceClassification", _tokens, TEXT),
    "distilgpt2": RealModel("distilbert/distilgpt2", "AutoModelForCausalLM", _tokens, ((1, 128), (3, 21))),
    "smollm2": RealModel("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", _tokens, ((1, 128), (3, 21))),
    "whisper": RealModel("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _speech, ((1, 32), (2, 7))),
    "resnet50": RealModel("microsoft/resnet-50", CLASSIFIER, _images, ((1, 224), (2, 97)), False),
    "vit": RealModel("google/vit-base-patch16-224", CLASSIFIER, _images, ((1, 224), (2, 224)), False),
    "t5": RealModel("google-t5/t5-small", "AutoModelForSeq2SeqLM", _translation, TEXT, False),
}  # fmt: skip


def path_of(name):
    from huggingface_hub import hf_hub_download

    if MODELS[name].origin.endswith(".onnx"):
        return Path(hf_hub_download(MODELS[name].repository, MODELS[name].origin))
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / name).exists():
            folder = Path(tempfile.mkdtemp(dir=CACHE))
            _export(name, folder / "model.onnx")
            folder.rename(CACHE / name)
    return CACHE / name / "model.onnx"


def _open_axes(name, key):
    if key == "pixel_values" and name == "resnet50":
        return {0: "batch", 2: "height", 3: "width"}
    lengths = {"input_ids": "length", "attention_mask": "length", "decoder_input_ids": "decoded"}
    return {0: "batch", 1: lengths[key]} if key in lengths else {0: "batch"}


def _export(name, path):
    import torch
    import transformers

    model, feeds = MODELS[name], MODELS[name].feeds(1)
    network = getattr(transformers, model.origin).from_pretrained(model.repository, dtype=torch.float32)
    network.config.use_cache = False

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network

        def forward(self, *tensors):
            return self.model(**dict(zip(feeds, tensors, strict=True))).logits

    axes = {key: _open_axes(name, key) for key in feeds}
    sizes = {"dynamic_shapes": (tuple(axes.values()),)} if model.dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        tensors, names = tuple(map(torch.from_numpy, feeds.values())), list(feeds)
        torch.onnx.export(
            Logits().eval(), tensors, path, input_names=names, output_names=["logits"], dynamo=model.dynamo, **sizes
        )


if __name__ == "__main__":
    for each in MODELS:
        print(path_of(each), flush=True)
