"""Fine-tune a pretrained ResNet-50 on folders of images by class: python examples/transfer.py TRAIN HELD_OUT

It needs `pip install huggingface_hub pillow`, and downloads 100 MB the first time. It writes transfer.onnx.
"""

import sys
from pathlib import Path

import graphc as gc

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def main(train_folder: str, held_out_folder: str, epochs: int = 20, batch: int = 16) -> list[dict[str, float]]:
    from huggingface_hub import hf_hub_download

    images = gc.ImageFolder(train_folder, crop=0.875, flip=True, **IMAGENET)
    held_out = gc.ImageFolder(held_out_folder, crop=0.875, **IMAGENET)
    source, weights = (
        Path(__file__).with_name("resnet50.dsl"),
        hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"),
    )
    # The file's head has 1,000 classes, so it is skipped.
    model = gc.load(source, {"N": batch}, weights, {"classes": len(images.classes)}, strict=False)
    rates = {"fc": gc.AdamW(3e-3), "*": gc.AdamW(1e-4)}
    step = gc.compile(model, train=gc.Train(gc.CrossEntropy(label_smoothing=0.1), rates, trainable=["layer4.2", "fc"]))
    callbacks = [gc.KeepBest("transfer.safetensors"), gc.EarlyStopping(patience=2)]
    history = gc.fit(step, images, epochs, evaluate=held_out, callbacks=callbacks)
    gc.export(gc.load(source, weights="transfer.safetensors"), "transfer.onnx")  # the checkpoint knows its classes
    return history


if __name__ == "__main__":
    main(*sys.argv[1:3])
