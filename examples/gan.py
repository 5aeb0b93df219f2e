"""A small GAN learns a cloud of points around (2, -1). Its two steps and its sampler use one copy of the weights."""

import numpy as np

import graphc as gc
from graphc import nn

CENTRE, SPREAD, BATCH = (2.0, -1.0), 0.5, 128


def mlp(b: gc.Builder, name: str, x: gc.Value, outputs: int) -> gc.Value:
    with b.scope(name, reuse=True):  # the critic judges real and made points with the same weights
        return nn.linear(nn.leaky_relu(nn.linear(x, 32), 0.2), outputs)


def generator(b: gc.Builder) -> gc.Value:
    return mlp(b, "generator", b.input("noise", gc.f32["N", 4]), 2)


def verdict(b: gc.Builder, points: gc.Value, is_real: bool) -> gc.Value:
    logits = mlp(b, "critic", points, 1)
    return nn.binary_cross_entropy(logits, nn.full(logits.shape, float(is_real)))


def critic_loss(b: gc.Builder) -> dict[str, gc.Value]:
    return {"loss": verdict(b, generator(b), False) + verdict(b, b.input("real", gc.f32["N", 2]), True)}


def generator_loss(b: gc.Builder) -> dict[str, gc.Value]:
    return {"loss": verdict(b, generator(b), True)}


def main(steps: int = 3000) -> np.ndarray:
    rng, dims = np.random.default_rng(0), {"N": BATCH}
    adam = gc.Adam(lambda step: 1e-3 * (1 - step / steps), betas=(0.5, 0.999))
    critic = gc.compile(gc.load(critic_loss, dims), train=gc.Train("loss", adam, trainable=["critic"]))
    forger = gc.compile(
        gc.load(generator_loss, dims), train=gc.Train("loss", adam, trainable=["generator"]), share=critic
    )
    sampler = gc.compile(gc.load(generator, {"N": 1000}), share=forger)
    for _ in range(steps):
        critic.run({"noise": rng.normal(size=(BATCH, 4)), "real": rng.normal(CENTRE, SPREAD, (BATCH, 2))})
        forger.run({"noise": rng.normal(size=(BATCH, 4))})
    points = sampler.run({"noise": rng.normal(size=(1000, 4))})["output"]
    print(f"centre {points.mean(0).round(2)}, spread {points.std(0).round(2)}")
    return points


if __name__ == "__main__":
    main()
