"""SmolLM2 in graphc and in llama.cpp, with weights of 16, 8 or 4 bits: a prompt of 128 tokens, or 64 tokens one by one.

It needs `pip install gguf llama-cpp-python`, which builds llama.cpp for this CPU. All engines read the same tokens.
"""

import contextlib
import ctypes
import io
import json
from pathlib import Path

import numpy as np

from tools.benchmarks import generation
from tools.smollm2 import REPOSITORY, load_model

FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}  # with llama.cpp's names
TOKENS = {"prompt": (1, 128), "tokens": (64, 1)}  # the runs, and the tokens of each
CONTEXT = 256


def prepare(workload, folder):
    import llama_cpp

    _, weights, kind = workload.model.split("-")
    np.savez(folder / "feeds.npz", tokens=np.random.default_rng(0).integers(100, 20000, TOKENS[kind]))
    _write_gguf(folder / "f16.gguf")
    _silence(llama_cpp)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[weights]}")
    paths = (bytes(folder / name) for name in ("f16.gguf", "model.gguf"))
    assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(options)) == 0
    return {"format": weights, "feeds": str(folder / "feeds.npz"), "folder": str(folder), "operations": 0}


def _write_gguf(path):
    """With no vocabulary, since no text is read or written."""
    import gguf
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    settings = {
        "context_length": "max_position_embeddings", "embedding_length": "hidden_size", "vocab_size": "vocab_size",
        "block_count": "num_hidden_layers", "feed_forward_length": "intermediate_size", "rope_freq_base": "rope_theta",
        "head_count": "num_attention_heads", "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
    }  # fmt: skip
    for theirs, ours in settings.items():
        getattr(writer, f"add_{theirs}")(config[ours])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, w in load_model().state_dict().items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # its rotary embedding turns neighbouring elements
            w = (
                w.reshape(-1, 2, config["hidden_size"] // config["num_attention_heads"] // 2, w.shape[1])
                .swapaxes(1, 2)
                .reshape(w.shape)
            )
        if key.endswith(".weight"):
            writer.add_tensor(names.get_name(key, (".weight",)), w.astype(np.float16 if w.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _silence(llama_cpp):
    _silence.callback = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(_silence.callback, None)


def graphc_engine(case, feeds, device, threads):
    import graphc as gc

    def build():
        model = load_model(CONTEXT)
        if case["format"] != "bf16":
            with contextlib.redirect_stdout(io.StringIO()):
                model = gc.quantize(model, weights=case["format"])
        program = gc.compile(model, device, threads, precision="bf16" if case["format"] == "bf16" else "f32")

        def run():
            for start, tokens in enumerate(feeds["tokens"]):
                logits = program.run({"tokens": tokens[None], "start": start})["logits"]
            return logits.ravel()

        run.planned_bytes = program.report.total_bytes
        return run

    return build


def generator_engine(case, feeds, device, threads):
    """It runs all of `generate`, which is made to choose the tokens that the other engines read."""
    import torch
    import transformers

    import graphc as gc

    load, runs = generation.loader("smollm2", threads), torch.from_numpy(feeds["tokens"])
    is_rounded, last = case["format"] == "bf16", []

    class Choice(transformers.LogitsProcessor):
        """For a plain function, the library would parse a built-in signature at each token."""

        def __call__(self, tokens, scores):
            last[:] = [scores[0].numpy().copy()] if tokens.shape[1] == runs.numel() else []
            scores[0, runs.flatten()[tokens.shape[1] % runs.numel()]] = torch.inf
            return scores

    def build():
        weights, precision = (None, "bf16") if is_rounded else (case["format"], "f32")
        lm = gc.generator(load(), CONTEXT, weights, threads, device=device, precision=precision)

        def run():
            lm.generate(runs[:1], max_new_tokens=len(runs), logits_processor=[Choice()])
            return last[0]

        run.planned_bytes = lm.report().total_bytes
        return run

    return build


def llama_cpp_engine(case, feeds, device, threads):
    import llama_cpp

    def build():
        _silence(llama_cpp)
        llama_cpp.llama_backend_init()
        path = bytes(Path(case["folder"], "model.gguf"))
        model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, threads, threads
        context = llama_cpp.llama_init_from_model(model, options)
        words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        runs = [(llama_cpp.llama_token * len(tokens))(*tokens) for tokens in feeds["tokens"]]

        def run():
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            for tokens in runs:
                assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(tokens))) == 0
                logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (words,))
            return logits.copy()

        return run

    return build
