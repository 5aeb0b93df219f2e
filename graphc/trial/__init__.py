"""The child process that tries generated kernels and library calls on a GPU, against onnxruntime's stock kernels."""
