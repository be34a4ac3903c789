"""Any program is accepted, and behaves as it does in PyTorch."""

import os

import pytest
import torch
import torch.nn.functional as F

from tests.engine.harness import Net
from tests.engine.random_graphs import random_program
from tests.hard_cases import CASES
from tests.native.support import Built
from tests.runtimes.support import assert_behaves_like, export_case

FIRST, LAST = map(int, os.environ.get("GRAPHLATHE_TEST_SEEDS", "0:15").split(":"))


@pytest.mark.parametrize("name", CASES)
def test_hard_cases(name, tmp_path):
    module, args, kwargs, _ = CASES[name]()
    assert_behaves_like(Built(export_case(name), tmp_path).load(), module, args, kwargs)


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_random_graphs(seed, tmp_path, any_option):
    any_option(seed)
    module, x, dynamic = random_program(seed)
    shapes = dynamic and ((tuple(dynamic),) if isinstance(module, Net) else tuple(dynamic))
    built = Built(torch.export.export(module, (x,), dynamic_shapes=shapes), tmp_path)
    assert built.kernels
    assert_behaves_like(built.load(), module, (x.flip(1) * 2,), calls=1)


def test_narrow_integers_are_exact(tmp_path):
    def function(s, x):
        larger = F.interpolate(x, scale_factor=1.5, mode="bilinear")
        spaced = torch.linspace(0, 77, 9, dtype=x.dtype)
        return (
            x.tril(),
            x.count_nonzero(),
            x.clamp(-1, 99),
            F.max_pool2d(x, 3, 2, 1),
            larger,
            spaced,
        )

    x = torch.randint(256, (1, 2, 9, 11), dtype=torch.uint8)
    net = Net(function)
    assert_behaves_like(Built(torch.export.export(net, (x,)), tmp_path).load(), net, (x,))


def test_windows_of_different_sizes_on_few_channels(tmp_path):
    pool, x = torch.nn.AdaptiveAvgPool2d((3, 4)), torch.randn(1, 2, 7, 9)
    assert_behaves_like(Built(torch.export.export(pool, (x,)), tmp_path).load(), pool, (x,))
