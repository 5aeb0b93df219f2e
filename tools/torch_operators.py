"""Run PyTorch's own operator samples through gc.from_torch: python -m tools.torch_operators [NAME ...]

Each sample is right, refused with a GraphcError, or wrong. A float's gradient counts too. Ops whose results are random
or undefined are left out, since no reference tells what is right for them.
"""

import argparse
import collections
import multiprocessing
import random
import re
import sys
import warnings
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import graphc as gc

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "int64")}
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-6, torch.bfloat16: 4e-2, torch.float16: 4e-3}
RANDOM_OR_UNDEFINED = re.compile(
    "empty|rand|normal$|bernoulli|multinomial|uniform|cauchy|exponential|geometric|dropout|rrelu|fractional|lowrank"
    "|resize|multi_head_attention|scaled_dot_product"
)
LEAVING_TIES_OPEN = ("kthvalue", "median", "msort", "nanmedian", "topk")  # which of equal elements they name


class Outcome(NamedTuple):
    op: str
    dtype: str
    sample: int
    verdict: str
    detail: str = ""


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".removesuffix(".")


OPS = {name_of(op): op for op in op_db}


def is_comparable(op, sample):
    """Whether the sample has one right result, and takes only dense tensors."""
    tensors = [x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(x, torch.Tensor)]
    is_attention = "scaled_dot_product" in op.name and not sample.kwargs.get("dropout_p")
    is_defined = is_attention or not (op.has_nondeterministic_output or RANDOM_OR_UNDEFINED.search(op.name))
    return is_defined and all(x.layout is torch.strided for x in tensors)


class Call(torch.nn.Module):
    """One sample as a module. Its tensors are the inputs, and complex ones go in and out as pairs of floats."""

    def __init__(self, op, sample):
        super().__init__()
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = {index: x for index, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        kinds = {index: x.is_complex() for index, x in tensors.items()}
        others = [None if index in tensors else x for index, x in enumerate(leaves)]
        function = torch.nn.functional.scaled_dot_product_attention if "scaled_dot" in op.name else op.op

        def call(xs):
            given = {i: torch.view_as_complex(x) if kinds[i] else x for i, x in zip(kinds, xs, strict=False)}
            first, args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(others)], structure)
            return function(first, *args, **kwargs)

        self.call = call

    def forward(self, xs):
        results = tree_leaves(self.call([x.clone() for x in xs]))
        return [as_floats(y) if isinstance(y, torch.Tensor) else torch.full((), y) for y in results]


