"""Makes the CUDA kernel for an op that is not fused, such as a gather or arithmetic on integers."""

from __future__ import annotations

import string
from functools import lru_cache

from graphc.ir import Dim, Node, ceil_div, product
from graphc.ir.dims import minimum
from graphc.ir.target import GeneratedKernel
from graphc.targets.cuda.expressions import THREADS, template_text
from graphc.targets.fusion.loop_nests import is_cube, merged, nests_of
from graphc.targets.fusion.nest_rendering import Form, Language, arguments_of, rendered
from graphc.targets.fusion.rendering import indented
from graphc.targets.fusion.roles import MOST_JOINED

# A GPU copies all of a kernel's arguments to memory if an argument says which of the others to read.
CUDA = Language(__package__, "nest.cu", "int", fixes_tensors=True)
MOST_BLOCKS = 8192


def loop_kernel(node: Node) -> GeneratedKernel | None:
    """Return the kernel of the node's loop nests, or None where the stock kernel stays.

    Views and cubes keep their stock kernels. The trial compiles each node by itself, and would then see no kernel for a
    view, and a different one for a cube.
    """
    is_view = node.op.view(*node.input_types) is not None
    if is_view or is_cube(node) or node.has_empty_value or len(node.inputs) > MOST_JOINED:
        return None
    if (described := nests_of(node)) is None:
        return None
    nests, elements = [merged(nest) for nest in described], list[Dim]()
    for nest in nests:
        if nest.overwrites or not elements:
            elements.append(0)
        elements[-1] += product(nest.sizes)
    launches = ((f"_{number}", minimum(ceil_div(size, THREADS), MOST_BLOCKS)) for number, size in enumerate(elements))
    source = _source(tuple((Form.of(nest, CUDA), nest.overwrites) for nest in nests), len(node.inputs) + 1)
    return GeneratedKernel(source, tuple(n for nest in nests for n in arguments_of(nest)), 0, launches=tuple(launches))


@lru_cache(1024)
def _source(nests: tuple[tuple[Form, bool], ...], tensors: int) -> str:
    """Return the CUDA source for these nests, in a kernel that takes the addresses of `tensors` tensors.

    Each form comes with whether its nest overwrites the one before, and so must start a new launch.
    """
    parts, launches, count = list[str](), list[list[str]](), tensors
    for number, (form, overwrites) in enumerate(nests):
        if overwrites or not launches:
            launches.append([])
        parts.append(rendered(form, number, CUDA))
        launches[-1].append(f"nest{number}(&given, (const Int *)given.arguments + {count});")
        count += form.argument_count
    for number, calls in enumerate(launches):
        parts += [f"ENTRY KERNEL_{number}(const Call given) {{", *indented(calls), "}"]
    return string.Template(template_text("kernel.cu")).substitute(lanes=1, arguments=count, source="\n".join(parts))
