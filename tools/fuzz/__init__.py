"""Each target is a function that prepares its seeds in the working folder, and returns a function of one case."""

import importlib

# By name: the module that holds the target, and what its cases are.
TARGETS = {
    "language": ("texts", "mutated .dsl text"),
    "ir": ("texts", "mutated .gir text"),
    "onnx": ("models", "ONNX's node tests and exported programs, with fields and bytes changed"),
    "compiled": ("models", "mutated tuned files, most with a new checksum so that the checks behind it are reached"),
    "checkpoint": ("data", "mutated checkpoints and weights"),
    "arrays": ("data", "mutated IDX, .npy and .npz files"),
    "programs": ("programs", "random programs on every target, training included, against the float64 interpreter"),
    "sizes": ("programs", "the same with open sizes: one program at several, and again from the cache"),
    "kernels": ("programs", "generated kernels at each vector width, with each buffer against a guard page"),
    "precision": ("programs", "mixed precision"),
    "budgets": ("programs", "recomputation, which must keep the budget and change no bit"),
    "pieces": ("programs", "the batch in pieces"),
    "quantized": ("programs", "random programs in int8 and int4, on generated kernels and as portable files"),
    "libraries": ("libraries", "random programs as C libraries, which must give Python's bits"),
    "dtypes": ("dtypes", "programs on every element type, with values for which one result is right"),
    "opaque": ("opaque", "ONNX models with opaque nodes, islands and stages, against onnxruntime"),
    "bridge": ("bridge", "PyTorch modules with writes in place, by both routes, against eager PyTorch"),
}


def target(name, **options):
    from graphc.runtime.sessions import quiet

    quiet()
    return getattr(importlib.import_module(f"tools.fuzz.{TARGETS[name][0]}"), f"fuzz_{name}")(**options)
