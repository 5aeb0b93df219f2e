"""The first cases of each fuzzer, so that none of them rots."""

import random
from collections import Counter

import pytest

import graphc as gc
from tools.fuzz import TARGETS, target

pytestmark = pytest.mark.usefixtures("quick_compiler")

FEWER_SEEDS = {"onnx": {"official": False}, "compiled": {"count": 3}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_the_first_cases(name, folder):
    case, outcomes = target(name, **FEWER_SEEDS.get(name, {})), Counter()
    for seed in range(8 if name == "programs" else 100):
        try:
            outcomes[case(random.Random(seed)) or "accepted"] += 1
        except gc.GraphcError:
            outcomes["refused"] += 1
    assert outcomes["agreed"] > 5 if name == "programs" else outcomes["accepted"] and outcomes["refused"]
