"""graphc is a static graph compiler for neural networks. docs/api.md describes the names in this package."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphc.backend.array_files import read_array
    from graphc.building.api import build
    from graphc.driver.api import compile, export, max_batch, open
    from graphc.driver.compiling.train import Train
    from graphc.driver.loading import load
    from graphc.driver.program import Program
    from graphc.driver.ranks.modes import Auto, DataParallel, SemiAuto
    from graphc.driver.step import Step
    from graphc.frontend import nn
    from graphc.frontend.builder import Builder, depend
    from graphc.frontend.library import init
    from graphc.frontend.library.losses import L1, MSE, BinaryCrossEntropy, CrossEntropy, Huber
    from graphc.frontend.model import Model
    from graphc.ir import Value, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
    from graphc.passes.train.lora import LoRA
    from graphc.passes.train.optimizers import SGD, Adam, AdamW
    from graphc.plan import Report
    from graphc.quantization.api import quantize
    from graphc.support.errors import GraphcError
    from graphc.torch import from_torch, generator
    from graphc.training.callbacks import Callback, EarlyStopping, KeepBest, StepLog, TensorBoard
    from graphc.training.images import ImageFolder
    from graphc.training.loop import fit

__version__ = "0.1.0"

# Each name is imported at its first use, so that `graphc --help` loads neither onnx nor onnxruntime.
_HOMES = {
    "building.api": ("build",),
    "driver.api": ("compile", "export", "max_batch", "open"),
    "driver.loading": ("load",),
    "driver.ranks.modes": ("Auto", "DataParallel", "SemiAuto"),
    "driver.program": ("Program",),
    "driver.step": ("Step",),
    "driver.compiling.train": ("Train",),
    "frontend.library.losses": ("BinaryCrossEntropy", "CrossEntropy", "Huber", "L1", "MSE"),
    "passes.train.lora": ("LoRA",),
    "passes.train.optimizers": ("SGD", "Adam", "AdamW"),
    "quantization.api": ("quantize",),
    "torch": ("from_torch", "generator"),
    "training.callbacks": ("Callback", "EarlyStopping", "KeepBest", "StepLog", "TensorBoard"),
    "training.images": ("ImageFolder",),
    "training.loop": ("fit",),
    "backend.array_files": ("read_array",),
    "support.errors": ("GraphcError",),
    "frontend.builder": ("Builder", "depend"),
    "frontend.model": ("Model",),
    "ir": ("Value", "bf16", "boolean", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"),
    "plan": ("Report",),
}
_MODULES = {"init": "frontend.library.init", "nn": "frontend.nn"}
__all__ = [
    "L1", "MSE", "SGD", "Adam", "AdamW", "Auto", "BinaryCrossEntropy", "Builder", "Callback", "CrossEntropy",
    "DataParallel", "EarlyStopping", "GraphcError", "Huber", "ImageFolder", "KeepBest", "LoRA", "Model", "Program",
    "Report", "SemiAuto", "Step", "StepLog", "TensorBoard", "Train", "Value", "bf16", "boolean", "build", "compile",
    "depend", "export", "f16", "f32", "f64", "fit", "from_torch", "generator", "i8", "i16", "i32", "i64", "init",
    "load", "max_batch", "nn", "open", "quantize", "read_array", "u8", "u16", "u32", "u64",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"graphc.{_MODULES[name]}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"graphc.{module}"), name)
    raise AttributeError(f"module 'graphc' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
