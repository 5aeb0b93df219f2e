"""Low-rank adapters."""

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from tests.helpers import assert_close, assert_same, normal, run_stock
from tests.transformers.llama import small_llama, tokens

pytestmark = pytest.mark.usefixtures("quick_compiler")
FEEDS = {"tokens": tokens(2, 9), "label": tokens(2, 9, seed=1)}


def mixed(b):
    """Weights in each orientation, a filter, and one that no product reads."""
    x = gc.nn.conv1d(gc.nn.embedding(b.input("tokens", gc.i64["N", 9]), 96, 6, name="words"), 9, 3, pad=1, name="conv")
    x = gc.nn.tanh(x * b.param("gains", gc.f32[9, 6], 1.0) @ b.param("plain", gc.f32[6, 7], normal(6, 7)))
    return {"logits": gc.nn.linear(x, 96, name="head")}


def test_an_adapters_gradient_follows_from_its_weights(device):
    """For W + s B A, the gradients are s dW A' and s B' dW."""
    lora = gc.LoRA("*", rank=3, alpha=6)
    step = gc.compile(gc.load(mixed), device, train=gc.Train(optimizer=gc.SGD(0.5), lora=lora, gradients=["*.lora_*"]))
    assert_close(
        step.evaluate(FEEDS)["logits"], gc.compile(gc.load(mixed), device).run({"tokens": FEEDS["tokens"]})["logits"]
    )
    step.run(FEEDS)
    weights, merged = step.state_dict(), step.model()
    ours, whole = step.run(FEEDS), gc.compile(merged, device, train=gc.Train(optimizer=None)).run(FEEDS)
    assert_close(ours["logits"], whole["logits"])
    for key in "words.weight", "conv.weight", "gains", "plain", "head.weight":
        a, b = (f"{key.removesuffix('.weight')}.lora_{each}.weight" for each in "AB")
        dw = whole[f"{key}.grad"].reshape(len(weights[key]), -1)
        dw = dw.T if key in ("words.weight", "plain") else dw
        assert_close(ours[f"{a}.grad"], 2 * weights[b].T @ dw, 1e-4)
        assert_close(ours[f"{b}.grad"], 2 * dw @ weights[a].T, 1e-4)


def test_only_adapters_and_trainable_keys_change_and_the_export_is_merged(folder, device):
    model = small_llama({"N": 2, "T": 9}, context=0)
    lora = gc.LoRA(["*.q_proj", "*.v_proj", "model.embed_tokens"], rank=4, alpha=8)
    train = gc.Train(optimizer=gc.Adam(1e-3), lora=lora, trainable=["model.norm"])
    step = gc.compile(model, device, train=train)
    losses = [step.run(FEEDS)["loss"] for _ in range(5)]
    assert losses == sorted(losses, reverse=True)
    after, base = step.state_dict(), model.state_dict()
    assert_same(
        {key: after[key] for key in base if "model.norm" not in key},
        {k: x for k, x in base.items() if "model.norm" not in k},
    )
    held = {key.partition("exp_avg.")[2] for key in step._executor.machine.variables if "exp_avg." in key}
    assert held == after.keys() - base.keys() | {"model.norm.weight"} and len(held) == 11
    expected = step.evaluate({"tokens": FEEDS["tokens"]})
    assert step.model().state_dict().keys() == base.keys()
    gc.export(step.model(), "merged.onnx")
    assert_close(run_stock("merged.onnx", {"tokens": FEEDS["tokens"], "start": np.array(0)}), expected, 1e-4)
    step.save_checkpoint("lora.safetensors")
    resumed = gc.compile(model, device, train=train)
    resumed.load_checkpoint("lora.safetensors")
    assert_close(resumed.run(FEEDS), step.run(FEEDS), 0 if device == "cpu" else 1e-5)


def test_frozen_layers_keep_nothing_for_their_own_gradients():
    def model(b):
        x = b.input("x", gc.f32[512, 256])
        for index in range(12):
            x = gc.nn.linear(x, 256, name=str(index))
        return x

    report = compiler_for(gc.load(model), "cpu", train=gc.Train(optimizer=gc.Adam(), lora=gc.LoRA("0"))).report()
    assert report.arena_bytes < 5 * 512 * 256 * 4


def test_a_pattern_that_matches_nothing_lists_near_keys():
    with pytest.raises(gc.GraphcError, match=r"LoRA pattern '\*.q_prj' matches no key[\s\S]*self_attn.q_proj"):
        gc.compile(small_llama(), "cpu", train=gc.Train(lora=gc.LoRA(["*.v_proj", "*.q_prj"])))
    with pytest.raises(gc.GraphcError, match=r"LoRA pattern 'model.norm' matches no key"):
        gc.compile(small_llama(), "cpu", train=gc.Train(lora=gc.LoRA("model.norm")))


@pytest.mark.parametrize("arguments", [{"patterns": []}, {"rank": 0}, {"rank": 1.5}, {"alpha": 0}, {"alpha": "8"}])
def test_bad_settings(arguments):
    with pytest.raises(gc.GraphcError, match="LoRA"):
        gc.LoRA(**{"patterns": "*"} | arguments)
