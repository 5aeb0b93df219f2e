"""The passes of the cuda stage hand ops to cuDNN, cuBLAS and the attention kernels for tensor cores."""
