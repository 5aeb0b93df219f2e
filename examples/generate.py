"""Answer a question with SmolLM2: python examples/generate.py "Why is the sky blue?"

It needs `pip install torch transformers`, and downloads 270 MB the first time.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import graphc as gc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
lm = gc.generator(AutoModelForCausalLM.from_pretrained(NAME))
chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
lm.generate(**prompt, max_new_tokens=256, streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
