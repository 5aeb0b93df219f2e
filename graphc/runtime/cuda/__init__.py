"""This package implements an NVIDIA GPU as a device, and calls the driver, NVRTC, cuDNN, cuBLAS and NCCL."""
