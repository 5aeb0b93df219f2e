"""A run changes all of its state or none, whatever refuses it or interrupts it."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import graphc as gc
from graphc import nn
from graphc.frontend.library.dropout import dropped
from graphc.training import replay, stopping
from tests.helpers import assert_close, assert_same, normal

pytestmark = pytest.mark.usefixtures("quick_compiler", "folder")


def net(b):
    """Float arithmetic gives its index and its divisor, so only the run can check them."""
    x = b.input("x", gc.f32["N", 4])
    h = nn.dropout(nn.batch_norm(nn.linear(x, 3, name="fc"), name="bn"), 0.2)
    place, divisor = (abs(x[:, 0]) * 2).astype(gc.i64), (abs(x[:, 1]) + 1).astype(gc.i64) % 50
    return h + nn.embedding(place, 40, 3, name="table") + (7 % divisor).astype(gc.f32)[:, None]


def batch(seed, fault=None):
    x, label = normal(6, 4, seed=seed), np.arange(6) % 3
    if fault in FAULTS:
        x[2, FAULTS[fault][0]] = FAULTS[fault][1]
    return {"x": x, "label": label + (fault == "label")}


FAULTS = {"index": (0, 99), "divisor": (1, 49), "nan": (3, np.nan), "overflow": (2, 3e38)}
EVERYTHING = {"optimizer": gc.Adam(lambda update: 0.05 / (1 + update)), "accumulate": 2, "ema": 0.5}


def step_for(options=None, **train):
    return gc.compile(gc.load(net, {"N": 6}), train=gc.Train(**train), **{"device": "cpu"} | (options or {}))


def whole_state(step):
    step.save_checkpoint("state")
    return load_file("state") | {"steps": np.array(step.steps)}


def fit(*arguments, **options):
    return gc.fit(*arguments, progress=False, **options)


@pytest.mark.parametrize(
    ("train", "options"),
    [({}, {}), (EVERYTHING, {}), (EVERYTHING, {"kernels": "stock"}), ({}, {"target": "cuda"}), ({}, {"precision": "f16"})],
    ids=["sparse", "everything", "stock", "cuda", "f16"],
)  # fmt: skip
def test_a_refused_batch_changes_nothing(train, options):
    step, unbroken = step_for(options, **train), step_for(options, **train)
    for seed in range(4):
        for fault, message in ("index", "is 198 at"), ("divisor", "division by zero"):
            with pytest.raises(gc.GraphcError, match=message):
                step.run(batch(9, fault))
        assert_same(step.run(batch(seed)), unbroken.run(batch(seed)))
    assert_same(whole_state(step), whole_state(unbroken))


@pytest.mark.parametrize("dtype", [gc.f32, gc.bf16, gc.i32])
@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_programs_cache_and_counter_stay_when_it_refuses(dtype, is_read_first, device, folder):
    (folder / "net.dsl").write_text(f"""model net(x: f32[1]) -> y {{
      state at: i64[] = 0
      state cache: {dtype}[4] = 0
      cache[at:] := cast(x, {dtype})
      at := at + 1
      return gather(tensor([10.0, 20.0, 30.0, 40.0]), cast({"sum(cast(cache, f32))" if is_read_first else "x * 1.5"}, i64))
    }}""")
    program = gc.compile(gc.load("net.dsl"), device)
    program.run({"x": [1.0]})
    with pytest.raises(gc.GraphcError, match="out of the range"):
        program.run({"x": [8.0]})
    assert program.run({"x": [2.0]})["y"] == 40
    state = program.state_dict()
    assert state["at"] == 2 and state["cache"].tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("is_island", [False, True])
def test_an_opaque_node_that_fails_changes_nothing(is_island, monkeypatch):
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[2, 3] x, int64[2] lengths) => (float[2, 3] y)
    { r = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths) y = Relu(r) }"""
    monkeypatch.setattr("graphc.passes.lower.islands.is_one_kernel", lambda model: not is_island)
    reverse = gc.load(onnx.parser.parse_model(text))

    def counting(b):
        x, total = b.input("x", gc.f32[2, 3]), b.state("total", gc.f32[2, 3], 0.0)
        return reverse.apply({"x": b.assign(total, total + x), "lengths": b.input("lengths", gc.i64[2])})

    program, x = gc.compile(gc.load(counting), "cpu"), np.float32([[1, 2, 3], [4, 5, 6]])
    with pytest.raises(gc.GraphcError, match="failed while running"):
        program.run({"x": x, "lengths": [9, 1]})
    assert program.run({"x": x, "lengths": [3, 1]})["y"].tolist() == [[3, 2, 1], [4, 5, 6]]


