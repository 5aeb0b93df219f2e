"""The driver, NVRTC, cuDNN and cuBLAS, as generated CUDA kernels need them."""
