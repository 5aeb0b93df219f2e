"""Renders loop nests as C: the kernel of an op that is not fused, such as a gather or a sum of integers."""

from __future__ import annotations

import itertools
import re
import string
from functools import lru_cache
from typing import NamedTuple

from graphc.ir import Dim, Node
from graphc.ir.target import GeneratedKernel
from graphc.targets.cpu.template import template_text
from graphc.targets.fusion.loop_nests import Nest, merged, nests_of
from graphc.targets.fusion.rendering import indented


class _Form(NamedTuple):
    """All of a nest that its source depends on."""

    rank: int
    accesses: tuple[tuple[str, str, int | None], ...]  # the name, the type, and the innermost stride if it is 0 or 1
    numbers: tuple[str, ...]
    indices: int
    statement: str
    is_ordered: bool
    unless_in_place: bool


def loop_kernel(node: Node) -> GeneratedKernel | None:
    """Return the node's kernel, or None if no nests are known for it."""
    if (described := nests_of(node)) is None:
        return None
    nests = [merged(nest) for nest in described]
    # A concatenation may have thousands of operands, whose nests differ only in their numbers.
    runs = [(form, list(group)) for form, group in itertools.groupby(nests, _form_of)]
    numbers = [n for _, group in runs for n in (len(group), *(n for nest in group for n in _numbers_of(nest)))]
    return GeneratedKernel(_source(tuple(form for form, _ in runs), len(node.inputs) + 1), tuple(numbers), 0)


def _form_of(nest: Nest) -> _Form:
    steps = ((name, x.c_type, x.strides[-1]) for name, x in nest.accesses.items())
    accesses = tuple((name, type, int(step) if step in (0, 1) else None) for name, type, step in steps)
    flags = nest.is_ordered, nest.unless_in_place
    return _Form(len(nest.sizes), accesses, tuple(nest.numbers), len(nest.indices), nest.statement, *flags)


def _numbers_of(nest: Nest) -> list[Dim]:
    """Return a nest's arguments: its sizes, each access's tensor, offset and strides, its numbers and its indices'."""
    of_accesses = (n for x in nest.accesses.values() for n in (x.tensor, x.offset, *x.strides))
    return [*nest.sizes, *of_accesses, *nest.numbers.values(), *itertools.chain(*nest.indices)]


@lru_cache(1024)
def _source(forms: tuple[_Form, ...], tensors: int) -> str:
    lines = [f"const Int *next = call->arguments + {tensors};"]
    for number, form in enumerate(forms):
        length = form.rank + len(form.accesses) * (2 + form.rank) + len(form.numbers) + 2 * form.indices
        lines.append(f"next = run_nests(call, KERNEL_task{number}, next, {form.rank}, {length}, {form.is_ordered:d});")
    tasks = (_task(form, number) for number, form in enumerate(forms))
    return "\n".join([*tasks, "void KERNEL(const Call *call) {", *indented(lines), "}", ""])


def _task(form: _Form, number: int) -> str:
    """Render one nest. It reads its arguments in the order of `_numbers_of`."""
    arguments = (f"numbers[{index}]" for index in itertools.count())
    constants, row, element, meanings = list[str](), list[str](), list[str](), {"position": "(done + k)"}
    for name, type, step in form.accesses:
        tensor, offset, *strides = itertools.islice(arguments, 2 + form.rank)
        constants.append(f"{type} *const {name}_first = ({type} *)call->arguments[{tensor}] + {offset};")
        constants.append(f"const Int {name}_step = {strides[-1] if step is None else step};")
        start = " + ".join(f"place[{axis}] * {stride}" for axis, stride in enumerate(strides))
        row.append(f"{type} *const {name}_row = {name}_first + {start};")
        meanings[name] = f"{name}_row[k * {name}_step]"
    of_indices = (f"{word}{j}" for j in range(form.indices) for word in ("size", "stride"))
    constants += [f"const Int {name} = {next(arguments)};" for name in (*form.numbers, *of_indices)]
    constants += ["if (x_first == y_first) return;"] * form.unless_in_place
    varies_in_row = any(name == "i" and step != 0 for name, _, step in form.accesses)
    if form.indices:
        first = "k * i_step + " * varies_in_row
        at = " + ".join(f"checked_index(call, i_row[{first}{j}], size{j}) * stride{j}" for j in range(form.indices))
        (element if varies_in_row else row).append(f"const Int at = {at};")
    element.append(re.sub(r"\w+", lambda word: meanings.get(word[0], word[0]), form.statement))
    return string.Template(template_text("nest.c")).substitute(
        number=number,
        rank=form.rank,
        constants="\n".join(indented(constants)),
        row="\n".join(indented(row, 2)),
        independent="" if varies_in_row else "INDEPENDENT",
        element="\n".join(indented(element, 3)),
    )
