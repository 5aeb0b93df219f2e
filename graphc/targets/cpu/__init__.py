"""Defines the CPU target, its private ops, and the C that its generated kernels are made of."""
