"""Describes what the caller of a library passes and gets, and gives each of those things a name in C."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphc.building.c_text import element_type, new_identifier
from graphc.building.planning import LibraryPlanner
from graphc.building.sizes import LibrarySizes
from graphc.driver.compiling.selection import input_ops
from graphc.ir import Graph, Lazy, TensorType
from graphc.ir.keys import CHECK, PRINT, RESERVED
from graphc.passes.train.optimizers import by_rate

# The numbers that the functions return, from 0, each with its comment in the header.
ERRORS = {
    "OK": "",
    "BAD_ARGUMENT": "a null pointer, a number of threads, or a learning rate",
    "BAD_SIZE": "an open size is past its bound, or is one that the model does not take",
    "BAD_DATA": "an index is out of range, an integer is divided by 0, or an assertion of the model fails",
    "BAD_FILE": "a checkpoint cannot be read or written, is damaged, or does not fit",
    "BAD_STATE": "the state is not finite, or not whole",
    "BUSY": "another call on this library has not returned",
    "NO_THREADS": "the system starts no further thread",
}


class Tensor(NamedTuple):
    """Describes an input or an output of a library, with its names in the model and in C."""

    key: str  # as the model names it
    identifier: str
    type: TensorType  # with only open sizes left

    @property
    def c_type(self) -> str:
        return element_type(self.type.dtype)


class Setting(NamedTuple):
    """Describes an input that has a default. The caller sets it with a function of its own, not in each run."""

    tensor: Tensor
    first_value: Lazy
    is_rate: bool
    must_be_set: bool  # it is a rate with a schedule, which a library does not hold


@dataclass(frozen=True)
class Interface:
    """Lists a library's open sizes, inputs, settings and outputs, each with its C identifier."""

    name: str
    trains: bool
    sizes: LibrarySizes
    size_identifiers: dict[str, str]  # the C name of each open size
    inputs: list[Tensor]
    settings: list[Setting]
    outputs: list[Tensor]

    @staticmethod
    def of(name: str, planner: LibraryPlanner, graph: Graph) -> Interface:
        """Return the interface of the library with this name. `graph` is the graph of any of the library's plans."""
        sizes, used = planner.sizes, {name, name.lower()}

        def identifier(text: str) -> str:
            used.add(word := new_identifier(text.removeprefix(RESERVED), used))
            return word

        def tensor(key: str, type: TensorType) -> Tensor:
            return Tensor(key, identifier(key), type.bind(sizes.fixed))

        size_identifiers, ops = {each: identifier(each) for each in sizes.bounds}, input_ops(graph)
        inputs, settings, rates = [], [], by_rate(planner.train.optimizer) if planner.train else {}
        for key in dict.fromkeys([*(key for key in planner.compiler.inputs if key in ops), *ops]):
            each = tensor(key, ops[key].type)
            if not ops[key].has_default or graph.weights[key].type != each.type:
                inputs.append(each)
            elif key in rates and rates[key].has_schedule:
                unset = Lazy(each.type, functools.partial(np.array, np.nan, each.type.dtype.numpy))
                settings.append(Setting(each, unset, is_rate=True, must_be_set=True))
            else:
                settings.append(Setting(each, graph.weights[key], key in rates, must_be_set=False))
        outputs = [tensor(key, x.type) for key, x in graph.outputs.items() if not key.startswith((CHECK, PRINT))]
        return Interface(name, planner.train is not None, sizes, size_identifiers, inputs, settings, outputs)

    def setter(self, setting: Setting) -> str:
        return f"{self.name}_set_{setting.tensor.identifier}"

    def parameters(self) -> list[tuple[str, str]]:
        """Return the C type and the name of each parameter of `<name>_run`, except the first, which is the library.

        A type ends in a space or a `*`, so the name can follow it directly.
        """
        return [
            *(("int64_t ", identifier) for identifier in self.size_identifiers.values()),
            *((f"const {x.c_type} *", x.identifier) for x in self.inputs),
            *((f"{x.c_type} *", x.identifier) for x in self.outputs),
        ]
