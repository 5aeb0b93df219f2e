"""CUDA: onnxruntime's kernels, or generated ones around calls of cuDNN and cuBLAS."""
