"""`gc.generator` beside the `generate` of `transformers`."""

import gc as python_gc
import weakref

import pytest
import torch
import transformers

import graphc as gc
from tests.helpers import assert_close, relative_error

pytestmark = pytest.mark.peers
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
BOTH = {
    f"{part}_{name}": n
    for part in ("encoder", "decoder")
    for name, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}
FAMILIES = {
    "mistral": LAYERS | {"num_key_value_heads": 2, "sliding_window": 4},
    "mixtral": LAYERS | {"num_key_value_heads": 2, "num_local_experts": 4},
    "gpt_neox": LAYERS,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
    "gemma2": LAYERS | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4},
    "bart": BOTH | {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1, "forced_eos_token_id": None},
}


def tiny(family, **changes):
    config = transformers.AutoConfig.for_model(family, **TOKENS | FAMILIES.get(family, {}) | changes)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


def prompts(rows, length, pads_left=True):
    ids, mask = torch.randint(3, 99, (rows, length)), torch.ones(rows, length, dtype=int)
    mask[1:, slice(length // 2) if pads_left else slice(length // 2, None)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same_generation(lm, net, batch, **options):
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True} | options
    results = []
    for each in lm, net:
        torch.manual_seed(1)
        results.append(each.generate(**batch, **options))
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_close(*(torch.stack(each.logits).numpy() for each in results), 2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_greedy_and_with_beams(family, quick_compiler):
    net = tiny(family).bfloat16().float()  # so that its matrices are stored in 16 bits
    lm, pads_left = gc.generator(net, max_length=40, device="cpu"), not net.config.is_encoder_decoder
    assert_same_generation(lm, net, prompts(4, 7, pads_left))
    assert_same_generation(lm, net, prompts(2, 12, pads_left), num_beams=2)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}), ("gemma2", {"attn_logit_softcapping": 1.0}), ("mistral", {})],
)  # fmt: skip
def test_a_model_set_to_flex_attention_keeps_its_sinks_and_caps(family, changes, quick_compiler):
    net = tiny(family, **FAMILIES["gemma2"] | changes | {"num_hidden_layers": 1})
    usual, net.config._attn_implementation = net.config._attn_implementation, "flex_attention"
    lm = gc.generator(net, max_length=20, device="cpu")
    net.config._attn_implementation = usual
    assert_same_generation(lm, net, prompts(2, 7))


def test_a_model_is_traced_with_its_own_attention_function_and_under_its_own_name(quick_compiler):
    functions, names = transformers.AttentionInterface(), set()
    sdpa = functions["sdpa"]
    functions.register("halved", lambda module, q, *rest, **options: sdpa(module, q / 2, *rest, **options))
    transformers.AttentionMaskInterface.register("halved", transformers.masking_utils.sdpa_mask)
    for name in "halved", "sdpa":
        net = tiny("gpt_neox", num_hidden_layers=1, attn_implementation=name)
        net.gpt_neox.register_forward_pre_hook(lambda x, _: names.add(x.config._attn_implementation))
        assert_same_generation(gc.generator(net, max_length=20, device="cpu"), net, prompts(2, 7))
    assert names == {"halved", "sdpa"}  # sparse attention builds its mask only for a name that it knows
    assert functions["sdpa"] is sdpa


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    net = tiny("mistral", sliding_window=None)
    return gc.generator(net, max_length=300, device="cpu"), net


def test_any_length_runs_with_no_new_plan(pair, monkeypatch):
    lm, net = pair
    report = lm.report(rows=2)
    monkeypatch.setattr("graphc.driver.compiling.program_cache.planned", None)
    monkeypatch.setattr("graphc.driver.compiling.program_cache.lowered_and_planned", None)
    for length in 1, 2, 129, 291:
        assert_same_generation(lm, net, prompts(2, length))
    assert lm.report(rows=2) == report and report.state_bytes > 2 * 2 * 2 * 2 * 300 * 8 * 4


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.7},
        {"use_cache": False},
        {"suppress_tokens": [*range(3, 70), 200]},
        {"begin_suppress_tokens": [*range(3, 70)], "eos_token_id": [*range(3, 60)], "min_new_tokens": 3},
        {"eos_token_id": [*range(3, 60)], "min_length": 9},
        {"prefill_chunk_size": 3, "repetition_penalty": 1.3},
        {"eos_token_id": list(range(3, 30))},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_generate_stay_the_librarys(pair, options):
    assert_same_generation(*pair, prompts(2, 7), **options)


