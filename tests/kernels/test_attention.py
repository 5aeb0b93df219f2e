"""Attention's templates against the interpreter."""

import math

import numpy as np
import pytest

from graphc.ir import i32
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.elementwise import Where
from graphc.ops.rotary import Rotary
from tests.helpers import normal
from tests.kernels.cases import Draw, seeds
from tests.kernels.harness import graph_of, lowered, run_guarded

LOWEST = float(np.finfo(np.float32).min)
MASKS = ["none", "bool", "float", "lowest"]


def padded(rng, shape):
    """Positive where a key counts. Rows end at any length, and some have no key at all."""
    counts = np.arange(shape[3]) < rng.integers(0, shape[3] + 1, (*shape[:3], 1)) // rng.choice([1, 1, 3])
    return np.where(counts & (rng.random(shape) < 0.9), rng.uniform(0.1, 2, shape), -1).astype(np.float32)


@seeds
@pytest.mark.parametrize("masking", MASKS)
def test_attention_and_its_gradients(check, seed, masking):
    draw, rng = Draw(seed, f"attention {masking}"), np.random.default_rng(seed)
    key_heads, group = draw.randint(1, 3), draw.choice([1, 1, 2, 3])
    heads, depth = key_heads * group, draw.choice([draw.randint(1, 40), 16, 64, 72])
    sizes = draw.randint(1, 3), heads, draw.choice([1, 7, draw.randint(60, 140)]), draw.choice([5, 32, 67, 150])
    n, _, t, s = full = draw.dim("N", sizes[0]), heads, draw.dim("T", sizes[2]), draw.dim("S", sizes[3])
    value_depth, is_spread = draw.choice([depth, draw.randint(1, 70)]), [draw.random() < 0.5 for _ in range(3)] + [True]
    attributes = {"scale": depth**-0.5, "causal": draw.random() < 0.4, "dropout": draw.choice([0.0, 0.3])}
    attributes["fill"], wanted = (
        draw.choice([-math.inf, LOWEST, -3.0]),
        draw.choice([[0, 1, 2], [0, 1, 2], [1], [0, 2]]),
    )

    def build(q, kv, dy, mask, seeds):
        k, v = (x.transpose(0, 2, 1, 3) for x in (kv[..., :depth], kv[..., depth:]))
        hidden = LOWEST if masking == "lowest" else -math.inf
        rest = {"none": [], "bool": [mask > 0]}.get(masking, [Where()(mask > 0, mask, hidden)])
        rest += [seeds.astype(i32)] if attributes["dropout"] else []
        gradients = q.emitter.emit_all(AttentionGrad(**attributes), q, k, v, dy * 2, *rest)
        return [Attention(**attributes)(q, k, v, *rest), *(gradients[index] for index in wanted)]

    mask_shape, mask_sizes = (
        [x if own else 1 for x, own in zip(each, is_spread, strict=True)] for each in (full, sizes)
    )
    shapes = {"q": (n, heads, t, depth), "kv": (n, s, key_heads, depth + value_depth), "dy": (n, heads, t, value_depth)}
    feeds = {"mask": padded(rng, mask_sizes), "seeds": rng.integers(0, 2**30, sizes[:3]).astype(np.float32)}
    generated = check(graph_of(build, **shapes, mask=mask_shape, seeds=full[:3]), seed, draw.sizes, feeds)
    assert {"attention_last", "attention_grad_last"} <= generated or {
        "flash_attention",
        "flash_attention_grad",
    } <= generated


@seeds
def test_rotary_copies_nothing(check, seed):
    draw = Draw(seed, "rotary")
    n, t, width = draw.dim("N", draw.randint(1, 3)), draw.dim("T", draw.randint(2, 9)), 2 * draw.randint(2, 40)

    def build(x, cos, sin):
        return Rotary(interleaved=seed % 3 == 2)(x.reshape(n, t, 3, width).transpose(0, 2, 1, 3), cos, sin)

    generated = check(graph_of(build, x=(n, t, 3 * width), cos=(t, width), sin=(t, width)), seed, draw.sizes)
    assert {"slice", "transpose", "mul"} <= generated
    assert "concat" not in generated


def test_a_nan_reaches_only_the_rows_that_see_it():
    graph = graph_of(lambda q, k: Attention(1.0, causal=True)(q, k, q), q=(1, 1, 40, 8), k=(1, 1, 40, 8))
    q, k = normal(1, 1, 40, 8), normal(1, 1, 40, 8, seed=1)
    k[0, 0, 25] = np.nan
    y = run_guarded(lowered(graph), {"q": q, "k": k}, 16)["y0"]
    assert np.isnan(y[0, 0]).all(1).tolist() == [False] * 25 + [True] * 15
