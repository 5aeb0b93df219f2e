"""The C compiler and the cache of kernels, as a user's processes meet them."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import graphc as gc
from graphc.backend.tuned import PLAN_PROPERTY
from graphc.driver.api import compiler_for
from graphc.ir.body import Body
from graphc.ir.parser import parse_graph
from graphc.ops.fused import Fused
from graphc.runtime import c_compiler
from graphc.runtime.c_compiler import CCompiler
from graphc.runtime.libraries import Libraries
from graphc.targets.cpu.cpus import this_cpu
from graphc.targets.cpu.generate import generate
from tests.helpers import EXAMPLES, assert_close, assert_same, cli, environment, normal, random_feeds, run_stock

SOURCE = "int KERNEL(void) { return 7; }"
PROGRAM = """
import numpy as np, graphc as gc
for _ in range(2):
    program = gc.compile(gc.load(lambda b: gc.nn.tanh(b.input("x", gc.f32[3])) * 2), "cpu")
assert np.allclose(program.run({"x": np.ones(3)})["output"], 2 * np.tanh(1))
"""


def net(b):
    x = gc.nn.conv2d(b.input("x", gc.f32["N", 3, "H", "W"]), 18, 3, pad=1, name='*/ system("x"); /*')
    return gc.nn.linear(gc.nn.max_pool(gc.nn.relu(gc.nn.batch_norm(x)), 2).mean([2, 3]), 4)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The source of each library that is compiled from now on, into an empty cache."""
    sources, build = [], CCompiler.build
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        CCompiler, "build", lambda self, text, folder: sources.append(text) or build(self, text, folder)
    )
    return sources


def calls_seven():
    """As a new process would."""
    return (
        ctypes.CFUNCTYPE(ctypes.c_int)(Libraries(CCompiler.find(this_cpu()), this_cpu()).addresses([SOURCE])[SOURCE])()
        == 7
    )


def test_a_kernel_is_compiled_once(builds):
    assert calls_seven() and calls_seven() and len(builds) == 1