class Loader:
    """It cannot be asked for a batch again, and gives each fault once."""

    def __init__(self, count, faults=()):
        self.count, self.faults = count, dict(faults)

    def __iter__(self):
        return (batch(seed, self.faults.pop(seed, None)) for seed in range(self.count))


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("fault", ["nan", "overflow"])
def test_a_batch_that_is_not_finite_costs_no_step(kind, fault):
    step, unbroken, saved = (step_for(**EVERYTHING) for _ in range(3))
    with pytest.raises(gc.GraphcError, match=r"not finite .*; ck holds step 5"):
        fit(step, kind(Loader(8, {5: fault})), checkpoint="ck")
    for seed in range(5):
        unbroken.run(batch(seed))
    assert saved.load_checkpoint("ck")["offset"] == 5
    assert_same(whole_state(step), whole_state(unbroken))
    assert_same(whole_state(saved), whole_state(unbroken))


@pytest.mark.parametrize(("seconds", "kept"), [(1e9, 5), (-1e9, 0)])
def test_a_full_log_of_batches_brings_a_new_copy_if_there_is_time(seconds, kept, monkeypatch):
    monkeypatch.setattr(replay, "LOGGED_BYTES", 300)
    monkeypatch.setattr(replay, "FREE_SECONDS", seconds)
    step, unbroken = step_for(), step_for()
    with pytest.raises(gc.GraphcError, match=f"back at its state after step {kept}"):
        fit(step, Loader(8, {5: "nan"}))
    for seed in range(kept):
        unbroken.run(batch(seed))
    assert_same(whole_state(step), whole_state(unbroken))


def test_what_a_callback_wrote_is_part_of_the_last_good_state(monkeypatch):
    class Clipping(gc.Callback):
        def on_step(self, step, record):
            step.load_state_dict({key: x.clip(-0.4, 0.4) for key, x in step.state_dict().items()})

    monkeypatch.setattr(replay, "FREE_SECONDS", 1e9)
    step, unbroken = step_for(), step_for()
    with pytest.raises(gc.GraphcError, match="not finite"):
        fit(step, Loader(8, {5: "nan"}), callbacks=[Clipping()])
    fit(unbroken, Loader(5), callbacks=[Clipping()])
    assert_same(whole_state(step), whole_state(unbroken))


@pytest.mark.parametrize("listener", ["metrics", "callbacks"])
def test_a_resumed_run_makes_up_for_an_evaluation_that_was_cut_short(listener, folder):
    def held_out():
        raise KeyboardInterrupt
        yield

    heard = []
    options = {"checkpoint": "ck", listener: "m.jsonl" if listener == "metrics" else [lambda _, r: heard.append(r)]}
    with pytest.raises(KeyboardInterrupt):
        fit(step_for(), Loader(2), evaluate=held_out(), **options)
    history = [r for _ in range(2) for r in fit(step_for(), Loader(2), 2, evaluate=[batch(9)], resume=True, **options)]
    heard = heard or [json.loads(line) for line in (folder / "m.jsonl").read_text().splitlines()]
    expected = fit(step_for(), Loader(2), 2, evaluate=[batch(9)])
    assert [r["eval_loss"] for r in heard] == [r["eval_loss"] for r in history] == [r["eval_loss"] for r in expected]


