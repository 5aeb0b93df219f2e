"""What the ranks run: mpiexec -n R python -m tests.parallel.scenarios NAME [ARGUMENTS]. A failed assertion ends all."""

import hashlib
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import graphc as gc
from graphc.frontend.model import with_dims
from graphc.runtime import machine
from graphc.runtime.cuda import nccl_startup, nvidia
from graphc.runtime.messages import Messages
from graphc.runtime.world import world
from tests.cuda import provider
from tests.helpers import EXAMPLES, assert_close, assert_same, normal, random_feeds
from tests.parallel import nccl_stand_in, programs
from tests.recipes import small
from tests.transformers.llama import small_llama
from tools.quick_compiler import use_quick_compiler

RANK, RANKS = world().rank, world().size
SYNC = gc.DataParallel(sync_bn=True)
SHARDED = gc.DataParallel(shard_optimizer=True)
SGD = gc.Train(optimizer=gc.SGD(0.05, momentum=0.9))
C_TRAIN = gc.Train(gc.CrossEntropy("sum"), gc.SGD(0.1, momentum=0.9, weight_decay=1e-4, loss_scale=8192))


def identical_everywhere(state):
    digests = world().exchange(hashlib.sha256(b"".join(x.tobytes() for x in state.values())).hexdigest())
    assert len(set(digests)) == 1


def matches_one_process(model, train, mode, batches, classes=10, tolerance=1e-5, device="cpu", **options):
    ours, alone = (
        gc.compile(model, device, train=train, parallel=mode, **options),
        gc.compile(model, "cpu", 1, train=train),
    )
    for seed, batch in enumerate(batches):
        feeds = random_feeds(ours.inputs, batch, classes, seed)
        assert_close(ours.run(feeds), alone.run(feeds), tolerance)
    if train:
        assert_close(ours.evaluate(feeds), alone.evaluate(feeds), tolerance)
    state, expected = ours.state_dict(), alone.state_dict()
    identical_everywhere(state)
    for key in expected:  # a shift that only rounding has moved is measured against the scale beside it
        np.testing.assert_allclose(
            state[key], expected[key], rtol=0, atol=tolerance * max(np.abs(expected[key]).max(), 0.1), err_msg=key
        )
    return ours


def recurrent_and_opaque():
    text = """<ir_version: 8, opset_import: ["" : 18]> g (float[N, 5, 3] x) => (float[N, 5, 3] y) {
        a = Atan(x)  y = Mish(a)
    }"""
    frozen = gc.load(onnx.parser.parse_model(text))

    def net(b):
        y, _, _ = gc.nn.lstm(frozen.apply(b.input("x", gc.f32["N", 5, 3]))["y"], 4)
        return gc.nn.linear(gc.nn.top_k(y, 1, 1)[0][:, 0], 10)

    for mode in SYNC, gc.DataParallel():
        matches_one_process(gc.load(net, {"N": 6}), SGD, mode, [6, 3])


def transformer():
    model = small_llama({"N": 4, "T": 4}, context=0, layers=1)
    lora = gc.Train(optimizer=gc.SGD(0.05), lora=gc.LoRA(["*.q_proj", "*.v_proj"], rank=2))
    for mode in SYNC, gc.Auto(1e15, 0):
        matches_one_process(model, lora, mode, [4], tolerance=1e-4)


def recipes(folder):
    model, train = gc.load(small.net, {"N": 8}), gc.Train(**small.everything())
    for mode in gc.Auto(1e15, 0), SYNC:
        matches_one_process(model, train, mode, [8] * 6, classes=3)
    step, resumed = (gc.compile(model, "cpu", train=train, parallel=gc.DataParallel()) for _ in range(2))
    messages, exchanges = step._executor.machine._messages, []
    run = messages.run
    messages.run = lambda op, *slots: (
        exchanges.append(step.steps) if run(op, *slots) or op.name == "all_reduce_start" else None
    )
    for number in range(6):
        step.run(small.batch(number))
        if number == 3:
            step.save_checkpoint(Path(folder, "recipe.safetensors"))
            resumed.load_checkpoint(Path(folder, "recipe.safetensors"))
        elif number > 3:
            resumed.run(small.batch(number))
    assert set(exchanges) == {2, 5}
    assert_same(resumed.state_dict(ema=True), step.state_dict(ema=True))
    identical_everywhere(step.state_dict())


