"""A built library gives Python's bits, and refuses what Python refuses."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc import nn
from tests.building.harness import WARNINGS, header_bytes, run
from tests.helpers import EXAMPLES, assert_close, assert_same, load_text, normal
from tools.fuzz.loaded_library import ERROR, Loaded, like

pytestmark = pytest.mark.usefixtures("quick_compiler")
TINY_LLAMA = {"context": 12, "vocabulary": 50, "width": 36, "hidden": 32, "layers": 1}


def test_a_cache_of_keys_with_an_open_length(folder):
    model = gc.load(EXAMPLES / "llama.dsl", options=TINY_LLAMA, dims={"T": 11})
    gc.build(model, "out", bounds={"T": 8})
    program, net, start = gc.compile(model, "cpu"), Loaded("out"), 0
    for length in 5, 1, 3:
        tokens = np.arange(start, start + length)[None] * 3
        expected = program.run({"tokens": tokens, "start": start})
        room = np.zeros((1, 9, 50), np.float32)
        net.refuses("BAD_SIZE", "T is 9, but the library takes 1 to 8", "run", 9, np.zeros((1, 9), int), room)
        net.refuses("BAD_SIZE", "T is 0", "run", 0, tokens, room)
        net.refuses("BAD_ARGUMENT", "'tokens' is a null", "run", length, None, room)
        net.refuses("BAD_DATA", "'tokens' holds 50 at element 1, out of .* to 49", "run", 2, np.array([[0, 50]]), room)
        assert not net.set_start(10)
        net.refuses("BAD_DATA", "from the input 'start'.* is 12 at element", "run", 3, np.array([[7, 8, 9]]), room)
        assert not room.any() and not net.set_start(start)
        assert_same(net.results(expected, length, tokens), expected)
        start += length
    assert not net.reset() and not net.use_threads(1)
    expected = gc.compile(model, "cpu").run({"tokens": tokens, "start": start - 3})
    assert_same(net.results(expected, 3, tokens), expected)


def with_checks(b):
    """Its checks come before the run, from a counter that the run moves on, and after it."""
    x, divisor = b.input("x", gc.f32[3]), b.input("divisor", gc.i32[()])
    count, rows = b.state("count", gc.i64[()]), b.state("rows", gc.f32[3, 3])
    written = b.assign(rows, nn.update_slice(rows, x[None], b.assign(count, count + 1), 0))
    picked = nn.embedding((x * x).sum().astype(gc.i64), 4, 2)
    return {
        "rows": written,
        "picked": picked,
        "ratio": nn.div(divisor + 7, divisor),
        "kept": b.input("keep", gc.boolean[2]) & (count < 1),
    }


@pytest.mark.sweep
def test_a_refused_run_leaves_the_state_as_it_was(folder):
    gc.build(model := gc.load(with_checks), "out")
    program, net, keep = gc.compile(model, "cpu"), Loaded("out"), np.array([True, False])
    for x in np.float32([[1, 0, 1], [0, -1, 0]]):
        expected = program.run({"x": x, "divisor": 5, "keep": keep})
        room, five = like(expected).values(), np.array(5, np.int32)
        net.refuses("BAD_DATA", "from the input 'x'.* out of the range", "run", x * 9, five, keep, *room)
        net.refuses("BAD_DATA", "division by zero", "run", x, five * np.zeros(1, np.int32), keep, *room)
        net.refuses("BAD_DATA", "'keep' holds 2", "run", x, five, np.uint8([1, 2]), *room)
        assert_same(net.results(expected, x, five, keep), expected)
    for _ in range(2):
        net.refuses("BAD_DATA", "is 3 at element 0, out of the range 0 to 2", "run", x, five, keep, *room)


@pytest.mark.sweep
def test_sizes_that_the_model_does_not_take(folder):
    text = "model m[N, T](x: f32[N, 2, T]) -> (y, z) { return x |> conv1d(3, 3) |> max_pool(2), x[1:] * 2 }"
    gc.build(model := load_text(folder, text, dims={"N": 5, "T": 20}), "out", bounds={"T": 9, "N": 3})
    program, net = gc.compile(model, "cpu"), Loaded("out")
    assert "int net_run(net *, int64_t n, int64_t t, const float *x, float *y, float *z);" in net.header
    for rows, length in (3, 9), (2, 4), (3, 7):
        expected = program.run({"x": (x := normal(rows, 2, length))})
        assert_same(net.results(expected, rows, length, x), expected)
    net.refuses("BAD_SIZE", "at these sizes, .* needs 2 <= T - 2, which here is 2 <= 1", "run", 2, 3, x, None, None)
    net.refuses("BAD_SIZE", "empty value", "run", 1, 5, x, None, None)
    assert not net.run(3, 7, x, None, None)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["bf16", "int8", "int4", "types", "copy"])
def test_other_types(kind, folder):
    def types(b):
        x = b.input("x", gc.f32[4, 64])
        return {
            "half": x.astype(gc.f16),
            "double": nn.softmax(x.astype(gc.f64)),
            "best": nn.argmax(x, 1),
            "one": b.lift(1.5),
            "fused": nn.relu(x * 2),
        }

    text = "model m(x: f32[4, 64]) -> y { return x |> linear(128) |> relu() |> linear(64) }"
    model = (
        gc.load({"types": types, "copy": lambda b: b.input("x", gc.f32[4, 64])}[kind])
        if kind in ("types", "copy")
        else load_text(folder, text)
    )
    model = gc.quantize(model, weights=kind) if kind.startswith("int") else model
    options = {"precision": "bf16"} if kind == "bf16" else {}
    gc.build(model, "out", **options)
    expected = gc.compile(model, "cpu", **options).run({"x": (x := normal(4, 64))})
    assert_same(Loaded("out").results(expected, x), expected)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """One folder with two libraries, whose models have names that are no C. The second has its weights linked in."""
    names = ['x"; */ %s%n ??/\\', "class", "first", "Größe 1", "größe-1"]

    def model(b):
        ids, *others = (b.input(name, gc.f32[2] if index else gc.i64[2]) for index, name in enumerate(names))
        return {"#include\n<y>": nn.linear(nn.embedding(ids, 5, 300), 300), "0": sum(others)}

    out = tmp_path_factory.mktemp("two")
    gc.build(gc.load(model), out, "first")
    gc.build(gc.load(model, seed=1), out, "Second", link_weights=True)
    feeds = dict(zip(names, [np.array([4, 0]), *normal(4, 2)], strict=True))
    return out, feeds, [gc.compile(gc.load(model, seed=seed), "cpu").run(feeds) for seed in (0, 1)]


@pytest.mark.sweep
def test_names_stay_text(two):
    out, feeds, (expected, _) = two
    net = Loaded(out, "first")
    assert_same(net.results(expected, *feeds.values()), expected)
    assert (
        "*x_s_n, const float *class_1, const float *first_1, const float *gr_e_1, const float *gr_e_1_1," in net.header
    )
    assert net.run(np.array([5, 0]), *list(feeds.values())[1:], None, None) == ERROR["BAD_DATA"]
    assert net.error().startswith(f"the input '{next(iter(feeds))}' holds 5")


@pytest.mark.sweep
def test_two_libraries_link_into_one_program_of_cpp(two, folder):
    out, _, expected = two
    Path("main.cpp").write_text("""
        #include <cstdio>
        #include "first.h"
        #include "Second.h"
        int main(int, char **arguments) {
          const int64_t ids[] = {4, 0};
          float x[2] = {}, y[2][FIRST_INCLUDE_Y_ELEMENTS];
          first *a = first_open(arguments[1], 2);
          Second *b = Second_open(nullptr, 0);
          if (first_run(a, ids, x, x, x, x, y[0], nullptr) || Second_run(b, ids, x, x, x, x, y[1], nullptr)) return 1;
          std::printf("%a %a", y[0][599], y[1][599]);
          first_close(a), Second_close(b);
        }""")
    for libraries in (
        [out / "libfirst.a", out / "libSecond.a"],
        [f"-L{out}", f"-Wl,-rpath,{out}", "-lfirst", "-lSecond"],
    ):
        run("g++", *WARNINGS, f"-I{out}", "main.cpp", *libraries, "-pthread", "-o", "main")
        assert [*map(float.fromhex, run("./main", out / "first.weights").split())] == [
            x["#include\n<y>"][1, -1] for x in expected
        ]
    run("gcc", "-std=c99", *WARNINGS, "-fsyntax-only", "-xc", out / "first.h")
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", out / "libfirst.so").splitlines()}
    assert exported == {f"first_{x}" for x in "open open_error open_in use_threads run reset error close".split()}
    needed = set(re.findall(r"NEEDED +(\w+)", run("objdump", "-p", out / "libfirst.so")))
    assert "libc" in needed and needed <= {"libc", "libpthread", "ld"}


@pytest.mark.sweep
def test_a_program_with_no_threads_files_or_malloc(two, folder):
    out, _, (_, expected) = two
    Path("main.c").write_text(f"""
        #include "Second.h"
        static char memory[SECOND_MEMORY_BYTES(1) + 1];
        int bare(void) {{
          const char *problem;
          if (Second_open_in(memory, sizeof memory - 2, Second_weights, SECOND_WEIGHTS_BYTES, &problem) || *problem != 't') return 1;
          Second *net = Second_open_in(memory + 1, sizeof memory - 1, Second_weights, SECOND_WEIGHTS_BYTES, 0);
          float x[2] = {{0}}, y[600];
          return Second_run(net, (int64_t[]){{4, 0}}, x, x, x, x, y, 0) || y[599] != {float(expected["#include" + chr(10) + "<y>"][1, -1]).hex()};
        }}""")
    run("gcc", f"-I{out}", "-fno-stack-protector", "-r", "-nostdlib", "main.c", out / "libSecond.a", "-o", "bare.o")
    needed = {line.split()[-1] for line in run("nm", "-u", "bare.o").splitlines()}
    assert needed <= {"memcpy", "memset", "memcmp", "bcmp", "_GLOBAL_OFFSET_TABLE_"}
    run("gcc", "bare.o", "-xc", "-", "-o", "main", input="int bare(void); int main(void) { return bare(); }")
    run("./main")


@pytest.mark.sweep
def test_weights_that_are_not_this_builds(two, folder):
    out = two[0]
    whole = (out / "first.weights").read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
        for at, bit in [(64, 1), (9999, 128), (len(whole) - 1, 4)]
    ]
    swapped = whole[:640] + whole[704:768] + whole[640:704] + whole[768:]
    cases = [(x, "checksum does not match") for x in (*flipped, swapped)]
    cases += [
        (whole[:-64], "their size"),
        (whole + b"\n", "their size"),
        (b"", "no weights"),
        (b"hello" * 99, "no weights"),
    ]
    for contents, cause in [*cases, ((out / "Second.weights").read_bytes(), "belong to another build")]:
        Path("bad.weights").write_bytes(contents)
        net = Loaded(out, "first", weights=Path("bad.weights"))
        assert not net.handle and net.open_error.startswith("bad.weights: ") and cause in net.open_error
    for path, cause in (Path("none"), "none: No such file"), (folder, "Is a directory"), (None, "not linked in"):
        assert cause in Loaded(out, "first", weights=path).open_error
    net = Loaded(out, "first", threads=-1)
    assert (
        "cannot run on -1 threads" in net.open_error
        and net.reset() == ERROR["BAD_ARGUMENT"]
        and "not open" in net.error()
    )


@pytest.mark.sweep
def test_calls_that_overlap_are_refused_and_never_wrong(two):
    out, feeds, (expected, _) = two
    net, outcomes = Loaded(out, "first"), set()

    def call():
        while len(outcomes) < 2:
            error = net.run(*feeds.values(), *(results := like(expected)).values())
            outcomes.add(error if error or all(map(np.array_equal, results.values(), expected.values())) else "wrong")

    for thread in (threads := [threading.Thread(target=call, daemon=True) for _ in range(2)]):
        thread.start()
    for thread in threads:
        thread.join(60)
    assert outcomes == {0, ERROR["BUSY"]}


@pytest.mark.sweep
def test_a_budget_holds_for_the_header(folder):
    model = gc.load(EXAMPLES / "fashion.dsl", dims={"N": 96}, options={"width": 8})
    budget, train = (
        gc.compile(model, "cpu", train=gc.Train(outputs=[])).report.total_bytes * 3 // 4,
        gc.Train(outputs=[]),
    )
    gc.build(model, "out", train=train, memory_budget=budget)
    assert header_bytes("out", 1) == header_bytes("out", 64) <= budget
    feeds = {"image": normal(96, 1, 28, 28), "label": np.arange(96) % 10}
    expected = gc.compile(model, "cpu", train=train, memory_budget=budget).run(feeds)
    assert_same(Loaded("out", threads=7).results(expected, *feeds.values()), expected)
    assert_close(expected, gc.compile(model, "cpu", train=train).run(feeds), 1e-6)  # it sums by pieces of the batch
    with pytest.raises(gc.GraphcError, match=r"the library needs .* over the budget of 100"):
        gc.build(model, "out", train=train, memory_budget="100KiB")


@pytest.mark.sweep
def test_a_budget_that_recomputation_keeps_changes_no_bit(folder):
    def net(b):
        x = b.input("image", gc.f32[96, 1, 28, 28])
        for _ in range(8):
            x = nn.relu(nn.conv2d(x, 8, 3, pad=1))
        return {"logits": nn.linear(nn.flatten(x), 10)}

    model, train = gc.load(net), gc.Train(outputs=[])
    step = gc.compile(model, "cpu", train=train)
    budget = step.report.total_bytes * 3 // 4
    gc.build(model, "out", train=train, memory_budget=budget)
    assert header_bytes("out", 2) <= budget
    library, feeds = Loaded("out", threads=2), {"image": normal(96, 1, 28, 28), "label": np.arange(96) % 10}
    for _ in range(2):  # the second loss shows the first update
        expected = step.run(feeds)
        assert_same(library.results(expected, *feeds.values()), expected)
