"""Makes the CPU's kernel for an op that is not fused, such as a gather or a sum of integers.

With these kernels, a plan that has no opaque node is one table of calls. Their sizes and strides are arguments, so each
is compiled once for all tensors of its types.
"""

from __future__ import annotations

import itertools
from functools import lru_cache

from graphc.ir import Node
from graphc.ir.target import GeneratedKernel
from graphc.targets.cpu.plain_windows import window_kernel
from graphc.targets.cpu.typed_templates import typed_kernel
from graphc.targets.fusion.loop_nests import merged, nests_of
from graphc.targets.fusion.nest_rendering import Form, Language, arguments_of, rendered
from graphc.targets.fusion.rendering import indented

C = Language(__package__, "nest.c", "Int", fixes_tensors=False)


def loop_kernel(node: Node) -> GeneratedKernel | None:
    """Return the kernel of the node's loop nests, of a typed template or of a plain window; None if none takes it."""
    if (described := nests_of(node)) is None:
        return typed_kernel(node) or window_kernel(node)
    # A concatenation may have thousands of operands, whose nests differ only in their numbers.
    groups = itertools.groupby(map(merged, described), lambda nest: Form.of(nest, C))
    runs = [(form, list(group)) for form, group in groups]
    numbers = [n for _, group in runs for n in (len(group), *(n for nest in group for n in arguments_of(nest)))]
    return GeneratedKernel(_source(tuple(form for form, _ in runs), len(node.inputs) + 1), tuple(numbers), 0)


@lru_cache(1024)
def _source(forms: tuple[Form, ...], tensors: int) -> str:
    """Return the C of a kernel that runs nests of these forms in turn, and takes the addresses of `tensors` tensors."""
    lines = [f"const Int *next = call->arguments + {tensors};"]
    for number, form in enumerate(forms):
        shape = f"{form.rank}, {form.argument_count}, {form.is_ordered:d}"
        lines.append(f"next = run_nests(call, KERNEL_task{number}, next, {shape});")
    tasks = (rendered(form, number, C) for number, form in enumerate(forms))
    return "\n".join([*tasks, "void KERNEL(const Call *call) {", *indented(lines), "}", ""])
