import os

import pytest

from graphlathe.job import Job
from graphlathe.measure import paired
from graphlathe.partition import build, fusion_rules

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@pytest.fixture(autouse=True)
def quick_and_isolated(monkeypatch, tmp_path):
    """Timing takes seconds a job, and no test here reads it."""
    monkeypatch.setattr(Job, "time", lambda *_: paired([1.0] * 7, [1.0] * 7))
    monkeypatch.setattr(build, "take_turns", lambda *_, **__: ([1.0] * 7, [1.0] * 7))
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", str(tmp_path / "cache"))
    yield
    fusion_rules.reset()
