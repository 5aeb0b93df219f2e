"""What is measured. A workload's files are written once, and every engine reads the same ones."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools import onnx_models

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Workload:
    group: str  # inference, imported or training
    model: str
    batch: int = 1
    optimizer: str = ""  # sgd, momentum or adam

    @property
    def name(self):
        return f"{self.model}{'-train' * bool(self.optimizer)}-{self.batch}"

    @property
    def engines(self):
        return ["graphc", "pytorch", "pytorch-channels-last"] if self.optimizer else ["graphc", "onnxruntime"]


WORKLOADS = [
    *(Workload("inference", "resnet50", batch) for batch in (1, 16)),
    *(Workload("imported", f"light_{name}") for name in onnx_models.LIGHT),
    Workload("imported", "minilm", 4),
    Workload("training", "bn_convnet", 32, "sgd"),
    Workload("training", "bn_convnet", 256, "sgd"),
    Workload("training", "resnet9", 16, "momentum"),
    Workload("training", "mlp", 32, "adam"),
]


def prepare(workload, folder):
    """Write the feeds and the weights, and return where graphc and onnxruntime find the model."""
    import graphc as gc

    rng, case = np.random.default_rng(0), {"dims": {}, "weights": None}
    if workload.group == "imported":
        if workload.model == "minilm":
            path, feeds = onnx_models.minilm(workload.batch, 128)
            case["dims"] = {"batch_size": workload.batch, "sequence_length": 128}
        else:
            path, feeds = onnx_models.light_network(workload.model.removeprefix("light_"), folder)
        case |= {"source": str(path), "onnx": str(path)}
    else:
        from safetensors.numpy import save_file

        case = {"source": str(EXAMPLES / f"{workload.model}.dsl"), "dims": {"N": workload.batch}}
        case |= {"weights": str(folder / "weights.safetensors"), "onnx": str(folder / "unfolded.onnx")}
        model = gc.load(case["source"], case["dims"])
        save_file(model.state_dict(), case["weights"])
        feeds = {"image": rng.standard_normal(model.inputs["image"].bind(case["dims"]).shape, np.float32)}
        if workload.optimizer:
            feeds["label"] = rng.integers(0, 10, workload.batch)
        else:
            gc.export(model, case["onnx"], disable=["fold-bn"])  # onnxruntime does all of its own optimizing
    np.savez(folder / "feeds.npz", **feeds)
    return case | {"feeds": str(folder / "feeds.npz"), "model": workload.model, "optimizer": workload.optimizer}
