"""C programs on real models, on other CPUs and systems, and under the sanitizers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.runtime import c_compiler
from tests.building.harness import Calls, header_bytes, run, zig_cc
from tests.helpers import EXAMPLES, FASHION, assert_close, assert_same, environment, load_text, normal, trained_looking
from tools import real_models

pytestmark = pytest.mark.peers
ARM = "aarch64-linux-musl"
SMALL = """model net[N](x: f32[N, 3, 12, 12], word: i64[N]) -> y {
  return (x |> conv2d(20, 3) |> batch_norm() |> relu() |> max_pool(2) |> flatten() |> linear(9)) + embedding(word, 5, 9)
}"""


def resnet50(side):
    Path("net.dsl").write_text((EXAMPLES / "resnet50.dsl").read_text().replace("224", str(side)))
    return trained_looking("net.dsl"), {}, [((), {"image": normal(1, 3, side, side)})]


def minilm():
    model = gc.load(real_models.path_of("minilm-int8"), dims={"batch_size": 1, "sequence_length": 64})
    feeds = (real_models.MODELS["minilm"].make_feeds(np.random.default_rng(0), 1, length) for length in (21, 7))
    return model, {"bounds": {"sequence_length": 32}}, [(x["input_ids"].shape[1:], x) for x in feeds]


def fashion():
    images, labels = (gc.read_array(FASHION / f"t10k-{x}-ubyte.gz")[:40] for x in ("images-idx3", "labels-idx1"))
    batches = zip(np.float32(images / 255).reshape(10, 4, 1, 28, 28), np.int64(labels).reshape(10, 4), strict=True)
    options = {"train": gc.Train(optimizer=gc.SGD(0.001, 0.9))}
    return (
        gc.load(EXAMPLES / "fashion.dsl", dims={"N": 4}),
        options,
        [((), {"image": x, "label": y}) for x, y in batches],
    )


def small_step():
    feeds = [((n,), {"x": normal(n, 3, 12, 12), "word": np.arange(n) % 5, "label": np.arange(n) % 9}) for n in (40, 3)]
    return load_text(".", SMALL, dims={"N": 99}), {"train": gc.Train(optimizer=gc.Adam()), "bounds": {"N": 40}}, feeds


def built(case, **more):
    """Build the case's library, and return its calls with the results of Python."""
    model, options, feeds = case
    gc.build(model, "out", **options, **more)
    program, calls = gc.compile(model, "cpu", train=options.get("train")), Calls("out")
    for sizes, each in feeds:
        calls.add(sizes, [each[name] for name in program.inputs], program.run(each))
    return calls


def assert_all(check, results, calls, *tolerance):
    for actual, expected in zip(results, calls.expected, strict=True):
        check(actual, expected, *tolerance)


@pytest.mark.parametrize("case", [lambda: resnet50(224), minilm, fashion], ids=["resnet50", "minilm", "fashion"])
def test_a_c_program_gives_pythons_bits_in_the_headers_memory(case, folder):
    calls = built(case())
    calls.lines += [f'CHECK(net_{x}(opened, "checkpoint"));' for x in ("save", "restore") if case is fashion]
    assert_all(assert_same, calls.natively(), calls)
    assert int(calls.printed) * 1024 <= header_bytes("out", 2) + (4 << 20)


@pytest.mark.parametrize(
    ("case", "tolerance", "cpus"),
    [
        (lambda: resnet50(32), 1e-4, ["neoverse-n1"]),
        (minilm, 0.05, ["neoverse-n1", "cortex-a53"]),
        (fashion, 1e-3, ["neoverse-n1"]),
    ],
    ids=["resnet50", "minilm", "fashion"],
)
def test_on_aarch64(case, tolerance, cpus, folder):
    """MiniLM rounds each layer's inputs to bytes, so its last bits move some of those by a whole step."""
    calls = built(case(), platform=ARM)
    assert_all(assert_close, first := calls.under_qemu(cpus[0]), calls, tolerance)
    for cpu in cpus[1:]:  # which has no dot products. Products of integers are exact either way
        assert Path("out/net.dotprod.c").exists()
        assert_same(calls.under_qemu(cpu)[0], first[0])


