"""Holds what generated kernels share on any device: channels-last ops, and the parts of a fused body."""
