"""How commit 59072b0 wrote v2/tied-*: `python record_ties.py` in that folder, with that commit's graphc."""

import numpy as np
import onnx
import torch
from torch import nn

import graphc as gc


class Tied(nn.Module):
    """It has a tied head, a cloned layer, rows that are looked up ahead of time, a bias of zeros and equal vectors."""

    def __init__(self):
        super().__init__()
        self.tokens, self.segments, self.head = nn.Embedding(6, 4), nn.Embedding(2, 4), nn.Linear(4, 6, False)
        self.first, self.group, self.second = nn.LayerNorm(4), nn.GroupNorm(1, 3), nn.LayerNorm(4)
        self.a, self.b, self.gamma = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.b.load_state_dict(self.a.state_dict())
        self.mix = nn.Conv1d(3, 3, 1)
        nn.init.zeros_(self.mix.bias)
        self.head.weight = self.tokens.weight
        self.register_buffer("ids", torch.tensor([0, 1, 0]))
        self.register_buffer("ones", torch.ones(4))

    def forward(self, x):
        x = self.first(self.tokens(x) + self.segments(self.ids)).sin() * self.ones
        return self.head(self.second(self.b(self.group(self.mix(self.a(x))).tanh() * self.gamma)))


if __name__ == "__main__":
    batch = {"x": np.array([[1, 5, 2], [0, 3, 3]]), "label": np.array([[5, 2, 0], [3, 3, 4]])}
    for name in "torchscript", "dynamo":
        torch.manual_seed(0)
        path, names = f"tied-{name}.onnx", {"input_names": ["x"], "output_names": ["y"], "external_data": False}
        torch.onnx.export(Tied().eval(), (torch.tensor(batch["x"]),), path, dynamo=name == "dynamo", **names)
        model = onnx.load(path)
        for node in model.graph.node:  # without the paths of source files
            kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
            node.ClearField("metadata_props")
            node.metadata_props.extend(kept)
        onnx.save(model, path)
        step = gc.compile(gc.load(path), "cpu", train=gc.Train(optimizer=gc.Adam(0.05)))
        for _ in range(3):
            step.run(batch)
        step.save_checkpoint(f"tied-{name}.safetensors")
        np.savez_compressed(f"results/tied-{name}.npz", **batch, y=step.evaluate(batch)["y"])
