"""Writes a library's weights, and assembles its header and its C files."""

from __future__ import annotations

from pathlib import Path

from graphc.building.c_text import from_template, initializer
from graphc.building.checkpoint_source import checkpoint_source
from graphc.building.header import header_text
from graphc.building.interface import Interface
from graphc.building.kernel_sources import INSTRUCTIONS, KernelSet, shared_declarations
from graphc.building.planning import MOST_THREADS, LibraryPlanner
from graphc.building.tables import Tables
from graphc.building.weights_file import WeightsFile
from graphc.plan import Report

FIRST_LINE = "// Written by graphc build, which replaces this file when it builds again.\n"


class Library:
    """Holds a planned library: it writes the weights file into a folder, and gives the text of the sources."""

    def __init__(
        self, name: str, planner: LibraryPlanner, folder: Path, budget: int | None, links_weights: bool
    ) -> None:
        """Plan the library within the budget, which does not yet count its tables, and write `<name>.weights`.

        Plans that exceed the budget are no error here. With `links_weights`, the sources link that file in.
        """
        plans, self._links_weights = planner.plans(budget), links_weights
        self._name, self._compiler, graph = name, planner.compiler, plans[0].graph
        self._interface = interface = Interface.of(name, planner, graph)
        self._kernel_sets = [KernelSet(name, plan) for plan in plans]
        self._variables = {key: plan.graph.weights[key] for plan in plans for key in plan.graph.variables}
        in_checkpoints = self._compiler.weights() if interface.trains else {}
        self._frozen = {key: data for key, data in in_checkpoints.items() if key not in self._variables}
        settings = {each.tensor.key: each.first_value for each in interface.settings}
        self._weights = WeightsFile.write(folder / f"{name}.weights", plans, self._variables, settings, self._frozen)
        guards = self._compiler.traces.first.input_guards if interface.sizes.bounds else []
        self._tables = Tables(interface, self._kernel_sets, self._weights, guards, has_budget=budget is not None)
        # Weights that are linked in stay in memory whole.
        self._resident_bytes = self._weights.size if links_weights else self._weights.constant_bytes

    @property
    def total_bytes(self) -> int:
        """Return the header's `TOTAL_BYTES` for one thread."""
        return sum(self._tables.memory_bytes) + self._resident_bytes

    @property
    def planned_bytes(self) -> int:
        """Return the largest `total_bytes` among the plans, which leaves out the library's own tables."""
        return max(Report.of(each.plan).total_bytes for each in self._kernel_sets)

    def texts(self) -> dict[str, str]:
        """Return the header and the C files, by their names."""
        name, links_weights = self._name, self._links_weights
        weights = self._weights.size, self._resident_bytes
        texts = {
            f"{name}.h": header_text(self._interface, self._tables.memory_bytes, *weights, links_weights),
            f"{name}.c": self._core(),
            f"{name}.system.c": self._system(),
        }
        texts |= {f"{name}.weights.c": from_template("linked_weights.c", name=name)} if links_weights else {}
        texts |= {file: text for each in self._kernel_sets for file, text in each.files().items()}
        return {file: FIRST_LINE + text for file, text in texts.items()}

    def _core(self) -> str:
        """Return `<name>.c`: the plans' tables and the code that runs them. It needs no threads, files or `malloc`."""
        name, bits = self._name, (f"{each.upper()} = {1 << bit}" for bit, each in enumerate(INSTRUCTIONS))
        parts = [
            shared_declarations(name),
            from_template("instructions.c", instruction_bits=", ".join(bits)),
            from_template("tables.h"),
            self._tables.source(),
            from_template("core.c", name=name, NAME=name.upper()),
            self._run_function(),
            *self._setters(),
        ]
        return "\n".join(parts)

    def _run_function(self) -> str:
        """Return the C of `<name>_run`.

        Its parameters are numbered, since the header's names for them could clash with names in the core.
        """
        interface = self._interface
        parameters = [f"{type}argument{number}" for number, (type, _) in enumerate(interface.parameters())]
        arguments = (f"argument{number}, " for number in range(len(parameters)))
        groups = interface.size_identifiers, interface.inputs, interface.outputs
        sizes, inputs, outputs = ("".join(next(arguments) for _ in group) for group in groups)
        return (
            f"int {self._name}_run({', '.join(['Library *library', *parameters])}) {{\n"
            f"  const Int sizes[] = {{{sizes}0}};\n"
            f"  const void *const inputs[] = {{{inputs}0}};\n"
            f"  void *const outputs[] = {{{outputs}0}};\n"
            "  RETURN_ALONE(library, run_model(library, sizes, inputs, outputs))\n}\n"
        )

    def _setters(self) -> list[str]:
        """Return the C of the `<name>_set_...` function for each input that has a default."""
        setters = []
        for setting in self._interface.settings:
            x, span = setting.tensor, initializer(self._tables.layout.settings[setting.tensor.key])
            parameter, address = (
                (f"const {x.c_type} *value", "value") if x.type.rank else (f"{x.c_type} value", "&value")
            )
            setters.append(
                f"int {self._interface.setter(setting)}(Library *library, {parameter}) {{\n"
                f"  RETURN_ALONE(library, keep_setting(library, (Span){span}, {address}))\n}}\n"
            )
        return setters

    def _system(self) -> str:
        """Return `<name>.system.c`, which holds all that needs the system: threads, files, memory and checkpoints.

        A program that opens the library only with `<name>_open_in` does not link this file.
        """
        name, memory = self._name, self._tables.memory_bytes
        parts = [
            f"#ifdef _WIN32\n{from_template('windows.c')}#else\n{from_template('posix.c')}#endif\n",
            shared_declarations(name),
            from_template(
                "system.c",
                name=name,
                most_threads=MOST_THREADS,
                weights_bytes=self._weights.size,
                memory_bytes=memory.fixed,
                thread_bytes=memory.for_each_thread,
                has_linked_weights=int(self._links_weights),
            ),
        ]
        if self._interface.trains:
            tensors, variables = self._variables | self._frozen, self._tables.layout.variables
            parts.append(checkpoint_source(name, self._compiler, tensors, variables, self._weights.first_values))
        return "\n".join(parts)
