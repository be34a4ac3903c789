import random

import pytest
import torch

from graphlathe.backends.native.lowering import choices


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def any_option(monkeypatch):
    """Layers take any kernel that can compute them, or one with the words given, however slow."""
    draw, words = random.Random(0), []

    def options(shape, isa, threads):
        found = sorted({option for _, option in choices.costed(shape, isa, threads)}, key=str)
        found = [x for x in found if all(word in str(x) for word in words)] or found
        method = draw.choice(sorted({str(x).split()[0] for x in found}))
        return [draw.choice([x for x in found if str(x).startswith(method)])]

    def steer(seed, *wanted):
        draw.seed(seed)
        words[:] = wanted

    monkeypatch.setattr(choices, "has_spare_adders", lambda: True)
    monkeypatch.setattr(choices, "options", options)
    return steer
