"""Write timm/resnet18.a1_in1k as ONNX, with its BN layers and keys: python -m tools.export_resnet18 resnet18.onnx"""

import sys

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tools import torch_models


def export(path):
    net = torch_models.resnet18().eval()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    names = {"input_names": ["image"], "output_names": ["logits"], "dynamic_axes": {"image": {0: "N"}}}
    torch.onnx.export(net, (torch.zeros(2, 3, 64, 64),), path, dynamo=False, do_constant_folding=False, **names)


if __name__ == "__main__":
    export(sys.argv[1])
