"""SmolLM2 as examples/llama.dsl writes it, for the tests and benchmarks of the language's own caches."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import graphc as gc

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024


def load_model(context: int = CONTEXT, last: bool = True) -> gc.Model:
    """It is planned for one token, and takes a prompt of any length too."""
    from huggingface_hub import hf_hub_download

    weights, options = hf_hub_download(REPOSITORY, "model.safetensors"), {"context": context, "last": last}
    return gc.load(Path(__file__).parent.parent / "examples/llama.dsl", {"N": 1, "T": 1}, weights, options=options)


def load_program(threads: int | None = None) -> gc.Program:
    return gc.compile(load_model(), threads=threads)


def greedy_tokens(program: gc.Program, prompt: Sequence[int]) -> Iterator[int]:
    """The cache holds all earlier tokens, so each run takes only the new ones."""
    tokens, start = list(prompt), 0
    while start + len(tokens) <= CONTEXT:
        logits = program.run({"tokens": [tokens], "start": start})["logits"]
        tokens, start = [int(logits.argmax())], start + len(tokens)
        yield tokens[0]
