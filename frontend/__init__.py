"""The front end turns a model into a graph, from the `.dsl` language, a Python builder function or an ONNX file."""
