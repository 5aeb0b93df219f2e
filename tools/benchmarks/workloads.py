"""What is measured. A workload's files are written once, and every engine reads the same ones."""

import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools import onnx_models, real_models
from tools.benchmarks.engines import training

EXAMPLES = Path(__file__).parents[2] / "examples"
PYTORCH = ("pytorch", "pytorch-channels-last", "torch.compile")
EAGER_AND_COMPILED = ("pytorch", "torch.compile")
PORTABLE = ("onnxruntime", "onnxruntime:portable", "onnxruntime:onnxslim")
BRIDGES = ("graphc-from-torch", "graphc-backend")
BUDGETS = tuple(f"graphc@{size}MiB" for size in (1024, 768, 640, 512))


@dataclass(frozen=True)
class Workload:
    group: str
    model: str
    peers: tuple[str, ...]
    batch: int = 1
    optimizer: str = ""  # sgd, momentum or adam
    image: int = 0  # the height and width, for a model that leaves them open

    @property
    def on_ranks(self):
        """Then every process has one thread, and speed is a multiple of one rank's."""
        return self.group in ("ranks", "split")

    @property
    def name(self):
        if self.group == "portable":
            return f"{self.model}-portable"
        if self.group in ("bridge", "budget", "compile", "ranks", "split"):
            return f"{self.model}-{self.group}-{self.batch}"
        return f"{self.model}-train-{self.batch}" if self.optimizer else f"{self.model}-{self.batch}"


WORKLOADS = [
    *(Workload("inference", "resnet50", ("onnxruntime", "openvino", *PYTORCH), batch) for batch in (1, 16)),
    *(Workload("imported", f"light_{name}", ("onnxruntime", "openvino")) for name in onnx_models.LIGHT),
    *(Workload("small", name, ("onnxruntime", "openvino")) for name in ("mlp", "lenet", "fashion")),
    Workload("training", "bn_convnet", (*PYTORCH, "jax"), 32, "sgd"),
    Workload("training", "bn_convnet", (*PYTORCH, "jax"), 256, "sgd"),
    Workload("training", "resnet9", (*PYTORCH, "jax"), 16, "momentum"),
    Workload("training", "resnet50", PYTORCH, 16, "momentum"),
    Workload("training", "plain_cnn", (*PYTORCH, "jax"), 64, "momentum"),
    Workload("training", "mlp", ("pytorch", "torch.compile", "jax"), 32, "adam"),
    Workload("general", "mobilenet_v2", ("onnxruntime", "openvino", *PYTORCH), 1, image=224),
    Workload("general", "mobilenet_v2", PYTORCH, 32, "momentum", 224),
    Workload("general", "unet", ("onnxruntime", "openvino", *PYTORCH), 1, image=256),
    Workload("general", "unet", PYTORCH, 4, "momentum", 256),
    Workload("general", "vgg", PYTORCH, 32, "momentum", 64),
    Workload("transformers", "gpt", ("graphc-loss", *EAGER_AND_COMPILED), 8, "adam"),
    Workload("transformers", "bert", EAGER_AND_COMPILED, 4, "adam"),
    Workload("transformers", "small_vit", EAGER_AND_COMPILED, 16, "adam"),
    Workload("transformers", "distilbert", EAGER_AND_COMPILED, 8, "adam"),
    *(Workload("transformers", "small_vit", ("onnxruntime", "openvino"), batch) for batch in (1, 16)),
    Workload("transformers", "fine_vit", EAGER_AND_COMPILED, 16, "adam"),
    *(Workload("transformers", "fine_vit", ("onnxruntime", "openvino"), batch) for batch in (1, 16)),
    Workload("transformers", "minilm", ("onnxruntime", "openvino"), 4),
    Workload("bridge", "resnet50", (*BRIDGES, *PYTORCH), 16, "momentum"),
    Workload("bridge", "mobilenet_v2", (*BRIDGES, *PYTORCH), 32, "momentum", 224),
    Workload("bridge", "bn_convnet", BRIDGES, 256, "sgd"),
    Workload("bridge", "mlp", (*BRIDGES, "pytorch"), 32, "adam"),
    *(Workload("generation", name, ("transformers",)) for name in ("smollm2", "t5", "whisper")),
    *(
        Workload("llama.cpp", f"smollm2-{weights}-{kind}", ("llama.cpp",))
        for weights in ("bf16", "int8", "int4")
        for kind in ("tokens", "prompt")
    ),
    *(Workload("portable", name, PORTABLE) for name in real_models.MODELS),
    Workload("compile", "resnet50", PYTORCH, 16, "momentum"),
    Workload("budget", "resnet50", (*BUDGETS, "pytorch-channels-last", "pytorch-checkpointed"), 16, "momentum"),
    Workload("ranks", "bn_convnet", ("graphc-data*2", "pytorch-ddp*2"), 256, "sgd"),
    Workload("ranks", "wide_mlp", ("graphc-data*2", "graphc-auto*2"), 64, "adam"),
    Workload("split", "wide_mlp", ("graphc-auto@256MiB*4",), 64, "adam"),
]


