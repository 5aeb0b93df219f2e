"""Turns a float model into a quantized one, and measures the error that this adds."""
