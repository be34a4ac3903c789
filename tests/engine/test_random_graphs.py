import os

import pytest

from graphlathe.catalog.rules import RULES
from tests.engine.harness import Optimized
from tests.engine.random_graphs import random_program

EVERYTHING = [rule for rules in RULES.values() for rule in rules]
SETTINGS = [
    {"enable": EVERYTHING},
    {"target": "edge"},
    {"tuning_seconds": 0.3},
    {"target": "edge", "enable": EVERYTHING, "partitioner": "greedy"},
    {"enable": EVERYTHING, "decompose": True},
]
FIRST, LAST = map(int, os.environ.get("GRAPHLATHE_TEST_SEEDS", "0:40").split(":"))


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_no_mismatch_and_no_pass_rolled_back(seed):
    module, x, dynamic = random_program(seed)
    done = Optimized(module, x, dynamic=dynamic, **SETTINGS[seed % len(SETTINGS)])
    done.holds(x.flip(1) * 2)
