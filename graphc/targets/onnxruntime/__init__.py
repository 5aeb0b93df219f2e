"""Collects the facts about onnxruntime's stock kernels from which the targets make their tables."""
