"""The cache of programs: what it serves, what it must not, and its limit, switch and command."""

import io
import json
import os
import warnings

import numpy as np
import pytest

import graphc as gc
from graphc.driver.compiling import program_cache
from graphc.ir.encoding import Encoder, decode
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.passes.pipelines import Pipeline
from graphc.runtime import cache
from graphc.support import progress
from tests.helpers import ROOT, assert_close, assert_same, cli, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture
def lowerings(monkeypatch, tmp_path):
    """Turns the cache on, in an empty folder. It grows by one each time that a graph is lowered or planned."""
    monkeypatch.setattr(program_cache, "cache", cache)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls = []
    for name in "lower", "plan":
        method = getattr(Pipeline, name)
        monkeypatch.setattr(Pipeline, name, lambda *a, method=method, **k: calls.append(method) or method(*a, **k))
    return calls


def net(b, slope=0.1):
    x = gc.nn.batch_norm(gc.nn.conv2d(b.input("x", gc.f32["N", 8, 12, 12]), 40, 3, pad=1))
    return gc.nn.linear(gc.nn.flatten(gc.nn.resize(gc.nn.leaky_relu(x, slope), [7, 7])), 40)


def results(train=None, seed=0, slope=0.1, **options):
    program = gc.compile(gc.load(net, {"N": 8}, options={"slope": slope}, seed=seed), "cpu", train=train, **options)
    feeds = [{"x": normal(n, 8, 12, 12)} | ({"label": np.arange(n)} if train else {}) for n in (8, 11)]
    return {f"{name} {i}": y for i, each in enumerate(feeds) for name, y in program.run(each).items()} | {"bytes": np.array(program.report.total_bytes)}  # fmt: skip


def entries():
    return sorted((cache.root() / "programs").iterdir())


@pytest.mark.parametrize("train", [None, gc.Train(optimizer=gc.Adam())])
def test_a_second_compile_runs_no_lowering_and_takes_other_weights(lowerings, monkeypatch, train):
    first, count = results(train), len(lowerings)
    assert_same(results(train), first)
    other = results(train, seed=1)
    assert len(lowerings) == count == 4
    monkeypatch.setenv("GRAPHC_CACHE", "off")
    assert_same(results(train, seed=1), other)
    assert len(lowerings) == 8 and not np.allclose(first["output 0"], other["output 0"])


@pytest.mark.parametrize(
    "change",
    [{"slope": 0.2}, {"precision": "bf16"}, {"disable": ["fuse"]}, {"kernels": "generated"}, {"memory_budget": "1GiB"}],
    ids=lambda change: next(iter(change)),
)
def test_another_graph_or_option_has_another_entry(lowerings, change):
    results(kernels="stock")
    count = len(entries())
    results(**{"kernels": "stock"} | change)
    assert len(entries()) > count


def test_another_version_has_another_entry(lowerings, monkeypatch):
    results(kernels="stock")
    monkeypatch.setattr(program_cache, "VERSIONS", ("another", *program_cache.VERSIONS[1:]))
    results(kernels="stock")
    assert len(lowerings) == 8


def test_an_entry_is_not_used_for_weights_that_a_pass_would_treat_otherwise(lowerings):
    """A triangular mask is compiled into the kernel, and the other must not get that kernel."""

    def model(b):
        x = b.input("x", gc.f32[1, 1, 8, 4])
        return gc.nn.attention(x, x, x, b.state("mask", gc.f32[8, 8]))

    x = normal(1, 1, 8, 4)
    for kept in np.tri(8), np.eye(8), np.tri(8):
        mask = np.where(kept, 0, -np.inf).astype("f")
        powers = np.exp(x @ x.mT / 2) * kept
        y = gc.compile(gc.load(model, weights={"mask": mask}), "cpu").run({"x": x})["output"]
        assert_close(y, powers / powers.sum(3, keepdims=True) @ x)
    assert len(entries()) == 1


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_rebuilt(lowerings, damage):
    expected, contents = results(kernels="stock"), [path.read_bytes() for path in entries()]
    for path, own, other in zip(entries(), contents, contents[1:] + contents[:1], strict=True):
        flipped = own[:99] + bytes([own[99] ^ 1]) + own[100:]
        path.write_bytes({"empty": b"", "cut": own[:-9], "flipped": flipped, "swapped": other}[damage])
    for _ in range(2):
        assert_same(results(kernels="stock"), expected)
    assert len(lowerings) == 8


def test_the_cache_is_listed_only_when_it_may_be_full(lowerings, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE", "100KiB")
    listed, list_entries = [], cache.entries
    monkeypatch.setattr(cache, "entries", lambda kind: listed.append(kind) or list_entries(kind))
    for key in range(100):
        cache.write("programs", str(key), bytes(2000))
        assert sum(path.stat().st_size for path in entries()) <= 100 << 10
    assert 2 <= listed.count("programs") <= 8


def test_the_limit_removes_what_was_used_longest_ago(lowerings, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE", "4500")
    for age, key in enumerate("abcd"):
        cache.write("programs", key, bytes(1000))
        os.utime(cache.root() / "programs" / key, (age, age))
    assert cache.read("programs", "a") == bytes(1000)
    cache.write("programs", "e", bytes(1000))
    assert [path.name for path in entries()] == ["a", "d", "e"]
    monkeypatch.setenv("GRAPHC_CACHE", "lots")
    with (
        pytest.raises(gc.GraphcError, match="GRAPHC_CACHE must be 'off' or a size"),
        warnings.catch_warnings(action="error"),
    ):
        results()


def test_the_command_shows_and_clears_it(lowerings, capsys):
    results(kernels="stock")
    held = sum(path.stat().st_size for path in entries())
    assert json.loads(cli(capsys, "cache", "--json").out)["programs_bytes"] == held > 0
    assert "0 B" in cli(capsys, "cache", "clear").out and not entries()


def test_every_graph_of_the_golden_cases_decodes_to_itself():
    paths = [path for path in (ROOT / "tests/golden").glob("*/*.gir") if path.parent.name != "ir-errors"]
    texts = [text for path in paths for text in path.read_text("utf-8").split("# ---- expected\n")]
    graphs = [parse_graph(text) for text in texts if text.startswith(("# run", "graph"))]
    assert len(graphs) > 200
    for graph in graphs:
        large = {key: data for key, data in graph.weights.items() if data.type.nbytes > 1 << 20}
        encoder = Encoder(large)
        number = encoder.add(graph)
        decoded = decode(json.loads(json.dumps(encoder.rows)), large)[number]
        assert format_graph(decoded, origins=True) == format_graph(graph, origins=True)
        assert_same(*({key: data.load() for key, data in each.weights.items() if key not in large} for each in (decoded, graph)))  # fmt: skip


@pytest.mark.parametrize(("is_terminal", "writes_logs"), [(True, False), (False, True), (False, False)])
def test_a_long_compile_shows_progress(monkeypatch, is_terminal, writes_logs):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    for name, value in {"QUIET_SECONDS": 0, "LOG_SECONDS": 0, "writes_logs": writes_logs}.items():
        monkeypatch.setattr(progress, name, value)
    gc.compile(gc.load(net), "cpu", kernels="stock")
    assert ("s so far: schedule" in stream.getvalue()) == (is_terminal or writes_logs)
    assert stream.getvalue().endswith(progress.ERASE_LINE) == is_terminal


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("os.path.expanduser", str)
    assert cache.folder_for("programs") is None
