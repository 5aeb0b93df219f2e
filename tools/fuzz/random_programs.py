"""Draws valid programs in the language."""

from pathlib import Path

import graphc as gc
from graphc.frontend.model import definition_of

BATCHES = [1, 2, 3, 4, 8]
MOST_ELEMENTS = 60_000
UNARY = (
    "relu relu relu relu6 tanh sigmoid gelu silu elu leaky_relu hard_swish hard_sigmoid softplus abs sin erf".split()
)


def _window(rng, count):
    def each(*choices):
        return rng.choice([rng.choice(choices), [rng.choice(choices) for _ in range(count)]])

    pad = rng.choice([0, 1, 1, '"same"', [rng.randrange(3) for _ in range(2 * count)]])
    return f"{each(1, 2, 3, 3, 3, 5)}, stride={each(1, 1, 1, 2, 2, 3)}, pad={pad}, dilation={each(1, 1, 1, 1, 1, 2)}"


def _statement(rng, name, x, y, shape):
    """Text that binds `name` from `x`, and maybe `y`. It need not be valid."""
    rank, flag = len(shape), rng.choice(["true", "false"])
    axis, spatial, width = rng.randrange(max(rank, 1)), rank - 2, rng.choice([1, 3, 8, 10, 16, 16, 24, 32])
    axes, order = sorted(rng.sample(range(rank), rng.randint(min(rank, 1), rank))), rng.sample(range(rank), rank)
    drawn = "weight_init=normal(0.5), bias_init=normal()"
    pads = [[rng.randint(-1, 2) for _ in range(axis + 1)] for _ in range(2)]
    groups = rng.choice([1, 1, 1, 2, f"{x}.shape[1]"])
    convolution = f"{width if groups == 1 else f'{groups} * {rng.choice([1, 1, 8])}'}, {_window(rng, spatial)}"
    choices = [
        *[f"conv{spatial}d({x}, {convolution}, groups={groups}, bias={flag})"] * 4,
        *[f"conv{spatial}d({x}, {width}, 3, pad=1, bias={flag}) |> batch_norm({drawn}) |> relu()"] * 3,
        f'{rng.choice(UNARY)}(conv{spatial}d({x}, {x}.shape[1], {rng.choice([1, 3])}, pad="same") + {x})',
        f"conv_transpose{spatial}d({x}, {convolution}, groups={groups}, output_padding={rng.randrange(2)})",
        *[f"{rng.choice(['max', 'avg'])}_pool({x}, {_window(rng, spatial)}, ceil_mode={flag})"] * 2,
        f"max_pool({x}, 2)",
        f"avg_pool({x}, 3, 1, 1, count_include_pad={flag})",
        *[f"{rng.choice(UNARY)}({x})"] * 3,
        *[f"batch_norm({x}, {drawn})"] * 2,
        f"layer_norm({x}, {rng.choice([-1, axis])}, {drawn})",
        f"{rng.choice(['instance_norm', 'dropout', 'softmax', 'log_softmax', 'flatten', 'stop_gradient'])}({x})",
        f"prelu({x}, {flag})",
        f"lrn({x}, {rng.randint(1, 4)}, 0.1)",
        f'resize({x}, scale={rng.choice([0.6, 1.5, 2])}, mode="{rng.choice(["nearest", "linear"])}")',
        f"linear({rng.choice([x, f'flatten({x})'])}, {width}, {flag})",
        *[f"{x} {rng.choice('+-*')} {y}"] * 3,
        f"{x} {rng.choice('+-*/')} {rng.choice([1, -1, 0.5, 3])}",
        f"{x} / (1 + {y} ** 2)",
        f"{rng.choice(['maximum', 'minimum'])}({x}, {y} * 0.7)",
        f"where({x} > 0.1, {y}, {rng.choice([x, 0])})",
        f"clip({x}, -0.4, 0.8)",
        f"{x} @ transpose({y}, {[*range(rank - 2), rank - 1, rank - 2]}) / 4",
        f"{rng.choice(['sum', 'mean', 'max', 'min', 'variance'])}({x}, {axes}, {flag})",
        f"{x} * sigmoid(mean({x}, {axes}, true))",
        f"{rng.choice(['softmax', 'log_softmax'])}({x}, {axis})",
        f"transpose({x}, {order})",
        f"reshape({x}, {x}.shape[:{axis}] + [{rng.choice([1, 2, 4])}, -1])",
        *[f"concat([{x}, {y}{rng.choice(['', f', {x}'])}], {rng.choice([1, axis])})"] * 2,
        f"{x}[{':, ' * axis}{rng.choice(['1:', ':-1', '::2', '::-1', '-1', ':8', '8:'])}]",
        f'pad({x}, {pads[0]}, {pads[1]}, "{rng.choice(["constant", "constant", "reflect", "edge"])}")',
        f"gather({x}, [0, -1, 0], {axis})",
        f"tile({x}, {[1 + (i == axis) for i in range(rank)]})",
        f"{x} after [{y}]",
        f"attention({x}, {y}, {x}, causal={flag})",
        f"attention({x}, {y}[:, :1], {y}[:, :1], mask=arange({y}.shape[2]) % 3 != 1)",
        f"rms_norm({x}, weight_init=normal())",
        f"rotary({x}, 3, interleaved={flag})",
        f"cumsum({x}, {axis}, reverse={flag}) / 4",
        f"{rng.choice(['gru', 'lstm'])}({x}, 8, bidirectional={flag})[0]",
        f"{x} + cast(tanh(cast({y}, f64)), f32)",
    ]
    kept = f"{x}.shape[{max(axis, 1)}:]"
    declared = [
        f"param p{name}: f32[{kept}] = normal(); {name} = {x} {rng.choice('+*')} p{name}",
        f"param p{name}: f32[[{x}.shape[1]] + [1] * {spatial}] = uniform(0.5, 2); {name} = {x} {rng.choice('+*/')} p{name}",  # noqa: E501
        f"state s{name}: f32[{x}.shape[1:]] = normal(); old = s{name}; s{name} := 0.5 * old + mean({x}, 0)\n"
        f"  {name} = {x} + {rng.choice(['old', f's{name}'])}",
    ]
    return rng.choice([f"{name} = {choice}" for choice in choices] + declared)


