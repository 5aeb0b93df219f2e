"""Write docs/ops.md from the registries: python -m tools.generate_docs"""

import importlib.util
import inspect
from pathlib import Path

import graphc as gc
from graphc.frontend.language.values import show
from graphc.frontend.onnx_import.registry import CONVERTERS

PAGE = Path(__file__).parent.parent / "docs/ops.md"
PYTORCH = "\n## PyTorch ops\n"


def function_item(name):
    function = getattr(gc.nn, name)
    parameters = inspect.signature(function).parameters.values()
    listed = ", ".join(p.name if p.default is p.empty else f"{p.name}={show(p.default)}" for p in parameters)
    return " ".join([f"- `{name}({listed})`", *(function.__doc__ or "").split()])


def onnx_ops(is_fixed):
    return ", ".join(f"`{name}`" for name, converter in sorted(CONVERTERS.items()) if bool(converter.fixed) == is_fixed)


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
            "The [bridge](pytorch.md) converts these ATen ops, their forms in place, and each op "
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
            *map(function_item, dir(gc.nn)),
            "\n## ONNX ops\n",
            "These ops become graphc's own. Any other, or one with an attribute that graphc lacks, stays "
            "[opaque](onnx.md#what-becomes-of-a-node).\n",
            onnx_ops(is_fixed=False),
            "\nSo do these, where their shapes, axes and counts are known at compile time:\n",
            onnx_ops(is_fixed=True),
            "",
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page() + pytorch_section(), "utf-8")
