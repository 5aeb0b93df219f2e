"""Writes the header that a library's caller includes."""

from __future__ import annotations

from graphc.building.c_text import expression, from_template
from graphc.building.interface import ERRORS, Interface, Setting, Tensor
from graphc.building.memory import MemoryBytes
from graphc.ir import bf16, boolean, f16

ELEMENT_NOTES = {f16: ", the bits of float16", bf16: ", the bits of bfloat16", boolean: ", each 0 or 1"}


def header_text(
    interface: Interface, memory: MemoryBytes, weights_bytes: int, resident_bytes: int, links_weights: bool
) -> str:
    """Return the text of `<name>.h`.

    `weights_bytes` is the size of the weights file, and `resident_bytes` counts the weights that stay in a process's
    memory.
    """
    name, prefix, sizes = interface.name, interface.name.upper(), interface.sizes
    counts = {f"{word}_bound": sizes.bounds[size] for size, word in interface.size_identifiers.items()}
    tensors = [*interface.inputs, *(each.tensor for each in interface.settings), *interface.outputs]
    counts |= {f"{x.identifier}_elements": sizes.at_bounds(x.type.size) for x in tensors}
    arguments = [f"{word}: from 1 to {sizes.bounds[size]}" for size, word in interface.size_identifiers.items()]
    arguments += [_described(interface, x, "in") for x in interface.inputs]
    arguments += [_described(interface, x, "out") for x in interface.outputs]
    further = [_setter(interface, each) for each in interface.settings]
    further += [from_template("public_step.h", name=name)] * interface.trains
    if links_weights:
        further.append(f"\n// The weights, which are linked in.\nextern const unsigned char {name}_weights[];\n")
    return from_template(
        "public.h",
        name=name,
        NAME=prefix,
        weights_bytes=weights_bytes,
        resident_bytes=resident_bytes,
        memory_bytes=memory.fixed,
        thread_bytes=memory.for_each_thread,
        counts="".join(f"#define {prefix}_{word.upper()} {count}\n" for word, count in counts.items()),
        errors="".join(f"  {prefix}_{error},{f'  // {text}' * bool(text)}\n" for error, text in ERRORS.items()),
        linked_note=" With a path of NULL, it takes the weights that are linked in." * links_weights,
        run_summary="Takes a training step, whose outputs are from before it."
        if interface.trains
        else "Runs the model.",
        arguments="\n".join(f"//   {line}" for line in arguments),
        parameters=", ".join([f"{name} *", *(type + word for type, word in interface.parameters())]),
        further="".join(further),
    )


def _shape(interface: Interface, x: Tensor) -> str:
    sizes = ", ".join(expression(dim, interface.size_identifiers) for dim in x.type.shape)
    return (f"[{sizes}]" if sizes else "one element") + ELEMENT_NOTES.get(x.type.dtype, "")


def _described(interface: Interface, x: Tensor, direction: str) -> str:
    return f"{x.identifier}: {direction}, {_shape(interface, x)}"


def _setter(interface: Interface, setting: Setting) -> str:
    """Return the header's comment and declaration for the function that sets an input with a default."""
    x = setting.tensor
    what = "a learning rate" if setting.is_rate else "an input that has a default"
    first = "It must be set before the first." if setting.must_be_set else f"It has {_shape(interface, x)}."
    if not setting.must_be_set and not x.type.rank:
        first = f"It starts as {float(setting.first_value.load()):g}."
    parameter = f"const {x.c_type} *{x.identifier}" if x.type.rank else f"{x.c_type} {x.identifier}"
    declaration = f"int {interface.setter(setting)}({interface.name} *, {parameter});"
    return f"\n// Sets {what}, for all later runs. {first}\n{declaration}\n"
