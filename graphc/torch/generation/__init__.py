"""Implements `gc.generator`, which runs a `transformers` model's own `generate` with programs in place of `forward`.

A decoder is one program, whose cache of keys and values is planned state. An encoder-decoder is three: the encoder, the
keys and values of cross-attention, and the decoder. A memory budget holds for each program, and a weight that two of
them read is held twice.
"""
