"""A large vocabulary: its logits come in pieces, and its table's gradient as rows."""

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import OPTIONAL
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiler")
WORDS = 2100


def language_model(tied=False, words=WORDS):
    def model(b):
        table = b.param("table", gc.f32[words, 12], gc.init.normal())
        x = gc.nn.tanh(gc.nn.embedding(b.input("tokens", gc.i64["N", "T"]), words, 12, weight=table))
        return {"logits": gc.nn.linear(x, words, weight=table if tied else None, name="head")}

    return model


def feeds_of(batch, length, seed=0):
    """Tokens repeat, and some labels are ignored."""
    tokens, label = np.random.default_rng(seed).integers(0, WORDS, (2, batch, length))
    return {"tokens": np.where(tokens % 3, tokens, tokens % 7), "label": np.where(label % 5, label, -100)}


def check_steps(model, train, batches, device):
    step, state = gc.compile(model, device, train=train), {}
    plain = compiler_for(model, "portable", OPTIONAL, train=train).graph
    for feeds in batches:
        before, sizes = step.state_dict(), dict(zip("NT", feeds["tokens"].shape, strict=True))
        outputs, state = interpret(plain.bind(sizes), feeds | state)
        assert_close(step.run(feeds), outputs)
        for key, weight in step.state_dict().items():
            assert_close(weight - before[key], state[key] - before[key], 2e-3)
    return {log.name for log in step._executor.plans.logs if log.applied}


def z_loss(b, logits):
    label = b.input("label", gc.i64["N", "T"])
    return gc.nn.cross_entropy(logits, label) - 0.1 * gc.nn.mean(gc.nn.log_softmax(logits))


def squared_loss(b, logits):
    return gc.nn.cross_entropy(logits, b.input("label", gc.i64["N", "T"])) ** 2 / 20


@pytest.mark.parametrize(
    ("tied", "loss", "is_split"),
    [(True, gc.CrossEntropy(), True), (False, z_loss, True), (False, squared_loss, False)],
)
def test_logits_in_pieces_train_as_whole_ones(tied, loss, is_split, device):
    model, train = gc.load(language_model(tied), {"N": 3, "T": 347}), gc.Train(loss, gc.SGD(1.0), outputs=[])
    applied = check_steps(model, train, [feeds_of(3, 347), feeds_of(2, 51, 1), feeds_of(1, 3, 2)], device)
    assert ("split-logits" in applied) == is_split


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_logits_that_are_not_returned_do_not_set_the_peak(target):
    model, logits = gc.load(language_model(tied=True, words=32000), {"N": 2, "T": 2048}), 4 * 4096 * 32000
    arenas = [compiler_for(model, target, train=gc.Train(outputs=each)).report().arena_bytes for each in ([], None)]
    assert arenas[0] < (0.2 if target == "cpu" else 0.4) * logits < logits < arenas[1]


def test_a_bad_label_is_named_by_its_place_in_the_batch():
    step = gc.compile(gc.load(language_model(), {"N": 3, "T": 347}), "cpu", train=gc.Train(outputs=[]), kernels="stock")
    feeds = feeds_of(3, 347)
    feeds["label"][2, 300] = WORDS
    with pytest.raises(gc.GraphcError, match=r"'label'.* 2100 at \[2, 300\]"):
        step.run(feeds)


def test_fit_needs_no_outputs():
    step = gc.compile(gc.load(language_model()), "cpu", train=gc.Train(outputs=[]), kernels="stock")
    (record,) = gc.fit(step, feeds_of(8, 5), batch_size=4, evaluate=feeds_of(4, 5))
    assert {"loss", "eval_accuracy"} <= record.keys() and "accuracy" not in record
    with pytest.raises(gc.GraphcError, match="unknown output 'logit'"):
        gc.compile(gc.load(language_model()), "cpu", train=gc.Train(outputs=["logit"]))


OPTIMIZERS = [
    gc.SGD(1.0),
    gc.SGD(1.0, momentum=0.9, nesterov=True, weight_decay=0.01, clip_norm=0.1),
    gc.Adam(0.01, eps=1e-4, weight_decay=0.01),
    gc.AdamW(0.01, eps=1e-4, amsgrad=True, clip_norm=0.1),
]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
def test_rows_update_a_table_as_its_dense_gradient_does(optimizer, tied, device):
    model, batches = gc.load(language_model(tied), {"N": 2, "T": 20}), [feeds_of(2, 20, seed) for seed in range(3)]
    assert "sparse-gradients" in check_steps(model, gc.Train(optimizer=optimizer), batches, device)


@pytest.mark.parametrize("optimizer", [gc.SGD(), gc.SGD(momentum=0.9, clip_norm=1.0), gc.AdamW()], ids=repr)
def test_a_tables_gradient_takes_no_table(optimizer):
    def model(b):
        return gc.nn.linear(gc.nn.embedding(b.input("tokens", gc.i64[32]), 50_000, 64), 2)

    assert compiler_for(gc.load(model), "cpu", train=gc.Train(optimizer=optimizer)).report().arena_bytes < 50_000 * 16