def test_the_returned_cache_is_the_librarys(pair):
    batch = prompts(2, 1)
    ours, theirs = (each.generate(**batch, max_new_tokens=4, return_dict_in_generate=True).cache for each in pair)
    for a, b in zip(ours.layers, theirs.layers, strict=True):
        assert_close(
            {"keys": a.keys.numpy(), "values": a.values.numpy()},
            {"keys": b.keys.numpy(), "values": b.values.numpy()},
            1e-4,
        )


def test_a_streamer_gets_each_token(pair):
    class Streamer(list):
        put, end = list.append, list.reverse

    tokens = pair[0].generate(**prompts(2, 3), max_new_tokens=4, streamer=(streamer := Streamer()))
    assert torch.equal(torch.column_stack(streamer[::-1]), tokens)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_ids": torch.ones(2, 301, dtype=int), "attention_mask": None}, "prompt has 301 tokens"),
        ({"max_new_tokens": 298}, "up to 298 new ones"),
        ({"input_ids": torch.full((2, 3), 99)}, "99"),
        ({"attention_mask": torch.ones(2, 2, dtype=int)}, "attention_mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"generation_config": transformers.GenerationConfig(output_hidden_states=True)}, "output_hidden_states"),
        ({"past_key_values": transformers.DynamicCache()}, "cache of its own"),
        ({"cache_implementation": "quantized"}, "cache of its own"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"inputs_embeds": torch.ones(2, 3, 32)}, "takes tokens"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_and_spoils_nothing(pair, options, cause):
    with pytest.raises(gc.GraphcError, match=cause):
        pair[0].generate(**prompts(2, 3) | {"max_new_tokens": 2} | options)
    assert_same_generation(*pair, prompts(2, 3))


def test_bad_arguments_are_refused_at_once(pair):
    for module, options, cause in [
        (torch.nn.Linear(2, 2), {}, "a transformers model"),
        (tiny("mamba", hidden_size=8, num_hidden_layers=1), {}, "other state"),
        (pair[1], {"weights": "int3"}, "int8"),
        (pair[1], {"max_length": 0}, "at least 2"),
        (pair[1], {"train": gc.Train()}, "option"),
    ]:
        with pytest.raises(gc.GraphcError, match=cause):
            gc.generator(module, **options)


@pytest.mark.parametrize(("weights", "error", "share"), [(None, 1e-4, 0.6), ("int8", 0.03, 0.4), ("int4", 0.3, 0.3)])
def test_the_weights_are_its_own_and_as_small_as_asked(weights, error, share, quick_compiler):
    net = tiny("mistral", hidden_size=128, intermediate_size=256, initializer_range=0.05).bfloat16()
    lm, batch = gc.generator(net, 8, weights, device="cpu"), prompts(1, 5)
    expected, size = net.float()(**batch).logits[:, -1].detach().numpy(), sum(x.nbytes for x in net.parameters())
    weight = weakref.ref(net.lm_head.weight)
    del net
    python_gc.collect()
    assert weight() is None
    (logits,) = lm.generate(**batch, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits
    assert relative_error(logits.numpy(), expected) < error and lm.report().state_bytes < share * size


def pretrained(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32), transformers.AutoProcessor.from_pretrained(name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
        (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    ],
    ids=["smollm2", "distilgpt2", "t5"],
)
def test_a_pretrained_text_model(kind, name):
    net, tokenizer = pretrained(kind, name)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "left"
    lm, texts = gc.generator(net, 64, device="cpu"), ["translate English to German: The house is small.", "The sky is"]
    assert_same_generation(lm, net, tokenizer(texts, padding=True, return_tensors="pt"))
    assert_same_generation(lm, net, tokenizer(texts[:1], return_tensors="pt"), num_beams=2)


def test_pretrained_whisper():
    net, processor = pretrained(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    times = torch.arange(48000) / 16000
    sounds = [(times * pitch * (1 + times)).sin().numpy() / 2 for pitch in (900, 2500)]
    lm = gc.generator(net, 64, device="cpu")
    for count, options in (2, {}), (1, {"num_beams": 2, "language": "en", "return_timestamps": True}):
        batch = processor(sounds[:count], sampling_rate=16000, return_tensors="pt")
        assert torch.equal(*(each.generate(**batch, max_new_tokens=12, **options) for each in (lm, net)))
    ours, theirs = (
        each.generate(**batch, max_new_tokens=4, language="en", num_beams=2, return_dict_in_generate=True)
        for each in (lm, net)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
