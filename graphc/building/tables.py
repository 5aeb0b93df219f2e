"""Describes a model's plans in the C types of `tables.h`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from graphc.backend.segments import call_entries
from graphc.building.c_text import Code, Listed, expression, initializer
from graphc.building.interface import Interface
from graphc.building.kernel_sources import KernelSet
from graphc.building.memory import Layout, early_kernels
from graphc.building.weights_file import WeightsFile
from graphc.ir import Dim, Guard, Input, Node, boolean
from graphc.ops.indexing import CheckIndices
from graphc.plan import Plan
from graphc.runtime.calls import is_short, tensors_of
from graphc.runtime.checks import complaint_about, early_checks
from graphc.support.errors import printable

NUMBER, FORMULA, KERNEL, IN_MEMORY, IN_WEIGHTS = map(Code, ("NUMBER", "FORMULA", "KERNEL", "IN_MEMORY", "IN_WEIGHTS"))
FAULT = "\0"  # stands in an error's text for the element that is wrong


class Word(NamedTuple):
    """This is one number of a table. `kind` says how the core resolves it, for example as an offset into the
    weights.
    """

    value: int
    kind: Code = NUMBER


class Tables:
    """Renders the C constant `model`, which tells the library's core all about the plans, and lays out the memory."""

    def __init__(
        self, interface: Interface, kernel_sets: Sequence[KernelSet], weights: WeightsFile, guards: Sequence[Guard],
        has_budget: bool,
    ) -> None:  # fmt: skip
        self._interface, self._sizes, self._weights, self._guards = interface, interface.sizes, weights, guards
        self._formulas: dict[Dim, int] = {}  # the place of each one's value, after those of the open sizes
        settings = {each.tensor.key: each.tensor.type for each in interface.settings}
        self.layout = Layout([each.plan for each in kernel_sets], settings, self._sizes)
        self._plans = [self._plan(*pair) for pair in zip(kernel_sets, weights.constants, strict=True)]
        self._values = len(self._sizes.bounds) + len(self._formulas)
        self.memory_bytes = self.layout.bytes_with(self._values, has_budget)
        self._kernel_sets = kernel_sets

    def source(self) -> str:
        """Return the C of `model`, and of `compute_formulas`, which works out the dimensions that hold open sizes."""
        names = {name: f"values[{index}]" for index, name in enumerate(self._sizes.bounds)}
        formulas = "".join(f"  values[{index}] = {expression(dim, names)};\n" for dim, index in self._formulas.items())
        return (
            "".join(each.declarations() for each in self._kernel_sets)
            + f"\nstatic void compute_formulas(Int *values) {{\n{formulas}}}\n\n"
            + f"static const Model model = {initializer(self._model())};\n\n"
        )

    def _model(self) -> dict[str, object]:
        """Return the fields of `Model` in tables.h."""
        layout, weights, interface = self.layout, self._weights, self._interface
        advice = "must be a finite number from 0: call"
        rates = [
            (layout.settings[each.tensor.key], f"the learning rate {advice} {interface.setter(each)}")
            for each in interface.settings
            if each.is_rate
        ]
        return {
            "plans": Listed("Plan", self._plans),
            "lacking_instructions": self._kernel_sets[-1].complaint(),
            "sizes": Listed("OpenSize", [(printable(name), bound) for name, bound in self._sizes.bounds.items()]),
            "variables": Listed("FirstValue", [(x, weights.first_values[key]) for key, x in layout.variables.items()]),
            "settings": Listed("FirstValue", [(x, weights.settings[key]) for key, x in layout.settings.items()]),
            "rates": Listed("Rate", rates),
            "table": layout.table,
            "backup": layout.backup,
            "formulas": layout.formulas,
            "scratch": layout.scratch(self._values),
            "least_memory_bytes": sum(self.memory_bytes),
            "weights_head": weights.head,
            "weights_bytes": weights.size,
            "constant_bytes": weights.constant_bytes,
            "weights_checksum": Code(f"{weights.checksum:#x}ULL"),
        }

    def _plan(self, kernels: KernelSet, constants: Mapping[Node, int]) -> dict[str, object]:
        """Return the fields of `Plan` in tables.h. `constants` gives each constant's offset in the weights file."""
        plan, interface = kernels.plan, self._interface
        graph, entries, early = plan.graph, call_entries(plan), early_checks(plan.graph)
        inputs = [self._port(plan, x.key, graph.inputs[x.key]) for x in interface.inputs]
        inputs += [self._port(plan, key, graph.inputs[key], span.offset) for key, span in self.layout.settings.items()]
        return {
            "kernels": Code(f"&{kernels.symbol}"),
            "instructions": kernels.instruction_bits(),
            "proofs": Listed("Proof", [*map(Code, kernels.proofs)]),
            "entries": Listed("Word", [self._entry(kernels, constants, node, len(x)) for node, x in entries.items()]),
            "rules": Listed("Rule", [*map(self._rule, self._sizes.rules_of(plan, self._guards))]),
            "inputs": Listed("Port", inputs),
            "outputs": Listed("Port", [self._port(plan, x.key, graph.outputs[x.key]) for x in interface.outputs]),
            "early_calls": Listed("Int", [entries[node].start for node in early_kernels(plan)]),
            "early_writes": Listed("Span", self.layout.early_writes(plan)),
            "input_checks": Listed("Check", list(self._input_checks(plan))),
            "early_checks": Listed("Check", [self._index_check(plan, node) for node in early]),
            "late_checks": Listed(
                "Check", [self._index_check(plan, x) for x in graph.checks.values() if x not in early]
            ),
        }

    def _number(self, dim: Dim) -> Word:
        """Return the word for a dimension: the number itself, or the index of a formula that a run computes.

        A dimension with open sizes is added to the formulas if it is new.
        """
        if isinstance(dim := self._sizes.bind(dim), int):
            return Word(dim)
        return Word(self._formulas.setdefault(dim, len(self._sizes.bounds) + len(self._formulas)), FORMULA)

    def _place(self, plan: Plan, node: Node) -> Word:
        return Word(self.layout.offset_of(plan, node), IN_MEMORY)

    def _entry(self, kernels: KernelSet, constants: Mapping[Node, int], node: Node, length: int) -> list[Word]:
        """Return the words of one kernel's entry in the table of calls, laid out as `CpuCallTable` does in Python.

        `constants` gives each constant's offset in the weights file, and `length` is the entry's number of words.
        """
        plan, kernel = kernels.plan, kernels.plan.generated[node]
        tensors = [Word(0)] * (len(node.inputs) + len(node.types))
        for index, x in tensors_of(plan, node).items():
            tensors[index] = Word(constants[x], IN_WEIGHTS) if x.is_constant else self._place(plan, x)
        head = [Word(kernels.numbers[kernel.source], KERNEL), Word(length), Word(int(is_short(plan, node)))]
        return [*head, *map(self._number, kernel.scratch_dims({})), *tensors, *map(self._number, kernel.sizes)]

    def _rule(self, rule: Guard) -> tuple[object, ...]:
        text = printable(f"at these sizes, {rule.reason}: {rule.origin.scope or 'the model'} needs {rule}")
        return self._number(rule.left), self._number(rule.right), rule.relation == "==", text

    def _port(self, plan: Plan, key: str, node: Node, setting: int = 0) -> tuple[object, ...]:
        """Return a `Port` of tables.h, which places an input or an output.

        `setting` is the offset in the library's memory from which an input that has a default is read, or else 0.
        """
        size = self._number(node.type.size * node.type.dtype.numpy.itemsize)
        return printable(key), self._place(plan, node), size, setting

    def _input_checks(self, plan: Plan) -> Iterator[tuple[object, ...]]:
        for key, node in plan.graph.inputs.items():
            op = cast(Input, node.op)
            if bounds := (0, 2) if node.type.dtype is boolean else op.bounds:
                yield self._check(plan, node, bounds, f"the input '{printable(key)}' holds {FAULT}", op.ignored)

    def _index_check(self, plan: Plan, node: Node) -> tuple[object, ...]:
        op = cast(CheckIndices, node.op)
        return self._check(plan, node, (op.low, op.high), complaint_about(node, FAULT, with_file=False))

    def _check(
        self, plan: Plan, node: Node, bounds: tuple[Dim, Dim], complaint: str, ignored: int | None = None
    ) -> tuple[object, ...]:
        """Return a `Check` of tables.h: each of the node's elements must lie in the half-open `bounds` or equal
        `ignored`.

        Where `complaint` holds `FAULT`, the error shows the element that is wrong.
        """
        text, names_fault, ending = complaint.rpartition(FAULT)
        texts = (printable(text), printable(ending)) if names_fault else (printable(complaint), None)
        words = self._place(plan, node), *map(self._number, (node.type.size, *bounds))
        dtype = node.type.dtype.numpy
        return *words, dtype.itemsize, dtype.kind == "i", ignored is not None, ignored, *texts
