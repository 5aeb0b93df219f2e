"""`graphc opt` runs single passes on a model or on IR text, and prints the result."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphc import limits
from graphc.cli import flags, output
from graphc.cli.output import say_lines
from graphc.support.files import check_output, read_text, write_text


def opt(
    source: Annotated[Path, Argument(help="A .dsl or .onnx model, or IR text in a .gir file.", show_default=False)],
    passes: Annotated[str, Option(metavar="A,B", help="The passes to run, in order.")] = "",
    out: Annotated[Path | None, Option("--output", "-o", help="Write the result here.")] = None,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    target: Annotated[flags.TargetName, Option(help="Whose tables the passes go by.")] = "portable",
    cpu: Annotated[str, Option(metavar="NAME", help="Schedule for this kind of CPU, such as zen4.")] = "",
    training: Annotated[bool, Option("--training", help="Trace the model in training mode.")] = False,
    print_after_all: Annotated[bool, Option("--print-after-all", help="Print the graph after each pass.")] = False,
    origins: Annotated[bool, Option("--origins", help="Print each node's scope and source line.")] = False,
    explain: flags.Explain = False,
) -> None:
    """Run single passes and print the IR. In inference, a model's unwritten variables are frozen first.

    Example: graphc opt net.dsl --passes fold-bn,fold-constants
    """
    from graphc.driver.compiling.inspection import read_graph
    from graphc.ir import Graph
    from graphc.ir.parser import parse_graph
    from graphc.ir.printer import format_graph
    from graphc.passes.pipelines import Pipeline
    from graphc.targets import target_named

    if out:
        check_output(out, source, weights, contents="a graph's text")
    sizes = flags.sizes(dim)
    if source.suffix.lower() == ".gir":
        graph = parse_graph(read_text(source, limits.IR_BYTES), str(source))
    else:
        graph = read_graph(flags.load_model(source, weights, sizes, sets, 0), training)
    pipeline = Pipeline(target=target_named(target, generating_threads=1, cpu_name=cpu))
    graph = graph.bind(sizes)
    text = format_graph(graph, origins)
    for name, result in pipeline.by_name(graph, [name.strip() for name in passes.split(",") if name.strip()]):
        text = format_graph(result, origins) if isinstance(result, Graph) else result.format()
        if print_after_all:
            say_lines(f"# after {name}\n{text}")
    if out:
        write_text(out, text)
    elif not (print_after_all and pipeline.logs):
        say_lines(text.rstrip())
    if explain:
        for log in pipeline.logs:
            for reason in log.declined:
                output.note(f"{log.name} declined {reason}")
