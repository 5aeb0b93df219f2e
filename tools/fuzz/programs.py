"""Random valid programs, through every target in inference and in training, against the float64 interpreter."""

import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.verification import random_feeds
from graphc.ir import static
from graphc.ir.interpreter import interpret
from graphc.passes.memory import rematerialize
from graphc.passes.memory.rematerialize import SMALL
from graphc.passes.pipelines import OPTIONAL
from graphc.runtime.machine import Machine
from graphc.runtime.sessions import Settings

TOLERANCE = 1e-4  # of a tensor's largest value, or of 0.01 for one that has cancelled
BATCHES = [1, 2, 3, 4, 8]
# About what rounding adds to each op's result. A convolution may be Winograd's.
ROUNDED = dict.fromkeys(
    "input add sub mul div gemm matmul reduce_sum reduce_mean exp softmax tanh sigmoid".split(), 3e-7
)
ROUNDED |= dict.fromkeys(["conv", "conv_transpose", "conv_weight_grad"], 1e-5)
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
    ]
    kept = f"{x}.shape[{max(axis, 1)}:]"
    declared = [
        f"param p{name}: f32[{kept}] = normal(); {name} = {x} {rng.choice('+*')} p{name}",
        f"param p{name}: f32[[{x}.shape[1]] + [1] * {spatial}] = uniform(0.5, 2); {name} = {x} {rng.choice('+*/')} p{name}",  # noqa: E501
        f"state s{name}: f32[{x}.shape[1:]] = normal(); old = s{name}; s{name} := 0.5 * old + mean({x}, 0)\n"
        f"  {name} = {x} + {rng.choice(['old', f's{name}'])}",
    ]
    return rng.choice([f"{name} = {choice}" for choice in choices] + declared)


def random_program(rng, most=10):
    """Statements are drawn, and kept if the language takes them. It leaves the program in net.dsl."""
    sizes = [rng.choice([4, 7, 8, 12, 14]) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 2, 2, 3]))]
    first = ["N", rng.choice([1, 3, 8, 16, 16, 20, 32]), *(min(size, 7) if sizes[2:] else size for size in sizes)]

    def write(lines, results):
        outputs = ", ".join(f"y{i}" for i in range(len(results)))
        head = f"model m[N](v0: f32[{', '.join(map(str, first))}]) -> ({outputs}) {{"
        Path("net.dsl").write_text(text := "\n  ".join([head, *lines, f"return {', '.join(results)}"]) + "\n}\n")
        return text

    lines, shapes, count = [], {"v0": first}, rng.randint(2, most)
    for _ in range(4 * count):
        name, names = f"v{len(shapes)}", list(shapes)
        x = rng.choice([names[-1], names[-1], rng.choice(names)])
        y = rng.choice([other for other in names if shapes[other] == shapes[x] or rng.random() < 0.1])
        line = _statement(rng, name, x, y, shapes[x])
        write([*lines, line], [name])
        try:
            model = gc.load("net.dsl", {"N": 2})
            if model._inference.bound:  # it computes with N, so it may hold for this size alone
                [gc.load("net.dsl", {"N": size}) for size in BATCHES]
            type = model.outputs["y0"]
        except gc.GraphcError:
            continue
        if 0 < type.bind({"N": 2}).size <= MOST_ELEMENTS:
            lines.append(line)
            shapes[name] = list(type.shape)
        if len(lines) == count:
            break
    return write(lines, [list(shapes)[-1], *rng.sample(list(shapes), rng.randrange(2))])


def _errors(actual, expected):
    errors = {}
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, f"{name} is {actual[name].shape}, not {wanted.shape}"
        difference = np.nan_to_num(np.abs(actual[name] - wanted), nan=np.inf).max(initial=0)
        errors[name] = difference / max(np.abs(wanted).max(initial=0), 0.01)
    return errors


def _expected(graph, feeds):
    with warnings.catch_warnings(action="ignore"):  # NumPy's, for the statistics of an empty batch: they are NaN
        outputs, updates = interpret(graph, feeds)
    return outputs | {f"{key}.next": array for key, array in updates.items()}


