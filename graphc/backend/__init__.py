"""Turns lowered graphs into ONNX models, and reads and writes ONNX files and files of arrays."""
