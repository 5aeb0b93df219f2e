"""Ops, passes and layers enter their own registries, so that a new file needs no line anywhere else."""

import importlib
import pkgutil
from typing import TypeVar

Entry = TypeVar("Entry")


def import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)


def enter_once(registry: dict[str, Entry], name: str, entry: Entry) -> None:
    """A second entry would replace the first without a word, whichever file is imported last."""
    if name in registry:
        raise TypeError(f"'{name}' is registered twice")
    registry[name] = entry
