import pytest

from graphlathe.jobs.job import Optimization
from graphlathe.partition import fusion_rules
from graphlathe.timing.measure import paired


@pytest.fixture(autouse=True)
def quick_and_isolated(monkeypatch):
    """Timing takes seconds a job, and no test here reads it."""
    monkeypatch.setattr(Optimization, "time", lambda *_, **__: paired([1.0] * 7, [1.0] * 7))
    yield
    fusion_rules.reset()
