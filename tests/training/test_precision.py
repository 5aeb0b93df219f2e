"""Mixed precision on the CPU and in portable files."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir import Emitter, Input
from graphc.plan import Report
from tests.helpers import (
    EXAMPLES,
    assert_close,
    assert_same,
    cli,
    normal,
    op_types,
    random_feeds,
    run_stock,
    trained_looking,
)
from tests.kernels.harness import WIDTHS, lowered, run_guarded, run_on_gpu

HALVES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
halves = pytest.mark.parametrize("precision", HALVES)
pytestmark = pytest.mark.usefixtures("quick_compiler")


def net(b):
    x = gc.nn.batch_norm(gc.nn.conv2d(b.input("x", gc.f32["N", 3, 6, 6]), 8, 3, pad=1))
    return gc.nn.linear(gc.nn.flatten(gc.nn.max_pool(gc.nn.relu(x), 2)), 4)


def deep(b):
    x = b.input("x", gc.f32["N", 16, 12, 12])
    for _ in range(6):
        x = gc.nn.relu(x + gc.nn.batch_norm(gc.nn.conv2d(x, 16, 3, pad=1)))
    return gc.nn.linear(x.mean([2, 3]), 10)


def batch(seed=0, rows=6):
    return {"x": normal(rows, 3, 6, 6, seed=seed), "label": np.arange(rows) % 4}


def step_at(precision, device="cpu", **options):
    return gc.compile(
        gc.load(net, {"N": 6}), device, train=gc.Train(optimizer=gc.Adam(0.01)), precision=precision, **options
    )


def all_state(step):
    return {
        key: data.load()
        for key, data in step._executor.variables().items()
        if "scale" not in key and "steps" not in key
    }


def check_rounding(precision, run):
    """Every 16-bit number, the halfway points after it, and their neighbours."""
    dtype, numpy = getattr(gc, precision), HALVES[precision]
    every = np.arange(2**16, dtype=np.uint16).view(numpy)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        halfway = (exact[:-1].astype(float) / 2 + exact[1:] / 2).astype(np.float32)
        x = np.concatenate(
            [exact, halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf), [65519.9, 65520, 1e30, 3.4e38]],
            dtype="f",
        )
        expected = x.astype(numpy).astype("f")
    emitter = Emitter()
    wide, narrow = emitter.emit(Input(gc.f32[x.shape], "x")), emitter.emit(Input(dtype[2**16], "every"))
    outputs = {
        "stored": (-wide).astype(dtype),
        "rounded": -wide.astype(dtype).astype(gc.f32),
        "loaded": -narrow.astype(gc.f32),
    }
    results = run(emitter.finish("casts", {name: y.node for name, y in outputs.items()}), {"x": x, "every": every})
    for name, wanted in ("stored", expected), ("rounded", expected), ("loaded", exact):
        with np.errstate(all="ignore"):
            actual = -results[name].astype("f")
        np.testing.assert_array_equal(actual, wanted)
        assert (np.signbit(actual) == np.signbit(wanted))[~np.isnan(wanted)].all()


@halves
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.optimized
def test_the_cpus_kernels_round_as_numpy(precision, width):
    check_rounding(precision, lambda graph, feeds: run_guarded(lowered(graph), feeds, width))


@halves
def test_cudas_kernels_round_as_numpy(precision, cuda_device):
    def run(graph, feeds):
        graph = lowered(graph, "cuda")
        return run_on_gpu(graph, feeds, {}) if cuda_device == "cuda" else run_guarded(graph, feeds, 16, target="cuda")

    check_rounding(precision, run)


@halves
@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_product_rounds_its_operands_and_its_result_and_nothing_else(precision, kernels, device):
    def rounded(x):
        return x.astype(HALVES[precision]).astype(float)

    def model(b):
        y = b.input("x", gc.f32[5, 7]) @ b.param("w", gc.f32[7, 3], w)
        return {"loss": (y * y).sum() / 1024, "y": y / 3}

    x, w = normal(5, 7), normal(7, 3, seed=1)
    step = gc.compile(gc.load(model), device, train=gc.Train("loss", gc.SGD(1.0)), precision=precision, kernels=kernels)
    y = rounded(rounded(x) @ rounded(w))
    assert_close(step.run({"x": x}), {"loss": (y * y).sum() / 1024, "y": y / 3}, 1e-6)
    assert_close(step.state_dict()["w"], w - rounded(rounded(x).T @ y * 128) / 65536, 1e-7)


@pytest.mark.peers
@halves
def test_gradients_are_as_near_to_float32_as_pytorchs_autocast(precision):
    import torch

    from tools import torch_models

    model = gc.load(EXAMPLES / "bn_convnet.dsl", {"N": 8})
    feeds = random_feeds(model.inputs, 8) | {"label": np.arange(8)}
    ours = gc.compile(model, "cpu", train=gc.Train(optimizer=None), precision=precision).run(feeds)

    def theirs(is_mixed):
        twin = torch_models.with_weights(torch_models.bn_convnet(), model.state_dict())
        with torch.autocast("cpu", {"bf16": torch.bfloat16, "f16": torch.float16}[precision], enabled=is_mixed):
            loss = torch.nn.functional.cross_entropy(twin(torch.tensor(feeds["image"])), torch.tensor(feeds["label"]))
        loss.backward()
        return {key: x.grad.numpy() for key, x in twin.named_parameters() if key.endswith("weight")}

    exact, mixed = theirs(False), theirs(True)
    for key, x in exact.items():
        assert 0 < np.linalg.norm(ours[f"{key}.grad"] - x) <= 1.5 * np.linalg.norm(mixed[key] - x), key


def test_positions_and_compared_values_stay_exact():
    def model(b):
        heat = b.input("heat", gc.f32[1, 1, 4, 4])
        peaks = gc.nn.max_pool(heat, 1)
        angles = b.input("places", gc.f32[3, 1]) @ np.array([[1.0, 0.5]])
        return {"angles": angles, "is_peak": peaks == heat, "y": gc.nn.conv2d(peaks, 2, 1)}

    results = gc.compile(gc.load(model), "cpu", precision="bf16").run(
        {"heat": normal(1, 1, 4, 4), "places": [[257.0], [1001], [4097]]}
    )
    assert results["is_peak"].all() and results["angles"][:, 0].tolist() == [257, 1001, 4097]


@pytest.mark.peers
@pytest.mark.optimized
def test_bf16_follows_float32_on_resnet9_in_less_memory(monkeypatch):
    monkeypatch.setattr("graphc.passes.memory.rematerialize.USUAL_EXTRA", 0)  # so that both recompute the same
    model, train = gc.load(EXAMPLES / "resnet9.dsl", {"N": 4}), gc.Train(optimizer=gc.SGD(0.001, momentum=0.9))
    steps = [gc.compile(model, "cpu", train=train, precision=precision) for precision in ("f32", "bf16")]
    for seed in range(4):
        wide, narrow = (step.run(random_feeds(step.inputs, 4, 10, seed))["loss"] for step in steps)
        assert_close(narrow, wide, 0.03)
    wide, narrow = (
        compiler_for(model, "cpu", train=train, precision=p).plan({"N": 16}).arena_bytes for p in ("f32", "bf16")
    )
    assert narrow < 0.7 * wide


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_an_overflow_changes_nothing_but_the_scale(kernels, device):
    step, clean = step_at("f16", device, kernels=kernels), step_at("f16", device, kernels=kernels)
    for each in step, clean:
        while each.steps - each.skipped_steps < 2:
            each.run(batch())
    before, scale, skipped = all_state(step), step.loss_scale, step.skipped_steps
    assert not np.isfinite(step.run(batch() | {"x": batch()["x"] * 1e6})["loss"])
    assert_same(all_state(step), before)
    assert (step.loss_scale, step.skipped_steps) == (scale / 2, skipped + 1)
    assert_close(*([each.run(batch(seed))["loss"] for seed in range(3)] for each in (step, clean)), 1e-2)


def test_the_scale_falls_until_gradients_fit_and_rises_again(monkeypatch):
    monkeypatch.setattr("graphc.passes.train.loss_scaling.STEPS_TO_DOUBLE", 3)
    model = gc.load(lambda b: {"loss": (b.input("x", gc.f32[2, 2]) @ b.param("w", gc.f32[2, 2], 1.0)).sum()})
    step, scales = gc.compile(model, "cpu", train=gc.Train("loss", gc.SGD(0.5), gradients=["w"]), precision="f16"), []
    for _ in range(7):
        results = step.run({"x": np.ones((2, 2))})
        scales.append(step.loss_scale / 1024)
    assert scales == [32, 16, 16, 16, 32, 16, 16] and step.skipped_steps == 3
    assert (results["w.grad"] == 2).all() and (step.state_dict()["w"] == 1 - 4).all()


def test_an_overflow_that_the_loss_does_not_see_is_skipped_too():
    def model(b):
        x = b.input("x", gc.f32[4, 2])
        side = gc.nn.batch_norm(x @ b.param("large", gc.f32[2, 2], 6e4))
        return {"loss": (x @ b.param("w", gc.f32[2, 2], 1.0)).sum() / 1024, "side": side}

    step = gc.compile(gc.load(model), "cpu", train=gc.Train("loss"), precision="f16")
    before = step.state_dict()
    assert np.isfinite(step.run({"x": np.ones((4, 2))})["loss"]) and step.skipped_steps == 1
    assert_same(step.state_dict(), before)
    step.run({"x": np.ones((4, 2)) / 8})
    assert step.skipped_steps == 1


def test_a_skipped_step_does_not_repeat_its_dropout():
    def model(b):
        return {"loss": (gc.nn.dropout(b.input("x", gc.f32[8, 8])) @ b.param("w", gc.f32[8, 2], 1.0)).sum()}

    steps = [gc.compile(gc.load(model), "cpu", train=gc.Train("loss", gc.SGD(0)), precision=p) for p in ("f32", "f16")]
    wide, narrow = ([step.run({"x": np.ones((8, 8))})["loss"] for _ in range(3)] for step in steps)
    assert wide == narrow and len(set(map(float, wide))) > 1 and steps[1].skipped_steps == 3


@halves
def test_a_statistic_of_a_products_operand_stays_exact(precision):
    def model(b):
        hidden = gc.nn.relu(b.input("x", gc.f32[1, 4]))
        return {"y": gc.nn.linear(hidden, 2), "variance": gc.nn.variance(hidden, [1])}

    x = 1000 + np.arange(1, 5)[None] / 10
    assert_close(gc.compile(gc.load(model), "cpu", precision=precision).run({"x": x})["variance"], [0.0125], 1e-3)


def test_small_gradients_survive_float16():
    model = gc.load(lambda b: {"loss": (b.input("x", gc.f32[2, 2]) @ b.param("w", gc.f32[2, 2], 0.0)).sum() * 2**-30})
    step = gc.compile(model, "cpu", train=gc.Train("loss", gc.SGD(1.0)), precision="f16")
    step.run({"x": np.ones((2, 2))})
    assert (step.state_dict()["w"] == -(2**-29)).all()


def test_fit_passes_over_a_batch_that_overflows_but_not_a_model_that_always_does():
    huge = batch() | {"x": batch()["x"] * 1e6}
    (record,) = gc.fit(step_at("f16"), [batch(), huge, batch(1)], progress=False)
    assert record["skipped_steps"] >= 1 and np.isfinite(record["loss"])
    for batches in [huge], [batch(), *[huge] * 20]:
        with pytest.raises(gc.GraphcError, match="the loss is not finite"):
            gc.fit(step_at("f16"), batches, progress=False)


def test_fit_stops_at_an_infinite_loss_whose_step_was_made():
    def model(b):
        x = b.input("x", gc.f32["N", 2])
        return {"loss": (x @ b.param("w", gc.f32[2, 2], 1.0)).sum() - gc.nn.log(x).sum()}

    step = gc.compile(gc.load(model), "cpu", train=gc.Train("loss"), precision="f16")
    with pytest.raises(gc.GraphcError, match="the loss is not finite at step 4"):
        gc.fit(step, [{"x": np.full((2, 2), x)} for x in (1.0, 1.0, 1.0, 0.0, 1.0)], progress=False)
    assert step.skipped_steps == 2


def test_fit_stops_when_no_scale_gives_finite_gradients():
    model = gc.load(
        lambda b: {"loss": gc.nn.sqrt(b.input("x", gc.f32["N", 2]) @ b.param("w", gc.f32[2, 2], 0.0)).sum()}
    )
    step = gc.compile(model, "cpu", train=gc.Train("loss"), precision="f16")
    with pytest.raises(gc.GraphcError, match="not finite at any loss scale"):
        gc.fit(step, {"x": np.ones((50, 2))}, batch_size=1, progress=False)


def test_checkpoints_move_between_precisions(folder):
    steps = {precision: step_at(precision) for precision in ("f32", "bf16", "f16")}
    for seed, step in enumerate(steps.values()):
        for _ in range(4):
            step.run(batch(seed))
    steps["f16"].run(batch() | {"x": batch()["x"] * 1e6})
    saved, scale = {precision: all_state(step) for precision, step in steps.items()}, steps["f16"].loss_scale
    for precision, step in steps.items():
        step.save_checkpoint(f"{precision}.safetensors")
    for source in steps:
        for step in steps.values():
            step.load_checkpoint(f"{source}.safetensors")
            assert_same(all_state(step), saved[source])
        assert steps["f16"].loss_scale == (scale if source == "f16" else 65536) and steps["f32"].loss_scale == 1
    assert_same(gc.load(net, weights="f16.safetensors").state_dict(), steps["f32"].state_dict())


@halves
def test_a_budget_changes_no_bit(precision):
    model, train = gc.load(deep, {"N": 16}), gc.Train(optimizer=gc.SGD(0.1))
    compiler = compiler_for(model, "cpu", train=train, precision=precision)
    plan = compiler.make_plan(compiler.first_sizes, 0)
    steps = [
        gc.compile(model, "cpu", train=train, precision=precision, memory_budget=budget)
        for budget in (None, Report.of(plan).total_bytes)
    ]
    assert steps[1].report.total_bytes < steps[0].report.total_bytes
    for seed in range(5):
        assert_same(*(step.run(random_feeds(step.inputs, 16, 10, seed)) | step.state_dict() for step in steps))


@halves
def test_a_portable_file_has_half_the_weights(precision, folder):
    model = trained_looking(EXAMPLES / "deep_resnet.dsl")
    feeds = random_feeds(model.inputs)
    gc.export(model, "wide.onnx")
    gc.export(model, "narrow.onnx", precision=precision)
    onnx.checker.check_model("narrow.onnx", full_check=True)
    assert (folder / "narrow.onnx").stat().st_size < 0.6 * (folder / "wide.onnx").stat().st_size
    results, tolerance = run_stock("narrow.onnx", feeds), {"bf16": 3e-2, "f16": 3e-3}[precision]
    assert results["logits"].dtype == np.float32
    assert_close(results, run_stock("wide.onnx", feeds), tolerance)
    assert_close(gc.open("narrow.onnx", "cpu").run(feeds), results, tolerance)
    assert (
        precision == "bf16" or op_types("narrow.onnx").count("Cast") == 5
    )  # at both ends, and around the last sum and mean


def test_the_command_line(folder, capsys):
    np.savez("data.npz", image=normal(8, 784), label=np.arange(8))
    source, data = EXAMPLES / "mlp.dsl", ["-i", "image=data.npz", "-i", "label=data.npz"]
    assert cli(capsys, "train", source, *data, "--precision", "f16").status == 0
    assert cli(capsys, "train", source, *data, "--precision", "bf16", "--resume", "--epochs", 2).status == 0
    assert (
        "tolerance 5e-02"
        in cli(capsys, "compile", source, "--target", "cpu", "--dim", "N=8", "--precision", "bf16", "--verify").out
    )
    assert "--precision cannot apply" in cli(capsys, "run", "mlp.cpu.onnx", *data[:2], "--precision", "f16").err
    with pytest.raises(gc.GraphcError, match="--precision bf16"):
        gc.open("mlp.cpu.onnx").run({"image": normal(3, 784)})
    with pytest.raises(gc.GraphcError, match=r"precision.*bf16"):
        gc.compile(gc.load(source), "cpu", precision="fp16")


def with_an_output(name):
    def build(b):
        y = gc.nn.batch_norm(gc.nn.linear(b.input("x", gc.f32["N", 4]), 3), name="bn") + 1
        return {"y": y, name: y.mean(0) * 2, "loss": (y * y).mean()}

    return gc.load(build)


def test_an_output_that_is_named_like_a_gradient_is_not_unscaled():
    step = gc.compile(with_an_output("y.grad"), "cpu", train=gc.Train("loss"), precision="f16", kernels="stock")
    results = step.run({"x": normal(2, 4)})
    assert_close(results["y.grad"], results["y"].mean(0) * 2)


def test_an_output_that_is_named_like_the_gradient_of_a_state_is_refused():
    with pytest.raises(gc.GraphcError, match=r"'bn\.running_mean\.grad' has the name of a gradient"):
        gc.compile(with_an_output("bn.running_mean.grad"), "cpu", train=gc.Train("loss"), kernels="stock")