def test_weights_that_ran_away_never_replace_the_checkpoint():
    model, data = (
        gc.load(lambda b: nn.linear(b.input("x", gc.f32["N", 4]), 3)),
        {"x": normal(40, 4), "label": normal(40, 3)},
    )
    step = gc.compile(model, "cpu", train=gc.Train(gc.MSE(), gc.SGD(lambda update: 0.01 if update < 22 else 1e4)))
    fit(step, data, 1, 2, checkpoint="ck")
    good = load_file("ck")
    with pytest.raises(gc.GraphcError, match=r"not finite .*; ck holds step 20"):
        fit(step, data, 2, 2, checkpoint="ck", resume=True)
    assert_same(load_file("ck"), good)
    assert_same(step.state_dict(), {key: good[key] for key in step.state_dict()})


class Interrupted(BaseException):
    pass


@contextlib.contextmanager
def handlers(**by_name):
    earlier = {name: signal.signal(signal.Signals[name], handler) for name, handler in by_name.items()}
    try:
        yield
    finally:
        for name, handler in earlier.items():
            signal.signal(signal.Signals[name], handler)


@contextlib.contextmanager
def signal_at(line, number):
    """Send a signal when graphc has run this many lines."""
    lines = iter(range(line, -1, -1))

    def trace(frame, event, argument):
        if event == "line" and next(lines, None) == 0:
            sys.settrace(None)
            signal.raise_signal(number)
        return trace if "graphc" in frame.f_globals.get("__name__", "") else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))])
def test_signals_and_bad_batches_at_random_points_end_in_the_state_of_an_unbroken_run(seed, monkeypatch):
    def interrupt(number, frame):
        raise Interrupted

    monkeypatch.setattr(replay, "FREE_SECONDS", 1e9)
    rng, held_out, stops = random.Random(seed), [batch(20)], 0
    step, unbroken = step_for(**EVERYTHING), step_for(**EVERYTHING)
    options = {"evaluate": held_out, "evaluate_ema": True, "checkpoint": "ck"}
    expected = fit(unbroken, Loader(7), 6, **options | {"checkpoint": None})
    fit(step, Loader(7), 6, max_steps=1, **options)
    numbers, history = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], []
    with handlers(SIGINT=signal.default_int_handler, SIGTERM=interrupt, SIGHUP=interrupt):
        while step.steps < unbroken.steps:
            faults = {rng.randrange(step.steps % 7, 14): rng.choice([*FAULTS, "label"])}
            calls = [
                lambda: step.evaluate(batch(0, rng.choice([None, "index"])), ema=True),
                lambda: step.state_dict(ema=True),
            ]
            for call in (
                *calls,
                lambda faults=faults: history.extend(fit(step, Loader(7, faults), 6, resume=True, **options)),
            ):
                before = whole_state(step)
                try:
                    with signal_at(rng.randrange(300 if call in calls else 20_000), rng.choice(numbers)):
                        call()
                except (KeyboardInterrupt, Interrupted, gc.GraphcError):
                    stops += 1
                if call in calls:
                    assert_same(whole_state(step), before)
            assert step.steps >= before["steps"]
    assert stops > 5
    assert_same(whole_state(step), whole_state(unbroken))
    assert all(record["loss"] == expected[record["epoch"] - 1]["loss"] for record in history)


def test_a_programs_own_handlers_see_whole_steps_and_can_save():
    step, seen = step_for(), []

    def save(number, frame):
        step.save_checkpoint("own")
        seen.append(step.steps)

    step.run(batch(0))
    with handlers(SIGUSR1=save, SIGTERM=save):
        for line in range(0, 400, 20):
            with signal_at(line, signal.SIGUSR1):
                step.run(batch(0))
        count = len(seen)
        with pytest.raises(KeyboardInterrupt, match="ck holds step 22"):
            fit(step, Loader(3), checkpoint="ck", measures={"m": lambda *_: signal.raise_signal(signal.SIGTERM) or 0})
    assert count > 5 and seen[count:] == [22]


