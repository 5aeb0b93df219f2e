"""The training workloads in JAX, channels-last, from the same weights. `Layers` collects the new statistics."""

import jax
import jax.numpy as jnp
from jax import lax


class Layers:
    def __init__(self, weights):
        self.w, self.statistics = weights, {}

    def conv(self, x, name, stride=1, pad=None):
        w = self.w[f"{name}.weight"]
        pads = [pad or (len(w) // 2,) * 2] * 2
        y = lax.conv_general_dilated(x, w, (stride, stride), pads, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return y + self.w[f"{name}.bias"] if f"{name}.bias" in self.w else y

    def norm(self, x, name):
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        mean, variance = x.mean(axes), x.var(axes)
        for key, new in (f"{name}.running_mean", mean), (f"{name}.running_var", variance * count / (count - 1)):
            self.statistics[key] = 0.9 * self.w[key] + 0.1 * new
        return (x - mean) * (self.w[f"{name}.weight"] * lax.rsqrt(variance + 1e-5)) + self.w[f"{name}.bias"]

    def linear(self, x, name):
        rows = x.transpose(0, 3, 1, 2).reshape(len(x), -1) if x.ndim == 4 else x
        return rows @ self.w[f"{name}.weight"] + self.w[f"{name}.bias"]


def max_pool(x, size, padding):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), padding)


def mlp(n, x):
    for i in 1, 2, 3:
        x = n.norm(jnp.tanh(n.linear(x, f"fc{i}")), f"bn{i}")
    return n.linear(x, "fc4")


def bn_convnet(n, x):
    for i in range(1, 10):
        x = n.norm(n.conv(x, f"conv{i}", 1 if i % 3 else 2), f"bn{i}")
    return n.linear(x, "fc")


def plain_cnn(n, x):
    for i in range(1, 7):
        x = jax.nn.relu(n.norm(n.conv(x, f"conv{i}"), f"bn{i}"))
        x = x if i % 2 else max_pool(x, 2, "VALID")
    return n.linear(x, "fc")


def resnet9(n, x):
    x = max_pool(jax.nn.relu(n.norm(n.conv(x, "conv1", 2, (3, 3)), "bn1")), 3, "SAME")
    for stage in 1, 2, 3, 4:
        at, stride, y = f"layer{stage}.0.", min(stage, 2), x
        for i in 1, 2, 3:
            y = n.norm(n.conv(y, f"{at}conv{i}", stride if i == 2 else 1), f"{at}bn{i}")
            y = jax.nn.relu(y) if i < 3 else y
        x = jax.nn.relu(y + n.norm(n.conv(x, f"{at}downsample.0", stride), f"{at}downsample.1"))
    return n.linear(x.mean((1, 2)), "fc")


def training_step(model, weights, optimizer, rate):
    """The first state, and a compiled function from a state and a batch to the next state and the loss."""
    weights = {key: jnp.asarray(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T) for key, w in weights.items()}
    statistics = {key: weights.pop(key) for key in list(weights) if ".running_" in key}

    def loss_of(weights, statistics, image, label):
        layers = Layers(weights | statistics)
        logits = model(layers, image.transpose(0, 2, 3, 1) if image.ndim == 4 else image)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), label[:, None], 1).mean(), layers.statistics

    def step(state, image, label):
        weights, statistics, first, second, count = state
        (loss, statistics), g = jax.value_and_grad(loss_of, has_aux=True)(weights, statistics, image, label)
        count += 1
        if optimizer == "adam":
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, g)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, g)
            g = jax.tree.map(
                lambda m, v: m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8), first, second
            )
        elif optimizer == "momentum":
            g = first = jax.tree.map(lambda v, g: 0.9 * v + g, first, g)
        return (jax.tree.map(lambda w, g: w - rate * g, weights, g), statistics, first, second, count), loss

    moments = [
        jax.tree.map(jnp.zeros_like, weights) if used else None for used in (optimizer != "sgd", optimizer == "adam")
    ]
    return (weights, statistics, *moments, jnp.zeros((), jnp.float32)), jax.jit(step, donate_argnums=0)
