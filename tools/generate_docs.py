"""Write docs/ops.md from the registries: python -m tools.generate_docs"""

import inspect
from pathlib import Path

import graphc as gc
from graphc.frontend.language.values import show
from graphc.frontend.onnx_import.registry import CONVERTERS

PAGE = Path(__file__).parent.parent / "docs/ops.md"


def function_row(name):
    function = getattr(gc.nn, name)
    parameters = inspect.signature(function).parameters.values()
    listed = ", ".join(p.name if p.default is p.empty else f"{p.name}={show(p.default)}" for p in parameters)
    note = " ".join((function.__doc__ or "").split())
    return f"| `{name}({listed})` | {note} |"


def onnx_row(name, converter):
    attributes = ", ".join(converter.parameters)
    return f"| {name} | {attributes} | {', '.join(map(str, converter.fixed))} |"


def page():
    return "\n".join(
        [
            "# Functions and ONNX ops\n",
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
    PAGE.write_text(page(), "utf-8")