def own_rows(feeds, rows):
    first = sum(rows[:RANK])
    return {name: x[first : first + rows[RANK]] for name, x in feeds.items()}


def mlp(device="cpu"):
    model = gc.load(EXAMPLES / "mlp.dsl", {"N": 32})
    step = matches_one_process(model, SGD, SYNC, [32, 32, 13, 32], device=device)
    matches_one_process(model, SGD, SYNC, [32], inplace=False, reuse=False, device=device)
    for mode in SYNC, gc.DataParallel():
        matches_one_process(model, None, mode, [32, 5, 1], device=device)
    feeds = random_feeds(step.inputs, 3 * RANKS + 2, 10)
    assert_close(step.evaluate(own_rows(feeds, [5] + [3] * (RANKS - 1)), sharded=True), step.evaluate(feeds))
    if RANK == 0:
        print("digest", hashlib.sha256(step.state_dict()["fc1.weight"].tobytes()).hexdigest())


def precisions(device="cpu"):
    """In float16, an overflow on one rank skips the step on all."""
    model = gc.load(EXAMPLES / "mlp.dsl", {"N": 8})
    for mode, precision in (gc.Auto(), "bf16"), (gc.Auto(), "f16"), (gc.DataParallel(), "f16"):
        options = {"train": SGD, "precision": precision}
        step = gc.compile(model, device, parallel=mode, kernels="generated", **options)
        feeds = random_feeds(step.inputs, 8, 10)
        losses = [step.run(feeds)["loss"] for _ in range(8)]
        before, skipped = step.state_dict(), step.skipped_steps
        assert losses[-1] < losses[0] / 2
        identical_everywhere(before)
        if precision == "f16":
            feeds["image"][-1] *= 1e6
            step.run(feeds)
            assert_same(step.state_dict(), before)
            assert step.skipped_steps == skipped + 1


def uneven_batches():
    """With no reduction in the model, local statistics change nothing, so every weighting must be the whole batch's."""

    def net(b):
        return gc.nn.linear(gc.nn.tanh(gc.nn.linear(b.input("x", gc.f32["N", 5]), 7)), 3)

    model = gc.load(net)
    for reduction in "mean", "sum":
        train = gc.Train(gc.CrossEntropy(reduction), gc.SGD(0.1), gradients=["x", "*.bias"])
        step = matches_one_process(model, train, gc.DataParallel(grad_reduce=reduction), [7, 1, RANKS], 3)
        alone, feeds = gc.compile(step.model(), "cpu", train=train), random_feeds(step.inputs, 9, 3)
        for rows in [1] * (RANKS - 1) + [10 - RANKS], [9] + [0] * (RANKS - 1):
            assert_close(step.run(own_rows(feeds, rows), sharded=True), alone.run(feeds))
    for sync in False, True:
        for reduction, joined, factor in ("mean", "sum", RANKS), ("sum", "mean", 1 if sync else 1 / RANKS):
            train = gc.Train(gc.CrossEntropy(reduction), None)
            ours = gc.compile(model, "cpu", train=train, parallel=gc.DataParallel(sync, joined)).run(feeds)
            assert_close(
                ours["linear_0.weight.grad"],
                gc.compile(model, "cpu", train=train).run(feeds)["linear_0.weight.grad"] * factor,
            )