def own_handlers(queue):
    queue.put([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_a_loader_forks_has_the_programs_own_handlers():
    context = multiprocessing.get_context("fork")

    def loader():
        (child := context.Process(target=own_handlers, args=(queue,))).start()
        child.join()
        yield batch(0)

    queue = context.SimpleQueue()
    with handlers(SIGINT=signal.default_int_handler, SIGTERM=signal.SIG_DFL):
        fit(step_for(), loader())
    assert queue.get() == [signal.default_int_handler, signal.SIG_DFL]


@pytest.mark.parametrize("fate", [lambda: time.sleep(600), lambda: 1 / 0], ids=["hangs", "fails"])
def test_a_signal_that_ends_the_loaders_workers_still_saves(fate, monkeypatch):
    def loader():
        yield from Loader(3)
        os.kill(os.getpid(), signal.SIGTERM)
        fate()

    monkeypatch.setattr(stopping, "PATIENCE", 0.05)
    with pytest.raises(KeyboardInterrupt, match="ck holds step 3"):
        fit(step_for(), loader(), checkpoint="ck")


def test_threads_take_their_own_places_in_the_schedule():
    places = []
    step = step_for(optimizer=gc.SGD(lambda update: places.append(update) or time.sleep(0) or 0.0))
    places.clear()
    threads = [threading.Thread(target=lambda: [step.run(batch(0)) for _ in range(20)]) for _ in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert places == list(range(60))


def test_evaluations_draw_new_noise_and_leave_the_training_alone():
    def noisy(b):
        y = nn.linear(b.input("x", gc.f32["N", 4]), 32)
        with b.called_by(user_code=False):
            return dropped(y, 0.5)

    step, unbroken = (gc.compile(gc.load(noisy), "cpu", train=gc.Train()) for _ in range(2))
    masks = {(step.evaluate(batch(0))["output"] == 0).tobytes() for _ in range(5)}
    assert len(masks) == 5
    assert_same(step.run(batch(1)), unbroken.run(batch(1)))
    assert_same(step.evaluate(batch(0)), unbroken.evaluate(batch(0)))


class Shuffling:
    """Its first batch is always the same if `keeps_first`."""

    def __init__(self, seed, keeps_first):
        self.order = [0, *np.random.default_rng(seed).permutation(7) + 1][:: 1 if keeps_first else -1]

    def __iter__(self):
        return map(batch, self.order)


@pytest.mark.parametrize("keeps_first", [False, True])
@pytest.mark.parametrize(("seed", "steps"), [(0, 8), (1, 12)], ids=["the same order", "another"])
def test_a_resumed_epoch_begins_again_unless_its_order_is_the_same(keeps_first, seed, steps):
    seen, step = set(), step_for()
    options = {"checkpoint": "ck", "measures": {"m": lambda feeds, _: seen.add(feeds["x"].tobytes()) or 0}}
    fit(step_for(), Shuffling(0, keeps_first), max_steps=4, **options)
    fit(step, Shuffling(seed, keeps_first), resume=True, **options)
    assert (len(seen), step.steps) == (8, steps)


def test_an_iterator_that_cannot_begin_again_is_refused():
    fit(step_for(), Shuffling(0, True), max_steps=4, checkpoint="ck")
    with pytest.raises(gc.GraphcError, match="an iterator cannot begin its epoch again"):
        fit(step_for(), iter(Shuffling(1, True)), resume=True, checkpoint="ck")


def test_averages_of_16_bit_parameters_are_read_without_touching_them():
    model = gc.load(lambda b: b.input("x", gc.f32["N", 4]) * b.param("w", gc.bf16[4], 1.0).astype(gc.f32))
    step, feeds = gc.compile(model, "cpu", train=gc.Train(gc.MSE(), gc.SGD(0.5), ema=0.6)), {"x": normal(2, 4)}
    for _ in range(3):
        step.run(feeds | {"label": normal(2, 4, seed=1)})
    averages = step.state_dict(ema=True)["w"]
    assert averages.dtype == gc.bf16.numpy and (averages != step.state_dict()["w"]).any()
    assert_close(step.evaluate(feeds, ema=True)["output"], feeds["x"] * averages.astype(np.float32), 2**-8)
