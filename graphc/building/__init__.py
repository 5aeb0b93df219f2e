"""Builds a model, or its training step, as a C library that needs neither Python nor onnxruntime."""
