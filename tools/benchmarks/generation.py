"""Pretrained models that generate 64 tokens, through gc.generator and in transformers."""

import gc as python_gc

import numpy as np

from tools.smollm2 import REPOSITORY

NEW_TOKENS = 64
MODELS = {
    "smollm2": ("AutoModelForCausalLM", REPOSITORY),
    "t5": ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "whisper": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
}
TEXTS = {
    "smollm2": "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "t5": "translate English to German: A static compiler knows all of a model's memory before the first step runs.",
}


def prepare(workload, folder):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(MODELS[workload.model][1])
    if workload.model == "whisper":
        times = np.arange(160000) / 16000
        feeds = processor(np.sin(900 * times * (1 + times)) / 2, sampling_rate=16000, return_tensors="np")
    else:
        feeds = processor(TEXTS[workload.model], return_tensors="np")
    np.savez(folder / "feeds.npz", **feeds)
    return {"model": workload.model, "feeds": str(folder / "feeds.npz"), "operations": 0}


def loader(name, threads):
    """Import all that loading and compiling need, and return a function that loads the model."""
    import torch
    import torch._dynamo  # torch.export imports it at its first use
    import transformers

    import graphc.torch.generation.generator  # noqa: F401

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    kind, repository = MODELS[name]
    kind = getattr(transformers, kind)
    cls = kind._model_mapping[type(transformers.AutoConfig.from_pretrained(repository))]
    return lambda **options: cls.from_pretrained(repository, **options)


def generating(compiles, case, feeds, device, threads):
    import torch

    import graphc as gc

    load, inputs = loader(case["model"], threads), {name: torch.from_numpy(x) for name, x in feeds.items()}
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"language": "en"} if case["model"] == "whisper" else {}

    def build():
        model = load(dtype=torch.float32)
        model = gc.generator(model, 256, threads=threads, device=device) if compiles else model.to(device)
        python_gc.collect()
        given = inputs if compiles else {name: x.to(device) for name, x in inputs.items()}
        return lambda: model.generate(**given, **options)[0].cpu().numpy()

    return build
