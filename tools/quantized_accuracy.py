"""Measures what quantizing costs pretrained models on real inputs: python -m tools.quantized_accuracy [NAME ...]

The images are crops of scikit-image's photographs, and the text is Python's language reference, which `pydoc` holds.
No photograph and no passage is used both to calibrate and to measure.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort

import graphc as gc
from tools import real_models
from tools.benchmarks.quantized import quantize_with_onnxruntime
from tools.benchmarks.workloads import describe_file
from tools.smollm2 import REPOSITORY, load_model

PHOTOGRAPHS = (
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "camera",
    "immunohistochemistry",
    "hubble_deep_field",
    "coins",
)
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
BATCHES, ROWS, WINDOWS, WINDOW = 8, 4, 16, 512


def images(name, half):
    from skimage import data, transform

    rng, batches = np.random.default_rng(half), []
    mean, std = ((0.5,) * 3, (0.5,) * 3) if name == "vit" else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    photographs = [np.atleast_3d(getattr(data, each)()) * np.ones(3) / 255 for each in PHOTOGRAPHS[half::2]]
    for _ in range(BATCHES):
        crops = []
        for photograph in photographs:
            side = int(min(photograph.shape[:2]) * rng.uniform(0.5, 1))
            y, x = (rng.integers(size - side + 1) for size in photograph.shape[:2])
            crops.append(transform.resize(photograph[y : y + side, x : x + side], (224, 224)))
        batches.append({"pixel_values": ((np.stack(crops) - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)})
    return batches


def sentences(name, half):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")  # both have BERT's vocabulary
    tokenizer.enable_padding()
    passages = [each + "." for each in TEXT.split(". ") if 60 < len(each) < 300][half::40]
    batches = []
    for first in range(0, BATCHES * ROWS, ROWS):
        encoded = tokenizer.encode_batch(passages[first : first + ROWS])
        batch = {"input_ids": [x.ids for x in encoded], "attention_mask": [x.attention_mask for x in encoded]}
        batch |= {"token_type_ids": [x.type_ids for x in encoded]} if name == "minilm" else {}
        batches.append({key: np.array(rows) for key, rows in batch.items()})
    return batches


def quietly_quantized(*arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return gc.quantize(*arguments, **options)


def report_outputs(name):
    source, is_image = real_models.path_of(name), name in ("resnet50", "vit")
    calibration, held_out = ((images if is_image else sentences)(name, half) for half in (0, 1))

    def outputs(path, by_graphc=False):
        if by_graphc:
            program = gc.open(path, "cpu")
            return np.concatenate([next(iter(program.run(x).values())).ravel() for x in held_out])
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        return np.concatenate([session.run(None, x)[0].ravel() for x in held_out])

    exact = outputs(source)
    with tempfile.TemporaryDirectory() as folder:
        files = quantize_with_onnxruntime(str(source), folder, calibration, name != "resnet50")
        files = {f"onnxruntime's {kind}": path for kind, path in files.items()}
        for kind, data in ("calibrated", calibration), ("uncalibrated", None):
            files[f"graphc's {kind}"] = path = str(Path(folder, f"{kind}.onnx"))
            gc.export(quietly_quantized(gc.load(source), data), path)
        for kind, path in files.items():
            error = np.linalg.norm(outputs(path, kind.startswith("graphc")) - exact) / np.linalg.norm(exact)
            share = describe_file(path)["file_bytes"] / describe_file(source)["file_bytes"]
            print(f"{name:12}{kind:24}relative error {error:.4f}, {share:.2f} of the file", flush=True)


def perplexity(model, windows):
    program, total = gc.compile(model, "cpu"), 0.0
    for tokens in windows:
        logits = program.run({"tokens": tokens[None]})["logits"][0, :-1].astype(np.float64)
        logits -= logits.max(1, keepdims=True)
        total += (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]).mean()
    return np.exp(total / len(windows))


def with_llama_cpps_rounding(model, kind):
    """Return the model in floats with each matrix rounded as llama.cpp's file does, which has a Q8_0 table in both."""
    from gguf import GGMLQuantizationType, quants

    from graphc.frontend.model import definition_of, model_with
    from graphc.ir import Lazy

    weights = {}
    for key, w in model.state_dict().items():
        if w.ndim == 2:
            type = GGMLQuantizationType["Q8_0" if "embed" in key else kind]
            weights[key] = Lazy.of(quants.dequantize(quants.quantize(w.astype(np.float32), type), type))
    return model_with(definition_of(model).with_weights(weights, widened=weights))


def report_perplexity():
    from tokenizers import Tokenizer

    tokens = np.array(Tokenizer.from_pretrained(REPOSITORY).encode(TEXT).ids)
    windows = [tokens[start : start + WINDOW] for start in np.linspace(0, len(tokens) - WINDOW, WINDOWS, dtype=int)]
    model = load_model(context=0, last=False)
    exact = perplexity(model, windows)
    forms = {kind: lambda kind=kind: with_llama_cpps_rounding(model, kind) for kind in ("Q8_0", "Q4_0")}
    forms |= {kind: lambda kind=kind: quietly_quantized(model, weights=kind) for kind in ("int8", "int4")}
    for kind, make in forms.items():
        found = perplexity(make(), windows)
        print(f"smollm2     {kind:24}perplexity {found:.3f} against {exact:.3f}, {found / exact - 1:+.2%}", flush=True)


if __name__ == "__main__":
    ort.set_default_logger_severity(3)
    for each in sys.argv[1:] or ["resnet50", "vit", "distilbert", "minilm", "smollm2"]:
        report_perplexity() if each == "smollm2" else report_outputs(each)