def _export_from_pytorch(workload, path):
    import torch

    from tools import torch_models

    torch.manual_seed(0)
    if workload.image:
        torch_models.export_with_open_sizes(getattr(torch_models, workload.model)(), path)
        return
    names = {"input_names": ["image"], "output_names": ["logits"], "dynamic_axes": {"image": {0: "N"}}}
    with warnings.catch_warnings(action="ignore"):
        net, image = getattr(torch_models, workload.model)().eval(), torch.zeros(2, 3, 32, 32)
        torch.onnx.export(net, (image,), path, dynamo=False, do_constant_folding=False, **names)


def _operations(model, workload, class_axis=1):
    """The multiplications and additions of the convolutions and matrix products, as the textbook computes them."""
    from graphc.driver.api import compiler_for

    compiler = compiler_for(model, "portable", train=training(workload.optimizer, class_axis))
    return 2 * sum(
        node.op.products(node.type, *node.input_types) for node in compiler.graph.bind(compiler.first_sizes).nodes
    )


def _prepare_portable(workload, folder):
    """graphc is given no sizes. Stock onnxruntime runs the source, graphc's portable file and onnxslim's result."""
    import graphc as gc

    source = str(real_models.path_of(workload.model))
    files = {"onnxruntime": source}
    for name in "portable", "onnxslim":
        (folder / name).mkdir()
        files[f"onnxruntime:{name}"] = str(folder / name / "model.onnx")
    gc.export(gc.load(source), files["onnxruntime:portable"])
    subprocess.run([sys.executable, "-m", "onnxslim", source, files["onnxruntime:onnxslim"]], capture_output=True)
    np.savez(folder / "feeds.npz", **real_models.MODELS[workload.model].feeds())
    case = {"source": source, "onnx": source, "files": files, "dims": {}, "weights": None, "optimizer": ""}
    return case | {"feeds": str(folder / "feeds.npz"), "operations": 0}


def _prepare_transformer(workload, folder):
    import graphc as gc

    case = {
        "dims": {},
        "weights": None,
        "feeds": str(folder / "feeds.npz"),
        "folder": str(folder),
        "is_transformer": True,
    }
    case |= {"model": workload.model, "optimizer": workload.optimizer, "operations": 0}
    if workload.model == "bert":  # graphc takes the module itself, with its dropout
        from tools import transformer_models

        np.savez(case["feeds"], **transformer_models.feeds_for(workload.model, workload.batch))
        return case
    if workload.model == "minilm":
        path, feeds = onnx_models.minilm(workload.batch, 128)
        case["dims"] = {"batch_size": workload.batch, "sequence_length": 128}
    else:
        from tools import transformer_models

        transformer_models.export(workload.model, path := folder / "model.onnx", workload.batch)
        feeds = transformer_models.feeds_for(workload.model, workload.batch)
    np.savez(case["feeds"], **{name: x for name, x in feeds.items() if name != "label" or workload.optimizer})
    return case | {
        "source": str(path),
        "onnx": str(path),
        "operations": _operations(gc.load(path, case["dims"]), workload, -1),
    }


def describe_file(path):
    """Its bytes, with those of its external data, and its number of nodes."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    beside = {entry.value for x in graph.initializer for entry in x.external_data if entry.key == "location"}
    files = [Path(path), *(Path(path).with_name(name) for name in beside)]
    return {"file_bytes": sum(file.stat().st_size for file in files), "nodes": len(graph.node)}


def prepare(workload, folder):
    """Write the feeds and the weights, and return where the engines find the model."""
    from safetensors.numpy import save_file

    import graphc as gc

    if workload.group == "portable":
        return _prepare_portable(workload, folder)
    if workload.group == "llama.cpp":
        from tools.benchmarks import language_model

        return language_model.prepare(workload, folder)
    if workload.group == "generation":
        from tools.benchmarks import generation

        return generation.prepare(workload, folder)
    if workload.group == "transformers":
        return _prepare_transformer(workload, folder)
    rng, case = np.random.default_rng(0), {"dims": {}, "weights": None}
    if workload.group == "imported":
        path, feeds = onnx_models.light_network(workload.model.removeprefix("light_"), folder)
        case |= {"source": str(path), "onnx": str(path)}
        model = gc.load(path, case["dims"])
    else:
        case = {"source": str(EXAMPLES / f"{workload.model}.dsl"), "dims": {"N": workload.batch}}
        case |= {"weights": str(folder / "weights.safetensors"), "onnx": str(folder / "unfolded.onnx")}
        if workload.image:
            case["dims"] |= {"H": workload.image, "W": workload.image}
        if not Path(case["source"]).exists():
            case["source"] = case["onnx"]
            _export_from_pytorch(workload, case["onnx"])
        model = gc.load(case["source"], case["dims"])
        save_file(model.state_dict(), case["weights"])
        feeds = {name: rng.standard_normal(x.bind(case["dims"]).shape, np.float32) for name, x in model.inputs.items()}
        if workload.optimizer:
            scores = next(iter(model.outputs.values())).bind(case["dims"]).shape
            feeds["label"] = rng.integers(0, 10, (scores[0], *scores[2:]))
        elif case["source"] != case["onnx"]:
            gc.export(model, case["onnx"], disable=["fold-bn"])  # the peers do all of their own optimizing
    np.savez(folder / "feeds.npz", **feeds)
    case |= {"feeds": str(folder / "feeds.npz"), "folder": str(folder), "operations": _operations(model, workload)}
    return case | {"model": workload.model, "optimizer": workload.optimizer}
