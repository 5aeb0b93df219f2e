"""Write docs/ops.md from the registries: python -m tools.generate_docs"""

import importlib.util
import inspect
from pathlib import Path

import graphc as gc
from graphc.frontend.language.values import show
from graphc.frontend.onnx_import.registry import CONVERTERS

PAGE = Path(__file__).parent.parent / "docs/ops.md"
PYTORCH = "\n## PyTorch ops\n"


def function_row(name):
    function = getattr(gc.nn, name)
    parameters = inspect.signature(function).parameters.values()
    listed = ", ".join(p.name if p.default is p.empty else f"{p.name}={show(p.default)}" for p in parameters)
    note = " ".join((function.__doc__ or "").split())
    return f"| `{name}({listed})` | {note} |"


def onnx_row(name, converter):
    attributes = ", ".join(converter.parameters)
    return f"| {name} | {attributes} | {', '.join(map(str, converter.fixed))} |"


def pytorch_section():
    """Without PyTorch, the section stays as it is."""
    if not importlib.util.find_spec("torch"):
        return "".join(PAGE.read_text("utf-8").partition(PYTORCH)[1:])
    from graphc.torch.ops.complex_numbers import BY_PARTS, COMPLEX_TABLE
    from graphc.torch.table import TABLE

    def listed(names):
        short = sorted({name.partition(".")[0] for name in names if "::" not in name})
        return ", ".join(f"`{name}`" for name in short) + "\n"

    return "\n".join(
        [
            PYTORCH,
            "The [bridge](pytorch.md#how-ops-are-mapped) converts these ATen ops, their forms in place, and each op "
            "that PyTorch decomposes into them.\n",
            listed(TABLE),
            "These take or give complex numbers:\n",
            listed([*COMPLEX_TABLE, *" ".join(BY_PARTS.values()).split()]),
        ]
    )


def page():
    """Return the page up to its section on PyTorch."""
    return "\n".join(
        [
            "# Functions and ops\n",
            "`python -m tools.generate_docs` writes this page from the registries.\n",
            "## Functions\n",
            "Each is callable by this name in the language, and as `gc.nn.<name>` in Python.\n",
            "| function | notes |\n| --- | --- |",
            *map(function_row, dir(gc.nn)),
            "\n## ONNX ops that become graphc's own\n",
            "Any other node stays [opaque](onnx.md#what-becomes-of-a-node). Inputs are counted from 0.\n"
            "Ops that share a converter share its list of attributes.\n",
            "| op | attributes | inputs that must be known at compile time |\n| --- | --- | --- |",
            *(onnx_row(name, converter) for name, converter in sorted(CONVERTERS.items())),
            "",
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page() + pytorch_section(), "utf-8")
