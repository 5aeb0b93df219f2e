"""Lets several programs use one storage for their variables with equal keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from weakref import WeakSet

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.options import Options
from graphc.driver.running.executor import Executor
from graphc.frontend.definition import ModelDefinition
from graphc.ir import Lazy
from graphc.ir.keys import RESERVED
from graphc.runtime.device import Slot
from graphc.runtime.memory import upload
from graphc.runtime.settings import Settings
from graphc.support.errors import listing, require


class Group:
    """Holds the executors that share variables: their machines have the same slots, and they take turns under one lock.

    A shared key is a variable in each member, even where it is frozen.
    """

    def __init__(self, first: Executor) -> None:
        self.members, self.lock = WeakSet([first]), first.lock

    def prepare(self, model: ModelDefinition, options: Options, settings: Settings) -> tuple[Options, dict[str, Slot]]:
        """Return the options for a new member that runs `model`, and the slots of the variables that it shares.

        A present member that had a shared key as a constant compiles again.
        """
        slots: dict[str, Slot] = {}
        common: dict[Executor, Mapping[str, Lazy]] = {}
        for member in self.members:
            member.require_whole()
            require(member.communicator.ranks == 1, "a program on several ranks cannot share its variables")
            require(member.settings.device == settings.device, f"the shared program is on {member.settings.device}")
            weights = member.plans.weights()
            common[member] = {
                key: weights[key] for key in model.weights if key in weights and not key.startswith(RESERVED)
            }
            for key, data in common[member].items():
                ours = model.weights[key].type
                require(data.type == ours, f"'{key}' is {ours} here, but {data.type} in the program to share it with")
            slots |= {key: slot for key, slot in member.machine.variables.items() if key in common[member]}
            folded = [key for key in common[member] if key not in member.machine.variables]
            require(
                not folded or isinstance(member.plans, Compiler), f"the tuned file has {listing(folded)} compiled in"
            )
        require(any(common.values()), f"{model.name} has no key in common with the program to share with")
        for member, weights in common.items():
            slots |= upload(settings.device, {key: data for key, data in weights.items() if key not in slots})
            if folded := [key for key in weights if key not in member.machine.variables]:
                assert isinstance(member.plans, Compiler)
                member.start(member.plans.with_weights({}, folded), {key: slots[key] for key in folded})
        return dataclasses.replace(options, shared=frozenset(slots)), slots

    def add(self, member: Executor) -> None:
        self.members.add(member)
        member.lock = self.lock
