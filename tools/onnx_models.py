"""Networks from elsewhere, as ONNX files with inputs: for the import tests and benchmarks."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

LIGHT = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


def light_network(name, folder):
    """One of the onnx package's weightless networks, with random weights that keep activations near 1."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    uses = {value: (node.op_type, index) for node in graph.node for index, value in enumerate(node.input)}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, (op, index) = shapes[node.input[0]], uses[node.output[0]]
        if op == "BatchNormalization" and index in (1, 4):
            weight = rng.uniform(0.7, 1.0, shape) if index == 1 else rng.uniform(1.0, 1.5, shape)
        elif op == "Unsqueeze":  # a scale or a shift of its own
            weight = rng.uniform(0.5, 1.0, shape)
        else:
            fan_in = np.prod(shape) / max(shape[0], 1 if len(shape) < 4 else shape[2] * (op == "Reshape"))
            weight = rng.standard_normal(shape, np.float32) * np.float32(
                1.2 / np.sqrt(fan_in) if len(shape) > 1 else 0.1
            )
        graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), node.output[0]))
        graph.node.remove(node)
    stored, read = {tensor.name for tensor in graph.initializer}, {name for node in graph.node for name in node.input}
    for index in reversed([i for i, tensor in enumerate(graph.initializer) if tensor.name not in read]):
        del graph.initializer[index]
    for value in [value for value in graph.input if value.name in stored]:
        graph.input.remove(value)
    model.ir_version = 4  # from here on, an initializer need not be an input
    path = Path(folder, f"{name}.onnx")
    onnx.save(model, path)
    shape = [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim]
    return path, {graph.input[0].name: rng.standard_normal(shape, np.float32)}


def minilm(batch=4, length=32):
    """The sentence encoder, with a batch whose rows are padded to different lengths."""
    from huggingface_hub import hf_hub_download

    rng = np.random.default_rng(0)
    mask = (np.arange(length) < np.linspace(length, 5, batch)[:, None]).astype(np.int64)
    feeds = {
        "input_ids": rng.integers(1000, 20000, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": 0 * mask,
    }
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feeds
