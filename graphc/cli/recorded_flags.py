"""`graphc train` writes its flags into each checkpoint, and takes them from there when it resumes."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

# These describe one call or its machine. No file may name a library to load.
NOT_RECORDED = {
    "source", "checkpoint", "resume", "max_steps", "weights", "strict", "sets", "custom_ops", "device", "threads",
    "ranks", "parallel", "sync_bn", "grad_reduce", "bandwidth", "latency", "kernels", "memory_budget", "cuda_graph",
}  # fmt: skip
# `fit` itself names a change of the model, the loss or the optimizer.
COMPARED = {"inputs", "images", "crop", "flip", "mean", "std", "precision", "freeze", "trainable"}
WRITTEN = {"metrics", "step_log", "keep_best", "tensorboard"}


def checkpoint_path(source: Path, checkpoint: Path | None) -> Path:
    return checkpoint or Path(f"{source.stem}.checkpoint.safetensors")


def _stays_here(path: object) -> bool:
    """No file may choose a place to write outside the working folder."""
    return isinstance(path, str) and not Path(path).is_absolute() and ".." not in Path(path).parts


def with_recorded_flags(command: Callable[..., None]) -> Callable[..., None]:
    """It leaves the flags to record in `context.meta`. A flag that is given wins over the checkpoint's."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        context = given["context"]
        parameters = {each.name: each for each in context.command.params if each.name not in NOT_RECORDED}
        typed = {
            name: context.params[name] for name in parameters if context.get_parameter_source(name).name != "DEFAULT"
        }
        earlier = {}
        if given["resume"]:
            from graphc.driver.stored.checkpoints import recorded

            found = recorded(checkpoint_path(given["source"], given["checkpoint"]), "flags")
            earlier = {k: x for k, x in found.items() if k in parameters and (k not in WRITTEN or _stays_here(x))}
        for name in earlier.keys() - typed.keys():
            value = parameters[name].process_value(context, earlier[name])
            given[name] = list(value) if isinstance(value, tuple) else value
        context.meta["flags"] = earlier | {name: str(x) if isinstance(x, Path) else x for name, x in typed.items()}
        for name in sorted(COMPARED & earlier.keys() & typed.keys()):
            if json.dumps(earlier[name]) != json.dumps(typed[name]):
                warnings.warn(f"{parameters[name].opts[0]} was {earlier[name]}, and is now {given[name]}", stacklevel=2)
        command(**given)

    return run
