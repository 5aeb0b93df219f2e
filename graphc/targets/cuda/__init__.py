"""Defines the CUDA target, which runs onnxruntime's kernels, or generated ones around calls of cuDNN and cuBLAS."""
