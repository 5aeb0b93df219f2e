"""The ways to state a model: the language, the Python builder and ONNX import."""