def start_and_dropout():
    model = gc.load(EXAMPLES / "mlp.dsl", seed=RANK)
    step = gc.compile(model, "cpu", train=gc.Train(freeze=["fc1"]), parallel=gc.DataParallel())
    assert_same(step.state_dict(), gc.load(EXAMPLES / "mlp.dsl").state_dict())

    def net(b):
        return gc.nn.dropout(b.input("x", gc.f32["N", 64]) * b.param("w", gc.f32[()], 1.0))

    def counting(b):
        x, seen = b.input("x", gc.f32["N", 2]), b.state("seen", gc.f32[()])
        b.assign(seen, seen + x.shape[0])
        return gc.nn.linear(x, 1)

    step = gc.compile(gc.load(counting), "cpu", train=gc.Train(lambda y: y.mean()), parallel=gc.DataParallel())
    step.run({"x": normal(2 * RANKS + 1, 2)})
    assert step.state_dict()["seen"] == 3

    for mode in SYNC, gc.DataParallel():
        masks = gc.compile(gc.load(net), "cpu", train=gc.Train(lambda y: y.mean()), parallel=mode).run(
            {"x": np.ones((RANKS, 64))}
        )["output"]
        assert len({row.tobytes() for row in masks}) == RANKS


def like_pytorch(folder):
    import torch
    from torch import distributed

    from tools import torch_models

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=RANK, world_size=RANKS)
    for name, rows in ("mlp", 8), ("bn_convnet", 4):
        model = gc.load(EXAMPLES / f"{name}.dsl", {"N": rows * RANKS})
        step = gc.compile(
            model, "cpu", train=gc.Train(optimizer=gc.SGD(0.001, momentum=0.9)), parallel=gc.DataParallel()
        )
        net = torch_models.with_weights(getattr(torch_models, name)(), model.state_dict()).double()
        wrapped, optimizer = (
            torch.nn.parallel.DistributedDataParallel(net),
            torch.optim.SGD(net.parameters(), 0.001, 0.9),
        )
        for seed in range(3):
            feeds = own_rows(random_feeds(step.inputs, rows * RANKS, 10, seed), [rows] * RANKS)
            loss = torch.nn.functional.cross_entropy(
                wrapped(torch.tensor(feeds["image"]).double()), torch.tensor(feeds["label"])
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            assert step.run(feeds, sharded=True)["loss"] == pytest.approx(
                np.mean(world().exchange(loss.item())), rel=1e-5
            )
        identical_everywhere(state := step.state_dict())
        for key in state if RANK == 0 else ():
            np.testing.assert_allclose(state[key], net.state_dict()[key].numpy(), rtol=1e-5, atol=2e-6, err_msg=key)
    distributed.destroy_process_group()


def workload_c(folder):
    weights = gc.load(EXAMPLES / "bn_prelu.dsl").state_dict() | {"prelu.weight": normal(512)}
    (folder := Path(folder, str(RANK))).mkdir()
    split = gc.Train(gc.CrossEntropy("sum", split=[[4, 2], [4]]), C_TRAIN.optimizer)
    for source, train, mode in [
        (EXAMPLES / "bn_prelu.dsl", C_TRAIN, gc.DataParallel(grad_reduce="sum")),
        (EXAMPLES / "bn_prelu.dsl", C_TRAIN, gc.DataParallel(True, "sum")),
        (programs.bn_prelu(EXAMPLES, folder), split, gc.SemiAuto()),
        (EXAMPLES / "bn_prelu.dsl", C_TRAIN, gc.Auto(bandwidth=1e11, latency=0)),
    ]:
        step = gc.compile(gc.load(source, {"N": 32}), "cpu", train=train, parallel=mode)
        for k in 1, 2:
            loss = step.run({"x": np.ones((32, 512), np.float32), "label": np.ones(32, np.int32)})["loss"]
            assert k > 1 or loss / 32 == pytest.approx(6.238325, rel=1e-6)
            np.testing.assert_allclose(step.state_dict()["bn.running_mean"], 1 - 0.1**k, rtol=1e-6)
            np.testing.assert_allclose(step.state_dict()["bn.running_var"], 0.1**k, rtol=1e-5)
        assert (
            isinstance(mode, gc.DataParallel)
            or step._executor.machine.variables["graphc.momentum.prelu.weight"].type.size < 512
        )
        model = gc.load(source, {"N": 32}, weights)
        matches_one_process(model, None, mode, [32])
        if mode != gc.DataParallel(grad_reduce="sum"):
            matches_one_process(model, train, mode, [32, 32, 32], 512)


def resnet9():
    """One sample on each rank, so that the averaged gradients are those of two single steps."""
    model, train = (
        gc.load(EXAMPLES / "resnet9.dsl", {"N": 2}),
        gc.Train(gc.CrossEntropy(dense=True), gc.SGD(0.1, momentum=0.9)),
    )
    step, feeds = (
        gc.compile(model, "cpu", train=train, parallel=gc.DataParallel()),
        {"image": normal(2, 3, 224, 224), "label": np.eye(2, 10)},
    )
    alone = gc.compile(with_dims(model, {"N": 1}), "cpu", 1, train=train)
    loss, own = step.run(feeds)["loss"], alone.run(own_rows(feeds, [1, 1]))["loss"]
    assert loss == pytest.approx(np.mean(world().exchange(own.item())), rel=1e-5)
    identical_everywhere(state := step.state_dict())
    for key in "conv1.weight", "layer2.0.bn1.bias", "fc.weight", "bn1.running_var":
        everyones = world().exchange(alone.state_dict()[key].tolist())
        assert_close(state[key], everyones[0] if "running" in key else np.mean(everyones, 0))


def random_splits():
    for seed in range(6):
        model = gc.load(programs.random_network(seed, RANKS, 12), {"N": 12})
        matches_one_process(
            model, gc.Train("loss", gc.SGD(0.01, momentum=0.9, clip_norm=1.0)), gc.SemiAuto(), [12, 12, 7], 4, 2e-5
        )


def checkpoints(folder):
    """From split weights to one process, and on to data parallelism."""
    model, train = gc.load(EXAMPLES / "mlp.dsl", {"N": 8}), gc.Train(optimizer=gc.Adam(eps=1e-3))
    first, path = gc.compile(model, "cpu", train=train, parallel=gc.Auto()), Path(folder, "state.safetensors")
    assert first._executor.machine.variables["fc1.weight"].type.size < 200 * 784
    feeds = random_feeds(first.inputs, 8, 10)
    first.run(feeds)
    first.save_checkpoint(path, {"at": 1})
    others = [gc.compile(model, "cpu", train=train, parallel=mode) for mode in (SYNC, gc.Auto(), None)]
    for other in others:
        assert other.load_checkpoint(path if RANK == 0 or other is others[-1] else "only rank 0 reads") == {"at": 1}
        assert_same(other.state_dict(), first.state_dict())
    expected = [first.run(feeds)["loss"].item() for _ in range(2)]
    for other in others:
        assert [other.run(feeds)["loss"].item() for _ in range(2)] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(gc.GraphcError, match="there is no folder"):
        first.save_checkpoint(Path(folder, "missing", "state.safetensors"))
    assert np.isfinite(first.run(feeds)["loss"])
    with pytest.raises(gc.GraphcError, match="several ranks has no file"):
        first.save(Path(folder, "step.onnx"))


def disagreements():
    """Every rank gets the error, so the run can go on."""
    model, mode = gc.load(EXAMPLES / "mlp.dsl"), gc.DataParallel()
    with pytest.raises(
        gc.GraphcError, match=r"ranks 0 and 1 disagree on the model[^$]*f32\[8, 1, 3, 3\][^$]*f32\[9, 1, 3, 3\]"
    ):
        gc.compile(gc.load(EXAMPLES / "fashion.dsl", options={"width": 8 + RANK}), "cpu", parallel=mode)
    with pytest.raises(gc.GraphcError, match=r"disagree on the optimizer[^$]*momentum=0.0[^$]*momentum=0.5"):
        gc.compile(model, "cpu", train=gc.Train(optimizer=gc.SGD(momentum=RANK / 2)), parallel=mode)
    with pytest.raises(gc.GraphcError, match="disagree on the parallel mode"):
        gc.compile(model, "cpu", parallel=gc.DataParallel(sync_bn=bool(RANK)))
    with pytest.raises(gc.GraphcError, match="disagree on the precision"):
        gc.compile(model, "cpu", parallel=mode, precision=["f32", "f16"][RANK])
    step = gc.compile(model, "cpu", train=SGD, parallel=mode)
    feeds = random_feeds(step.inputs, 4, 10)
    with pytest.raises(gc.GraphcError, match=r"disagree on the feeds[^$]*sharded=True"):
        step.run(random_feeds(step.inputs, 4 + RANK, 10))
    with pytest.raises(gc.GraphcError, match=r"disagree on a sample of the feeds[^$]*sharded=True"):
        step.run(random_feeds(step.inputs, 4, 10, seed=RANK))
    with pytest.raises(gc.GraphcError, match="disagree on the learning rate"):
        step.run(feeds | {"lr": 0.1 * RANK})
    with pytest.raises(gc.GraphcError, match="out of the range 0 to 9"):
        step.run(feeds | {"label": np.full(4, 10 * RANK)}, sharded=True)
    with pytest.raises(gc.GraphcError, match="disagree on the seed"):
        gc.fit(step, feeds, seed=RANK, progress=False)
    assert step.steps == 0 and np.isfinite(step.run(feeds)["loss"])


def ignored_labels():
    """The mean is over the rows that count on all ranks together, however they are spread."""
    model = gc.load(lambda b: gc.nn.linear(b.input("x", gc.f32["N", 5]), 4), {"N": 2 * RANKS})
    train = gc.Train(optimizer=gc.SGD(0.1), gradients=["x", "*.weight"])
    for mode in gc.DataParallel(), SYNC, gc.Auto():
        ours, alone = gc.compile(model, "cpu", train=train, parallel=mode), gc.compile(model, "cpu", train=train)
        for label in [-100, -100] + [1, -100] * (RANKS - 2) + [2, 3], [-100] * 2 * RANKS, [-100, 0] + [1] * RANKS, [2]:
            feeds = {"x": normal(len(label), 5), "label": np.array(label)}
            assert_close(ours.evaluate(feeds), alone.evaluate(feeds))
            assert_close(ours.run(feeds), alone.run(feeds))
        assert_close(ours.state_dict(), alone.state_dict())


def own_losses():
    """A masked mean joins by its count, and a sum is reported whole."""

    def masked(b, y):
        mask = b.input("mask", y.type)
        return (y * y * mask).sum() / gc.nn.maximum(mask.sum(), 1)

    model = gc.load(lambda b: gc.nn.linear(b.input("x", gc.f32["N", 5]), 4), {"N": 2 * RANKS})
    x, mask = normal(2 * RANKS, 5), np.float32(np.arange(8 * RANKS).reshape(-1, 4) > 5)
    for loss, feeds, rate in (masked, {"x": x, "mask": mask}, 0.1), (lambda y: (y * y).sum(), {"x": x}, 0.0):
        train = gc.Train(loss, gc.SGD(rate))
        ours, alone = (gc.compile(model, "cpu", train=train, parallel=each) for each in (gc.DataParallel(), None))
        for _ in range(2):
            assert_close(ours.run(feeds), alone.run(feeds))


def a_bad_label_on_one_rank():
    def net(b):
        logits = gc.nn.linear(b.input("x", gc.f32["N", 3, 5]), 4)
        return {"loss": gc.nn.cross_entropy(logits[:, :-1], b.input("label", gc.i64["N", 3])[:, 1:])}

    model, feeds = gc.load(net, {"N": RANKS}), {"x": normal(RANKS, 3, 5), "label": np.ones((RANKS, 3), int)}
    for mode in gc.DataParallel(), SYNC, gc.Auto():
        ours, alone = (gc.compile(model, "cpu", train=gc.Train("loss"), parallel=each) for each in (mode, None))
        feeds["label"][-1, 1] = -1
        with pytest.raises(gc.GraphcError, match=r"is -1 at .* out of the range 0 to 3"):
            ours.run(feeds)
        feeds["label"][-1, 1] = -100
        assert_close(ours.run(feeds), alone.run(feeds))
        assert_close(ours.state_dict(), alone.state_dict())


def bad_batches_and_short_groups(folder):
    """Only the last rank has the bad row, yet all keep their state, and all save it."""

    def net(b):
        x = b.input("x", gc.f32["N", 4])
        return gc.nn.linear(x, 3) + gc.nn.embedding((abs(x[:, 0]) * 2).astype(gc.i64), 40, 3)

    def batch(rows, bad=(1, 0.5)):
        x = normal(rows, 4, seed=rows)
        x[-1, bad[0]] = bad[1]
        return {"x": x, "label": np.where(np.arange(rows) == 0, -100, np.arange(rows) % 3)}

    model, train = gc.load(net, {"N": 4}), gc.Train(optimizer=gc.SGD(0.3, 0.9), accumulate=2, ema=0.5)
    good, path = [batch(4), batch(3), batch(6)], Path(folder, "run.safetensors")
    for mode in gc.DataParallel(), gc.Auto(1e15, 0):
        ours, alone = (gc.compile(model, "cpu", train=train, parallel=each) for each in (mode, None))
        expected = gc.fit(alone, good, progress=False)
        assert gc.fit(ours, good, progress=False)[0]["loss"] == pytest.approx(expected[0]["loss"])
        for bad, message in ((0, 99), "is 198 at"), ((2, np.nan), "not finite"):
            with pytest.raises(gc.GraphcError, match=f"{message}.* holds step {alone.steps + 3}"):
                gc.fit(ours, iter([*good, batch(4, bad)]), checkpoint=path, progress=False)
            for each in good:
                alone.run(each)
            assert_close(ours.state_dict(), alone.state_dict())
            assert_close(ours.evaluate(good[0], ema=True), alone.evaluate(good[0], ema=True))


def whole_state(step, folder):
    """All that the step's checkpoint holds, on every rank."""
    step.save_checkpoint(path := Path(folder, "whole.safetensors"))
    world().numbers(0)  # rank 0 has written it
    tensors = load_file(path)
    world().numbers(0)  # all have read it
    return dict(sorted(tensors.items()))


def sharded_state(folder):
    """Sharding changes no bit of any result, weight or state, and those are one process's."""
    model = gc.load(programs.odd_sizes, {"N": 8})
    several = {
        "first": gc.SGD(0.1, momentum=0.9, dampening=0.1, clip_norm=0.1),
        "wide": gc.AdamW(0.01, eps=1e-3, amsgrad=True, no_decay="*.bias"),
        "*": gc.SGD(0.1),
    }
    for train, sync_bn, precision in [
        (gc.Train(optimizer=gc.Adam(0.01, eps=1e-3, clip_norm=0.5), gradients=["head.*"]), True, "f32"),
        (gc.Train(optimizer=several, accumulate=2, ema=0.7), False, "f32"),
        (gc.Train(optimizer=gc.SGD(0.1, momentum=0.9, nesterov=True), ema=0.5), False, "f16"),
    ]:
        modes = gc.DataParallel(sync_bn, shard_optimizer=True), gc.DataParallel(sync_bn), None
        ours, plain, alone = (gc.compile(model, "cpu", train=train, parallel=x, precision=precision) for x in modes)
        for seed in range(5):
            feeds = random_feeds(ours.inputs, 8, 3, seed)
            feeds["x"][-1] *= 1e6 if precision == "f16" and seed == 3 else 1
            assert_same(ours.run(feeds), plain.run(feeds))
            alone.run(feeds)
        assert ours.skipped_steps == plain.skipped_steps and 0 < ours.skipped_steps + (precision == "f32") < 4
        assert_same(whole_state(ours, folder), whole_state(plain, folder))
        assert_same(*(step.evaluate(feeds, ema=bool(train.ema)) for step in (ours, plain)))
        identical_everywhere(ours.state_dict())
        if precision == "f32":
            assert_close(ours.state_dict(), alone.state_dict())


def a_share_of_adams_state():
    model, train = gc.load(EXAMPLES / "wide_mlp.dsl", {"N": 4}, options={"width": 64}), gc.Train(optimizer=gc.Adam())
    steps = [gc.compile(model, "cpu", train=train, parallel=mode) for mode in (SHARDED, gc.DataParallel())]
    ours, plain = (
        sum(slot.type.nbytes for key, slot in step._executor.machine.variables.items() if "exp_avg" in key)
        for step in steps
    )
    assert plain == 2 * sum(x.nbytes for x in model.state_dict().values())
    assert 0 <= ours - plain / RANKS < 2 * 4  # the head's bias has 10 elements
    assert steps[1].report.state_bytes - steps[0].report.state_bytes == plain - ours


def sharded_idle_parameters(folder):
    """A size that trains another layer brings new state, in a step and in one that loads its checkpoint."""

    def net(b):
        x = b.input("x", gc.f32["N", "T", 3])
        short, long = (gc.nn.linear(x, 3, name=name) for name in ("short", "long"))
        return (long if x.shape[1] > 2 else short).mean(1)

    model, train = gc.load(net, {"N": 4, "T": 2}), gc.Train(optimizer=gc.Adam(0.1, eps=1e-3))
    ours, resumed, alone = (gc.compile(model, "cpu", train=train, parallel=x) for x in (SHARDED, SHARDED, None))
    batches = [{"x": normal(4, T, 3, seed=seed), "label": np.arange(4) % 3} for seed, T in enumerate([2, 3, 2, 3])]
    for index, feeds in enumerate(batches):
        assert_close(ours.run(feeds), alone.run(feeds))
        ours.save_checkpoint(Path(folder, f"after{index}"))
    assert_close(ours.state_dict(), alone.state_dict())
    for last in 1, 0:
        resumed.load_checkpoint(Path(folder, f"after{last}"))
        for feeds in batches[last + 1 :]:
            resumed.run(feeds)
        assert_same(resumed.state_dict(), ours.state_dict())


def relay(folder, mode, epochs):
    """Go on with the run that another number of ranks has left in the folder. Loading it changes no bit."""
    path, mode = Path(folder, "relay.safetensors"), SHARDED if mode == "sharded" else gc.DataParallel()
    step = programs.relay_step(mode)
    if resumes := int(epochs) > 1:
        step.load_checkpoint(path)
        assert_same(whole_state(step, folder), dict(sorted(load_file(path).items())))
    programs.relay_fit(programs.relay_step(mode) if resumes else step, path, int(epochs))


@contextmanager
def over_nccl(folder, kind=nccl_stand_in.Nccl, uuid=RANK):
    """Meanwhile, programs on the CPU send their messages as those on GPUs do. It yields the stand-in and the warnings."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        nccl = nccl_stand_in.install(patch, folder, uuid, kind)
        patch.setattr(
            machine, "Messages", lambda world, own: Messages(world, nccl_stand_in.stream_of_kernels(nccl, own))
        )
        nccl_startup._started_among.cache_clear()
        yield nccl, said


def nccl_matches_one_rank(folder):
    wide = gc.load(EXAMPLES / "wide_mlp.dsl", {"N": 8}, options={"width": 768, "depth": 2})  # of several buckets
    with over_nccl(folder) as (nccl, said):
        matches_one_process(wide, SGD, SHARDED, [8, 8])
        assert nccl.most_waiting > 1 and nccl.waiting == 0  # buckets travel while the kernels go on
        matches_one_process(wide, SGD, gc.DataParallel(), [7], inplace=False)
        matches_one_process(gc.load(small.net, {"N": 8}), SGD, SYNC, [8, 5], classes=3)
        assert len(nccl.members) == 1 and not said, (len(nccl.members), said)
        for seed in (5, 10) if RANKS == 4 else ():
            model = gc.load(programs.random_network(seed, RANKS, 12), {"N": 12})
            matches_one_process(model, gc.Train("loss", gc.SGD(0.01, momentum=0.9)), gc.SemiAuto(), [12], 4, 2e-5)
        used = {"all_reduce", "all_gather", "broadcast"} | ({"reduce", "send", "recv"} if RANKS == 4 else set())
        assert set(nccl.calls) == used and len(nccl.members) == {2: 1, 4: 3}[RANKS] and not said


def on_the_cuda_provider(folder):
    """On the real provider, the kernels too run only when something waits for them. By NCCL, and then by MPI.

    The model needs no stock kernel but a copy, since those compute nothing here.
    """
    (libraries := Path(folder, str(RANK))).mkdir()
    gpu = provider.Gpu(pytest.MonkeyPatch(), libraries)
    model = gc.load(lambda b: gc.nn.linear(b.input("x", gc.f32["N", 32]), 32, bias=False), {"N": 4})
    train = gc.Train(gc.MSE(), gc.SGD(0.1, momentum=0.9))
    with over_nccl(folder) as (nccl, said):

        def before_a_copy(event, size):
            """One within the GPU is a kernel of the provider's, which runs at once."""
            for stream in nccl.driver.of_kernels if event == "device to device" else ():
                nccl.driver.cuStreamSynchronize(stream)

        gpu.on_event = before_a_copy
        for switch in "1", "0":
            os.environ["GRAPHC_NCCL"] = switch
            nccl.calls.clear()
            matches_one_process(model, train, SHARDED, [4, 4], device="cuda", kernels="generated")
            assert bool(nccl.calls) == (switch == "1") and not said


def nccl_falls_back(folder):
    """Whatever goes wrong on the last rank alone, all give the right result by MPI, and rank 0 says why once."""
    working, last = nccl_stand_in.Nccl, RANKS - 1

    class Refusing(working):
        def ncclCommInitRank(self, result, count, id, index):
            return 2

    class Hanging(working):
        def ncclAllGather(self, x, y, count, type, comm, stream):
            self._add("all_gather", stream, threading.Event().wait)

    class Wrong(working):
        def ncclRecv(self, y, count, type, peer, comm, stream):
            super().ncclRecv(y, count, type, peer, comm, stream)
            self._add("recv", stream, lambda: nccl_stand_in.array(y, 4, type).fill(1))

    def missing(name):
        raise gc.GraphcError(f"{name} does not load")

    model = gc.load(small.net, {"N": 4})
    for fault, reason in [
        ("missing", f"on rank {last}, nccl does not load"),
        (Refusing, f"on rank {last}, ncclCommInitRank failed with the status 2"),
        (Hanging, "NCCL has not finished its first messages after 2 seconds"),
        (Wrong, f"on rank {last}, NCCL's all_to_all of f32[{RANKS}, 7] differs from MPI's"),
        ("shared", f"ranks 0 and {last} share a GPU"),
        ("off", None),
    ]:
        kind = fault if last == RANK and isinstance(fault, type) else working
        with over_nccl(folder, kind, RANK % last if fault == "shared" else RANK) as (nccl, said):
            with pytest.MonkeyPatch.context() as patch:
                if fault is Hanging:
                    patch.setattr(nccl_startup, "SECONDS", 2)
                if last == RANK and fault == "missing":
                    patch.setattr(nvidia, "library", missing)
                if last == RANK and fault == "off":
                    patch.setenv("GRAPHC_NCCL", "0")
                for _ in range(2):
                    matches_one_process(model, SGD, SYNC, [4], classes=3)
            assert [reason in str(each.message) for each in said] == [True] * bool(reason and RANK == 0), said
            assert not nccl.calls and (fault not in (Hanging, Wrong) or nccl.aborted.wait(10))


def forks():
    step = gc.compile(gc.load(EXAMPLES / "mlp.dsl"), "cpu", train=SGD, parallel=SYNC)
    if not (child := os.fork()):
        signal.alarm(20)
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert np.isfinite(step.run(random_feeds(step.inputs, 4, 10))["loss"])


def shares_the_cores(launchers):
    """Given the cores of the launcher, no rank is left bound to one of them."""
    gc.compile(gc.load(EXAMPLES / "mlp.dsl"), "cpu", parallel=SYNC)
    assert len(os.sched_getaffinity(0)) == int(launchers)


def one_fails(how):
    step = gc.compile(gc.load(EXAMPLES / "mlp.dsl"), "cpu", train=SGD, parallel=SYNC)
    feeds = random_feeds(step.inputs, 4, 10)
    step.run(feeds)
    if RANK == 1:
        sys.exit(0) if how == "leaves" else 1 / 0
    step.run(feeds)
    time.sleep(600)


if __name__ == "__main__":
    if "resnet9" not in sys.argv:  # the other models are tiny
        use_quick_compiler()
    for words in sys.argv[1:]:
        name, *arguments = words.split("=")
        globals()[name](*arguments)
