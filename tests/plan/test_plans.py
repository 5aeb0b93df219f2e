import dataclasses
import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.passes.pipelines import Pipeline
from graphc.passes.registry import PASSES
from graphc.plan import Buffer, Place, Plan, packer
from graphc.plan.packer import Item, lower_bound, pack
from graphc.plan.verify import verify_plan
from graphc.support.units import parse_bytes


def net(b):
    x, s = b.input("x", gc.f32[4, 4]), b.state("s", gc.f32[4, 4])
    y = gc.nn.tanh(x).transpose() + gc.nn.exp(x) * s
    b.assign(s, gc.nn.sin(y))
    return y


@pytest.fixture
def plan():
    return compiler_for(gc.load(net), "cpu", ["fuse", "in-place", "reuse"]).plan()


def named(plan, name):
    return next(node for node in plan.graph.nodes if node.op.name == name)


def moved(plan, name, place):
    return dataclasses.replace(plan, places={**plan.places, named(plan, name): place})


@pytest.mark.parametrize(
    ("name", "onto", "fault"),
    [
        ("transpose", "tanh", "overlaps one of its operands"),
        ("tanh", "input", "its input.* was overwritten"),
        ("sin", "add", "'output' at the end"),
        ("tanh", "variable", "its variable.* was overwritten"),
        ("assign", "sin", "not in its variable's storage"),
        ("input", "variable", "must be in the arena"),
    ],
)
def test_the_verifier_finds_a_wrong_address(plan, name, onto, fault):
    if (name, onto) == ("tanh", "input"):
        name = min("tanh", "exp", key=lambda each: plan.graph.nodes.index(named(plan, each)))
    verify_plan(plan)
    with pytest.raises(gc.GraphcError, match=fault):
        verify_plan(moved(plan, name, plan.places[named(plan, onto)]))


def test_the_verifier_checks_bounds_alignment_and_order(plan):
    buffer = plan.places[named(plan, "tanh")].buffer
    shifted = tuple(Buffer(b.size, b.offset + 4 + 4096) if i == buffer else b for i, b in enumerate(plan.buffers))
    backwards = dataclasses.replace(plan.graph, nodes=plan.graph.nodes[::-1])
    for wrong, fault in [
        (moved(plan, "tanh", Place(buffer, 64)), "overruns"),
        (moved(plan, "tanh", Place(99)), "does not exist"),
        (dataclasses.replace(plan, buffers=shifted), "not aligned"),
        (dataclasses.replace(plan, graph=backwards), "comes before"),
    ]:
        with pytest.raises(gc.GraphcError, match=fault):
            verify_plan(wrong)


def test_the_verifier_follows_values_into_a_join():
    def joined(b):
        x = b.input("x", gc.f32[16])
        return gc.nn.tanh(gc.nn.concat([gc.nn.sin(x), gc.nn.cos(x)], 0)) * gc.nn.exp(x).sum()

    plan = compiler_for(gc.load(joined), "cpu", ["fuse", "in-place", "reuse"]).plan()
    assert not plan.runs_kernel(named(plan, "concat"))
    exp = named(plan, "exp")
    nodes = [node for node in plan.graph.nodes if node is not exp and exp not in node.inputs]
    at = nodes.index(named(plan, "concat")) + 1
    nodes[at:at] = [exp, named(plan, "reduce_sum")]
    plan = dataclasses.replace(plan, graph=dataclasses.replace(plan.graph, nodes=tuple(nodes)))
    verify_plan(plan)
    with pytest.raises(gc.GraphcError, match=r"its concat.* was overwritten"):
        verify_plan(moved(plan, "exp", plan.places[named(plan, "cos")]))


def test_a_plan_survives_json(plan):
    assert Plan.from_json(plan.graph, plan.target, json.loads(json.dumps(plan.to_json()))).format() == plan.format()


def test_the_pass_at_fault_is_named(plan, monkeypatch):
    broken = PASSES["dce"]._replace(function=lambda graph, log: dataclasses.replace(graph, nodes=graph.nodes[::-1]))
    monkeypatch.setitem(PASSES, "dce", broken)
    with pytest.raises(AssertionError, match="pass dce left"):
        Pipeline().apply(plan.graph, "dce")


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 10), st.integers(0, 50)), max_size=30))
def test_packed_items_never_overlap(rows):
    items = [Item(start, start + length, size) for start, length, size in rows]
    offsets = pack(items)
    for (a, at), (b, bt) in itertools.combinations(zip(items, offsets, strict=True), 2):
        assert a.end <= b.start or b.end <= a.start or max(at, bt) >= min(at + a.size, bt + b.size)
    height = max((offset + item.size for item, offset in zip(items, offsets, strict=True)), default=0)
    assert lower_bound(items) <= height <= sum(item.size for item in items)


def test_the_search_beats_first_fit_and_repeats_itself(monkeypatch):
    """Rectangles cut from one square, which first fit cannot put together again."""
    rng, pieces = random.Random(1), [(0, 1000, 1000)]
    while len(pieces) < 60:
        start, end, size = pieces.pop(
            max(range(len(pieces)), key=lambda i: (pieces[i][1] - pieces[i][0]) * pieces[i][2])
        )
        step, part = rng.randint(start + 1, end - 1), rng.randint(1, size - 1)
        pieces += rng.choice(
            [[(start, step, size), (step, end, size)], [(start, end, part), (start, end, size - part)]]
        )
    items = [Item(*piece) for piece in pieces]
    searched = pack(items)
    assert searched == pack(items)
    monkeypatch.setattr(packer, "MOST_SEARCHED", 0)
    heights = [max(at + item.size for at, item in zip(each, items, strict=True)) for each in (searched, pack(items))]
    assert 1000 <= heights[0] < heights[1]


def test_sizes_read_as_people_write_them():
    texts = ["8GiB", "8 GB", "512m", "1.5g", "100", 100, "2 kb"]
    assert [parse_bytes(text) for text in texts] == [8 << 30, 8 * 10**9, 512 << 20, 3 << 29, 100, 100, 2000]
    with pytest.raises(gc.GraphcError, match="cannot read 'lots'"):
        parse_bytes("lots")
