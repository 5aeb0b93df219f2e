"""Helps ops, passes and layers enter their own registries, so that a new file needs no line anywhere else."""

import importlib
import pkgutil
from typing import TypeVar

Entry = TypeVar("Entry")


def import_all(package: str) -> None:
    """Import every module of the package and of its subpackages, so that each registers what it defines."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)


def enter_once(registry: dict[str, Entry], name: str, entry: Entry) -> None:
    """Add an entry to the registry, and raise a TypeError if its name is taken.

    Otherwise the file that is imported last would silently replace the other's entry.
    """
    if name in registry:
        raise TypeError(f"'{name}' is registered twice")
    registry[name] = entry
