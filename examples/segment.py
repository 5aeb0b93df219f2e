"""A small U-Net finds squares in noise. Squares are rare, so they weigh more, and some pixels have no label."""

import numpy as np

import graphc as gc
from graphc import nn

UNLABELLED = 255


def level(x: gc.Value, width: int) -> gc.Value:
    return nn.relu(nn.batch_norm(nn.conv2d(x, width, 3, pad=1, bias=False)))


def unet(b: gc.Builder) -> gc.Value:
    fine = level(b.input("image", gc.f32["N", 1, "H", "W"]), 8)
    coarse = level(nn.max_pool(fine, 2), 16)
    return nn.conv2d(level(nn.concat([fine, nn.resize(coarse, fine.shape[2:], mode="linear")], 1), 8), 2, 1)


def squares(count: int, seed: int) -> dict[str, np.ndarray]:
    rng, label = np.random.default_rng(seed), np.zeros((count, 24, 24), np.int64)
    for mask, (top, left) in zip(label, rng.integers(0, 18, (count, 2)), strict=True):
        mask[top : top + 6, left : left + 6] = 1
    image = (label + rng.normal(0, 0.5, label.shape))[:, None].astype(np.float32)
    return {"image": image, "label": np.where(rng.random(label.shape) < 0.3, UNLABELLED, label)}


def overlap(batch: dict[str, np.ndarray], results: dict[str, np.ndarray]) -> tuple[int, int]:
    """Intersection and union. `fit` adds each up over the epoch before it divides."""
    found, truth = (results["output"].argmax(1) == 1) & (batch["label"] != UNLABELLED), batch["label"] == 1
    return (found & truth).sum(), (found | truth).sum()


def main() -> list[dict[str, float]]:
    loss = gc.CrossEntropy(axis=1, ignore_index=UNLABELLED, weight=[1, 3])
    step = gc.compile(gc.load(unet, {"N": 8, "H": 24, "W": 24}), train=gc.Train(loss, gc.Adam(0.01)))
    return gc.fit(step, squares(128, 0), epochs=5, evaluate=squares(32, 1), measures={"iou": overlap})


if __name__ == "__main__":
    main()
