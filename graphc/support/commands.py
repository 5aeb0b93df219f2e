"""Writes out the `graphc compile` command that would make a tuned file again."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoadArguments:
    """Records how a model was loaded, as far as flags can say that. Files are named relative to the model's folder."""

    source: str
    weights: str | None
    seed: int
    sized_options: Mapping[str, int]  # parameters of the model that were set as dimensions
    options: Mapping[str, Any]


def compile_command(
    loaded_by: LoadArguments,
    target: str,
    sizes: Mapping[str, int],
    disabled: Iterable[str],
    budget: int | str | None,
    kernels: str,
    precision: str,
) -> str:
    """Return the shell command that compiles the model with these settings. `disabled` names the passes to turn off."""
    words = ["graphc", "compile", loaded_by.source, "--target", target]
    for name, size in {**sizes, **loaded_by.sized_options}.items():
        words += ["--dim", f"{name}={size}"]
    for name in disabled:
        words += ["--disable", name]
    if kernels != "auto":
        words += ["--kernels", kernels]
    if precision != "f32":
        words += ["--precision", precision]
    if budget is not None:
        words += ["--memory-budget", str(budget)]
    if loaded_by.weights:
        words += ["--weights", loaded_by.weights]
    if loaded_by.seed:
        words += ["--seed", str(loaded_by.seed)]
    for name, value in loaded_by.options.items():
        words += ["--set", f"{name}={json.dumps(value, default=str)}"]
    return shlex.join(words)
