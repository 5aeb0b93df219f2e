"""ONNX import: a client of the builder, with one converter for each ONNX op."""
