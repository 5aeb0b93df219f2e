"""Random small networks with random valid splits, and workload C with splits."""

import numpy as np

import graphc as gc

nn = gc.nn


def counts(rng, ranks, *dims):
    """A count for each dimension that divides it, with a product that divides the ranks."""
    chosen = [1] * len(dims)
    for index in rng.permutation(len(dims)):
        chosen[index] = int(rng.choice([n for n in range(1, ranks + 1) if ranks % n == dims[index] % n == 0]))
        ranks //= chosen[index]
    return chosen


def random_network(seed, ranks, batch):
    def net(b):
        rng = np.random.default_rng(seed)

        def pick(x, *more):
            """Counts for the batch, the channels and these further sizes."""
            return counts(rng, ranks, batch, x.shape[1], *more)

        def maybe(*split):
            return list(split) if rng.random() < 0.8 else None

        def layer(x):
            rest, (n, c) = [1] * (x.rank - 2), pick(x)
            match rng.integers(8):
                case 0 | 1:
                    width = int(rng.choice([4, 6, 12]))
                    n, c, k = pick(x, width)
                    split = maybe([n, c, *rest], [k, c, *rest], [k])
                    return nn.conv2d(x, width, 3, pad=1, split=split) if rest else nn.linear(x, width, split=split)
                case 2:
                    return nn.batch_norm(x, split=maybe([n, c, *rest], [c], [c]))
                case 3:
                    return nn.prelu(x, per_channel=True, split=maybe([n, c, *rest], [c]))
                case 4:
                    return nn.mul(x, nn.tanh(x), split=maybe(*[[n, c, *rest]] * 2))
                case 5:
                    axis = int(rng.integers(2))
                    return x - nn.mean(x, [axis], keepdims=True, split=maybe([n, c, *rest])) * 0.5
                case 6:
                    return nn.softmax(x, 1, split=maybe([n, c, *rest])) + nn.dropout(x, 0.3)
            return (
                x
                + nn.max(x, [0], keepdims=True)
                * nn.sum(nn.sin(x), [0, 1], keepdims=True, split=maybe([n, c, *rest]))
                * 0.01
            )

        x = b.input("x", gc.f32["N", 4, 2, 3])
        for _ in range(rng.integers(3)):
            x = layer(x)
        x = nn.linear(nn.flatten(x), 12)
        for _ in range(rng.integers(4)):
            x = layer(x)
        n, c = pick(x)
        return {"logits": x, "loss": nn.cross_entropy(x, b.input("label", gc.i64["N"]), split=maybe([n, c], [n]))}

    return net


def odd_sizes(b):
    """Its parameters have 35, 7, 2107, 301, 903, 3 and 1 elements, and one has none."""
    x = nn.tanh(nn.linear(b.input("x", gc.f32["N", 5]), 7, name="first"))
    y = nn.linear(nn.tanh(nn.linear(x, 301, name="wide")), 3, name="head")
    return y * b.param("gain", gc.f32[()], 1.5) + b.param("empty", gc.f32[0], 0.0).sum()


def relay_step(mode):
    train = gc.Train(optimizer=gc.Adam(0.01, eps=1e-3), ema=0.5)
    return gc.compile(gc.load(odd_sizes, {"N": 12}), "cpu", train=train, parallel=mode)


def relay_fit(step, path, epochs):
    """Train up to this many epochs, from the checkpoint if there is one."""
    data = {"x": np.random.default_rng(0).standard_normal((24, 5), np.float32), "label": np.arange(24) % 3}
    gc.fit(step, data, epochs, 12, checkpoint=path, resume=path.exists(), progress=False)


def bn_prelu(examples, folder):
    """Workload C, with the batch split in two and the channels in four where the model says so."""
    text = (examples / "bn_prelu.dsl").read_text()
    for old, new in [
        ("mean(x, axes=[0])", "mean(x, axes=[0], split=[[2, 4]])"),
        ("(x - mu) /", "sub(x, mu, split=[[2, 4], [4]]) /"),
        ("prelu(x, weight=weight)", "prelu(x, weight=weight, split=[[1, 8], [8]])"),
    ]:
        assert old in text
        text = text.replace(old, new)
    (folder / "split.dsl").write_text(text)
    return folder / "split.dsl"
