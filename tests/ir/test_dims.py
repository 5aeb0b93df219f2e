"""Expressions of sizes, against Python's own arithmetic on numbers."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from graphc.ir import Guard
from graphc.ir.dims import at_most, bind_dim, divide, maximum, may_equal, minimum, named
from graphc.ir.guards import smallest_sizes
from graphc.ir.parser import parse_graph
from graphc.ir.slices import resolve_slice
from graphc.support.errors import UnknownSizeError

H, W, T = named("H"), named("W"), named("T")
PAIRS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": minimum, "max": maximum}
DIVISIONS = {"//": operator.floordiv, "%": operator.mod}
trees = st.recursive(
    st.sampled_from(["H", "W", "H"]) | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(list(PAIRS)), inner, inner)
        | st.tuples(st.sampled_from(list(DIVISIONS)), inner, st.sampled_from([2, 2, 3, 4, 16, -3, "W"]))
    ),
    max_leaves=7,
)
SIZES = [{"H": h, "W": w} for h in (1, 2, 3, 4, 7, 16, 33, 1000) for w in (1, 2, 5, 64)]


def computed(tree, leaves):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return (PAIRS | DIVISIONS)[tree[0]](computed(tree[1], leaves), computed(tree[2], leaves))


def symbolic(tree):
    try:
        return computed(tree, {"H": H, "W": W})
    except UnknownSizeError:  # too long
        assume(False)


@settings(max_examples=600)
@given(trees)
def test_an_expression_has_the_value_of_its_arithmetic_and_reads_back(tree):
    dim = symbolic(tree)
    assert [bind_dim(dim, sizes) for sizes in SIZES] == [computed(tree, sizes) for sizes in SIZES]
    text = f'graph "g" {{ guard {dim} <= H  %0 = input(key="x") : f32[H, W]  output "y" = %0 }}'
    assert parse_graph(text).guards[0].left == dim


@settings(max_examples=600)
@given(trees, trees)
def test_what_is_proven_holds_at_every_size(first, second):
    a, b = symbolic(first), symbolic(second)
    values = [(computed(first, sizes), computed(second, sizes)) for sizes in SIZES]
    assert not at_most(a, b) or all(x <= y for x, y in values)
    assert may_equal(a, b) or all(x != y for x, y in values)
    assume(b != 0 and len(f"{a}{b}") < 100)
    assert divide(a * b, b) == a


@pytest.mark.parametrize(
    ("dim", "text"),
    [
        ((H + 2 - 3) // 2 + 1, "(H + 1)//2"),
        (H // 2 // 2 // 4, "H//16"),
        (((H + 1) // 2 + 1) // 2, "(H + 3)//4"),
        ((4 * H + 6) // 2, "2*H + 3"),
        ((H - 2) * (W - 2) * 8 // (W - 2), "8*H - 16"),
        (H % 2 // 2, "0"),
        (minimum(H // 2, H), "H//2"),
        (maximum(H // 2 - 2 * (H // 4), 0), "H//2 - 2*(H//4)"),
        (minimum(512, T) * 49, "49*min(T, 512)"),
    ],
)
def test_canonical_forms(dim, text):
    assert str(dim) == text


ends = st.none() | st.integers(-6, 6) | st.sampled_from([W, -W, W - 3, H // 2, H - 2])


@settings(max_examples=400)
@given(ends, ends, st.sampled_from([None, 2, 3, -1, -2]))
def test_a_slice_of_an_open_size_is_pythons(start, stop, step):
    first, count, stride = resolve_slice(H, start, stop, step)
    for sizes in SIZES:
        a, b, at, n = (x and bind_dim(x, sizes) for x in (start, stop, first, count))
        assert list(range(at, at + n * stride, stride)) == list(range(sizes["H"])[a:b:step])


def test_the_smallest_sizes_keep_the_guards():
    halves = [Guard(H, "==", 16 * (H // 16)), Guard(20, "<=", W)]
    assert smallest_sizes(halves, {"N": 3}, "NHWT") == {"N": 3, "H": 16, "W": 20, "T": 1}
    assert smallest_sizes([Guard((H // 32) * (W // 32), "==", 49)], {}, "HW") == {"H": 224, "W": 224}
    assert smallest_sizes([Guard(H, "==", W + 1), Guard(W, "==", H + 1)], {}, "HW") is None
