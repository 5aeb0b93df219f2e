"""Fine-tuning as people do it: a collator's labels, a model's own loss, PyTorch's losses, and PEFT's folders."""

import copy
import functools

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import graphc as gc
from tests.bridge.eager import assert_moved_alike
from tests.bridge.test_blockers import SMALL, check_steps, tokens
from tests.helpers import assert_close

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def classifier():
    config = transformers.BertConfig(**SMALL, **NO_DROPOUT, num_labels=3, initializer_range=0.3)
    return transformers.BertForSequenceClassification(config)


def language_model(tied=False):
    config = transformers.GPT2Config(
        vocab_size=40,
        n_embd=16,
        n_layer=1,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        tie_word_embeddings=tied,
    )
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("has_labels", [True, False], ids=["own loss", "built-in loss"])
def test_a_collators_batch_trains_as_it_is(has_labels):
    net, batch = classifier(), tokens(torch.tensor([0, 2, 1]))
    inputs, expected = {"input_ids": batch["input_ids"]}, net(**batch)
    step = gc.compile(gc.from_torch(net, batch if has_labels else inputs), "cpu", train=gc.Train(optimizer=gc.SGD(0.0)))
    (record,) = gc.fit(step, [batch], epochs=1, evaluate=batch, batch_size=3, progress=False)
    accuracy = (expected.logits.argmax(1) == batch["labels"]).double().mean().item()
    assert [record[name] for name in ("loss", "eval_loss")] == pytest.approx([expected.loss.item()] * 2, rel=1e-5)
    assert record["accuracy"] == record["eval_accuracy"] == pytest.approx(accuracy)
    tuned = step.model()
    assert (list(tuned.inputs), list(tuned.outputs)) == (["input_ids"], ["logits"])
    for results in gc.compile(tuned, "cpu").run(inputs), step.evaluate(inputs):
        assert_close(results["logits"], expected.logits.detach().numpy())
    assert_close(gc.compile(tuned, "cpu", train=gc.Train()).run(batch)["loss"], expected.loss.detach().numpy())


def test_a_language_models_labels_are_shifted_or_refused():
    net, batch = language_model(), tokens()
    step = gc.compile(gc.from_torch(net, batch), "cpu", train=gc.Train(optimizer=gc.Adam(0.05)))
    records = gc.fit(step, [batch], epochs=40, progress=False)
    assert records[0]["loss"] == pytest.approx(net(**batch).loss.item(), rel=1e-5)
    assert records[-1]["accuracy"] > 0.9
    with pytest.raises(gc.GraphcError, match="teach the model to copy"):
        gc.compile(gc.from_torch(net, batch["input_ids"]), "cpu", train=gc.Train()).run(batch)


def focal(logits, target):
    losses = F.cross_entropy(logits, target, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.parametrize(
    ("loss", "shape", "has_classes"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1), (4,), True),
        (focal, (4,), True),
        (lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten()), (2, 4), True),
        (functools.partial(F.smooth_l1_loss, beta=0.5), (2, 4), False),
        (lambda y, label: torch.mean((y - label).abs() ** 1.5), (4,), False),
    ],
    ids=["module", "function", "tokens", "partial", "arithmetic"],
)
def test_a_loss_that_is_written_for_pytorch(loss, shape, has_classes):
    net = nn.Linear(4, 3)
    reference, before = copy.deepcopy(net), copy.deepcopy(net.state_dict())
    step = gc.compile(gc.from_torch(net, torch.ones(3, *shape)), "cpu", train=gc.Train(loss, gc.SGD(0.1)))
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for count in 3, 5:
        x, rows = torch.randn(count, *shape), (count, *shape[:-1])
        target = torch.randint(3, rows) if has_classes else torch.randn(*rows, 3)
        optimizer.zero_grad()
        (expected := loss(reference(x), target)).backward()
        optimizer.step()
        (record,) = gc.fit(step, [(x, target)], epochs=1, progress=False)[-1:]
        assert record["loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert ("accuracy" in record) == has_classes
    net.load_state_dict(step.state_dict())
    assert_moved_alike(net.state_dict(), reference.state_dict(), before)


def test_a_loss_of_an_input_and_the_output_takes_no_label():
    net, x, weights = nn.Linear(3, 3), torch.randn(4, 3), torch.tensor([1.0, 2, 3])
    train = gc.Train(lambda input, y: ((y - input) ** 2 * weights.numpy()).mean())
    loss = gc.compile(gc.from_torch(net, x), "cpu", train=train).run({"input": x})["loss"]
    assert loss == pytest.approx(((net(x) - x) ** 2 * weights).mean().item(), rel=1e-5)


def test_a_loss_that_no_step_can_hold_is_refused():
    model = gc.from_torch(nn.Linear(4, 3), torch.ones(2, 4))
    for loss, cause in (nn.Bilinear(3, 3, 1), "parameters of its own"), (nn.TripletMarginLoss(), "no usual target"):
        with pytest.raises(gc.GraphcError, match=cause):
            gc.compile(model, "cpu", train=gc.Train(loss))


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 3, 2), nn.BatchNorm2d(3), nn.Flatten())


@pytest.mark.parametrize(
    ("net", "patterns", "trainable"),
    [
        (classifier, ["*.query", "*.word_embeddings"], ["classifier.bias"]),
        (language_model, ["*.c_attn", "lm_head"], None),
        (convolutions, ["0"], ["3"]),
    ],
)
def test_peft_gives_the_same_results_from_saved_adapters(net, patterns, trainable, tmp_path):
    net = net()
    name, x = (
        ("input", torch.randn(3, 2, 4, 4)) if isinstance(net, nn.Sequential) else ("input_ids", tokens()["input_ids"])
    )
    train = gc.Train(lambda y: (y * y).mean(), gc.Adam(0.05), lora=gc.LoRA(patterns, 2, 6), trainable=trainable)
    step = gc.compile(gc.from_torch(net, {name: x}), "cpu", train=train)
    first, *_ = [step.run({name: x}) for _ in range(3)]
    step.save_adapters(tmp_path / "new/adapters")
    ((key, ours),) = gc.compile(step.model(), "cpu").run({name: x}).items()
    theirs = peft.PeftModel.from_pretrained(net, tmp_path / "new/adapters").eval()(x)
    assert_close(ours, getattr(theirs, "logits", theirs).detach().numpy())
    assert np.abs(ours - first[key]).max() > 0.01


def test_adapters_that_peft_would_read_differently_are_not_saved(tmp_path):
    model = gc.from_torch(language_model(tied=True), tokens())
    for lora, cause in (gc.LoRA("lm_head"), "tied weight"), (None, "no LoRA adapters"):
        with pytest.raises(gc.GraphcError, match=cause):
            gc.compile(model, "cpu", train=gc.Train(lora=lora), kernels="stock").save_adapters(tmp_path / "adapters")
    assert not list(tmp_path.iterdir())


def test_a_model_that_peft_has_wrapped_trains():
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    check_steps(peft.get_peft_model(classifier(), config), tokens(torch.tensor([0, 2, 1])))
