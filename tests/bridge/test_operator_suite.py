"""A seeded part of PyTorch's own operator samples. `python -m tools.torch_operators` runs all of them."""

import random
from types import SimpleNamespace

import pytest
import torch

from tools import generate_docs, torch_operators

pytestmark = pytest.mark.peers
NAMES = random.Random(0).sample(sorted(torch_operators.OPS), 96)
# Those whose converters are formulas or algorithms of their own.
OWN = """lgamma polygamma.polygamma_n_2 erfinv special.i1e special.log_ndtr frexp median mode cummax logcumsumexp
    searchsorted scatter_reduce.amax scatter_reduce.prod index_fill unique bincount fft.rfft2 fft.irfft linalg.solve
    linalg.slogdet linalg.cholesky nn.functional.embedding_bag nn.functional.adaptive_max_pool2d bitwise_xor""".split()


@pytest.mark.parametrize("part", range(4))
def test_no_sample_is_wrong(part, quick_compiler):
    """Every other op is checked in float32, and the rest in each other type in turn."""
    dtypes = ["float32", "float64", "float32", "bfloat16", "float32", "int64"] * 4
    outcomes = [
        outcome
        for name, dtype in zip(NAMES[part::4], dtypes, strict=True)
        for outcome in torch_operators.outcomes_of(name, dtype, 1, "generated")
    ]
    assert not [each for each in outcomes if each.verdict == "wrong"]
    assert sum(each.verdict == "right" for each in outcomes) >= 0.7 * len(outcomes) > 7


@pytest.mark.parametrize("name", OWN)
def test_an_op_with_an_algorithm_of_its_own(name):
    dtype = "float64" if torch_operators.OPS[name].supports_dtype(torch.float64, "cpu") else "int64"
    assert {(each.verdict, each.detail) for each in torch_operators.outcomes_of(name, dtype, 2)} == {("right", "")}


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("unique", [torch.arange(24).reshape(2, 3, 4) * 7 % 11 % 2.0], {"dim": 2, "return_inverse": True}),
        ("nn.functional.embedding_bag", [torch.eye(3), torch.tensor([[2, 1], [0, 2]])], {"padding_idx": -1}),
        ("linspace", [4.3, -3.7, 12], {"dtype": torch.int64}),
        ("gather", [torch.ones(5), 0, torch.zeros(2, 0, dtype=int)], {}),
        ("linalg.vector_norm", [torch.tensor([[torch.nan, 1], [2, -3]]), torch.inf], {"dim": 1}),
    ],
)
def test_a_sample_that_the_seed_passes_by(name, arguments, options):
    sample = SimpleNamespace(input=arguments[0], args=arguments[1:], kwargs=options)
    assert torch_operators.check(torch_operators.OPS[name], sample, torch.float32, "stock") == ("right", "")


def test_a_wrong_gradient_is_noticed(monkeypatch):
    monkeypatch.setattr("graphc.ops.elementwise.Sin.gradient", lambda self, y, dy, x: [dy])
    assert [each.verdict for each in torch_operators.outcomes_of("sin", "float32", 1)] == ["wrong"]


def test_the_docs_list_the_table():
    assert generate_docs.PAGE.read_text("utf-8").endswith(generate_docs.pytorch_section())
