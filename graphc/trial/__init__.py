"""This package holds the trial, which tries generated kernels and library calls on a GPU against stock kernels.

Before a plan first runs on a kind of GPU, a child process runs each of its distinct kernels and library calls on
made-up operands of the real sizes, and compares the results with those of onnxruntime's stock kernels. It also trains a
small network, to check the stream and CUDA graphs. The trial finds broken kernels, and is no measure of rounding.

A *subject* is a graph that holds just one kernel or library call. `checkup.py` holds the checks of `graphc doctor`.
"""
