"""The networks that the CUDA tests take: the examples, and those that are imported from PyTorch."""

import os
import tempfile
from functools import cache
from pathlib import Path

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir.dims import dim_names
from tests.helpers import EXAMPLES, IMAGE_EXAMPLES, random_feeds
from tests.transformers.llama import small_llama

NAMES = [*IMAGE_EXAMPLES, "mobilenet_v2", "unet", "gpt", "llama"]
EMBEDDING = ("gpt", "llama")  # their gradients have no deterministic kernel
PRECISIONS = ["f32", "bf16", "f16"]
ALL = bool(os.environ.get("GRAPHC_ALL_MODELS"))
EXPORTS = tempfile.TemporaryDirectory()


def precisions_for(name):
    """All three take ten minutes over all networks, so by default these take turns."""
    return PRECISIONS if ALL else [PRECISIONS[NAMES.index(name) % 3]]


@cache
def network(name):
    """At small sizes."""
    if name == "llama":
        return small_llama({"N": 2, "T": 8})
    if name in IMAGE_EXAMPLES:
        return gc.load(EXAMPLES / f"{name}.dsl", {"N": 2 if name.startswith("resnet") else 8})
    import torch

    from tools import torch_models

    torch.manual_seed(0)
    path = Path(EXPORTS.name, f"{name}.onnx")
    if name == "gpt":
        torch_models.export_gpt(torch_models.gpt(length=32), path)
        return gc.load(path, {"N": 2})
    torch_models.export_with_open_sizes(getattr(torch_models, name)(), path)
    return gc.load(path, {"N": 2, "H": 32, "W": 48} if name == "unet" else {"N": 4, "H": 64, "W": 64})


def training(name, rate=0.01):
    return gc.Train(gc.CrossEntropy(axis=-1 if name in ("gpt", "llama") else 1), gc.SGD(rate, momentum=0.9))


def feeds_for(program, model):
    inputs = {name: type.bind(model.dims) for name, type in program.inputs.items()}
    assert not any(dim_names(type.shape) for type in inputs.values())
    return random_feeds(inputs, classes=10)


@cache
def cuda_plan(name, precision, trains, recomputes=False):
    compiler = compiler_for(
        network(name), "cuda", train=training(name) if trains else None, kernels="generated", precision=precision
    )
    return compiler.make_plan(compiler.first_sizes, 0 if recomputes else None)
