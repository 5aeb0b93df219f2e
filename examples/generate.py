"""Answer a question with SmolLM2: python examples/generate.py "Why is the sky blue?"

It needs `pip install huggingface_hub tokenizers`, and downloads 270 MB the first time.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import graphc as gc

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024


def load_model(context: int = CONTEXT, last: bool = True) -> gc.Model:
    """It is planned for one token, and takes a prompt of any length too."""
    from huggingface_hub import hf_hub_download

    weights, options = hf_hub_download(REPOSITORY, "model.safetensors"), {"context": context, "last": last}
    return gc.load(Path(__file__).with_name("llama.dsl"), {"N": 1, "T": 1}, weights, options=options)


def load_program(threads: int | None = None) -> gc.Program:
    return gc.compile(load_model(), threads=threads)


def greedy_tokens(program: gc.Program, prompt: Sequence[int]) -> Iterator[int]:
    """The cache holds all earlier tokens, so each run takes only the new ones."""
    tokens, start = list(prompt), 0
    while start + len(tokens) <= CONTEXT:
        logits = program.run({"tokens": [tokens], "start": start})["logits"]
        tokens, start = [int(logits.argmax())], start + len(tokens)
        yield tokens[0]


def main(question: str = "Why is the sky blue?") -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    tokenizer, stream = Tokenizer.from_pretrained(REPOSITORY), DecodeStream(skip_special_tokens=True)
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    if len(prompt) > CONTEXT:
        sys.exit(f"the question has {len(prompt)} tokens, and the cache holds {CONTEXT}")
    end = tokenizer.token_to_id("<|im_end|>")
    for token in takewhile(lambda token: token != end, greedy_tokens(load_program(), prompt)):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:2])
