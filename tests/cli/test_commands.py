import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from tests.helpers import EXAMPLES, assert_close, cli, normal, op_types

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture(autouse=True)
def files(folder):
    shutil.copy(EXAMPLES / "fashion.dsl", "net.dsl")
    np.save("x.npy", normal(2, 1, 28, 28))


@pytest.mark.parametrize(
    ("target", "name"), [("portable", "net.onnx"), ("cpu", "net.cpu.onnx"), ("cuda", "net.cuda.onnx")]
)
def test_compile_then_run(capsys, target, name):
    result = cli(capsys, "compile", "net.dsl", "--target", target, "--dim", "N=2", "--set", "width=8", "--verify")
    assert result.status == 0 and "seeded" in result.err
    for part in "3 batch norm into the layer before", "without planning", "verified: relative error", f"wrote {name}":
        assert part in result.out
    result = cli(capsys, "run", name, "--input", "image=x.npy", "-o", "out.npz", "--device", "cpu")
    assert result.status == 0 and "ran on cpu" in result.out
    expected = gc.compile(gc.load("net.dsl", options={"width": 8})).run({"image": np.load("x.npy")})
    assert_close(dict(np.load("out.npz")), expected)


def test_plan_reports_what_a_program_takes(capsys):
    def report(*words):
        return json.loads(cli(capsys, "plan", *words, "--json").out)

    expected = gc.compile(gc.load("net.dsl", dims={"N": 8}), device="cpu").report.as_dict()
    cli(capsys, "compile", "net.dsl", "--dim", "N=8", "--target", "cpu")
    planned = report("net.dsl", "--dim", "N=8", "--target", "cpu")
    assert expected.items() <= planned.items() and expected.items() <= report("net.cpu.onnx").items()
    assert (
        report("net.dsl", "--dim", "N=8", "--target", "cpu", "--no-inplace", "--no-reuse")["arena_bytes"]
        == planned["no_reuse_bytes"]
    )
    weights = report("net.dsl", "--kernels", "stock")["state_bytes"]  # Winograd's form of a filter is larger
    assert report("net.dsl", "--train", "--optimizer", "adam")["state_bytes"] > 2.9 * weights
    assert "# arena + 0" in cli(capsys, "plan", "net.dsl", "--steps").out


def test_explain_and_disable(capsys, folder):
    (folder / "stuck.dsl").write_text("model m[N](x: f32[N, 4]) -> y {\n  return x |> relu() |> batch_norm() as bn\n}")
    assert "batch_norm at bn (stuck.dsl:2:25): it follows relu" in cli(capsys, "compile", "stuck.dsl", "--explain").out
    assert cli(capsys, "compile", "net.dsl", "--disable", "fold-bn").status == 0
    assert op_types("net.onnx").count("BatchNormalization") == 3


def test_verify_catches_a_wrong_pass_and_writes_nothing(capsys, folder, monkeypatch):
    from graphc.ops.normalization import BatchNorm

    monkeypatch.setattr(BatchNorm, "affine", lambda self, scale, shift, mean, variance: (scale * 1.01, shift))
    result = cli(capsys, "compile", "net.dsl", "--verify")
    assert result.status == 1 and "verification failed" in result.err and not (folder / "net.onnx").exists()


def test_opt_reads_what_it_prints(capsys, folder):
    assert cli(capsys, "opt", "net.dsl", "-o", "net.gir").status == 0
    assert "batch_norm" in (folder / "net.gir").read_text()
    for source in "net.gir", "net.dsl":
        out = cli(capsys, "opt", source, "--passes", "fold-bn,dce", "--print-after-all").out
        assert "# after fold-bn" in out and "# after dce" in out and "batch_norm" not in out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("compile absent.dsl", 1, "cannot read absent.dsl"),
        ("compile bad.dsl -o kept.onnx", 1, "--> bad.dsl:1:"),
        ("compile net.dsl -o kept.onnx --set widht=3", 1, "did you mean 'width'"),
        ("compile net.dsl -o kept.onnx --memory-budget 1KiB", 1, "over the budget"),
        ("compile net.dsl -o nowhere/net.onnx", 1, "there is no folder nowhere"),
        ("compile net.dsl -o net.dsl", 1, "would overwrite an input"),
        ("compile net.dsl --disable schedule", 1, "unknown optional pass"),
        ("compile net.dsl --dim N", 2, "NAME=VALUE"),
        ("compile net.dsl --target tpu", 2, "tpu"),
        ("compile net.dsl --lr 0.1", 2, "only with --train"),
        ("run kept.onnx -i image=x.npy", 1, "kept.onnx is damaged"),
        ("run net.dsl -i imgae=x.npy", 1, "did you mean 'image'"),
        ("run net.dsl -i image=net.dsl", 1, "net.dsl is not a .npy"),
        ("run net.dsl -i image=objects.npy", 1, "objects.npy is damaged or is not"),
        ("run net.dsl -i image=bytes.npy", 1, "--scale image=1/255"),
        ("opt net.dsl --passes fold_bn", 1, "did you mean 'fold-bn'"),
    ],
)
def test_bad_input(capsys, folder, words, status, message):
    (folder / "bad.dsl").write_text("model m(x: f32[4]) -> y { return x + }")
    (folder / "kept.onnx").write_text("precious")
    np.save("objects.npy", np.array([{}]))
    np.save("bytes.npy", np.zeros((1, 28, 28), np.uint8))
    result = cli(capsys, *words.split())
    assert result.status == status and message in result.err and "Traceback" not in result.err
    assert (folder / "kept.onnx").read_text() == "precious"


def test_users_text_stays_text(capsys, folder):
    (folder / "odd.dsl").write_text('model m(x: f32[4]) -> y { return x + "[red]\x1b[2J[/red]" }')
    err = cli(capsys, "compile", "odd.dsl").err
    assert "[red]" in err and "\x1b" not in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--mean", "0.5"], "folders of images"), (["--loss", "binary-cross-entropy", "--probabilities"], "takes logits")],
)
def test_a_training_flag_that_would_have_no_effect_is_refused(flags, message, folder, capsys):
    np.savez("data.npz", image=np.zeros((4, 784), "f"), label=np.zeros((4, 10), "f"))
    result = cli(
        capsys, "train", EXAMPLES / "mlp.dsl", "--input", "image=data.npz", "--input", "label=data.npz", *flags
    )
    assert result.status == 2 and message in " ".join(result.err.replace("│", "").split())


@pytest.mark.peers
def test_the_doctor_writes_what_it_shows(folder, capsys):
    done = cli(capsys, "doctor", "--device", "cpu")
    report = (folder / "graphc-doctor.txt").read_text()
    assert done.status == 0 and done.out.startswith(report) and str(Path.home()) not in report
    assert all(topic in report for topic in ("CPU", "C compiler", "onnx", "GPU", "transformer, f32"))
    assert "would give the file a misleading name" in cli(capsys, "doctor", "-o", "net.onnx").err
