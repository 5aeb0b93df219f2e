"""Build SmolLM2 as a C library for generate.c: python examples/smollm2/build.py out

It needs `pip install huggingface_hub`, and downloads 270 MB the first time.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import graphc as gc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

folder, weights = Path(sys.argv[1]), hf_hub_download(NAME, "model.safetensors")
model = gc.load(Path(__file__).parent.parent / "llama.dsl", weights=weights, options={"last": True})
gc.build(model, folder, name="llama", bounds={"T": 64})

# The tokenizer spells each byte as a character: a visible one as itself, and the others as those from 256 on.
visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
others = [byte for byte in range(256) if byte not in visible]
byte_of = {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(others)}
numbers = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_bytes())["model"]["vocab"]
texts = (bytes(map(byte_of.__getitem__, token)).replace(b"\0", b"") for token in sorted(numbers, key=numbers.get))
(folder / "vocabulary").write_bytes(b"".join(text + b"\0" for text in texts))
