"""Past a limit the refusal is located, and comes within a cap on memory and processor time."""

import json
import re
import subprocess
import sys

import onnx
import pytest

import graphc as gc
from graphc import limits
from graphc.frontend.language import work
from graphc.frontend.model import definition_of
from graphc.ir import Lazy
from tests.helpers import ROOT, environment, load_text

HEAD = "model m[N](x: f32[N, 4, 4, 4]) -> y {\n"
TWICE = "def twice(x, n) { if n == 0 { return relu(x) }; return twice(twice(x, n - 1), n - 1) }"
PAST = {
    "brackets": ("return " + "(" * 100_000 + "x" + ")" * 100_000, "too many brackets"),
    "blocks": ("if true { " * 300 + "return x" + " }" * 300, "too many brackets"),
    "signs": ("return " + "-" * 5000 + "x", "nested too deeply"),
    "turns": ("for i in range(1000000) { for j in range(1000000) { } }", "too many statements and loop turns"),
    "arithmetic": ("for i in range(100000) { a = sum(range(1000000)) }", "too many operations"),
    "nodes": ("for i in range(100000) { x = variance(x, 1, true, true) }", "too many nodes"),
    "nested nodes": ("for i in range(30) { for j in range(10000) { x = relu(x) } }", "too many nodes"),
    "layers": ("for i in range(10 ** 5) { x = conv2d(x, 4, 1) as c{i}; if i % 2 { x = relu(x) } }", "too many nodes"),
    "calls": ("x = twice(x, 40)", "too many statements and loop turns"),
    "range": ("a = range(10 ** 30)", "too many items in a list"),
    "piped range": ("a = 3000000 |> range() |> len()", "too many items in a list"),
    "first value": ("state c: i64[1] = 1e30", "cannot initialize 'c'"),
    "doubled list": ("a = [1]; for i in range(100) { a = [a, a] }", "too many items in a list"),
    "repeated list": ("a = prod([[1], 10 ** 6, 10 ** 6])", "too many items in a list"),
    "deep list": ("a = []; for i in range(100000) { a = [a] }", "too many lists inside"),
    "string": ("a = 'a'; for i in range(100) { a += a }", "too many characters"),
    "product": ("a = prod([2 ** 255] * 1000000)", "too many bits"),
    "rounding": ("a = 1 / round(5, -10 ** 70)", "division by zero"),
    "dimension": ("a = N; for i in range(100) { a *= a }", "too many factors"),
    "rank": ("return reshape(x, [-1] + [1] * 64)", "too many axes"),
    "tensor": ("return linear(x, 10 ** 15)", "too many elements"),
    "empty tensor": ("return full([0, 2 ** 70], 1)", "too many elements"),
    "resize": ("return resize(x, [10 ** 10, 1])", "too many indices"),
    "pad": ("return pad(x, [10 ** 10], [0], 'edge')", "too many indices"),
    "pieces": ("a = split(full([10 ** 10], 1), 10 ** 10)", "too many pieces"),
}


SCRIPT = """
import json, resource, sys, graphc as gc
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
errors = {}
for name in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 10, -1))
    try:
        gc.load(name + ".dsl")
    except gc.GraphcError as error:
        errors[name] = str(error)
print(json.dumps(errors))
"""


@pytest.mark.sweep
def test_past_a_limit(folder):
    sources = {name: f"{HEAD}{text} }}; {TWICE}" for name, (text, _) in PAST.items()} | {
        "endless": 'import "/dev/zero"'
    }
    for name, text in sources.items():
        (folder / f"{name}.dsl").write_text(text)
    errors = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, *sources], env=environment()))
    for name, (_, message) in PAST.items():
        assert message in errors[name].partition("\n")[0] and f"--> {name}.dsl:2:" in errors[name]
    assert "/dev/zero is too large: the limit is 4 MiB\n  --> endless.dsl:1:8" in errors["endless"]


def test_chains_and_lattices_of_imports(folder):
    for i in range(150):
        (folder / f"{i}.dsl").write_text(f'import "{i + 1}.dsl"\n' * 2)
    (folder / "150.dsl").write_text("scale = 2")
    with pytest.raises(gc.GraphcError, match=r"too many imports inside one another.*\n.*99\.dsl:1"):
        load_text(folder, f'import "0.dsl"\n{HEAD}return x }}')
    assert load_text(folder, f'import "60.dsl"\n{HEAD}return x * scale }}').outputs