def _shaken(graph, feeds, seed):
    """The results if every op's result were off by a little rounding. An exponent such as 2 - 1 stays whole."""
    noise, values, fixed = np.random.default_rng(seed), {}, set()
    for node in graph.nodes:
        op = node.op
        if hasattr(op, "key"):
            value = feeds[op.key] if op.key in feeds else graph.weights[op.key].load()
        elif op.name == "result":
            maker = node.inputs[0]
            value = maker.op.evaluate_all(*(values[x] for x in maker.inputs))[op.index]
        else:
            value = op.evaluate(*(values[x] for x in node.inputs))
        value = np.asarray(value, float if node.type.dtype is gc.f32 else None)
        if not hasattr(op, "key") and fixed.issuperset(node.inputs):
            fixed.add(node)
        elif value.dtype == float and op.name in ROUNDED:
            # A sum's rounding goes by its terms, however much they cancel.
            size = op.evaluate(np.abs(values[node.inputs[0]])) if op.name.startswith("reduce") else value
            size = 1 if op.name == "sigmoid" else size  # onnxruntime's is exact to 1e-7, also near 0
            value = value + size * ROUNDED[op.name] * noise.uniform(-1, 1, value.shape)
        values[node] = value
    results = {**graph.outputs, **{f"{key}.next": node for key, node in graph.updates.items()}}
    return {name: values[node] for name, node in results.items()}


def _on_stock_runtime(model, train, feeds):
    gc.export(model, "net.onnx", train)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession("net.onnx", options, ["CPUExecutionProvider"])
    return dict(zip([value.name for value in session.get_outputs()], session.run(None, feeds), strict=True))


def _planned(rng, model, train, feeds, target):
    """These tensors are small, so recomputation gets a small threshold in some cases."""
    with mock.patch.object(rematerialize, "SMALL", rng.choice([256, SMALL])):
        plan = compiler_for(model, target, train=train).make_plan(model.dims, rng.choice([None, None, None, 0]))
    machine = Machine(Settings(threads=1))
    machine.load(plan)
    machine.arena.owner[:] = 255  # NaN, so that a read of anything unwritten shows
    defaults = {name: plan.graph.weights[name].load() for name in plan.graph.inputs.keys() - feeds.keys()}
    return machine.run(plan, feeds | defaults) | {f"{key}.next": slot.read() for key, slot in machine.variables.items()}


def _loss(b, outputs):
    """Uneven weights: a plain sum would have no gradient behind a normalization."""
    rng = np.random.default_rng(0)
    terms = [
        (y * rng.uniform(0, 1, static(y.shape[1:] if y.rank < 3 else y.shape[-2:]))).sum() for y in outputs.values()
    ]
    return sum(terms) + b.param("offset", gc.f32[()])  # so that there is always something to train


def fuzz_programs():
    def case(rng):
        random_program(rng)
        batch = rng.choice(BATCHES)
        Path("batch.txt").write_text(str(batch))
        model, outcome = gc.load("net.dsl", {"N": batch}), "agreed"
        updating = gc.Train(_loss, gc.SGD(lr=1, momentum=0.9, weight_decay=0.1), gradients=["v0"])
        for train in None, rng.choice([updating, gc.Train(_loss, None, gradients=["*"])]):
            graph = compiler_for(model, "portable", OPTIONAL, train=train).graph.bind({"N": batch})
            feeds = random_feeds(graph)
            expected = _expected(graph, feeds)
            if not all(np.isfinite(array).all() for array in expected.values()):
                return "not finite"
            for target in "portable", "cpu", "cuda":
                run = (
                    _on_stock_runtime(model, train, feeds)
                    if target == "portable"
                    else _planned(rng, model, train, feeds, target)
                )
                for name, error in _errors(run, expected).items():
                    if error > TOLERANCE:
                        moved = max(_errors(_shaken(graph, feeds, seed), expected)[name] for seed in range(8))
                        assert error < 2 * moved < np.inf, (
                            f"{name} on {target} is off by {error:.1e}; rounding gives {moved:.1e}"
                        )
                        outcome = "sensitive to rounding"
        return outcome

    def valid(rng):
        try:
            return case(rng)
        except gc.GraphcError as error:
            raise AssertionError(f"a valid program was refused: {error.message}") from error

    return valid
