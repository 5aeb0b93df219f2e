"""A cache that is written in place."""

import itertools

import numpy as np
import pytest

import graphc as gc
from graphc.frontend.model import definition_of
from graphc.ir.interpreter import interpret
from graphc.ops.indexing import Scatter
from tests.helpers import assert_close, assert_same, load_text, run_stock
from tests.transformers.llama import small_llama, tokens

pytestmark = pytest.mark.usefixtures("quick_compiler")
COUNTING = """
model m[T](x: f32[2, T]) -> y {
  state cache: f32[2, 6]
  state position: i64[]
  param scale: f32[] = 1
  cache[:, position:] := x * scale
  position := position + T
  return cache
}
"""


def without_a_cache(text):
    model = small_llama(context=0)
    return interpret(
        definition_of(model).weighted(definition_of(model).inference.first).bind({"N": 1, "T": text.shape[1]}),
        {"tokens": text},
    )[0]


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_cache_gives_the_logits_of_the_whole_text(kernels, device):
    program, text = gc.compile(small_llama(), device, kernels=kernels), tokens(1, 24)
    ends = [0, 7, 8, 9, 12, 23, 24]
    parts = [program.run({"tokens": text[:, a:b], "start": a})["logits"] for a, b in itertools.pairwise(ends)]
    assert_close(np.concatenate(parts, 1), without_a_cache(text)["logits"])
    assert_close(program.run({"tokens": text[:, 5:9]}), without_a_cache(text[:, 5:9]))  # a new text, over the old


def test_the_cache_is_never_copied_and_the_weights_stay_in_16_bits():
    model = small_llama(context=4096, vocabulary=4096)
    program = gc.compile(model, "cpu", threads=1)
    plan, stored = program._executor.plans.plan(), model.state_dict()
    written = [plan.address(node)[0] for node in plan.kernels if isinstance(node.op, Scatter)]
    assert sorted(written) == sorted(key for key in stored if key.endswith(("keys", "values")))
    assert program.report.arena_bytes < stored[written[0]].nbytes / 4
    large = [data.type for data in plan.graph.weights.values() if data.type.rank == 2 and data.type.dtype.is_float]
    assert {type.dtype for type in large if type.size > 100} == {gc.bf16}


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"tokens": [[1, 2]], "start": 23}, r"24 at \[1\], out of the range 0 to 23"),
        ({"tokens": [[1]], "start": 24}, "out of the range 0 to 23"),
        ({"tokens": [[1]], "start": -1}, "out of the range 0 to 23"),
        ({"tokens": [[1] * 25]}, "is longer than"),
        ({"tokens": [[96]], "start": 3}, "'tokens'.* 96"),
    ],
)
def test_bad_feeds_leave_the_cache_as_it_was(feeds, message, device):
    program = gc.compile(small_llama(), device, kernels="stock")
    program.run({"tokens": tokens(1, 3)})
    before = program.state_dict()
    with pytest.raises(gc.GraphcError, match=message):
        program.run(feeds)
    assert_same(program.state_dict(), before)
    assert_close(
        program.run({"tokens": [[7]], "start": 3})["logits"], without_a_cache(np.c_[tokens(1, 3), 7])["logits"][:, 3:]
    )


def test_a_position_that_is_state_is_checked_before_the_run(folder, device):
    program = gc.compile(load_text(folder, COUNTING, weights={"scale": np.float32(2)}), device)
    program.run({"x": np.ones((2, 4))})
    with pytest.raises(gc.GraphcError, match="out of the range 0 to 5"):
        program.run({"x": np.ones((2, 3))})
    assert program.run({"x": np.full((2, 2), 3.0)})["y"].tolist() == [[2, 2, 2, 2, 6, 6]] * 2


def test_a_portable_file_takes_and_returns_the_cache(folder):
    model, text = small_llama(), tokens(1, 9)
    gc.export(model, "llama.onnx")
    cache = {key: x for key, x in model.state_dict().items() if key.endswith(("keys", "values"))}
    first = run_stock("llama.onnx", {"tokens": text[:, :6], "start": np.array(0), **cache})
    feeds = {"tokens": text[:, 6:], **{key: first[f"{key}.next"] for key in cache}}
    assert_close(
        run_stock("llama.onnx", feeds | {"start": np.array(6)})["logits"], without_a_cache(text)["logits"][:, 6:]
    )
    for start in -3, 22:
        with pytest.raises(Exception, match="out of data bounds"):
            run_stock("llama.onnx", feeds | {"start": np.array(start)})


@pytest.mark.parametrize("target", ["cache[1:, 2:]", "cache[:, 1:3]", "cache[0]", "cache.shape", "cache[:, :, 1:]"])
def test_only_a_run_to_the_right_can_be_written(folder, target):
    with pytest.raises(gc.GraphcError, match=r"(a write takes|':=' writes|too many indices).*\n.*net.dsl:6:3"):
        load_text(folder, COUNTING.replace("cache[:, position:]", target))
