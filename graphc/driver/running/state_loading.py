"""Sets the weights of a live program."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.running.executor import Executor
from graphc.frontend.weight_files import Weights, read_weights
from graphc.frontend.weights import Skipped, fitting, match_weights, unwrapped
from graphc.ir import Lazy
from graphc.ir.keys import RESERVED
from graphc.migrations.checkpoints import migrated_weights
from graphc.support.errors import listing, require
from graphc.support.signals import held


def load_state(executor: Executor, source: Weights, strict: bool) -> Skipped:
    """Set the model's variables from a mapping or a file, and return the keys that were skipped without `strict`.

    All weights are read and checked before any is written.
    """
    plans, origin = executor.plans, "the mapping of weights" if isinstance(source, Mapping) else str(source)
    with executor.communicator.together():
        types = {key: data.type for key, data in plans.weights().items() if not key.startswith(RESERVED)}
        needed, aliases = plans.model.saved_keys(types) if isinstance(plans, Compiler) else (types, set())
        given = migrated_weights(unwrapped(read_weights(source), needed, origin), needed)
        given = {key: data for key, data in given.items() if key not in aliases}
        skipped = Skipped([], [], [])
        if not strict:
            given, skipped = fitting(given, needed, types)
            needed = {}
        loaded = {key: Lazy.of(data.load()) for key, data in match_weights(given, needed, types, origin).items()}
    set_weights(executor, loaded)
    return skipped


def set_weights(executor: Executor, tensors: Mapping[str, Lazy]) -> None:
    """Write the tensors into the variables with their keys.

    A frozen weight is compiled in, so another value for it makes the program compile again. That is an error for a
    tuned file. Keys that the program lacks are ignored. A program that was half updated is usable again only if all its
    variables are given.
    """
    plans, live = executor.plans, executor.machine.variables
    frozen = {key: data for key, data in plans.weights().items() if key in tensors and key not in live}
    stored = ((key, tensors[key].load()) for key in frozen)
    changed = {key: Lazy.of(x) for key, x in stored if not np.array_equal(frozen[key].load(), x)}
    with held():
        if changed:
            require(isinstance(plans, Compiler), f"this tuned file has {listing(list(changed))} compiled in")
            assert isinstance(plans, Compiler)
            executor.start(plans.with_weights(changed))
        was_whole = executor.is_whole
        with executor.updating():
            for key, slot in sorted(executor.machine.variables.items()):
                if key in tensors:
                    executor.communicator.write_variable(key, slot, tensors[key])
        executor.is_whole = was_whole or tensors.keys() >= executor.machine.variables.keys()
