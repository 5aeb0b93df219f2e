"""The float64 interpreter as the judge, which allows for what rounding can do to an ill-conditioned program."""

import warnings

import numpy as np
import onnxruntime as ort

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.verification import random_feeds
from graphc.ir import static
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import OPTIONAL

# Of a tensor's largest value, or of 0.01 for one that has cancelled.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
# About what rounding adds to each op's result. A convolution may be Winograd's.
ROUNDED = dict.fromkeys(
    "input add sub mul div gemm matmul reduce_sum reduce_mean exp softmax tanh sigmoid attention cumsum".split(), 3e-7
)
ROUNDED |= dict.fromkeys(["batch_norm", "batch_norm_training", "layer_norm", "rms_norm"], 3e-7)
ROUNDED |= dict.fromkeys(["conv", "conv_transpose", "conv_weight_grad"], 1e-5)
HALF_STEPS = {"f16": 2.0**-11, "bf16": 2.0**-8}  # in mixed precision, any value may be rounded by this


class NotFiniteError(Exception):
    """Such a case tells nothing."""


def loss(b, outputs):
    """Uneven weights: a plain sum would have no gradient behind a normalization."""
    rng, terms = np.random.default_rng(0), []
    for y in outputs.values():
        shape = [size if isinstance(size, int) else 1 for size in y.node.type.shape]
        terms.append((y * rng.uniform(0, 1, static(shape[1:] if y.rank < 3 else shape[-2:])) + y * y / 8).sum())
    return sum(terms) + b.param("offset", gc.f32[()])  # so that there is always something to train


class Oracle:
    """Feeds for a model at these sizes, and the results of its graph before any optional pass."""

    def __init__(self, model, train, sizes):
        self.graph = compiler_for(model, "portable", OPTIONAL, train=train).graph_at(sizes)
        self.feeds = random_feeds(self.graph)
        with warnings.catch_warnings(action="ignore"):  # NumPy's, for the statistics of an empty batch: they are NaN
            outputs, updates = interpret(self.graph, self.feeds)
        self.expected = outputs | {f"{key}.next": array for key, array in updates.items()}
        if not all(np.isfinite(array).all() for array in self.expected.values()):
            raise NotFiniteError

    def check(self, results, where, precision="f32"):
        """Whether they agree closely. An error that rounding does not explain is a finding."""
        errors = {name: error for name, error in self._errors(results).items() if error > TOLERANCES[precision]}
        for seed in range(32):
            if not errors:
                return seed == 0
            moved = self._errors(self._shaken(seed, precision))
            errors = {name: error for name, error in errors.items() if not error < 2 * moved[name] < np.inf}
        assert not errors, f"on {where}, rounding does not explain the errors {errors}"
        return False

    def _errors(self, results):
        errors = {}
        for name, wanted in self.expected.items():
            assert results[name].shape == wanted.shape, f"{name} is {results[name].shape}, not {wanted.shape}"
            difference = np.nan_to_num(np.abs(results[name] - wanted), nan=np.inf).max(initial=0)
            errors[name] = float(difference / max(np.abs(wanted).max(initial=0), 0.01))
        return errors

    def _shaken(self, seed, precision):
        """The results if every op's result were off by a little rounding. An exponent such as 2 - 1 stays whole."""
        graph, noise, values, fixed = self.graph, np.random.default_rng(seed), {}, set()
        for node in graph.nodes:
            op = node.op
            if hasattr(op, "key"):
                value = self.feeds[op.key] if op.key in self.feeds else graph.weights[op.key].load()
            elif op.name == "result":
                maker = node.inputs[0]
                value = maker.op.evaluate_all(*(values[x] for x in maker.inputs))[op.index]
            else:
                value = op.evaluate(*(values[x] for x in node.inputs))
            value = np.asarray(value, float if node.type.dtype.is_float else None)
            if not hasattr(op, "key") and fixed.issuperset(node.inputs):
                fixed.add(node)
            elif value.dtype == float and (op.name in ROUNDED or (precision != "f32" and op.name == "variable")):
                size = value
                if op.name.startswith("reduce"):  # its rounding goes by its terms, however much they cancel
                    terms = values[node.inputs[0]]
                    growth = np.sqrt(terms.size / max(value.size, 1)) / 8  # onnxruntime adds them one by one
                    size = op.evaluate(np.abs(terms)) * (max(1, growth) if precision == "f32" else 1)
                size = 1 if op.name == "sigmoid" else size  # onnxruntime's is exact to 1e-7, also near 0
                step = HALF_STEPS.get(precision) or ROUNDED[op.name]
                value = value + size * step * noise.uniform(-1, 1, value.shape)
            values[node] = value
        results = {**graph.outputs, **{f"{key}.next": node for key, node in graph.updates.items()}}
        return {name: values[node] for name, node in results.items()}


def stock_runner(path):
    """A function from feeds to results, on onnxruntime with no optimization."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: dict(zip([y.name for y in session.get_outputs()], session.run(None, feeds), strict=True))


def never_refused(case):
    """For the cases of valid programs."""

    def checked(rng):
        try:
            return case(rng)
        except NotFiniteError:
            return "not finite"
        except gc.GraphcError as error:
            raise AssertionError(f"a valid program was refused: {error.message}") from error

    return checked
