"""Renders a loop nest in C or in CUDA. Only the templates around its statements differ."""

from __future__ import annotations

import itertools
import re
import string
from typing import NamedTuple

from graphc.ir import Dim
from graphc.targets.fusion.loop_nests import Nest
from graphc.targets.fusion.rendering import indented, read_template


class Language(NamedTuple):
    """Holds all that differs between the C and the CUDA rendering of a nest."""

    package: str
    template: str  # it defines `numbers`, the `place` of a row in each loop, and `done` and `k` for an element
    offset_type: str
    fixes_tensors: bool  # the source says which tensors it takes, where otherwise its arguments do


class _AccessForm(NamedTuple):
    name: str
    c_type: str
    step: int | None  # the innermost stride, if it is 0 or 1
    tensor: int | None


class Form(NamedTuple):
    """Holds the parts of a nest that its source depends on. Nests of equal form share their compiled code."""

    rank: int
    accesses: tuple[_AccessForm, ...]
    numbers: tuple[str, ...]
    indices: int
    statement: str
    is_ordered: bool
    unless_in_place: bool

    @staticmethod
    def of(nest: Nest, language: Language) -> Form:
        accesses = (
            _AccessForm(
                name,
                x.c_type,
                int(x.strides[-1]) if x.strides[-1] in (0, 1) else None,
                x.tensor if language.fixes_tensors else None,
            )
            for name, x in nest.accesses.items()
        )
        flags = nest.is_ordered, nest.unless_in_place
        return Form(len(nest.sizes), tuple(accesses), tuple(nest.numbers), len(nest.indices), nest.statement, *flags)

    @property
    def argument_count(self) -> int:
        return self.rank + len(self.accesses) * (2 + self.rank) + len(self.numbers) + 2 * self.indices


def arguments_of(nest: Nest) -> list[Dim]:
    """Return the numbers that a nest's function is called with.

    They are the loops' sizes; each access's tensor, offset and strides; the nest's `numbers`; and the size and stride
    of each indexed axis.
    """
    of_accesses = (n for x in nest.accesses.values() for n in (x.tensor, x.offset, *x.strides))
    return [*nest.sizes, *of_accesses, *nest.numbers.values(), *itertools.chain(*nest.indices)]


def rendered(form: Form, number: int, language: Language) -> str:
    """Return the function for one nest of a kernel. It reads its arguments in the order of `arguments_of`.

    `number` is the nest's place in the kernel, and ends the function's name.
    """
    arguments, integer = (f"numbers[{index}]" for index in itertools.count()), language.offset_type
    constants, row, element, meanings = list[str](), list[str](), list[str](), {"position": "(done + k)"}
    for name, type, step, fixed in form.accesses:
        tensor, offset, *strides = itertools.islice(arguments, 2 + form.rank)
        address = f"call->arguments[{tensor if fixed is None else fixed}]"
        constants.append(f"{type} *const {name}_first = ({type} *){address} + {offset};")
        constants.append(f"const {integer} {name}_step = {strides[-1] if step is None else step};")
        start = " + ".join(f"place[{axis}] * ({integer}){stride}" for axis, stride in enumerate(strides))
        row.append(f"{type} *const {name}_row = {name}_first + ({start});")
        if step == 0 and not form.indices:  # so that what depends on it alone leaves the innermost loop
            row.append(f"const {type} {name} = *{name}_row;")
        else:
            meanings[name] = f"{name}_row[k * {name}_step]"
    of_indices = (f"{word}{j}" for j in range(form.indices) for word in ("size", "stride"))
    constants += [f"const Int {name} = {next(arguments)};" for name in (*form.numbers, *of_indices)]
    constants += ["if (x_first == y_first) return;"] * form.unless_in_place
    varies_in_row = any(x.name == "i" and x.step != 0 for x in form.accesses)
    if form.indices:
        first = "k * i_step + " * varies_in_row
        at = " + ".join(f"checked_index(call, i_row[{first}{j}], size{j}) * stride{j}" for j in range(form.indices))
        (element if varies_in_row else row).append(f"const Int at = {at};")
    element.append(re.sub(r"\w+", lambda word: meanings.get(word[0], word[0]), form.statement))
    return string.Template(read_template(language.package, language.template)).substitute(
        number=number,
        rank=form.rank,
        constants="\n".join(indented(constants)),
        row="\n".join(indented(row, 2)),
        independent="" if varies_in_row else "INDEPENDENT",
        element="\n".join(indented(element, 3)),
    )