def write_program(head, lines, results):
    """To net.dsl. `head` is what follows the model's name."""
    outputs = ", ".join(f"y{i}" for i in range(len(results)))
    text = "\n  ".join([f"model m{head} -> ({outputs}) {{", *lines, f"return {', '.join(results)}"]) + "\n}\n"
    Path("net.dsl").write_text(text)
    return text


def _result_at_every_batch(dims):
    """None, or an error, if the program holds only for some batches or needs an image's size as a number."""
    model = gc.load("net.dsl", dims)
    traces = definition_of(model).inference
    if set(traces.bound) - {"N"} or not traces.is_first_at(dims):
        return None
    for size in BATCHES:
        definition_of(model).weighted(traces.at(dims | {"N": size}))
    return model.outputs["y0"]


def random_program(rng, most=10, open_sizes=False):
    """Statements are drawn, and kept if the language takes them. With `open_sizes`, the image's are D, H and W."""
    sizes = [rng.choice([4, 7, 8, 12, 14]) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 2, 2, 3]))]
    sizes = [min(size, 7) if len(sizes) == 3 else size for size in sizes]
    dims = {"N": 2} | dict(zip("WHD", sizes if open_sizes else [], strict=False))
    first = ["N", rng.choice([1, 3, 8, 16, 16, 20, 32]), *(list(dims)[1:] or sizes)]
    head = f"[{', '.join(dims)}](v0: f32[{', '.join(map(str, first))}])"
    write_program(head, [], ["v0"])
    lines, shapes, count = [], {"v0": gc.load("net.dsl", dims).outputs["y0"].shape}, rng.randint(2, most)
    for _ in range(4 * count):
        name, names = f"v{len(shapes)}", list(shapes)
        x = rng.choice([names[-1], names[-1], rng.choice(names)])
        y = rng.choice([other for other in names if shapes[other] == shapes[x] or rng.random() < 0.1])
        line = _statement(rng, name, x, y, shapes[x])
        write_program(head, [*lines, line], [name])
        try:
            type = _result_at_every_batch(dims)
        except gc.GraphcError:
            continue
        if type and 0 < type.bind(dims).size <= MOST_ELEMENTS:
            lines.append(line)
            shapes[name] = type.shape
        if len(lines) == count:
            break
    return write_program(head, lines, [list(shapes)[-1], *rng.sample(list(shapes), rng.randrange(2))]), dims
