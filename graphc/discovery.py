"""Ops, passes and layers enter their own registries, so that a new file needs no line anywhere else."""

import importlib
import pkgutil


def import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)
