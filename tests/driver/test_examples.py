"""Every example that classifies images, on every target."""

import csv
import os

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc.backend.dataflow import to_onnx
from graphc.driver.api import compiler_for
from graphc.frontend.model import definition_of
from graphc.ir.interpreter import interpret
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.passes.pipelines import OPTIONAL
from tests.helpers import EXAMPLES, IMAGE_EXAMPLES, assert_close, op_types, random_feeds, run_stock, trained_looking

NAMES = IMAGE_EXAMPLES
TRAIN = gc.Train(optimizer=gc.SGD(lr=0.01, momentum=0.9, weight_decay=1e-4))


@pytest.fixture(scope="module", params=NAMES)
def example(request):
    """A model, feeds, and the float64 interpreter's outputs."""
    model = trained_looking(EXAMPLES / f"{request.param}.dsl")
    feeds = random_feeds(model.inputs)
    return (
        model,
        feeds,
        interpret(definition_of(model).weighted(definition_of(model).inference.first).bind({"N": 2}), feeds)[0],
    )


@pytest.mark.sweep
def test_tuned_path(example, device):
    model, feeds, expected = example
    assert_close(gc.compile(model, device=device).run(feeds), expected)


@pytest.mark.sweep
def test_cuda_lowering_on_the_cpu_provider(example):
    model, feeds, expected = example
    assert_close(gc.compile(model, device="cpu", target="cuda").run(feeds), expected)


@pytest.mark.sweep
def test_portable_file(example, folder):
    model, feeds, expected = example
    gc.export(model, "net.onnx")
    onnx.checker.check_model("net.onnx", full_check=True)
    file = onnx.load("net.onnx")
    assert [(entry.domain, entry.version) for entry in file.opset_import] == [("", 18)]
    assert file.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "N"
    assert not {"BatchNormalization", "Sqrt", "Div"} & set(op_types("net.onnx"))
    assert_close({"logits": run_stock("net.onnx", feeds)["logits"]}, expected)
    assert_close(gc.open("net.onnx", "cpu").run(feeds), expected)


def test_text_form_round_trips(example):
    text = format_graph(definition_of(example[0]).traces(training=True).first, origins=True)
    assert format_graph(parse_graph(text), origins=True) == text


@pytest.mark.sweep
@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.peers) if x == "resnet50" else x for x in NAMES])
def test_a_training_step_moves_each_parameter_as_in_float64(name, device):
    """The reference is the step with no optional pass, in the interpreter. Its own float32 shows what rounding does."""
    model = gc.load(EXAMPLES / f"{name}.dsl", dims={"N": 2 if name.startswith("resnet") else 8})
    train = gc.Train(optimizer=gc.SGD(lr=1.0, momentum=0.9, weight_decay=1e-4))
    plain = compiler_for(model, "portable", OPTIONAL, train=train)
    feeds, before = random_feeds(plain.inputs, model.dims["N"], 10), model.state_dict()
    outputs, updates = interpret(plain.graph, feeds)
    _, single = interpret(plain.graph, feeds, np.float32)
    for target in {device, "cuda"}:
        step = gc.compile(model, device=device, target=target, train=train)
        assert_close(step.run(feeds), outputs, 1e-4)
        for key, after in step.state_dict().items():
            # A ReLU whose input rounds to the other side of zero changes a few gradients outright, so use the 2-norm.
            error, moved, rounding = (np.linalg.norm(x - updates[key]) for x in (after, before[key], single[key]))
            assert error <= max(1e-2 * moved, 4 * rounding), (target, key)


