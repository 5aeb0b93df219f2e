"""`graphc train` writes its flags into each checkpoint, and takes them from there when it resumes."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

# These flags describe one call or its machine, so they are not recorded. Nor may a checkpoint name a library to load.
NOT_RECORDED = {
    "source", "checkpoint", "resume", "max_steps", "weights", "strict", "sets", "custom_ops", "device", "threads",
    "ranks", "parallel", "bandwidth", "latency", "kernels", "memory_budget", "cuda_graph",
}  # fmt: skip
# A change of these flags on resuming gives a warning. `fit` itself reports another model, loss or optimizer.
COMPARED = {
    "inputs",
    "images",
    "crop",
    "flip",
    "mean",
    "std",
    "precision",
    "freeze",
    "trainable",
    "sync_bn",
    "grad_reduce",
}
WRITTEN = {"metrics", "step_log", "keep_best", "tensorboard"}  # the flags that name a place to write


def checkpoint_path(source: Path, checkpoint: Path | None) -> Path:
    return checkpoint or Path(f"{source.stem}.checkpoint.safetensors")


def _stays_here(path: object) -> bool:
    """Say whether a recorded path lies inside the working folder: it is relative, and has no `..`.

    A checkpoint may not choose a place to write outside that folder. Links are not followed.
    """
    return isinstance(path, str) and not Path(path).is_absolute() and ".." not in Path(path).parts


def with_recorded_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that `--resume` takes the flags that were not given from the checkpoint.

    The wrapper leaves the flags that the next checkpoint should record in `context.meta["flags"]`.
    """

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