def as_floats(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def weight_for(shape):
    """Return what each element of a result counts in the loss. Few digits, so that every type holds them."""
    return (np.arange(int(np.prod(shape))) * 5 % 7 / 4 + 0.5).reshape(tuple(shape))


def eager(module, inputs, differentiates):
    """Return PyTorch's results, and then the gradient of each float that has one."""
    floats = {f"xs{index}": x for index, x in enumerate(inputs) if differentiates and x.is_floating_point()}
    for x in floats.values():
        x.requires_grad_(True)
    ys = module(inputs)
    results = {f"output{index}": y.detach() for index, y in enumerate(ys)}
    if terms := [(y.double() * torch.tensor(weight_for(y.shape))).sum() for y in ys if y.requires_grad]:
        dxs = torch.autograd.grad(sum(terms), list(floats.values()), allow_unused=True)
        results |= {
            f"{name}.grad": torch.empty(dx.shape, dtype=dx.dtype).copy_(dx.to_dense())
            for name, dx in zip(floats, dxs, strict=True)
            if dx is not None
        }
    return results


def reference(op, module, inputs, widens):
    def copies():
        return [x.double().clone() if widens and x.is_floating_point() else x.clone() for x in inputs]

    try:
        return eager(module, copies(), op.supports_autograd)
    except (RuntimeError, NotImplementedError):  # as where one operand cannot have a gradient
        return eager(module, copies(), False)


def ours(module, inputs, expected, kernels):
    model, feeds = gc.from_torch(module, {"xs": inputs}, dynamic={}), {f"xs{i}": x for i, x in enumerate(inputs)}
    if not (wanted := [name.removesuffix(".grad") for name in expected if name.endswith(".grad")]):
        return gc.compile(model, "cpu", 1, kernels=kernels).run(feeds)

    def loss(outputs):
        floats = {name: y.astype(gc.f64) for name, y in outputs.items() if y.dtype.is_float}
        return sum((y * weight_for(shapes[name])).sum() for name, y in floats.items())

    shapes = {name: tuple(y.shape) for name, y in expected.items()}
    return gc.compile(model, "cpu", 1, kernels=kernels, train=gc.Train(loss, None, gradients=wanted)).run(feeds)


def difference(name, actual, own, wide, tolerance):
    """Say how a result differs from PyTorch's, both in its own type and in float64. None if it does not."""
    if (actual.shape, str(actual.dtype)) != (own.shape, str(own.dtype).removeprefix("torch.")):
        return f"{name} is {actual.dtype}{list(actual.shape)}, not {own.dtype}{list(own.shape)}"
    if not own.is_floating_point():
        return None if any(np.array_equal(actual, x.numpy()) for x in (own, wide)) else f"{name}: {actual} for {own}"
    tolerance, is_near = max(tolerance, TOLERANCES[own.dtype]), np.zeros(actual.shape, bool)
    for expected in (x.double().numpy() for x in (own, wide) if x.shape == own.shape):
        scale = np.median(sizes) if len(sizes := np.abs(expected[np.isfinite(expected)])) else 0
        is_near |= np.isclose(actual.astype(float), expected, tolerance, tolerance * max(scale, 0.1), equal_nan=True)
    if name.endswith(".grad"):  # where PyTorch multiplies 0 by infinity, graphc keeps the 0
        is_near |= own.isnan().numpy()
    return None if is_near.all() else f"{name}: {actual[~is_near][:4]} for {own.double().numpy()[~is_near][:4]}"


def check(op, sample, dtype, kernels):
    """Return the verdict on a sample and its reason, or None if PyTorch itself cannot run it."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    inputs = [as_floats(x.detach()).contiguous() for x in leaves if isinstance(x, torch.Tensor)] or [torch.zeros(1)]
    if op.name in ("mode", "msort") and inputs[0].numel() > 256 and dtype in (torch.bfloat16, torch.int64):
        return None  # it is sure to have ties, and PyTorch leaves open which of those it names
    if op.name in LEAVING_TIES_OPEN and inputs[0].numel() <= 256:  # so few ranks fit every type
        inputs[0] = inputs[0].flatten().argsort().argsort().to(dtype).view(inputs[0].shape)
    module = Call(op, sample)
    try:
        own = reference(op, module, inputs, widens=False)
    except Exception:
        return None
    try:
        wide = own | reference(op, module, inputs, widens=True)
    except Exception:
        wide = own
    try:
        actual = ours(module, inputs, own, kernels)
    except gc.GraphcError as error:
        return "refused", " ".join([error.message, *error.notes])
    except Exception as error:
        return "wrong", f"it raises {error!r}"
    tolerance = TOLERANCES.get(dtype, 0)
    faults = [fault for name, y in own.items() if (fault := difference(name, actual[name], y, wide[name], tolerance))]
    return ("wrong", "; ".join(faults)) if faults else ("right", "")


def outcomes_of(name, dtype_name, count, kernels="stock", seed=0):
    """Check up to `count` seeded samples of one op in one type."""
    op, dtype = OPS[name], DTYPES[dtype_name]
    if not op.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(seed)
    found = []
    with warnings.catch_warnings(action="ignore"):
        samples = [each for each in enumerate(op.sample_inputs("cpu", dtype)) if is_comparable(op, each[1])]
        random.Random(zlib.crc32(f"{name} {dtype_name} {seed}".encode())).shuffle(samples)
        for index, sample in samples:
            if len(found) < count and (result := check(op, sample, dtype, kernels)):
                found.append(Outcome(name, dtype_name, index, *result))
    return found


def _outcomes_of(arguments):
    return outcomes_of(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns of the ops' names; by default, all")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--samples", type=int, default=3, help="of each op in each type")
    parser.add_argument("--kernels", choices=("stock", "generated"), default="generated")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    names = [name for name in OPS if not options.names or any(re.fullmatch(each, name) for each in options.names)]
    jobs = [(name, dtype, options.samples, options.kernels, options.seed) for dtype in options.dtypes for name in names]
    counts = collections.defaultdict(collections.Counter)
    with multiprocessing.get_context("spawn").Pool(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for outcomes in pool.imap(_outcomes_of, jobs):
            for each in outcomes:
                counts[each.dtype][each.verdict] += 1
                if each.verdict != "right":
                    print(
                        each.verdict,
                        each.op,
                        each.dtype,
                        f"#{each.sample}",
                        " ".join(each.detail.split())[:300],
                        flush=True,
                    )
            counts["ops, by their first float32 sample"].update(x.verdict for x in outcomes[:1] if x.dtype == "float32")
    for name, count in counts.items():
        print(f"{name}: {dict(count)}, {count['right'] / max(1, count.total()):.1%} right")
    sys.exit(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    main()