@pytest.mark.parametrize("pattern", ["*.so", "kernel_*"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_damaged_cache_is_rebuilt(builds, tmp_path, pattern, damage):
    assert calls_seven()
    for path in list(tmp_path.rglob(pattern)):
        data = path.read_bytes()
        path.unlink()  # this process has it mapped
        path.write_bytes(damage(data))
    assert calls_seven() and calls_seven() and len(builds) == 2


def test_a_cache_that_cannot_be_written_or_trusted_is_bypassed(builds, tmp_path):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert calls_seven()
    (tmp_path / "cache").unlink()
    assert calls_seven()
    (tmp_path / "cache/graphc/kernels").chmod(0o777)
    assert calls_seven() and len(builds) == 3


def python(program, **variables):
    command = [sys.executable, "-W", "always", "-c", program]
    return subprocess.Popen(command, env=environment() | variables, stderr=subprocess.PIPE, text=True)


def test_processes_share_a_cache_at_once(tmp_path):
    processes = [python(PROGRAM, XDG_CACHE_HOME=str(tmp_path)) for _ in range(2)]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 2
    files = sorted(path.suffix for path in (tmp_path / "graphc/kernels").iterdir())
    assert files == ["", "", ".so", ".so"]  # the custom op and one kernel


def test_with_no_cache_at_all_the_custom_op_still_loads():
    process = python(PROGRAM, XDG_CACHE_HOME=os.devnull)
    assert "stock kernels" not in process.communicate()[1] and process.returncode == 0


def test_without_a_compiler_graphc_says_so_once():
    process = python(PROGRAM, CC="no-such-compiler")
    errors = process.communicate()[1]
    assert process.returncode == 0 and errors.count("stock kernels") == 1 and "no-such-compiler" in errors


@pytest.mark.parametrize("command", ["false", "true", "'unclosed"])
def test_generated_kernels_that_are_asked_for_never_fall_back(monkeypatch, command):
    monkeypatch.setenv("CC", command)
    with pytest.raises(gc.GraphcError, match="cannot generate kernels"):
        gc.compile(gc.load(net), "cpu", kernels="generated")


def test_cc_is_honoured(monkeypatch, tmp_path):
    model, feeds = gc.load(net, {"N": 2, "H": 7, "W": 9}), {"x": normal(2, 3, 7, 9), "label": np.array([0, 3])}
    train = gc.Train(gradients=["x"])
    expected = gc.compile(model, "cpu", train=train, kernels="stock").run(feeds)
    compiler = ["gcc"] if shutil.which("gcc") else c_compiler._words()
    script = tmp_path / "my cc"
    script.write_text(f'#!/bin/sh\necho called >> "$0.log"\nexec {shlex.join(compiler)} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", shlex.quote(str(script)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert_close(gc.compile(model, "cpu", train=train, kernels="generated").run(feeds), expected)
    assert (tmp_path / "my cc.log").exists()


def test_portable_files_and_stock_kernels_call_no_compiler(builds, folder, capsys, monkeypatch):
    monkeypatch.setenv("CC", "a-compiler-that-this-process-has-not-met")
    gc.export(gc.load(net), "net.onnx", gc.Train())
    gc.compile(gc.load(net), "cpu", kernels="stock")
    assert cli(capsys, "compile", EXAMPLES / "mlp.dsl").status == 0 and not builds


def test_new_sizes_call_no_compiler_and_no_name_reaches_it(builds):
    program = gc.compile(gc.load(net), "cpu")
    program.run({"x": normal(2, 3, 6, 6)})
    count = len(builds)
    for shape in (1, 3, 40, 9), (16, 3, 64, 64), (3, 3, 2, 2):
        program.run({"x": normal(*shape)})
    assert len(builds) == count and not any("system" in text for text in builds)


def test_results_do_not_depend_on_the_threads():
    model, results = gc.load(EXAMPLES / "fashion.dsl", {"N": 19}), []
    for threads in 1, 2, 5:
        step = gc.compile(model, "cpu", threads, train=gc.Train(optimizer=gc.Adam()))
        results.append(step.run(random_feeds(model.inputs, 19) | {"label": np.arange(19) % 10}) | step.state_dict())
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_a_tuned_file_runs_at_another_width_with_no_compiler_and_on_onnxruntime(folder, monkeypatch):
    feeds = {"x": normal(2, 3, 40, 40), "label": np.array([0, 3])}
    step = gc.compile(gc.load(net, {"N": 2, "H": 40, "W": 40}), "cpu", train=gc.Train(optimizer=gc.SGD(0.1)))
    step.save("step.onnx")
    expected = [step.run(feeds) for _ in range(2)]
    assert_close(run_stock("step.onnx", feeds)["loss"], expected[0]["loss"])
    monkeypatch.setenv("GRAPHC_VECTOR_WIDTH", "4")
    narrow = gc.open("step.onnx")
    monkeypatch.setenv("CC", "no-compiler-for-a-tuned-file")
    with pytest.warns(UserWarning, match="stock kernels"):
        stock = gc.open("step.onnx")
    for program in narrow, stock:
        for results in expected:
            assert_close(program.run(feeds), results)
        with pytest.raises(gc.GraphcError, match="out of the range"):
            program.run(feeds | {"label": np.array([0, 4])})
    assert (
        "fused" in json.loads({p.key: p.value for p in onnx.load("step.onnx").metadata_props}[PLAN_PROPERTY])["graph"]
    )


@pytest.mark.sweep
def test_a_tuned_file_that_is_compiled_again_recomputes_to_fit_its_arena(folder, monkeypatch):
    model, train = gc.load(EXAMPLES / "deep_resnet.dsl", {"N": 8}, options={"blocks": 1}), gc.Train()
    step = gc.compile(model, "cpu", train=train)
    step.save("step.onnx")
    unbudgeted = compiler_for(model, "cpu", train=train, kernels="stock").report().arena_bytes
    monkeypatch.setenv("CC", "no-compiler-for-a-budget")
    with pytest.warns(UserWarning, match="stock kernels"):
        assert gc.open("step.onnx").report.arena_bytes <= step.report.arena_bytes < unbudgeted


def test_a_file_cannot_name_the_custom_op(folder):
    gc.compile(gc.load(net), "cpu")
    node = helper.make_node("Generated", ["calls"], ["y"], domain="graphc", first=1, end=9)
    calls, y = (helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [9]) for name in ("calls", "y"))
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("graphc", 1)]
    with pytest.raises(gc.GraphcError, match="Generated"):
        gc.compile(
            gc.load(helper.make_model(helper.make_graph([node], "g", [calls], [y]), opset_imports=imports)), "cpu"
        )


@pytest.mark.parametrize(
    "nodes",
    [
        "%1 = tanh(%0) : f32[4, 4]  %2 = slice(%1, axis=1, start=1, count=2) : f32[4, 2]",
        "%1 = gemm(%0, %0) : f32[4, 4]  %2 = gemm(%1, %0) : f32[4, 4]",
        "%1 = argmax(%0, axis=1) : i64[4, 1]  %2 = gather_elements(%0, %1, axis=1) : f32[4, 1]",
        "%1 = reduce_sum(%0, axes=[0]) : f32[4]  %2 = add(%0, %1) : f32[4, 4]",
    ],
)
def test_a_body_that_fits_no_template_is_refused(nodes):
    with pytest.raises(gc.GraphcError, match="generated kernel"):
        generate(
            Fused(Body(parse_graph(f'graph "" {{ %0 = input(key="0") : f32[4, 4]  {nodes}  output "0" = %2 }}'))),
            this_cpu(),
        )


def test_the_profile_names_kernels_by_their_layers_and_shows_their_source(capsys):
    words = ["profile", EXAMPLES / "fashion.dsl", "--dim", "N=19", "--train", "--optimizer", "adam", "--runs", 1]
    report = json.loads(cli(capsys, *words, "--json").out)
    first = min(
        (row for row in report["kernels"] if row["kind"].startswith("fused packed_conv")), key=lambda row: row["number"]
    )
    assert len(first["layers"]) == 2 and first["operations"] > 0 and min(report["limits"].values()) > 1e8
    assert "void KERNEL(const Call *call)" in cli(capsys, *words, "--show-kernel", first["number"]).out
    assert "there is no kernel 9999" in cli(capsys, *words, "--show-kernel", 9999).err
