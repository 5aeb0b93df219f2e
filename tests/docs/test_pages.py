"""Every code block in the README and the docs runs, as does the example in each command's help."""

import doctest
import gzip
import inspect
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.cli.main import app
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from tests.helpers import EXAMPLES, ROOT, cli, environment, normal
from tools import generate_docs

pytestmark = pytest.mark.usefixtures("quick_compiler")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDE = ROOT / "docs/contributing.md"  # its blocks change the project, so they run in a copy
TUTORIAL, DEPLOYING = ROOT / "docs/tutorial.md", ROOT / "docs/deploying.md"  # their blocks build on each other
SMALL = "model net[N](image: f32[N, 1, 8, 8]) -> y { return image |> flatten() |> linear(16) |> relu() |> linear(10) }"


def blocks(page, language=r"\w*"):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [text for name, text in found if re.fullmatch(language, name)]


def pages_with(language):
    pages = [page for page in PAGES if page not in (GUIDE, TUTORIAL, DEPLOYING) and blocks(page, language)]
    marks = dict.fromkeys(["parallel.md", "pytorch.md", "README.md"], pytest.mark.peers)  # they need MPI, and PyTorch
    marks |= {name: [pytest.mark.peers, pytest.mark.optimized] for name in ("onnx.md", "huggingface.md")}  # real models
    return pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=marks.get(p.name, ())) for p in pages])