def test_a_library_for_any_x86_chooses_its_kernels_at_start(folder, monkeypatch):
    model = gc.quantize(load_text(folder, SMALL, dims={"N": 2}), keep="conv*")
    case = model, {}, [((), {"x": normal(2, 3, 12, 12), "word": np.array([4, 1])})]
    calls = built(case, platform="x86_64-linux-gnu")
    assert {path.suffixes[0] for path in Path("out").glob("net.avx*.c")} == {
        ".avx2",
        ".avx_vnni",
        ".avx512",
        ".avx512_vnni",
    }
    assert_all(assert_close, calls.natively(), calls, 0.02)
    monkeypatch.setenv("GRAPHC_VECTOR_WIDTH", "8")
    on_haswell = calls.results("qemu-x86_64", "-cpu", "Haswell,check=off", "main")
    assert_same(on_haswell[0], gc.compile(model, "cpu").run(case[2][0][1]))
    old = subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", "main", "1"], cwd="out", capture_output=True, text=True)
    assert old.returncode == 1 and old.stderr == "this CPU lacks instructions that the library needs: AVX2\n"


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(
    ("platform", "shared", "start"),
    [("aarch64-macos", "libnet.dylib", b"\xcf\xfa\xed\xfe"), ("x86_64-windows-gnu:haswell", "net.dll", b"MZ")],
)
def test_programs_link_for_other_systems(platform, shared, start, folder):
    gc.build(
        load_text(folder, "model m(x: f32[2, 3]) -> y { return linear(x, 4) }"),
        "out",
        "net",
        gc.Train(),
        platform,
        link_weights=True,
    )
    Path("main.c").write_text(
        '#include "net.h"\nint main(void) { return net_save(net_open(0, 2), "c") + net_run(0, 0, 0, 0, 0); }'
    )
    flags = ["-s", *(flag for flag in c_compiler.FLAGS if flag != "-shared")]  # zig builds its runtime for each set
    for library in "libnet.a", shared.replace("net.dll", "libnet.dll.a"):
        zig_cc("-target", platform.partition(":")[0], *flags, "-Iout", "main.c", f"out/{library}", "-o", "main.exe")
        assert Path("main.exe").read_bytes().startswith(start) and Path("out", shared).read_bytes().startswith(start)
        assert (b"graphc weights 1" in Path("main.exe").read_bytes()) == (library == "libnet.a")


@pytest.fixture(scope="module")
def step_calls(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("step"))
        patch.setattr("graphc.building.tables.is_short", lambda plan, node: False)
        calls = built(small_step())
    calls.lines[1:1] = [f'CHECK(net_{x}(opened, "checkpoint"));' for x in ("save", "restore")]
    return calls


@pytest.mark.parametrize(
    "flags", ["-O2", "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all", "-O1 -fsanitize=thread"]
)
def test_gcc_alone_builds_the_sources_and_its_sanitizers_find_nothing(flags, step_calls, folder):
    out = step_calls.folder
    run("gcc", *flags.split(), f"-I{out}", step_calls.source(), *out.glob("*.c"), "-pthread", "-lm", "-o", "main")
    for threads in 3, -2:  # ThreadSanitizer needs addresses that are not drawn at random
        assert_all(assert_same, step_calls.results("setarch", "-R", folder / "main", threads=threads), step_calls)


def test_smollm2_generates_from_the_example(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
    subprocess.run([sys.executable, EXAMPLES / "smollm2/build.py", "out"], env=environment(), check=True)
    run("gcc", "-Wall", "-O2", "-Iout", EXAMPLES / "smollm2/generate.c", "out/libllama.a", "-pthread", "-o", "generate")
    tokenizer, net = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    prompt = tokenizer(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", return_tensors="pt")
    expected = tokenizer.decode(
        net.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
    )
    assert run("../generate", question, 16, cwd="out") == expected + "\n"