def cuda_problems(model):
    """The nodes that onnxruntime's table of CUDA kernels does not cover, by op, version and element type."""
    with open(os.environ["GRAPHC_CUDA_KERNELS"], newline="") as file:
        table = list(csv.DictReader(file, delimiter="\t"))
    graph = onnx.shape_inference.infer_shapes(model).graph
    dtypes = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)
    }
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}

    def covers(row, node, schema):
        first, _, last = row["opset_range"].rstrip("+").partition("-")
        if not int(first) <= schema.since_version <= int(last or first):
            return False
        allowed = {part.split("=")[0]: part.split("=")[1].split(",") for part in row["types"].split("; ")}
        formal = [*schema.inputs, *[schema.inputs[-1]] * len(node.input)]
        typed = (
            (spec.type_str, onnx.TensorProto.DataType.Name(dtypes[name]).lower())
            for name, spec in zip(node.input, formal, strict=False)
        )
        return all(dtype in allowed.get(constraint, [dtype]) for constraint, dtype in typed)

    problems = []
    for node in graph.node:
        rows = [row for row in table if (row["domain"], row["op"]) == (node.domain or "ai.onnx", node.op_type)]
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        pads = attributes.get("pads", [])
        uneven = node.op_type in ("ConvTranspose", "AveragePool") and pads[: len(pads) // 2] != pads[len(pads) // 2 :]
        found = (
            rows if node.domain else [row for row in rows if covers(row, node, onnx.defs.get_schema(node.op_type, 18))]
        )
        if not found or uneven or attributes.get("training_mode") or attributes.get("ceil_mode") or "" in node.input:
            problems.append(node.op_type)
    return problems


def lowered(model, target, train=None):
    proto, weights = to_onnx(compiler_for(model, target, train=train, kernels="stock").plan().graph)
    declared = {value.name for value in proto.graph.input}
    for name, data in weights.items():
        if name not in declared:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(data.type.dtype.numpy)
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, data.type.shape))
    return proto


@pytest.mark.peers
@pytest.mark.parametrize(
    "train", [None, TRAIN, gc.Train(optimizer=gc.AdamW(clip_norm=1.0))], ids=["inference", "sgd", "adamw"]
)
@pytest.mark.parametrize("name", NAMES)
def test_every_node_has_a_cuda_kernel(name, train):
    assert cuda_problems(lowered(gc.load(EXAMPLES / f"{name}.dsl", dims={"N": 2}), "cuda", train)) == []


@pytest.mark.peers
def test_indexing_and_ordering_have_cuda_kernels():
    def net(b):
        x, at = b.input("x", gc.f32["N", 4]) * b.param("w", gc.f32[4], 1.0), b.input("at", gc.i64[2, 1])
        rows = gc.nn.gather_nd(x, at) + gc.nn.gather_nd(x.astype(gc.i32), at).astype(gc.f32)
        return gc.nn.top_k(gc.nn.cumsum(gc.nn.tril(gc.nn.scatter_nd(x, at, rows))), 2)[0]

    assert cuda_problems(lowered(gc.load(net, dims={"N": 2}), "cuda", TRAIN)) == []


@pytest.mark.peers
def test_the_cuda_check_can_fail():
    text = '<ir_version: 8, opset_import: ["" : 18]> g (int64[2] x, int64[2] p) => (int64[4] y) { y = Pad(x, p) }'
    assert cuda_problems(onnx.parser.parse_model(text)) == ["Pad"]


@pytest.mark.parametrize(("name", "count"), [("bn_convnet", 1_962_506), ("resnet50", 25_557_032)])
def test_parameter_counts(name, count):
    variables = definition_of(gc.load(EXAMPLES / f"{name}.dsl")).inference.first.variables.values()
    assert sum(node.type.size for node in variables if node.op.trainable) == count


@pytest.mark.peers
def test_pretrained_resnet50_sees_a_cat(folder, device):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from skimage import data, transform

    from tools import torch_models

    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    photo = transform.resize(data.chelsea()[:, 75:375], (224, 224))
    image = ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(np.float32)
    net = torch_models.resnet50().eval()
    net.load_state_dict(load_file(weights))
    expected = net(torch.from_numpy(image)).detach().numpy()

    model = gc.load(EXAMPLES / "resnet50.dsl", weights=weights)
    logits = gc.compile(model, device=device).run({"image": image})["logits"]
    assert 281 <= logits.argmax() <= 285  # ImageNet's five house cats
    assert_close(logits, expected, 1e-4)
    gc.export(model, "resnet50.onnx")
    assert "BatchNormalization" not in op_types("resnet50.onnx")
    assert_close(run_stock("resnet50.onnx", {"image": image})["logits"], expected, 1e-4)