def test_a_constant_that_nests_too_deeply(folder):
    with pytest.raises(gc.GraphcError, match=r"nested too deeply\n.*net\.dsl:1"):
        load_text(folder, f"a = {'-' * 5000}1\n{HEAD}return x }}")


def test_what_lies_within_the_limits_works(folder):
    text = f"""t = range(100000); s = 0
    for i in range(2000) {{ s += t[i] }}
    shape = sum([[N], [-1]], [])
    return reshape({"abs(" * 150}x{")" * 150}, shape) * s + mean(full([2 ** 20, 2 ** 20], 1))"""
    assert str(load_text(folder, f"{HEAD}{text}\n}}").outputs["y"]) == "f32[N, 64]"


@pytest.mark.parametrize(
    "text",
    [
        "for i in range(2000) { if i < 200 { for j in range(10) { x = -x } } }",
        "for i in range(2000) { x = -x if i < 300 else x; x = -x if i < 300 else x }",
        "for i in range(2000) { for j in range(10 * (i < 200)) { x = -x } }",
        "n = 500; for i in range(2000) { for j in range(n) { x = -x }; n = 0 }",
        "for i in range(2000) { x = some(x, 10 * (i < 200)) }",
        "for i in range(2000) { x = early(x, i) }",
        "for i in range(2000) { for j in range(10) { x = -x }; if i == 200 { return x } }",
    ],
)
def test_a_loop_that_slows_down_is_not_refused_for_its_first_turns(folder, monkeypatch, text):
    monkeypatch.setitem(work.LIMITS, "nodes in the unrolled model", 3000)
    definitions = """def some(x, n) { for j in range(n) { x = -x }; return x }
    def early(x, i) { if i > 200 { return x }; return -(-(-x)) }\n"""
    assert load_text(folder, f"{definitions}{HEAD}{text}\nreturn x }}").outputs
    with pytest.raises(gc.GraphcError, match="too many nodes"):  # only foresight knows this lower limit
        load_text(folder, f"{HEAD}for i in range(2000) {{ x = -(-x) }}\nreturn x }}")


def test_a_rehearsal_changes_nothing_in_the_model(folder, monkeypatch, capsys):
    monkeypatch.setitem(work.LIMITS, "nodes in the unrolled model", 1000)
    text = "def deep(x, n) { if n == 0 { return x + 1 }; return deep(deep(x, n - 1), n - 1) }\n" + HEAD
    model = load_text(folder, text + "y = deep(x, 6); print('done'); return y }")
    assert sum(node.op.name == "add" for node in definition_of(model).inference.first.nodes) == 64
    assert capsys.readouterr().err.count("done") == 1
    with pytest.raises(gc.GraphcError, match="too many nodes"):  # only the rehearsal knows this lower limit
        load_text(folder, text + "return deep(x, 10) }")


def test_an_onnx_file_is_counted_before_it_is_traced(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 2)
    text = '<ir_version: 8, opset_import: ["": 18]> g (float x) => (float y) { a = Neg(x) b = Neg(a) y = Neg(b) }'
    with pytest.raises(gc.GraphcError, match="too many nodes in the file"):
        gc.load(onnx.parser.parse_model(text))


def test_the_docs_state_each_limit():
    stated = {}
    for number, unit, name in re.findall(r"\| ([\d,]+)( MiB)? \| `(\w+)` \|", (ROOT / "docs/limits.md").read_text()):
        stated[name] = int(number.replace(",", "")) << (20 if unit else 0)
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper()}


@pytest.mark.parametrize("body", ["batch_norm(linear(x, 2**29))", "linear(x * 3 + 1, 2**30) / 7"])
def test_a_plan_that_is_too_large_is_refused_before_its_weights_are_read(body, tmp_path, monkeypatch):
    (path := tmp_path / "net.dsl").write_text(f"model net(x: f32[2, 512]) -> y {{ return {body} }}")
    monkeypatch.setattr(Lazy, "pieces", lambda *arguments: pytest.fail("a weight was read"))
    with pytest.raises(gc.GraphcError, match="the plan needs"):
        gc.compile(gc.load(path), "cpu")
