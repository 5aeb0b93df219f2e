"""The language and the IR's text form."""

import inspect
import re
from pathlib import Path

import graphc as gc
from graphc import limits
from graphc.frontend.language.values import BUILTINS
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.passes.pipelines import Pipeline
from graphc.passes.registry import PASSES
from graphc.support.files import read_text
from tools.fuzz.exercise import ROOT, exercise
from tools.fuzz.mutations import integer, mutate_bytes, mutate_text
from tools.fuzz.random_programs import random_program

HEAD = "model m[N](x: f32[N, 4, 6, 6], v: f32[N, 4], k: i64[N], e: f32[0, 3]) -> y"
TENSORS = ["x", "x", "x", "v", "k", "e", "(v > 0)", "x[0]", "sum(x)"]
WORDS = ["N", "true", "none", "inf", "0.5", "-1e30", "1e999", "f32", "i32", "bool", '"same"', '"reflect"', '"linear"']
WORDS += ['""', "normal()", "x.shape", "2 ** 255", "[]"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "@", "==", "<", "and", "or", "after", "if x.rank else"]


def expression(rng, depth):
    def inner():
        return expression(rng, depth - 1)

    match rng.randrange(10 if depth > 0 else 5):
        case 0 | 1 | 2:
            return str(integer(rng))
        case 3:
            return rng.choice(WORDS)
        case 4:
            return rng.choice(TENSORS)
        case 5 | 6:
            return f"[{', '.join(expression(rng, depth - rng.choice([1, 9])) for _ in range(rng.randrange(5)))}]"
        case 7:
            return f"({inner()} {rng.choice(OPERATORS)} {inner()})"
        case 8:
            return f"{rng.choice([inner(), 'x'])}[{':'.join(inner() for _ in range(rng.randint(1, 3)))}]"
    return f"{rng.choice(list(BUILTINS))}({', '.join(inner() for _ in range(rng.randint(1, 2)))})"


def call(rng):
    """A library function with arguments of any kind."""
    name = rng.choice(dir(gc.nn))
    parameters = list(inspect.signature(getattr(gc.nn, name)).parameters.values())[1:]
    given = [f"{p.name}={expression(rng, 1)}" for p in parameters if p.default is p.empty or rng.random() < 0.2]
    return f"{name}({', '.join([rng.choice([*TENSORS, expression(rng, 2)]), *given])})"


def write(rng, path, text):
    data = text.encode()
    Path(path).write_bytes(mutate_bytes(rng, data) if rng.random() < 0.05 else data)


def fuzz_language():
    seeds = [path.read_text() for path in sorted(ROOT.glob("tests/golden/*/*.dsl"))]
    seeds = [text.partition("# ---- expected")[0] for text in seeds]
    seeds += [(ROOT / f"examples/{name}.dsl").read_text() for name in ("bn_prelu", "fashion", "mlp")] * 3
    seeds += re.findall(r"```dsl\n(.*?)```", "".join(p.read_text() for p in sorted(ROOT.glob("docs/*.md"))), re.DOTALL)

    def case(rng):
        kind = rng.random()
        if kind < 0.4:
            text = mutate_text(rng, rng.choice(seeds), seeds)
        elif kind < 0.43:
            text = mutate_text(rng, random_program(rng, 3)[0], seeds)
        elif kind < 0.85:
            text = f"{HEAD} {{ return {call(rng)} }}"
        elif kind < 0.92:
            text = f"{HEAD} {{ param w: f32[{expression(rng, 1)}] = {rng.choice([call(rng), expression(rng, 2)])}; return w }}"  # noqa: E501
        else:
            text = f"{HEAD} {{ return v * {expression(rng, 3)} }}"
        write(rng, "net.dsl", text)
        exercise(rng, gc.load("net.dsl", {"N": 2}))

    return case


def with_types_mended(path):
    """One changed size makes every later type wrong, and the verifier would then be all that is tried."""
    while True:
        text = read_text(path, limits.IR_BYTES)
        try:
            return parse_graph(text, path.name)
        except gc.GraphcError as error:
            found = re.fullmatch(r"the type of this \w+ is (.*), not (.*)", error.message)
            if not found or found[2] not in error.location.text:
                raise
            path.write_text(text.replace(error.location.text, error.location.text.replace(found[2], found[1])))


def fuzz_ir():
    texts = (path.read_text() for path in sorted(ROOT.glob("tests/golden/*/*.gir")))
    seeds = [graph for text in texts for graph in re.findall(r"^graph .*?^}", text, re.DOTALL | re.MULTILINE)]
    seeds = [graph for graph in seeds if len(graph) < 6000]

    def case(rng):
        write(rng, "net.gir", mutate_text(rng, rng.choice(seeds), seeds))
        graph = with_types_mended(Path("net.gir"))
        text = format_graph(graph, origins=True)
        assert format_graph(parse_graph(text), origins=True) == text
        if sum(node.type.nbytes for node in graph.nodes if node.type.is_static) < 1 << 26:
            names = rng.sample(list(PASSES), 3)
            Path("passes.txt").write_text(",".join(names))
            list(Pipeline().by_name(graph, names))

    return case
