"""Random programs on every element type. Floats hold small whole numbers, so each result has one right value."""

from pathlib import Path

import numpy as np

import graphc as gc
from graphc.driver.verification import relative_error
from graphc.frontend.model import definition_of
from graphc.ir import DType
from graphc.ir.interpreter import evaluate
from tools.fuzz.oracle import never_refused, stock_runner
from tools.fuzz.random_programs import write_program

LARGEST_WHOLE = 256  # up to which bfloat16 has every whole number
TOLERANCES = {gc.bf16: 2e-2, gc.f16: 3e-3, gc.f32: 1e-5, gc.f64: 1e-6}
ROUNDING = ["tanh({})", "softmax({})", "mean({}, 0)", "{} / 3", "gelu({})", "sqrt(abs({}))", "log_softmax({}, 0)"]


def _expression(rng, x, y, rank):
    axis, flag, number = rng.randrange(max(rank, 1)), rng.choice(["true", "false"]), rng.choice([1, 2, 3, 7])
    return rng.choice([
        *[f"{x} {rng.choice('+-*%')} {rng.choice([y, y, number])}"] * 4,
        *[f"cast({x}, {rng.choice(list(DType))})"] * 4,
        f"{rng.choice(['div', 'fmod', 'maximum', 'minimum'])}({x}, {rng.choice([y, number])})",
        f"{rng.choice(['abs', 'neg', 'sign', 'relu', 'square', 'floor', 'logical_not', 'tril', 'flatten'])}({x})",
        f"{x} {rng.choice(['<', '<=', '==', '!=', 'and', 'or'])} {y}",
        f"where({x} == {y}[:, ::-1], {x}, {y})",
        f"where({x} > {number}, {y}, {number})",
        f"clip({x}, 1, 5)",
        *[f"{rng.choice(['sum', 'max', 'min', 'argmax'])}({x}, {axis}, {flag})"] * 2,
        f"cumsum({x}, {axis}, {flag})",
        f"top_k({x}, 2, {axis}, {flag})[0]",
        f"{x} @ transpose({y}, {[*range(rank - 2), rank - 1, rank - 2]})",
        f"conv1d({x}, 2, 2, bias=false, weight_init=1)",
        f"max_pool({x}, 2)",
        f"transpose({x}, {rng.sample(range(rank), rank)})",
        f"concat([{x}, {y}], {axis})",
        f"{x}[{':, ' * axis}{rng.choice(['1:', '::2', '::-1', '-1'])}]",
        f'pad({x}, [1], [1], "{rng.choice(["constant", "reflect", "edge"])}")',
        f"gather({x}, [0, -1, 0], {axis})",
        f"tile({x}, {[1 + (i == axis) for i in range(rank)]})",
        f"update_slice({x}, {y}[{':, ' * axis}:1], argmax(flatten({y}, 0)) % {x}.shape[{axis}], {axis})",
    ])  # fmt: skip


def _values(rng, dtype, shape):
    """Integers are sometimes from their whole range."""
    draw = np.random.default_rng(rng.getrandbits(32))
    if dtype.numpy.kind in "iu" and rng.random() < 0.3:
        return draw.integers(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max, shape, dtype.numpy, endpoint=True)
    return draw.integers(0 if dtype.numpy.kind in "ub" else -4, 5, shape).astype(dtype.numpy)


def _interpret(feeds):
    """The model in net.dsl, its results, and whether every machine must give exactly those."""
    model, values = gc.load("net.dsl", {"N": len(feeds["v0"])}), {}
    graph = definition_of(model).weighted(definition_of(model).inference.at(model.dims)).bind(model.dims)
    results = evaluate(graph.roots, graph.weights, feeds, observe=values.__setitem__)
    return model, dict(zip(graph.outputs, results, strict=True)), all(_is_exact(node, values) for node in values)


def _is_exact(node, values):
    y, operands = values[node], [values[x] for x in node.inputs]
    if node.op.name in ("div", "mod", "fmod") and np.isin(operands[1], [0, -1]).any():
        return False
    if node.op.name == "cast" and operands[0].dtype == float and y.dtype.kind in "iu":  # out of range it is undefined
        return np.array_equal(y, operands[0])
    return y.dtype != float or bool((np.abs(y) <= LARGEST_WHOLE).all() and (y == np.round(y)).all())


def fuzz_dtypes():
    def case(rng):
        dtype, shape = rng.choice(list(DType)), [rng.choice([1, 2, 3, 5, 17]) for _ in range(rng.choice([2, 3, 3]))]
        type = f"{dtype}[{', '.join(map(str, ['N', *shape[1:]]))}]"
        head, feeds = f"[N](v0: {type}, v1: {type})", {name: _values(rng, dtype, shape) for name in ("v0", "v1")}
        Path("feeds.txt").write_text(str({name: x.tolist() for name, x in feeds.items()}))
        lines, types = [], dict.fromkeys(feeds, dtype[tuple(shape)])
        for _ in range(10):
            name, x = f"v{len(types)}", rng.choice([*types, *list(types)[-1:] * 3])
            y = rng.choice([other for other in types if types[other].dtype is types[x].dtype])
            write_program(head, [*lines, line := f"{name} = {_expression(rng, x, y, types[x].rank)}"], [name])
            try:
                model, expected, is_exact = _interpret(feeds)
            except gc.GraphcError:
                continue
            if is_exact and 0 < expected["y0"].size < 10_000:
                lines.append(line)
                types[name] = model.outputs["y0"].dtype[expected["y0"].shape]
        exact = [list(types)[-1], *rng.sample(list(types), 2)]
        rounded = [rng.choice(ROUNDING).format(x) for x in exact[:1] if types[x].dtype.is_float and types[x].rank]
        write_program(head, lines, exact + rounded)
        model, expected, _ = _interpret(feeds)
        has_doubles = any(type.dtype is gc.f64 for type in types.values())  # the CPU provider runs CUDA's plans here
        for route in "portable", "cpu" if has_doubles else rng.choice(["cpu", "cuda"]):
            results = _run(model, route, feeds)
            for index, (name, y) in enumerate(results.items()):
                assert y.dtype == model.outputs[name].dtype.numpy, f"{name} on {route} is {y.dtype}"
                if index < len(exact):
                    np.testing.assert_array_equal(y.astype(expected[name].dtype), expected[name], f"{name} on {route}")
                else:  # 1 is added, since a result may be all but zero
                    error = relative_error(np.append(y.astype(float), 1), np.append(expected[name], 1))
                    assert error < TOLERANCES[DType.of(y)], f"{name} on {route} is off by {error:.1e}"
        return "agreed"

    return never_refused(case)


def _run(model, route, feeds):
    if route != "portable":
        return gc.compile(model, "cpu", 1, target=route).run(feeds)
    gc.export(model, "net.onnx")
    if any(type.dtype is gc.bf16 for type in (*model.inputs.values(), *model.outputs.values())):
        return gc.open("net.onnx", "cpu", 1).run(feeds)  # onnxruntime's `run` takes no such array
    return stock_runner("net.onnx")(feeds)
