"""The first cases of each fuzzer, so that none of them rots."""

import random
from collections import Counter

import pytest

import graphc as gc
from tools.fuzz import TARGETS, target

pytestmark = pytest.mark.usefixtures("quick_compiler")

MUTATING = [name for name, (module, _) in TARGETS.items() if module in ("texts", "models", "data")]
FEWER_SEEDS = {"onnx": {"official": False}, "compiled": {"count": 3}}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MUTATING)
def test_the_first_mutations(name, folder):
    case, outcomes = target(name, **FEWER_SEEDS.get(name, {})), Counter()
    for seed in range(100):
        try:
            outcomes[case(random.Random(seed)) or "accepted"] += 1
        except gc.GraphcError:
            outcomes["refused"] += 1
    assert outcomes["accepted"] and outcomes["refused"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.peers] if name in ("bridge", "libraries") else []) for name in TARGETS if name not in MUTATING])  # fmt: skip
def test_the_first_valid_programs(name, folder):
    case = target(name)
    assert "agreed" in [case(random.Random(seed)) for seed in range(3)]
