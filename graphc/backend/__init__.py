"""From lowered graphs to ONNX, and ONNX files on disk."""