def shell(script, **options):
    env = environment(Path.cwd()) | {
        "PATH": f"{Path('bin').resolve()}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    }
    result = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def users_files(folder):
    """Small stand-ins for the files that the docs speak of."""
    (folder / "net.dsl").write_text(SMALL)
    model = gc.load("net.dsl")
    gc.export(model, "net.onnx")
    gc.export(model, "model.onnx")
    gc.compile(model, "cpu", train=gc.Train()).save_checkpoint("model.safetensors")
    np.save("x.npy", normal(64, 1, 8, 8))
    np.save("calibration.npy", normal(8, 1, 8, 8))
    np.save("y.npy", np.arange(64) % 10)
    for name in "out", "bin", "fashion-mnist":
        (folder / name).mkdir()
    pixels, labels = np.random.default_rng(0).integers(0, 256, (32, 28, 28), "u1"), np.arange(32, dtype="u1") % 10
    for part, short in ("train", "train"), ("test", "t10k"):
        np.savez(f"out/{part}.npz", image=pixels[:, None] / 255, label=labels)
        for kind, x in ("images-idx3", pixels), ("labels-idx1", labels):
            data = bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.tobytes()
            (folder / f"fashion-mnist/{short}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))
    (folder / "bin/graphc").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m graphc "$@"\n')
    (folder / "bin/graphc").chmod(0o755)
    for name in "examples", "graphc", "tools":
        (folder / name).symlink_to(ROOT / name)


def test_each_block_is_of_a_kind_that_runs():
    for page in PAGES:
        kinds = {GUIDE: "python|gir|sh", TUTORIAL: "dsl|python|c|sh", DEPLOYING: "python|c|sh"}.get(
            page, "dsl|python|gir|sh|console"
        )
        assert blocks(page) == blocks(page, kinds), page


@pages_with("dsl|python|gir")
def test_models_and_programs(page, folder):
    (folder / "examples").symlink_to(EXAMPLES)
    for text in blocks(page, "dsl"):
        (folder / "net.dsl").write_text(text, "utf-8")
        assert gc.compile(gc.load("net.dsl"), "cpu").report.total_bytes > 0
    for text in blocks(page, "gir"):
        assert format_graph(parse_graph(text)) == text
    names = {}
    for text in blocks(page, "python"):
        exec(compile(text, page.name, "exec"), names)


@pages_with("console")
def test_commands_print_what_the_page_shows(page, folder, capsys):
    (folder / "net.dsl").write_text(blocks(page, "dsl")[0], "utf-8")
    for block in blocks(page, "console"):
        command, _, shown = block.partition("\n")
        printed = cli(capsys, *command.removeprefix("$ graphc ").split()).out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), f"{command}\n{printed}"


@pytest.mark.peers
@pages_with("sh")
def test_commands(page, users_files):
    for script in blocks(page, "sh"):
        if script.startswith("tools/"):  # these install and run the tests, so CI itself calls them
            called = [line.split()[0] for line in (ROOT / ".ci/run").read_text().splitlines() if line]
            assert {line.split()[0] for line in script.splitlines()} <= set(called)
        else:
            shell(script.replace("/usr/share/datasets/", "").replace("-hosts a,b", "-hosts localhost"))


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_the_example_in_the_help(command, users_files, capsys):
    example = re.search(r"Example: graphc (.*?)\n\n", cli(capsys, command, "--help").out, re.DOTALL)[1].split()
    result = cli(capsys, *example)
    assert example[0] == command and result.status == 0, result.err


@pytest.mark.peers
def test_the_tutorial(users_files):
    for text in blocks(TUTORIAL, "dsl|c"):
        Path(text.split()[1]).write_text(text)
    printed, names = shell("".join(blocks(TUTORIAL, "sh")).replace("/usr/share/datasets/", "")), {}
    exec("".join(blocks(TUTORIAL, "python")).replace("/usr/share/datasets/", ""), names)
    assert [*map(int, re.findall(r"^class (\d)$", printed, re.MULTILINE))] == names["classes"][:5].tolist()


@pytest.mark.peers
def test_the_reference_has_each_public_name_and_its_examples_run(users_files):
    public = [name for name in gc.__all__ if inspect.isclass(x := getattr(gc, name)) or inspect.isfunction(x)]
    assert sorted(re.findall(r"::: graphc\.(\w+)", (ROOT / "docs/reference.md").read_text())) == sorted(public)
    examples = [x for name in public for x in re.findall(r"```python\n(.*?)```", getattr(gc, name).__doc__, re.DOTALL)]
    assert len(examples) > 25
    for text in examples:
        model = gc.load("net.dsl")
        given = {"model": model, "step": gc.compile(model, train=gc.Train()), "images": np.load("x.npy")}
        exec(textwrap.dedent(text), given | {"gc": gc, "labels": np.load("y.npy")})


@pytest.mark.peers
def test_from_a_module_to_c_programs(users_files):
    names = {}
    for text in blocks(DEPLOYING, "c"):
        Path(text.split()[1]).write_text(text)
    exec("".join(blocks(DEPLOYING, "python")), names)
    printed = re.search(r"the first score is (\S+)", shell("".join(blocks(DEPLOYING, "sh"))))[1]
    assert float(printed) == pytest.approx(names["module"](names["torch"].zeros(1, 3, 8, 8))[0, 0].item(), abs=1e-6)
    models = (gc.load("net.dsl", weights=weights) for weights in (None, "trained.safetensors"))
    before, after = (gc.compile(model).run({"image": np.zeros((1, 1, 8, 8))})["y"][0] for model in models)
    assert (after - before).argmax() == 0  # the class of all of its labels


@pytest.mark.sweep
def test_the_guide_adds_an_op_and_a_pass(folder):
    for name in "graphc", "frontend", "passes", "tests", "tools", "docs":
        shutil.copytree(ROOT / name, name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, "utf-8")
    printed = shell("".join(blocks(GUIDE, "sh")).replace("tools/test ", "python -m pytest -q "))
    assert re.findall(r"(\d+) passed", printed) == ["12", "3"] and "- `softsign(" in Path("docs/ops.md").read_text()
    assert Path("tests/golden/drop-double-abs/twice.gir").read_text().partition("expected")[2].count("abs(") == 1
    Path("net.dsl").write_text("model m(x: f32[4]) -> y { return softsign(abs(abs(x))) }")
    assert "drop-double-abs" in shell("python -m graphc compile net.dsl --verify")


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\(([\w./]*)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        ):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_op_table_is_current():
    assert generate_docs.PAGE.read_text("utf-8").startswith(generate_docs.page() + generate_docs.PYTORCH), (
        "run: python -m tools.generate_docs"
    )
