"""The example models in PyTorch, with the same keys: the independent side of tests and benchmarks."""

import warnings
from collections import OrderedDict
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def sequence(**layers):
    return nn.Sequential(OrderedDict(layers))


def bn_convnet(bn=True):
    layers, channels = {}, 1
    for i, width in enumerate([64] * 3 + [128] * 3 + [256] * 3, 1):
        layers[f"conv{i}"] = nn.Conv2d(channels, width, 3, 1 if i % 3 else 2, 1)
        layers[f"bn{i}"] = nn.BatchNorm2d(width) if bn else nn.Identity()
        channels = width
    return sequence(**layers, flatten=nn.Flatten(), fc=nn.Linear(4096, 10))


def plain_cnn():
    """For 32x32 colour images. It reaches graphc only as an ONNX file."""
    layers, channels = {}, 3
    for i, width in enumerate([48, 48, 96, 96, 192, 192], 1):
        layers |= {f"conv{i}": nn.Conv2d(channels, width, 3, padding=1), f"bn{i}": nn.BatchNorm2d(width)}
        layers |= {f"relu{i}": nn.ReLU()} | ({} if i % 2 else {f"pool{i}": nn.MaxPool2d(2)})
        channels = width
    return sequence(**layers, flatten=nn.Flatten(), fc=nn.Linear(3072, 10))


def lenet():
    """LeNet-5's layers for 32x32 colour images, which take about a tenth of a millisecond."""
    features = nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    return nn.Sequential(*features, *head)


def vgg():
    """VGG-11 for 64x64 images: biases and no batch norm."""
    layers, channels = [], 3
    for widths in [64], [128], [256, 256], [512, 512], [512, 512]:
        for width in widths:
            layers, channels = [*layers, nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()], width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 10))


def mlp():
    layers = {}
    for i in 1, 2, 3:
        layers |= {
            f"fc{i}": nn.Linear(200 if i > 1 else 784, 200),
            f"tanh{i}": nn.Tanh(),
            f"bn{i}": nn.BatchNorm1d(200),
        }
    return sequence(**layers, fc4=nn.Linear(200, 10))


class Residual(nn.Module):
    """`convs` lists each convolution's output channels, kernel size and stride."""

    def __init__(self, channels, convs, stride):
        super().__init__()
        self.count, width = len(convs), channels
        for i, (out, kernel, step) in enumerate(convs, 1):
            self.add_module(f"conv{i}", nn.Conv2d(width, out, kernel, step, kernel // 2, bias=False))
            self.add_module(f"bn{i}", nn.BatchNorm2d(out))
            width = out
        self.downsample = nn.Identity()
        if stride > 1 or width != channels:
            self.downsample = nn.Sequential(nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        y = x
        for i in range(1, self.count + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y))
            y = F.relu(y) if i < self.count else y
        return F.relu(y + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, blocks, classes, bottleneck=True, same=False):
        super().__init__()
        self.same = same
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        channels = 64
        for stage, count in enumerate(blocks):
            width, layers = 64 << stage, []
            for index in range(count):
                stride = 2 if stage and not index else 1
                convs = (
                    [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                    if bottleneck
                    else [(width, 3, stride), (width, 3, 1)]
                )
                layers.append(Residual(channels, convs, stride))
                channels = convs[-1][0]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*layers))
        self.fc = nn.Linear(channels, classes)

    def forward(self, x):
        x = F.relu(self.bn1(self.conv1(x)))
        # On an even size, ceil mode is "same" padding: nothing before and one after.
        x = F.max_pool2d(x, 3, 2, 0 if self.same else 1, ceil_mode=self.same)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(F.adaptive_avg_pool2d(x, 1), 1))


def resnet9():
    return ResNet([1, 1, 1, 1], 10, same=True)


def resnet18():
    return ResNet([2, 2, 2, 2], 1000, bottleneck=False)


def resnet50():
    return ResNet([3, 4, 6, 3], 1000)


def checkpoint_blocks(net):
    """Let each residual block keep only its input, and run again in the backward pass."""
    for block in net.modules():
        if isinstance(block, Residual):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def with_weights(net, weights):
    """`net` with these arrays, which must cover all its keys but the batch counters."""
    result = net.load_state_dict({key: torch.from_numpy(array.copy()) for key, array in weights.items()}, strict=False)
    assert not result.unexpected_keys and all("num_batches" in key for key in result.missing_keys), result
    return net


def conv_bn(channels, width, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(channels, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), activation())


class InvertedResidual(nn.Module):
    def __init__(self, channels, width, stride, expansion):
        super().__init__()
        hidden, self.has_skip = channels * expansion, stride == 1 and channels == width
        self.expand = conv_bn(channels, hidden, 1, activation=nn.ReLU6) if expansion > 1 else nn.Identity()
        self.depthwise = conv_bn(hidden, hidden, 3, stride, hidden, nn.ReLU6)
        self.project = conv_bn(hidden, width, 1, activation=nn.Identity)

    def forward(self, x):
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if self.has_skip else y


def mobilenet_v2():
    """Without its dropout, so that two engines can be compared in training."""
    layers, channels = [conv_bn(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, width, count, stride in stages:
        for index in range(count):
            layers.append(InvertedResidual(channels, width, 1 if index else stride, expansion))
            channels = width
    features = nn.Sequential(*layers, conv_bn(channels, 1280, 1, activation=nn.ReLU6))
    return sequence(features=features, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(1280, 1000))


class UNet(nn.Module):
    def __init__(self, widths, classes):
        super().__init__()

        def level(channels, width):
            return nn.Sequential(conv_bn(channels, width), conv_bn(width, width))

        self.down = nn.ModuleList(map(level, [3, *widths], widths))
        self.up = nn.ModuleList(level(low + high, high) for high, low in reversed(list(pairwise(widths))))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for level in self.down:
            x = level(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for level, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = level(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
        return self.head(x)


def unet():
    return UNet([32, 64, 128, 256], 10)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.ln1, self.ln2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = sequence(up=nn.Linear(width, 4 * width), gelu=nn.GELU(), down=nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.qkv(self.ln1(x)).chunk(3, 2))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln2(x))


class GPT(nn.Module):
    def __init__(self, blocks, width, heads, length, vocabulary):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks, self.ln = nn.Sequential(*(Block(width, heads) for _ in range(blocks))), nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        return nn.functional.linear(self.ln(self.blocks(self.tokens(tokens) + self.places)), self.tokens.weight)


def gpt(length=512):
    return GPT(blocks=6, width=256, heads=4, length=length, vocabulary=8192)


def export_gpt(net, path):
    """An ONNX file with the batch open."""
    tokens, names = (
        torch.zeros(2, len(net.places), dtype=torch.long),
        {"input_names": ["tokens"], "output_names": ["logits"]},
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": False, "do_constant_folding": False, "dynamic_axes": {"tokens": {0: "N"}}}
        torch.onnx.export(net.eval(), (tokens,), path, **options, **names)


def export_with_open_sizes(net, path, dynamo=False):
    """An ONNX file that keeps the batch norms, with N, H and W open."""
    image, names = torch.zeros(2, 3, 64, 64), {"input_names": ["image"], "output_names": ["logits"]}
    axes = {0: "N", 2: "H", 3: "W"}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            torch.onnx.export(
                net.eval(), (image,), path, dynamic_shapes=(axes,), optimize=False, verbose=False, **names
            )
        else:
            options = {"dynamo": False, "do_constant_folding": False, "dynamic_axes": {"image": axes}}
            torch.onnx.export(net.eval(), (image,), path, **options, **names)
