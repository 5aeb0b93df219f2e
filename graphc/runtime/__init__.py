"""Runs plans on onnxruntime, with every tensor bound to its planned address."""
