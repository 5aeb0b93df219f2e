"""What cannot be built is refused at once, and costs the user no file."""

from pathlib import Path

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphc as gc
from graphc.building import toolchain
from graphc.building.sizes import LibrarySizes
from graphc.ir.dims import bind_dim, maximum, minimum, named
from graphc.runtime import c_compiler
from tests.helpers import cli, load_text

pytestmark = pytest.mark.usefixtures("quick_compiler")

NET = "model m[N, T](x: f32[N, T]) -> y { return x * 2 }"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "must be a C identifier") for name in ("", "1a", "a-b", "../a", "_a", "é", "a\n", None)),
        *(({"name": name}, "meaning of its own") for name in ("int", "class", "main", "size_t")),
        ({"platform": "riscv64-linux-gnu"}, "unknown platform(.|\n)*x86_64 or aarch64"),
        ({"platform": "x86_64-linux-gnu -o x"}, "unknown platform"),
        ({"platform": "x86_64-linux-gnu:zen44"}, "did you mean 'zen4'"),
        ({"platform": "aarch64-macos:zen4"}, "zen4 is no CPU of aarch64"),
        ({"bounds": {"n": 4}}, "did you mean 'N'"),
        ({"bounds": {"N": 0}}, "at least 1"),
        ({"bounds": [4]}, "bounds maps names"),
        ({"threads": 1000}, "cannot run on 1000 threads"),
    ],
)
def test_options(options, message, folder):
    with pytest.raises(gc.GraphcError, match=message):
        gc.build(load_text(folder, NET), "out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in range(T) { x = x * 2 }\nreturn x", "T cannot stay open"),
        ("param w: f32[9] = 1\nreturn concat([x[0], w[T:]], axis=0)", "shrinks as T grows"),
    ],
)
def test_sizes_that_cannot_stay_open(body, message, folder):
    with pytest.raises(gc.GraphcError, match=message):
        gc.build(load_text(folder, NET.replace("return x * 2", body), dims={"T": 2}), "out", bounds={"T": 6})


def test_one_error_lists_all_that_needs_a_runtime(folder):
    text = "g (float[3, 3] x) => (float d, int64[2, ?] n) { [area] d = Det(x)\n [found] n = NonZero(x) }"
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text), "net.onnx")
    with pytest.raises(
        gc.GraphcError, match=r"`parallel` cannot apply; .* opaque nodes: Det at area.*, NonZero at found"
    ):
        gc.build(gc.load("net.onnx"), "out", parallel=gc.DataParallel())


@pytest.mark.parametrize("file", ["net.c", "net.h", "net.weights", "libnet.a", "net.system.c"])
def test_a_users_file_is_not_replaced(file, folder, capsys):
    Path("net.dsl").write_text(NET)
    Path(file).write_text("mine")
    result = cli(capsys, "build", "net.dsl", "-o", ".")
    assert result.status == 1 and f"would overwrite {file}, which graphc did not write" in result.err
    assert {path.name for path in folder.iterdir()} == {"net.dsl", file} and Path(file).read_text() == "mine"
    assert "it is a file" in cli(capsys, "build", "net.dsl", "-o", "net.dsl").err


def test_a_new_build_replaces_all_of_the_last_or_nothing(folder, monkeypatch):
    def touch_output(command, folder, inside):
        (inside / (command[command.index("-o") + 1] if "-o" in command else "libnet.a")).touch()

    model = load_text(folder, NET)
    monkeypatch.setattr(c_compiler, "run_tool", touch_output)
    gc.build(model, "out", platform="x86_64-linux-gnu", link_weights=True)
    Path("out/net.mine.c").write_text("mine")
    gc.build(model, "out", platform="aarch64-linux-gnu")
    files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert files.keys() == set("libnet.a libnet.so net.c net.h net.mine.c net.neon.c net.system.c net.weights".split())
    monkeypatch.setattr(toolchain, "usable_cores", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gc.build(model, "out", bounds={"N": 3})
    assert files == {path.name: path.read_bytes() for path in Path("out").iterdir()}


DIMS = st.recursive(
    st.sampled_from([named("N"), named("T"), 1, 2, 5]),
    lambda dims: st.builds(
        lambda join, a, b: join(a, b),
        st.sampled_from(
            [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a // (b or 1), minimum, maximum]
        ),
        dims,
        dims,
    ),
    max_leaves=6,
)


@given(DIMS)
def test_no_size_needs_more_scratch_than_is_counted(dim):
    values = [bind_dim(dim, {"N": n, "T": t}) for n in range(1, 5) for t in range(1, 8)]
    assert max(values) <= LibrarySizes({}, {"N": 4, "T": 7}).highest(dim)
