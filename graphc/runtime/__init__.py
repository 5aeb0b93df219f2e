"""The runtime runs plans on onnxruntime, with every tensor bound to its planned address.

Start at `machine.py`, which holds a program's memory and sessions, and `device.py`, the interface to the CPU or a GPU.
"""
