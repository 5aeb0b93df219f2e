"""Each target is a function that prepares its seeds in the working folder, and returns a function of one case."""

import importlib

TARGETS = {
    "language": "texts",
    "ir": "texts",
    "onnx": "models",
    "compiled": "models",
    "checkpoint": "data",
    "arrays": "data",
    **dict.fromkeys(["programs", "sizes", "kernels", "precision", "budgets", "pieces", "quantized"], "programs"),
    "libraries": "libraries",
    "dtypes": "dtypes",
    "opaque": "opaque",
    "bridge": "bridge",
}


def target(name, **options):
    from graphc.runtime.sessions import quiet

    quiet()
    return getattr(importlib.import_module(f"tools.fuzz.{TARGETS[name]}"), f"fuzz_{name}")(**options)
